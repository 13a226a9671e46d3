"""The numbers to regress, from columns of a label file. Its rows are matched with images as those of labels are."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.sources.label_files import SideLabels
from vitrail.pipeline.sources.label_tables import NoColumns, TableRow
from vitrail.pipeline.sources.labels import is_null

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_WITH_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?(e[-+]?\d+)?")
_WITH_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


def table_in(folder: str) -> str | None:
    """Return the `labels.*` or `metadata.*` file at the top of a folder of images, if it has one."""
    pattern = re.compile(r"(labels|metadata)\.(csv|tsv|jsonl|parquet|xlsx)", re.IGNORECASE)
    names = sorted(filter(pattern.fullmatch, storage.names(folder)), key=str.lower)
    return storage.join(folder, names[0]) if names else None


class TargetFile(SideLabels):
    """A label file with numbers in some columns. A row's `label` is the number of its row in `numbers()`.

    With no `columns`, they are those that would be taken for the label.
    """

    def __init__(self, url: str, columns: Sequence[str], key: str | None) -> None:
        self._cells: dict[tuple[str, ...], int] = {}  # each distinct row of cells, with its number
        self._places: list[str] = []  # where each was first seen
        try:
            super().__init__(url, tuple(columns) or None, key)
        except NoColumns as error:
            raise UserError(str(error).replace("`label:` (--label)", "`target:` (--target)")) from None
        self.columns = self._table.columns[1:]

    def _label_of(self, row: TableRow, separator: str | None) -> int:
        cells = tuple("" if is_null(cell) else _plain(str(cell)) for cell in row.cells)
        if cells not in self._cells:
            self._cells[cells] = len(self._cells)
            self._places.append(row.where)
        return self._cells[cells]

    def _check_one_hot(self) -> None:
        """Accept several columns, which here are several targets."""

    def numbers(self) -> NDArray[np.float64]:
        """Return [distinct rows, columns], with NaN for an empty cell. Raises UserError if a cell is no number."""
        return np.array([self._column(place) for place in range(len(self.columns))]).T

    def rows_by_split(self) -> dict[str, int]:
        """Return the number of rows in each split, or nothing if the file names no splits."""
        return dict(Counter(row.split.casefold() for row in self._every_row())) if self.has_splits else {}

    def _column(self, place: int) -> list[float]:
        name, cells = self.columns[place], [row[place] for row in self._cells]
        has_decimal_commas, values = self._has_decimal_commas(name, cells), []
        for cell, where in zip(cells, self._places, strict=True):
            text = cell
            if has_decimal_commas:
                text = cell.replace(".", "").replace(",", ".") if _WITH_DECIMAL_COMMA.fullmatch(cell) else "?"
            elif _WITH_THOUSANDS.fullmatch(cell):
                text = cell.replace(",", "")
            if cell in _MISSING:
                values.append(math.nan)
            elif _NUMBER.fullmatch(text) and abs(float(text)) < 1e30:
                values.append(float(text))
            else:
                raise UserError(f"{self.name}, {where}: {name} is {cell[:40]!r}. Write a plain number, or nothing.")
        return values

    def _has_decimal_commas(self, name: str, cells: list[str]) -> bool:
        """Return whether a column's commas are decimal marks, as in 3,5, and not marks of thousands, as in 1,200.5."""
        with_comma = [cell for cell in cells if "," in cell]
        if not all(map(_WITH_THOUSANDS.fullmatch, with_comma)):
            return True
        if with_comma and not any("." in cell or cell.count(",") > 1 for cell in cells):
            raise UserError(
                f"{self.name}: in {name}, the comma of {with_comma[0]!r} may mark thousands or decimals. Save the "
                "column with a decimal point, and no mark for thousands."
            )
        return False


def _plain(cell: str) -> str:
    """Return a cell in lower case, with a plain minus sign, and without spaces between groups of three digits."""
    text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    return re.sub(r"(?<=\d)\s(?=\d{3}(?!\d))", "", text)
