"""Rows from CSV and TSV text, as spreadsheets save it."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from refgraft.data.readers.limits import MAX_FILE_BYTES
from refgraft.data.readers.rows import Row, column_key
from refgraft.errors import InputError

DELIMITERS = ",\t;|"
HEADER_SEARCH_ROWS = 30
HEADER_SEARCH_CHARACTERS = 2**22

# What a spreadsheet saves in place of a formula that failed, or of `1/2`, which it took for a date.
_SPOILT_CELL = re.compile(
    r"#(NAME\?|DIV/0!|VALUE!|REF!|NUM!|N/A)"
    r"|\d\d?-(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
)

Line = tuple[int, list[str]]  # the number of the line that a row starts on, and its cells

# From a table's first rows: the line that its data comes after, and its column names.
HeaderFinder = Callable[[list[Line]], Line | None]

log = logging.getLogger(__name__)


def read_table(
    path: Path, text: Iterator[str], find_header: HeaderFinder, *, trim: bool
) -> Iterator[Row]:
    """The delimiter is the one that reveals a header soonest.

    Spaces after delimiters are dropped with `trim`, or where the header has them too.
    """
    start: list[str] = []
    length = 0
    while length < HEADER_SEARCH_CHARACTERS and (line := next(text, "")):
        start.append(line)
        length += len(line)
    if all(map(str.isspace, start)):
        return iter(())
    heads = {delimiter: _head(path, start, delimiter) for delimiter in DELIMITERS}
    headers = {mark: header for mark, head in heads.items() if (header := find_header(head))}
    if not headers:
        raise no_header(path, heads.values())
    delimiter = min(headers, key=lambda mark: headers[mark][0])
    header = headers[delimiter]
    trim = trim or f"{delimiter} " in start[header[0] - 1]
    return rows_under(header, _lines(path, chain(start, text), delimiter, trim), f"{path}, line")


def no_header(path: Path, heads: Iterable[list[Line]]) -> InputError:
    first_rows = (cells for head in heads for _, cells in head[:3])
    shown = ", ".join(repr(cell[:30]) for cell in max(first_rows, key=len, default=[])[:12])
    return InputError(
        f"{path}: found no header among [{shown}]; it needs a `question` column "
        "(or --columns question=COLUMN); finished prompts need `prompt` or `sandbag`."
    )


def rows_under(header: Line, lines: Iterable[Line], place: str) -> Iterator[Row]:
    """`place` is what a row's number follows in a message, such as "quiz.csv, line"."""
    header_line, names = header
    keys = [column_key(name) for name in names]
    named = [index for index, name in enumerate(names) if name.strip()]
    width = named[-1] + 1
    # One before the first named column is a data frame's index.
    unnamed = [index for index in range(named[0], width) if index not in named]
    if repeated := [key for key, count in Counter(keys).items() if key and count > 1]:
        raise InputError(f"{place} {header_line}: two columns are named {repeated[0]!r}.")
    for number, cells in lines:
        if number <= header_line or cells == names:
            continue
        # Cells that have slid sideways would be read as another column's.
        if len(cells) < width or "".join(cells[width:]).strip():
            raise InputError(
                f"{place} {number}: the header has {width} cells and this row {len(cells)}; fill "
                "in or remove the row, name every column, and quote any cell that holds the "
                "separator."
            )
        if unnamed and any(cells[index].strip() for index in unnamed):
            log.warning("%s %d: a column has no name, and is left out.", place, number)
            unnamed = []
        by_key = dict(zip(keys, cells, strict=False))
        by_key.pop("", None)
        yield Row(f"{place} {number}", by_key)


def warn_of_spoilt_cells(rows: Iterable[Row], columns: Collection[str]) -> None:
    """Only a warning, since a question about spreadsheets or dates may mean such a text."""
    for row in rows:
        for cell in map(row.cells.get, columns):
            if isinstance(cell, str) and _SPOILT_CELL.fullmatch(cell):
                log.warning("%s: %r may be what a spreadsheet made of the text.", row.where, cell)
                return


def _head(path: Path, text: list[str], delimiter: str) -> list[Line]:
    head: list[Line] = []
    with suppress(InputError):  # quotes look misplaced under any delimiter but the right one
        head.extend(islice(_lines(path, text, delimiter, trim=True), HEADER_SEARCH_ROWS))
    return head


def _lines(path: Path, text: Iterable[str], delimiter: str, trim: bool) -> Iterator[Line]:
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=trim, strict=True)
    start = 1
    try:
        while (cells := _next_row(reader)) is not None:
            if "".join(cells).strip():
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {start}: a quotation mark is unclosed or misplaced; "
            'quote the whole cell and double the marks inside it ("").'
        ) from error


def _next_row(reader: Iterator[list[str]]) -> list[str] | None:
    """A long cell should meet our limit, not `csv`'s. That one is shared by the whole process."""
    usual_limit = csv.field_size_limit(MAX_FILE_BYTES - 1)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(usual_limit)
