"""Leaves out of each score the images whose labels or captions the network, or a probe on it, has learnt."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from vitrail.errors import UserError, counted
from vitrail.jobs.task import Scoring, Task
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.overlap import shared_bits
from vitrail.pipeline.sampling.left_out import SkippedPositions
from vitrail.pipeline.sources.account import some

logger = logging.getLogger(__name__)

_EXAMPLES = 3


class SeenImages:
    """Finds the scored images that were trained on.

    One instance serves all of a job's trials, so each pair of datasets is compared once and each warning is given once.
    """

    def __init__(self) -> None:
        self._shared_bits = functools.cache(shared_bits)
        self._warn = functools.cache(logger.warning)

    def leave_out(self, task: Task, ancestors: Sequence[Task]) -> Task:
        """Return the task with seen images left out of its scorings, and counted. Ancestors come nearest first."""
        mixes = [labelled for trainer in (task, *ancestors) if (labelled := _labels_learnt(trainer))]
        scorings: list[Scoring] = []
        counts: dict[str, tuple[int, bool]] = {}  # by dataset, those that `<dataset>/seen` stands for
        for scoring in task.scorings:
            if not scoring.metrics():
                scorings.append(scoring)
                continue
            queries, seen_metrics = [], {}
            for query in scoring.queries:
                query, seen = self._without_seen(query, mixes, scoring.support)
                is_scored = seen > 0 and query.left_out is None
                name = f"{query.name}/seen"
                if counts.setdefault(query.name, (seen, is_scored)) != (seen, is_scored):
                    name = f"{query.name}/probe_{next(iter(scoring.metrics()))}_seen"
                seen_metrics[query.name] = {name: seen} | ({f"{name}_scored": seen} if is_scored else {})
                queries.append(query)
            scorings.append(replace(scoring, queries=tuple(queries), seen=seen_metrics))
        return replace(task, scorings=tuple(scorings))

    def _without_seen(
        self, query: Dataset, mixes: list[tuple[Dataset, ...]], support: Dataset | None
    ) -> tuple[Dataset, int]:
        """Return the dataset as it is scored, and how many of its images were seen."""
        learnt = [dataset for mix in mixes for dataset in mix]
        is_training_set = _is_training_set(query.name, mixes)
        is_kept = query.keep_seen or is_training_set
        if support and support.name == query.name:
            query = replace(query, leave_one_out=True)
        elif support:
            learnt.append(support)
            is_as_published = query.keep_seen and query.index.digest != support.index.digest
            if is_kept and not is_as_published and self._shared_bits(query, support).any():
                query = replace(query, leave_one_out=True)
        if is_training_set:
            return query, query.samples
        bits, sources = np.zeros(-(-query.samples // 8), np.uint8), []
        for dataset in learnt:
            if (shared := self._shared_bits(query, dataset)).any():
                bits |= shared
                sources.append(dataset.name)
        if not sources:
            return query, 0
        seen, names = SkippedPositions.from_bits(bits), " and ".join(dict.fromkeys(sources))
        if is_kept:
            return query, seen.count
        if seen.count == query.samples:
            raise UserError(
                f"Every image of {query.name} is trained on, as part of {names} ({_examples(query, bits)}), so none is "
                "left to score. Hold some out, with slices that do not overlap and have one `slice_by`. To score "
                f"them all the same, give datasets.{query.name} `keep_seen: true`."
            )
        self._warn(
            f"{seen.count:,} of the {counted(query.samples, 'image')} of {query.name} are left out of its scores, "
            f"since they are trained on as part of {names}: {_examples(query, bits, seen.count)}."
        )
        return replace(query, left_out=seen), seen.count


def _labels_learnt(task: Task) -> tuple[Dataset, ...]:
    """Return the datasets whose labels, targets or captions a task trains on."""
    if not task.training:
        return ()
    objective = task.training.objective
    is_supervised = objective.needs_labels or objective.needs_targets or objective.needs_captions
    return task.training.sampler.datasets if is_supervised else ()


def _is_training_set(name: str, mixes: list[tuple[Dataset, ...]]) -> bool:
    """Return whether a dataset's score can only be meant as a score on training data.

    That is so if the latest training has no other dataset, or if it trains and its name says so.
    """
    names = [[dataset.name for dataset in mix] for mix in mixes]
    return names[:1] == [[name]] or (name.lower().endswith("train") and any(name in mix for mix in names))


def _examples(dataset: Dataset, bits: NDArray[np.uint8], count: int | None = None) -> str:
    starts = np.flatnonzero(bits)[:_EXAMPLES]
    rows, columns = np.nonzero(np.unpackbits(bits[starts, None], axis=1))
    ids = dataset.ids((8 * starts[rows] + columns)[:_EXAMPLES])
    return some([row["file"] or row["key"] for row in dataset.index.names(ids).to_pylist()], count or dataset.samples)
