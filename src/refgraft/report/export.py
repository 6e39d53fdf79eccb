"""A report's figures and tables as files of their own."""

import csv
import re
from collections.abc import Iterator
from io import StringIO

from refgraft.report.document import Captioned, Cell, Document, Number, Table, printable
from refgraft.report.drawing import picture
from refgraft.report.questions import Questions

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@]")
# The last three would make a link or an emoji of plain words.
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$#^{}]|:(?=\S)|@|(?<=www)\.", re.IGNORECASE)


def files_of(document: Document, questions: Questions | None) -> Iterator[tuple[str, bytes | str]]:
    for block in (*document.blocks(), *([questions.table()] if questions else [])):
        if isinstance(block, Table) and block.rows:
            yield f"{block.name}.csv", as_csv(block)
            yield f"{block.name}.md", as_markdown(block)
        elif isinstance(block, Captioned):
            yield f"{block.name}.svg", picture(block, "svg")
            yield f"{block.name}.png", picture(block, "png")


def as_csv(table: Table) -> str:
    """Numbers are unrounded, and an interval's ends get columns of their own."""
    columns = []
    for place in range(len(table.header)):
        numbers = (cell for row in table.rows if isinstance(cell := row[place], Number))
        parts = dict.fromkeys(part for cell in numbers for part in cell.values)
        columns += [(place, part) for part in parts or [""]]
    written = StringIO()
    writer = csv.writer(written)
    writer.writerow(_field(f"{table.header[place]} {part}".rstrip()) for place, part in columns)
    writer.writerows([_field(row[place], part) for place, part in columns] for row in table.rows)
    return written.getvalue()


def _field(cell: Cell, part: str = "") -> str | float | None:
    if isinstance(cell, Number):
        return cell.values.get(part)
    if part:
        return None
    return f"'{cell}" if _FORMULA.match(cell) else cell  # or a spreadsheet would run it


def as_markdown(table: Table) -> str:
    rule = ["---:" if numeric else "---" for numeric in table.numeric]
    header, *rows = ([_escaped(str(cell)) for cell in row] for row in (table.header, *table.rows))
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def _escaped(text: str) -> str:
    return "<br>".join(_MARKUP.sub(r"\\\g<0>", printable(line)) for line in text.splitlines())
