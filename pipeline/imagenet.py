"""ImageNet's classes, which go by synsets (n01440764) or by words ("tench, Tinca tinca"). The tables are timm's."""

import functools
import importlib.util
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from vitrail.pipeline.sources.class_names import folded

# The label sets that a head's width tells apart. Two different orders have 21,841 classes.
_SYNSET_FILES = {
    1_000: "imagenet_synsets.txt",
    10_450: "imagenet21k_miil_w21_synsets.txt",
    11_221: "imagenet21k_miil_synsets.txt",
    11_821: "imagenet12k_synsets.txt",
    21_843: "imagenet21k_goog_synsets.txt",
}


def standard_synsets(classes: int) -> tuple[str, ...] | None:
    """Return the synsets, in their usual order, of the ImageNet that has this many classes."""
    return tuple(_read_lines(_SYNSET_FILES[classes])) if classes in _SYNSET_FILES else None


def to_synsets(names: tuple[str, ...]) -> tuple[str | None, ...]:
    """Return each name's synset. It is None unless the name is a synset, or the words of just one in ImageNet-1k."""
    by_words = _synset_by_words()
    synsets = tuple(name if re.fullmatch(r"n\d{8}", name) else by_words.get(folded(name)) for name in names)
    # Published lists of all the classes reword some, and may start with a background class.
    if len(names) in (1000, 1001):
        standard = (*[None] * (len(names) - 1000), *_read_lines(_SYNSET_FILES[1000]))
        in_place = [synset == usual for synset, usual in zip(synsets, standard, strict=True) if synset]
        if len(in_place) > 500 and all(in_place):
            return standard
    return synsets


def in_words(names: Sequence[str]) -> tuple[str, ...]:
    """Return the names with each synset replaced by its first term, as `tench` for n01440764."""
    if not any(re.fullmatch(r"n\d{8}", name) for name in names):
        return tuple(names)
    descriptions = dict(line.split("\t") for line in _read_lines("imagenet_synset_to_lemma.txt"))
    return tuple(descriptions[name].partition(",")[0] if name in descriptions else name for name in names)


@functools.cache
def _synset_by_words() -> dict[str, str]:
    """Return the synset for each class's whole description and for its first term, where no other class has those."""
    descriptions = dict(line.split("\t") for line in _read_lines("imagenet_synset_to_lemma.txt"))
    pairs = {
        (folded(words), synset)
        for synset in _read_lines(_SYNSET_FILES[1000])
        for words in (descriptions[synset], descriptions[synset].partition(",")[0])
    }
    uses = Counter(words for words, _ in pairs)
    return {words: synset for words, synset in pairs if uses[words] == 1}


@functools.cache
def _read_lines(name: str) -> list[str]:
    timm = importlib.util.find_spec("timm")  # importing it would import torch
    assert timm and timm.origin
    return (Path(timm.origin).parent / "data" / "_info" / name).read_text("utf-8").splitlines()
