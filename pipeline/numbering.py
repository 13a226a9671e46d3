"""Which of a model's classes each of a dataset's classes is. Where that is in doubt, the dataset is refused."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from vitrail.errors import UserError
from vitrail.pipeline import imagenet
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.sources.account import some
from vitrail.pipeline.sources.class_names import folded

Names = tuple[str, ...] | None

UNUSED = -1  # in a label map, for a label that no image has and the model lacks
_FEW_CLASSES = 5  # a small validation set may well lack so many


def label_map(dataset: str, index: Index, classes: int, names: Names) -> tuple[int, ...] | None:
    """Return the model's number for each of the index's labels, or None if they are the same.

    The model has `classes` classes, whose `names` may be unknown.
    """
    index_names = index.class_names
    if index_names and names and index_names == names[: len(index_names)]:
        return None
    if index_names and not _are_numbers(index_names):
        mapping = _match_words(dataset, index_names, _used_labels(index), classes, names)
    else:
        mapping = _match_numbers(dataset, index, classes, names)
    return None if mapping == tuple(range(index.classes)) else mapping


def union_of_names(lists: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """Return every class of several datasets once, spelt as in the first dataset that has it."""
    union: list[str] = []
    for names in lists:
        known = set(union)
        matches = _find_names(names, union)
        taken = Counter(matches)
        for name, match in zip(names, matches, strict=True):
            # `a` and `A` are two classes if one dataset has both, or if they are all there is to the names.
            is_respelt = match is not None and taken[match] == 1 and not (len(name) == 1 and name.isalpha())
            if name not in known and not is_respelt:
                union.append(name)
                known.add(name)
    return tuple(union)


def _used_labels(index: Index) -> list[int]:
    """Return the labels that some image has. A split also has the names of its siblings' classes."""
    return np.flatnonzero(index.class_counts).tolist()


def _match_words(
    dataset: str, index_names: tuple[str, ...], used: list[int], classes: int, names: Names
) -> tuple[int, ...]:
    matches = _find_names(index_names, names or imagenet.standard_synsets(classes) or ())
    taken = Counter(matches[label] for label in used)
    unmatched = [index_names[label] for label in used if matches[label] is None or taken[matches[label]] > 1]
    if not unmatched:
        return tuple(UNUSED if match is None else match for match in matches)
    if not names:
        raise UserError(
            f"Dataset {dataset} has named classes ({some(index_names, most=3)}), and the model's {classes:,} have no "
            "names to match them with. Give the dataset the model's numbers as labels, or as the names of its classes."
        )
    raise UserError(
        f"Dataset {dataset} has the class {unmatched[0]!r}, which is not among the model's {classes:,} classes "
        f"({some(names, most=3)}), or not just once. Give its classes the model's names, or fine-tune on this data."
    )


def _find_names(index_names: tuple[str, ...], names: Sequence[str]) -> list[int | None]:
    """Return the position in `names` of each of `index_names`: by that very name, else by another spelling of it."""
    spell = (lambda name: str(int(name))) if _are_numbers((*index_names, *names)) else folded
    exact, loose = _places(names), _places([spell(name) for name in names])
    matches = [exact.get(name, loose.get(spell(name))) for name in index_names]
    if names and None in matches:
        synsets = _places(imagenet.to_synsets(tuple(names)))
        by_synset = [synsets.get(synset) for synset in imagenet.to_synsets(index_names)]
        if None not in by_synset:
            return by_synset
    return matches


def _places(names: Sequence[str | None]) -> dict[str | None, int]:
    """Return the place of each name that occurs once."""
    uses = Counter(names)
    return {name: place for place, name in enumerate(names) if name is not None and uses[name] == 1}


def _are_numbers(names: Sequence[str]) -> bool:
    return all(name.isascii() and name.isdecimal() and len(name) < 19 for name in names)


def _match_numbers(dataset: str, index: Index, classes: int, names: Names) -> tuple[int, ...]:
    """Match bare labels, or classes that are named by numbers, by their values."""
    index_names = index.class_names or tuple(map(str, range(index.classes)))
    used = _used_labels(index)
    if names and (_are_numbers(names) or (index.class_names and set(index_names) <= set(names))):
        matches = _find_names(index_names, names)
        if missing := [index_names[label] for label in used if matches[label] is None]:
            raise UserError(
                f"Dataset {dataset} has the class {missing[0]}, which is not among the model's {classes:,} classes "
                f"({some(names, most=3)}). Use data with the same classes, or fine-tune on this data."
            )
        return tuple(UNUSED if match is None else match for match in matches)
    numbers = tuple(map(int, index_names))
    if max(numbers) >= classes:
        raise UserError(
            f"Dataset {dataset} has labels up to {max(numbers)}, but the model has {classes:,} classes (0 to "
            f"{classes - 1}). Give its classes the model's names or numbers, or fine-tune on this data."
        )
    listed = set(numbers) if index.class_names else set(used)
    if _may_be_another_numbering(listed, max(numbers), classes, names):
        shown = f" ({some(names, most=3)})" if names else ""
        raise UserError(
            f"Dataset {dataset} has labels up to {max(numbers)}, and the model has {classes:,} classes{shown}, so the "
            "same number may not mean the same class. Name the dataset's classes as the model does, in a "
            f"classnames.txt beside the data{'' if names else f' (here the lines 0 to {classes - 1})'}; or fine-tune "
            "on this data."
        )
    return numbers


def _may_be_another_numbering(used: set[int], highest: int, classes: int, names: Names) -> bool:
    """Return whether labels that stop short of the model's last class look like those of another set of classes."""
    missing = classes - 1 - highest
    if not missing:
        return False
    if classes == 1001 or (names and folded(names[0]) == "background"):  # all may be off by one
        return True
    in_lower_half = highest < classes / 2
    if not names:
        return in_lower_half and missing > _FEW_CLASSES
    return in_lower_half or used >= set(range(1, highest + 1))


def with_new_classes(indexes: Iterable[Index], classes: int, names: Names) -> tuple[int, Names]:
    """Return a model's class count and names, followed by the classes that only these datasets have.

    A dataset that shares no name with the model adds none: it may be naming the same classes in another way.
    """
    for index in indexes:
        if names and index.class_names:
            used = tuple(index.class_names[label] for label in _used_labels(index))
            matches = _find_names(used, names)
            if any(match is not None for match in matches):
                names += tuple(name for name, match in zip(used, matches, strict=True) if match is None)
                classes = len(names)
        elif not (names or index.class_names):
            classes = max(classes, index.classes)
    return classes, names
