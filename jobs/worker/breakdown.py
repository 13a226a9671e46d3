"""Builds an evaluation's breakdown on rank 0: scores by class, confusions and the worst mistakes."""

import base64
import io
import math
from collections.abc import Mapping, Sequence

import numpy as np

from vitrail.errors import counted
from vitrail.jobs.output.breakdown import Breakdown, Example
from vitrail.model.evaluation.metrics import Score
from vitrail.model.evaluation.mistakes import Mistake
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.decode import open_image
from vitrail.pipeline.loading.ranges import fetch

_THUMBNAIL = (160, 160)
_MOST_NAMED = 8


def assemble(
    dataset: Dataset, scores: Mapping[str, Score], confusions: Sequence[Sequence[int]], mistakes: Sequence[Mistake]
) -> Breakdown:
    """Return the breakdown of a dataset's scores, with a thumbnail of each mistaken image."""
    by_class = {
        name: [None if math.isnan(value) else value for value in column.tolist()]
        for score in scores.values()
        for name, column in score.by_class.items()
    }
    examples = _examples(dataset, mistakes) if mistakes else []
    reliability = [row for score in scores.values() for row in score.reliability]
    return Breakdown(dataset.index.multi_label, dataset.class_names, by_class, confusions, examples, reliability)


def never_predicted(dataset: Dataset, breakdown: Breakdown) -> str | None:
    """Return a warning that names the classes which are never predicted, if any. Top-1 can be high all the same."""
    if not (missed := breakdown.never_predicted):
        return None
    names = ", ".join(repr(breakdown.name(number)[:60]) for number in missed[:_MOST_NAMED])
    rest = f" and {len(missed) - _MOST_NAMED:,} more" if len(missed) > _MOST_NAMED else ""
    return (
        f"{len(missed):,} of the {counted(len(breakdown.present), 'class')} in {dataset.name} "
        f"{'is' if len(missed) == 1 else 'are'} never predicted: {names}{rest}."
    )


def _examples(dataset: Dataset, mistakes: Sequence[Mistake]) -> list[Example]:
    ids = np.array([mistake.id for mistake in mistakes], np.int64)
    jpegs = {place: _thumbnail(data, dataset.bit_depth) for place, data in fetch(dataset.index, ids)}
    names, labels = dataset.index.names(ids).to_pylist(), dataset.labels(ids)
    return [
        Example(
            names[i]["shard"],
            names[i]["key"],
            names[i]["file"],
            labels[i][labels[i] >= 0].tolist(),
            mistake.guess,
            mistake.probability,
            jpegs[i],
        )
        for i, mistake in enumerate(mistakes)
    ]


def _thumbnail(data: memoryview, bit_depth: int | None) -> str:
    """Return a small copy of an encoded image, as a JPEG in base64."""
    image, file = open_image(data, bit_depth), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(file, "JPEG", quality=90, subsampling=0)
    return base64.b64encode(file.getvalue()).decode()
