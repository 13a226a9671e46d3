"""Whether a source's label file holds numbers to regress, and how it divides the images."""

from dataclasses import dataclass

import numpy as np

from vitrail.errors import UserError
from vitrail.pipeline.sources.target_files import TargetFile

_FEW_VALUES = 10  # such as 1.1, 1.2 and 2.1 may be the codes of classes


@dataclass(frozen=True)
class Amounts:
    """A label file's numeric columns, and the number of its rows in each split."""

    url: str
    columns: list[str]
    rows_by_split: dict[str, int]  # empty if it has no splits


def amounts_in(url: str, named: list[str], key: str | None) -> Amounts | None:
    """Return the `named` columns. With none named, return those beside the key if they hold fractions.

    Whole numbers may be classes, so they are left to the reading of labels, which asks if they look like amounts.
    """
    try:
        table = TargetFile(url, named, key)
        numbers = table.numbers()
    except UserError:
        if named:
            raise
        return None
    has_fractions = numbers.size > 0 and bool((np.nan_to_num(numbers) % 1).any(0).all())
    if not named and not (has_fractions and len(numbers) > _FEW_VALUES):
        return None
    return Amounts(url, table.columns, table.rows_by_split())
