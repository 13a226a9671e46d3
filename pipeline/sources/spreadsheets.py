"""The cells of an Excel or OpenDocument workbook, as the text that saving it as CSV would give."""

import io

from vitrail.errors import UserError


def read_sheets(name: str, data: bytes) -> dict[str, list[list[str]]]:
    """Return the rows of each visible sheet. A formula gives its stored result. `name` is for messages."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheets = {
            sheet.name: book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
            for sheet in book.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
        }
    except CalamineError as error:
        raise UserError(f"{name} cannot be read as a spreadsheet: {error}. Save it again, or as CSV.") from None
    return {title: [list(map(_text, row)) for row in rows] for title, rows in sheets.items()}


def _text(cell: object) -> str:
    """Return a cell as text. A spreadsheet keeps every number as a float, so whole ones lose their `.0`."""
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)
