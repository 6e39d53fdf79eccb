"""Rows from an Excel workbook, with each cell as the text that the sheet shows."""

import logging
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, time
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

from refgraft.data.readers.limits import check_archive_size
from refgraft.data.readers.rows import Row, UnreadableCell
from refgraft.data.readers.tables import (
    HEADER_SEARCH_ROWS,
    HeaderFinder,
    Line,
    no_header,
    rows_under,
)
from refgraft.errors import InputError, first_line

_KEPT_DIGITS = 15  # a spreadsheet rounds every number to this many
_RETYPE = "format the column as Text and type the value again"
# Fixed decimals, with any currency or unit around them: 0.00, 0%, "$"#,##0, 000, 0.0" kg".
_LITERAL = r'(?:"[^"]*"|\\.|[$€£¥ ])*'
_NUMBER_FORMAT = re.compile(rf"({_LITERAL})(#,##)?(0+)(?:\.(0+))?(%?)({_LITERAL})")
_SCRIPTED = "0123456789+-−–=()"
_SCRIPTS = {"superscript": ("^", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁻⁼⁽⁾"), "subscript": ("_", "₀₁₂₃₄₅₆₇₈₉₊₋₋₋₌₍₎")}
_SAME_WHEN_RAISED = ("st", "nd", "rd", "th", "®", "™", "°")

log = logging.getLogger(__name__)


def read_workbook(path: Path, file: IO[bytes], find_header: HeaderFinder) -> Iterator[Row]:
    """The rows of the one visible sheet that has a header."""
    book, filled = _load(path, file)
    sheets = {sheet.title: _lines(sheet, filled[sheet.title]) for sheet in book}
    visible = [name for name in sheets if sheets[name] and book[name].sheet_state == "visible"]
    headers = {
        name: header
        for name, lines in sheets.items()
        if (header := find_header(lines[:HEADER_SEARCH_ROWS]))
    }
    readable = [name for name in visible if name in headers]
    if len(readable) > 1:
        raise InputError(
            f"{path}: several sheets hold a table ({', '.join(map(repr, readable))}); "
            "hide all but one, or save each as a file of its own."
        )
    if not readable:
        if headers:
            raise InputError(f"{path}: the sheet {min(headers)!r} is hidden; show it to read it.")
        if visible:
            raise no_header(path, (sheets[name] for name in visible))
        return iter(())
    (chosen,) = readable
    if others := [repr(name) for name in visible if name != chosen]:
        log.warning("%s: read the sheet %r, and not %s.", path, chosen, ", ".join(others))
    return rows_under(headers[chosen], sheets[chosen], f"{path}, sheet {chosen!r}, row")


def _load(path: Path, file: IO[bytes]) -> tuple[Any, dict[str, list[Any]]]:
    """The workbook with its formulas' saved values, and each sheet's filled cells as typed."""
    import openpyxl

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of styles and extensions that it would not save again
        try:
            check_archive_size(path, file)
            book = openpyxl.load_workbook(file, data_only=True, keep_links=False, rich_text=True)
            typed = openpyxl.load_workbook(file, read_only=True, keep_links=False)
            filled = {sheet.title: _filled_cells(sheet) for sheet in typed}
            if _was_never_calculated(file):
                _clear_placeholders(book, filled)
        except InputError:
            raise
        except Exception as error:  # a damaged workbook fails in zip, XML or openpyxl
            raise InputError(
                f"{path}: not a readable workbook ({first_line(error)}); "
                "save it as .xlsx, with no password."
            ) from error
    return book, filled


def _filled_cells(sheet: Any) -> list[Any]:
    """Only a read-only sheet can skip the empty cells, which often go a million rows down."""
    sheet.reset_dimensions()
    return [cell for row in sheet.iter_rows() for cell in row if cell.value is not None]


def _was_never_calculated(file: IO[bytes]) -> bool:
    # Not from openpyxl, which reports this flag as set wherever the file leaves it out.
    with zipfile.ZipFile(file) as archive:
        parts = [name for name in archive.namelist() if name.endswith("workbook.xml")]
        return any(b'fullCalcOnLoad="1"' in archive.read(name) for name in parts)


def _clear_placeholders(book: Any, filled: dict[str, list[Any]]) -> None:
    """A script that cannot calculate, such as XlsxWriter, saves 0 as every formula's value."""
    for sheet in book:
        for typed in filled[sheet.title]:
            cell = sheet.cell(typed.row, typed.column)
            if typed.data_type == "f" and cell.data_type == "n" and cell.value == 0:
                cell.value = None


def _lines(sheet: Any, filled: list[Any]) -> list[Line]:
    """The rows and columns that hold anything."""
    from openpyxl.cell import MergedCell

    rows: dict[int, dict[int, str]] = defaultdict(dict)
    for typed in filled:
        cell = sheet.cell(typed.row, typed.column)
        if not isinstance(cell, MergedCell) and (text := _cell_text(cell)).strip():
            rows[cell.row][cell.column] = text
    # A cell merged downwards, such as a passage, belongs to each row beside it.
    for merged in sheet.merged_cells.ranges:
        if shared := rows.get(merged.min_row, {}).get(merged.min_col):
            for number in range(merged.min_row + 1, merged.max_row + 1):
                if number in rows:
                    rows[number][merged.min_col] = shared
    columns = sorted({column for cells in rows.values() for column in cells})
    return [(n, [rows[n].get(column, "") for column in columns]) for n in sorted(rows)]


def _cell_text(cell: Any) -> str:
    value, number_format = cell.value, cell.number_format

    def unreadable(problem: str) -> str:
        return UnreadableCell(f"cell {cell.coordinate} {problem}")

    if value is None:
        if cell.data_type == "str":  # the formula gave empty text
            return ""
        return unreadable("is a formula with no saved value; open the file in Excel and save it")
    if cell.data_type == "e":
        return unreadable(f"shows the error {value}; if it is not a formula, {_RETYPE}")
    runs = _runs(value, cell.font)
    if any(font.strike and text.strip() for text, font in runs):
        return unreadable("has struck-out text; delete that text, or remove the line through it")
    if isinstance(value, str | list):
        return "".join(_raised_or_lowered(text, font.vertAlign) for text, font in runs)
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, int | float):
        if abs(value) >= 10**_KEPT_DIGITS:
            return unreadable(f"has more digits than a spreadsheet keeps; {_RETYPE}")
        return _number_text(value, number_format) or unreadable(
            f"holds {value}, which its format ({number_format}) shows otherwise; {_RETYPE}"
        )
    is_iso_date = number_format.replace("\\", "").removesuffix(";@").lower() == "yyyy-mm-dd"
    if is_iso_date and isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return unreadable(
        f"is a date or time ({value}), which a spreadsheet also makes of 1/2 or 3:4; {_RETYPE}"
    )


def _runs(value: object, cell_font: Any) -> list[tuple[str, Any]]:
    """Each stretch of a cell's text, with its font. Rich text is a list of such stretches."""
    from openpyxl.utils.escape import unescape

    return [
        (unescape(str(run)).replace("\r\n", "\n"), getattr(run, "font", cell_font))
        for run in (value if isinstance(value, list) else [value])
    ]


def _raised_or_lowered(text: str, alignment: str | None) -> str:
    """In Unicode's small digits and signs where they suffice, and otherwise as in LaTeX."""
    if alignment not in _SCRIPTS or (core := text.strip()) in ("", *_SAME_WHEN_RAISED):
        return text
    mark, small = _SCRIPTS[alignment]
    if set(core) <= set(_SCRIPTED):
        return text.translate(str.maketrans(_SCRIPTED, small))
    return text.replace(core, f"{mark}{{{core}}}")


def _number_text(value: float, number_format: str) -> str | None:
    """None if the format rounds the number, or is not one of fixed decimals."""
    number = Decimal(f"{value:.{_KEPT_DIGITS}g}")
    if number_format.lower() in ("general", "@"):
        return f"{number:f}" if number.adjusted() > -_KEPT_DIGITS else f"{number:E}"
    # A format has a section for each sign, and may hold padding, colours and a locale.
    section = re.sub(r"\[\$([^\]-]*)[^\]]*\]", r'"\1"', number_format.split(";")[0])
    if not (parts := _NUMBER_FORMAT.fullmatch(re.sub(r"[_*].|\[\w+\]", "", section))):
        return None
    before, thousands, digits, decimals, percent, after = parts.groups("")
    number = number * 100 if percent else number
    shown = f"{abs(number):{',' if thousands else ''}.{len(decimals)}f}"
    if Decimal(shown.replace(",", "")) != abs(number):
        return None
    shown = shown.zfill(len(digits) + (len(decimals) + 1 if decimals else 0))
    text = re.sub(r'["\\]', "", before + shown + percent + after).strip()
    return f"-{text}" if number < 0 else text
