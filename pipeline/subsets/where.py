"""The samples whose `.json` meets some conditions: a dataset's `where`."""

import hashlib
import logging
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.errors import UserError, nearest
from vitrail.pipeline.index.values import FieldValues
from vitrail.pipeline.sampling.masks import SampleMask, packed
from vitrail.pipeline.subsets.conditions import Condition

logger = logging.getLogger(__name__)

# YAML reads all of these as true or false, so `language: [en, no]` must still find Norwegian.
_SPELLINGS = {True: ("true", "yes", "on"), False: ("false", "no", "off")}


def where_mask(conditions: Sequence[Condition], values: FieldValues, folder: str) -> SampleMask:
    """Return the mask of the samples that meet every condition. It is kept in `folder`."""
    index, paths = values.index, [condition.path for condition in conditions]
    digest = hashlib.sha256(repr((index.manifest["check"], tuple(conditions))).encode()).hexdigest()[:32]
    location = storage.join(folder, f"where-{digest}")
    lacking, meeting = dict.fromkeys(paths, 0), dict.fromkeys(paths, 0)

    def chosen() -> Iterator[NDArray[np.int64]]:
        start = 0
        for tables in values.read(paths):
            keep = np.ones(len(tables[0]), bool)
            for condition, table in zip(conditions, tables, strict=True):
                has_value, meets = _test(condition, table)
                lacking[condition.path] += int((~has_value).sum())
                meeting[condition.path] += int(meets.sum())
                keep &= meets
            yield start + np.flatnonzero(keep)
            start += len(keep)

    if not (mask := SampleMask.open(location)):
        mask = SampleMask.write(location, packed(index.samples, chosen()), lacking=lacking, meeting=meeting)
    for condition in conditions:
        path, kind = condition.path, "a value" if condition.values else "a number"
        if (count := mask.notes["lacking"][path]) == index.samples:
            hint = nearest(path, values.example_fields())
            raise UserError(f"where: no sample's .json has {kind} in `{path}`. {hint}")
        if not mask.notes["meeting"][path]:
            raise UserError(f"where: no sample meets the condition on `{path}`.")
        if count:
            logger.info("where: %s samples are left out for want of %s in `%s`.", f"{count:,}", kind, path)
    return mask


def _test(condition: Condition, table: pa.Table) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return which rows have a value that the condition can judge, and which meet it."""
    numbers = table["number"].to_numpy()  # NaN where there is none
    if not condition.values:
        return ~np.isnan(numbers), (condition.min <= numbers) & (numbers <= condition.max)
    texts = [value for value in condition.values if isinstance(value, str)]
    texts += [text for value in condition.values if isinstance(value, bool) for text in _SPELLINGS[value]]
    meets = pc.is_in(table["text"], pa.array(texts, pa.string())).to_numpy()
    meets = meets | np.isin(numbers, [float(value) for value in condition.values if not isinstance(value, str)])
    return ~np.isnan(numbers) | table["text"].is_valid().to_numpy(), meets
