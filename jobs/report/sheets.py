"""CSV files that are safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable


def as_csv(head: Iterable[str], rows: Iterable[Iterable[object]]) -> bytes:
    """Return a header and rows as the bytes of a CSV file."""
    file = io.StringIO()
    csv.writer(file).writerows([head, *(map(_inert, row) for row in rows)])
    return file.getvalue().encode()


def _inert(cell: object) -> object:
    """Put a quote before text that starts like a formula, which a spreadsheet would run."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
