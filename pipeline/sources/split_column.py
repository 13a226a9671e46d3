"""Which column of a table says the split of each row, if any does."""

import re
from collections.abc import Mapping

import pyarrow as pa

from vitrail.errors import UserError
from vitrail.pipeline.sources.account import some
from vitrail.pipeline.sources.labels import is_null, plain_name
from vitrail.pipeline.sources.splits import is_split_name, role_of

SHEET = "(the sheets' names)"  # stands as a column beside those of a spreadsheet
_MOST_SPLITS = 100
_CERTAIN = re.compile(r"(data(set)?)?(split|partition)(name|type)?")
_LIKELY = re.compile(r"(data|sub)?set|usage|k?fold|.*split.*")
_FLAG = re.compile(r"is(train|val|test)(ing|id|idation)?(image|set)?")
_FURTHER_VALUES = re.compile(r"(public|private)[ _-]?test|h[eo]ld[ _-]?out|extra|restval|query|gallery|unlabell?ed")
_TRUTHS = {"0": False, "1": True, "false": False, "true": True, "no": False, "yes": True}


def _plain(column: str) -> str:
    return re.sub(r"[\s_.-]", "", column.lower())


def is_certain(column: str) -> bool:
    """Return whether a column's name alone says that it holds splits, as `split` and `is_valid` do."""
    return bool(_CERTAIN.fullmatch(_plain(column)) or _FLAG.fullmatch(_plain(column)))


def is_likely(column: str) -> bool:
    """Return whether a column's name speaks of splits, so that it is never taken for the label."""
    return is_certain(column) or _LIKELY.fullmatch(_plain(column)) is not None


def may_be(column: str, kind: pa.DataType) -> bool:
    """Return whether a Parquet column is worth reading for splits."""
    return is_certain(column) or kind in (pa.string(), pa.large_string()) or pa.types.is_dictionary(kind)


class SplitColumn:
    """Finds the column that holds a table's splits, from its rows one at a time.

    A column holds the splits if its name says so, or if all its values name splits.
    """

    def __init__(self, table: str) -> None:
        self._table = table
        self._values: dict[str, set[str]] = {}
        self._ruled_out: set[str] = set()

    def see(self, cells: Mapping[str, object]) -> dict[str, str]:
        """Return the split that each column gives this row, for the columns that may still hold the splits."""
        splits = {}
        for column, cell in cells.items():
            if column in self._ruled_out or is_null(cell) or cell == "":
                continue
            split, values = _split_in(column, cell), self._values.setdefault(column, set())
            if split not in values and not is_certain(column) and not _names_a_split(split):
                self._ruled_out.add(column)
                del self._values[column]
            else:
                values.add(split)
                splits[column] = split
        return splits

    def choose(self) -> str | None:
        """Return the column that holds the splits, once every row has been seen."""
        columns = list(filter(is_certain, self._values))
        if not columns:  # in a column of vehicles, `train` alone is no split
            columns = [column for column, values in self._values.items() if set(map(role_of, values)) != {"train"}]
        if columns == [SHEET] and len(self._values[SHEET]) == 1:
            return None
        if len(columns) > 1:
            columns = [column for column in columns if _plain(column) == "split"] or columns
            columns = [column for column in columns if column != SHEET]
        if len(columns) > 1:
            raise UserError(f"{self._table}: the columns {some(columns)} all hold splits. Name one of them `split`.")
        if not columns:
            return None
        values = sorted(self._values[columns[0]])
        if len(values) > _MOST_SPLITS or any(re.search(r"^[._]|[/\\\x00-\x1f]", split) for split in values):
            raise UserError(
                f"{self._table}: the column {columns[0]!r} is taken for the splits, and its values cannot name folders "
                f"of splits: {some(values)}. Rename the column."
            )
        return columns[0]


def _names_a_split(text: str) -> bool:
    return is_split_name(text) or _FURTHER_VALUES.fullmatch(text.lower()) is not None


def _split_in(column: str, cell: object) -> str:
    text = plain_name(str(cell)).removesuffix(".0")
    flag = _FLAG.fullmatch(_plain(column))
    if not flag or text.lower() not in _TRUTHS:
        return text
    if _TRUTHS[text.lower()]:
        return flag[1]
    return "test" if flag[1] == "train" else "train"
