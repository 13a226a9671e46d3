"""Images that are both trained on and scored, found from the indexes."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from vitrail.cluster.errors import counted
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.loading.ranges import fetch_or_none
from vitrail.pipeline.sampling.slices import Blocks
from vitrail.pipeline.sources.account import some

log = logging.getLogger(__name__)

# Bytes are compared among the first samples of each index, which bounds the time and the memory.
TRAINED_COMPARED, SCORED_COMPARED = 2**24, 2**22
_CONFIRMED_AT_ONCE = 64
_EXAMPLES = 3
_ODD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Overlap:
    same: int  # scored samples that are the very samples trained on
    copies: int  # further ones that have the bytes of a trained one
    examples: list[str]


def warn_of_overlap(trained: Dataset, scored: Sequence[Dataset]) -> None:
    for dataset, found in zip(scored, overlaps(trained, scored), strict=True):
        kinds = [
            f"{counted(found.same, 'sample')} in both: give them slices that do not overlap, with one `slice_by`",
            f"{counted(found.copies, 'image')} with identical bytes: remove the copies from one",
        ]
        if present := [kind for kind, count in zip(kinds, (found.same, found.copies), strict=True) if count]:
            log.warning(
                "Dataset %s is scored, and shares %s of its %s with %s, which is trained on (%s). Its scores will be "
                "too high. There are %s.",
                *(dataset.name, f"{found.same + found.copies:,}", counted(dataset.samples, "image"), trained.name),
                *(some(found.examples), "; and ".join(present)),
            )
    sizes = [(trained, TRAINED_COMPARED), *((dataset, SCORED_COMPARED) for dataset in scored)]
    if cut := [f"the first {most:,} in the index of {each.name}" for each, most in sizes if each.index.samples > most]:
        log.info("Copies of scored images were sought only among %s.", " and ".join(cut))


def overlaps(trained: Dataset, scored: Sequence[Dataset]) -> list[Overlap]:
    """One pass over `trained` serves all of `scored`."""
    ids = [np.concatenate([np.empty(0, np.int64), *_first_ids(dataset, SCORED_COMPARED)]) for dataset in scored]
    prints = [dataset.index.fingerprints(its) for dataset, its in zip(scored, ids, strict=True)]
    sought = np.sort(np.concatenate(prints))
    twins = _twins(trained, sought)
    found = []
    for dataset, own, its_prints in zip(scored, ids, prints, strict=True):
        same, examples = _same_samples(trained, dataset)
        matched = np.isin(its_prints, sought[twins >= 0])
        own, twin = own[matched], twins[np.searchsorted(sought, its_prints[matched])]
        copied = ~trained.kept.holds(own) if same else np.ones(len(own), bool)
        own, twin = own[copied], twin[copied]
        equal = _confirmed(dataset, own, trained, twin)
        own, twin = own[equal], twin[equal]
        pairs = zip(_names(dataset, own[:_EXAMPLES]), _names(trained, twin[:_EXAMPLES]), strict=True)
        found.append(Overlap(same, len(own), _names(dataset, examples) + [f"{a} = {b}" for a, b in pairs]))
    return found


def _first_ids(dataset: Dataset, stop: int) -> Iterator[NDArray[np.int64]]:
    for ids in dataset.chunks():
        yield ids[ids < stop]
        if ids[-1] >= stop:
            return


def _twins(trained: Dataset, sought: NDArray[np.uint64]) -> NDArray[np.int64]:
    """At the first place of each sorted fingerprint, a trained sample that has it, or -1."""
    twins = np.full(len(sought), -1, np.int64)
    bits = min(26, len(sought).bit_length() + 6)
    shift = np.uint64(64 - bits)
    possible = np.zeros(1 << bits, bool)  # spares most samples the search
    possible[sought * _ODD >> shift] = True
    for ids in _first_ids(trained, TRAINED_COMPARED) if len(sought) else ():
        prints = trained.index.fingerprints(ids)
        likely = np.flatnonzero(possible[prints * _ODD >> shift])
        likely = likely[np.argsort(prints[likely])]
        places = np.searchsorted(sought, prints[likely]).clip(max=len(sought) - 1)
        equal = sought[places] == prints[likely]
        twins[places[equal]] = ids[likely[equal]]
    return twins


def _same_samples(trained: Dataset, scored: Dataset) -> tuple[int, NDArray[np.int64]]:
    """How many samples two slices of the same images share, and the ids of a few. Exact at any size."""
    ours, theirs, none = scored.kept, trained.kept, np.empty(0, np.int64)
    if scored.index.digest != trained.index.digest:
        return 0, none
    if isinstance(ours, Blocks) and isinstance(theirs, Blocks):
        both = replace(ours, kept=range(max(ours.kept.start, theirs.kept.start), min(ours.kept.stop, theirs.kept.stop)))
        return both.samples, both.ids(np.arange(min(_EXAMPLES, both.samples))) if both.kept else none
    count, examples = 0, none
    for ids in scored.chunks():
        shared = ids[theirs.holds(ids)]
        count, examples = count + len(shared), np.append(examples, shared[:_EXAMPLES])[:_EXAMPLES]
    return count, examples


def _confirmed(
    scored: Dataset, own: NDArray[np.int64], trained: Dataset, twins: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """A length and a CRC-32 can agree by chance, so pairs are read until a whole batch of them proves equal."""
    equal = np.ones(len(own), bool)
    for start in range(0, len(own), _CONFIRMED_AT_ONCE):
        batch = slice(start, start + _CONFIRMED_AT_ONCE)
        ours, theirs = _hashes(scored, own[batch]), _hashes(trained, twins[batch])
        equal[batch] = [place in ours and ours[place] == theirs.get(place) for place in range(len(own[batch]))]
        if equal[batch].all():
            break
    return equal


def _hashes(dataset: Dataset, ids: NDArray[np.int64]) -> dict[int, int]:
    return {place: hash(bytes(data)) for place, data in fetch_or_none(dataset.index, ids) if data is not None}


def _names(dataset: Dataset, ids: NDArray[np.int64]) -> list[str]:
    return [row["file"] or row["key"] for row in dataset.index.names(ids).to_pylist()] if len(ids) else []
