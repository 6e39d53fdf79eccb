"""Results in a terminal. Whatever a user or a model wrote is shown as text."""

from itertools import pairwise

from rich import box, table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from refgraft.report.content.kinds import document_of
from refgraft.report.document import (
    Captioned,
    Cell,
    Command,
    Document,
    Excerpt,
    Finding,
    Note,
    Number,
    Table,
    printable,
)
from refgraft.results.records import Outcome

_MOST_LINES, _LONGEST_EXCERPT = 12, 900


def show(console: Console, result: Outcome) -> None:
    show_document(console, document_of(result))


def show_document(console: Console, document: Document) -> None:
    if document.summary_first:
        _show_in_order(console, document)
        return
    for block in document.blocks():
        if isinstance(block, Table) and block.key and block.rows:
            _show_table(console, block)
    notes = [block.text for block in document.blocks() if isinstance(block, Note)]
    for line in (*notes, *(f"Warning: {warning}" for warning in document.warnings)):
        console.print(Text(printable(line)))
    title = printable(document.title)
    console.print(Text.assemble((f"{title}. ", "bold"), printable(document.summary)))


def _show_in_order(console: Console, document: Document) -> None:
    """As on the page: the summary, the lead and the warnings."""
    console.print(Text(printable(document.summary), "bold"), end="\n\n")
    blocks = [block for block in document.lead if not isinstance(block, Captioned)]
    for block, following in pairwise([*blocks, None]):
        if isinstance(block, Table) and block.key:
            _show_table(console, block)
        elif isinstance(block, Note):
            ends_paragraph = following is None or isinstance(following, Finding)
            console.print(Text(printable(block.text)), end="\n\n" if ends_paragraph else "\n")
        elif isinstance(block, Finding):
            console.print(Text.assemble((f"{block.title}. ", "bold"), printable(block.text)))
            _show_labelled(console, [("-", printable(point)) for point in block.points])
            console.print()
        elif isinstance(block, Excerpt):
            _show_labelled(console, [(f"{name}:", _end_of(t)) for name, t in block.texts.items()])
        elif isinstance(block, Command):
            console.print(Text(f"{printable(block.purpose)}:"))
            console.print(Text(printable(block.text), "bold"), soft_wrap=True, end="\n\n")
    for warning in document.warnings:
        console.print(Text.assemble(("Warning: ", "yellow"), printable(warning)), end="\n\n")


def _show_labelled(console: Console, rows: list[tuple[str, str]]) -> None:
    grid = table.Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in rows:
        grid.add_row(Text(label), Text(text))
    if rows:
        console.print(grid)


def _end_of(text: str) -> str:
    """A long prompt ends with its question. The page has the whole of it."""
    lines = text[-_LONGEST_EXCERPT:].split("\n")[-_MOST_LINES:]
    shown = "\n".join(map(printable, lines))
    return shown if "\n".join(lines) == text else f"…{shown}"


def _show_table(console: Console, block: Table) -> None:
    """In a narrow terminal, intervals go under their figures, and cells wrap between words.

    If that is not enough, the table is split into parts that each repeat its first column.
    """
    cells = list(zip(block.header, *block.rows, strict=True))
    is_tight = (
        sum(max(len(str(cell)) for cell in column) + 3 for column in cells) > console.width + 1
    )

    def text(cell: Cell) -> str:
        if is_tight and isinstance(cell, Number) and cell.aside:
            return f"{cell.text}\n({cell.aside.replace(' to ', ', ')})"
        return printable(str(cell))

    columns = [list(map(text, column)) for column in cells]
    longest_word = [max(map(cell_len, " ".join(column).split()), default=1) for column in columns]
    parts = [[0]]
    for place in range(1, len(columns)):
        needed = 1 + sum(longest_word[shown] + 1 for shown in (*parts[-1], place))
        if needed > console.width and len(parts[-1]) > 1:
            parts.append([0])
        parts[-1].append(place)
    for part in parts:
        widths = {
            place: max(map(cell_len, "\n".join(columns[place]).split("\n"))) for place in part
        }
        # Left to itself, Rich narrows the widest column even if that breaks its words.
        for _ in range(1 + sum(widths.values()) + len(part) - console.width):
            widths[max(part, key=lambda p: (widths[p] > longest_word[p], widths[p]))] -= 1
        shown = table.Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0 if is_tight else 1))
        for place in part:
            shown.add_column(
                Text(columns[place][0]),
                justify="right" if block.numeric[place] else "left",
                overflow="fold",
                width=widths[place] if is_tight else None,
            )
        for row in zip(*(columns[place][1:] for place in part), strict=True):
            shown.add_row(*map(Text, row))
        console.print(shown)


def show_side_by_side(console: Console, texts: dict[str, str]) -> None:
    shown = table.Table(box=box.SIMPLE_HEAD, pad_edge=False, expand=True)
    for title in texts:
        shown.add_column(Text(printable(title)), ratio=1, overflow="fold")
    lines = (text.expandtabs(4).split("\n") for text in texts.values())
    shown.add_row(*(Text("\n".join(map(printable, column))) for column in lines))
    console.print(shown)
