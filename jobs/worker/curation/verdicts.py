"""Which images are left out, and why: a pure function of the rules and of each image's stored columns."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vitrail.jobs.output.curated import Rules
from vitrail.jobs.worker.curation.on_disk import array_on_disk
from vitrail.jobs.worker.curation.twins import NONE
from vitrail.jobs.worker.parts import Rows
from vitrail.model.curation.balance import choose_evenly
from vitrail.pipeline.sampling.slices import CHUNK

# Each reason with its metric, in the order in which they apply. Each rule judges what those before it have kept.
REASONS = {
    "undecodable": "undecodable",
    "leak": "leaks",
    "duplicate": "duplicates",
    "label": "wrong_labels",
    "caption": "poor_captions",
    "surplus": "surplus",
}
KEPT = -1
WRONG_BELOW = 0.5  # of `label_score`


@dataclass(frozen=True)
class Verdicts:
    """For each image, its reason's place in `REASONS` or `KEPT`, and the row that it is a copy of or `NONE`."""

    reasons: NDArray[np.int8]
    twins: NDArray[np.int64]

    def dropped_as(self, reason: str) -> NDArray[np.bool_]:
        """Return which images have this reason."""
        return np.asarray(self.reasons == list(REASONS).index(reason))

    def drop(self, reason: str, which: NDArray[np.bool_], twins: NDArray[np.int64] | None = None) -> None:
        """Give a reason to those of `which` that are still kept."""
        which = which & (self.reasons == KEPT)
        self.reasons[which] = list(REASONS).index(reason)
        if twins is not None:
            np.copyto(self.twins, twins, where=which)


def decide(rules: Rules, columns: Rows, seed: int) -> Verdicts:
    """Apply the rules in turn. `columns` has `copy_of` and `nearest` where they were sought."""
    count = len(columns["decodes"])
    verdicts = Verdicts(np.full(count, KEPT, np.int8), _no_twins(count))
    verdicts.drop("undecodable", ~columns["decodes"])
    if "copy_of" in columns:
        best = _last_links(columns["copy_of"], True)
        verdicts.drop("leak", best >= count, best)
        if rules.duplicates is True:
            verdicts.drop("duplicate", best != NONE, best)
    if "nearest" in columns:
        best = _last_links(columns["nearest"], columns["cosine"] > rules.duplicates)
        verdicts.drop("duplicate", best != NONE, best)
    if rules.wrong_labels == "drop":
        verdicts.drop("label", columns["label_score"] < WRONG_BELOW)
    if rules.caption_match:
        verdicts.drop("caption", ~_best_share(columns["similarity"], verdicts.reasons == KEPT, rules.caption_match))
    if rules.balance:
        is_left, chosen = verdicts.reasons == KEPT, np.zeros(count, bool)
        coarse_of = np.zeros(columns["fine"].max() + 1, np.int64)
        coarse_of[columns["fine"]] = columns["cluster"]
        chosen[is_left] = choose_evenly(columns["fine"][is_left], coarse_of, rules.balance, seed)
        verdicts.drop("surplus", ~chosen)
    return verdicts


def _no_twins(count: int) -> NDArray[np.int64]:
    twins: NDArray[np.int64] = array_on_disk(count, np.int64)
    twins[:] = NONE
    return twins


def _last_links(twins: NDArray[np.int64], counts: NDArray[np.bool_] | bool) -> NDArray[np.int64]:
    """Follow each image's chain of ever better twins to its end, which is the best image of its group.

    `counts` says whose link to its twin is part of a chain.
    """
    ends = _no_twins(len(twins))
    np.copyto(ends, twins, where=counts)
    has_moved = True
    while has_moved:
        has_moved = False
        for start in range(0, len(ends), CHUNK):
            some = ends[start : start + CHUNK]
            moving = np.flatnonzero((some != NONE) & (some < len(ends)))  # another dataset's row ends a chain
            moving = moving[ends[some[moving]] != NONE]
            some[moving] = ends[some[moving]]
            has_moved |= bool(len(moving))
    return ends


def _best_share(scores: NDArray[np.float32], is_left: NDArray[np.bool_], share: float) -> NDArray[np.bool_]:
    """Return the `share` of the images left that score highest. Of equals the first wins, and NaN never does."""
    scores = np.where(is_left & ~np.isnan(scores), scores, -np.inf)
    wanted = min(max(1, round(share * int(is_left.sum()))), int((scores > -np.inf).sum()))
    if not wanted:
        return np.zeros(len(scores), bool)
    bar = np.partition(scores, -wanted)[-wanted]
    chosen = scores > bar
    chosen[np.flatnonzero(scores == bar)[: wanted - np.count_nonzero(chosen)]] = True
    return np.asarray(chosen)
