"""Results in a terminal. Whatever a user or a model wrote is shown as text."""

from itertools import pairwise

from rich import box, table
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
from refgraft.results.kinds import Result

_MOST_LINES, _LONGEST_EXCERPT = 12, 900


def show(console: Console, result: Result) -> None:
    show_document(console, document_of(result))


def show_document(console: Console, document: Document) -> None:
    if document.summary_first:
        _show_in_order(console, document)
        return
    for block in document.blocks():
        if isinstance(block, Table) and block.key and block.rows:
            console.print(_table(block, console.width))
    notes = [block.text for block in document.blocks() if isinstance(block, Note)]
    for line in (*notes, *(f"Warning: {warning}" for warning in document.warnings)):
        console.print(Text(printable(line)))
    title = printable(document.title)
    console.print(Text.assemble((f"{title}. ", "bold"), printable(document.summary)))


def _show_in_order(console: Console, document: Document) -> None:
    """As on the page: the summary, the warnings and the lead."""
    console.print(Text(printable(document.summary), "bold"), end="\n\n")
    for warning in document.warnings:
        console.print(Text.assemble(("Warning: ", "yellow"), printable(warning)), end="\n\n")
    blocks = [block for block in document.lead if not isinstance(block, Captioned)]
    for block, following in pairwise([*blocks, None]):
        if isinstance(block, Table) and block.key:
            console.print(_table(block, console.width))
        elif isinstance(block, Note):
            ends_paragraph = following is None or isinstance(following, Finding)
            console.print(Text(printable(block.text) + "\n" * ends_paragraph))
        elif isinstance(block, Finding):
            console.print(Text.assemble((f"{block.title}. ", "bold"), printable(block.text)))
            _show_labelled(console, [("-", printable(point)) for point in block.points])
            console.print()
        elif isinstance(block, Excerpt):
            _show_labelled(console, [(f"{name}:", _end_of(t)) for name, t in block.texts.items()])
        elif isinstance(block, Command):
            console.print(Text(f"{printable(block.purpose)}:"))
            console.print(Text(printable(block.text), "bold"), soft_wrap=True, end="\n\n")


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
    return "…" * ("\n".join(lines) != text) + "\n".join(map(printable, lines))


def _table(block: Table, width: int) -> table.Table:
    """Where room is short, an interval goes under its figure, and the columns close up."""
    columns = zip(block.header, *block.rows, strict=True)
    is_tight = sum(max(len(str(cell)) for cell in column) + 3 for column in columns) > width + 1

    def text(cell: Cell) -> Text:
        if is_tight and isinstance(cell, Number) and cell.aside:
            return Text(f"{cell.text}\n({cell.aside.replace(' to ', ', ')})")
        return Text(printable(str(cell)))

    shown = table.Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0 if is_tight else 1))
    for title, numeric in zip(block.header, block.numeric, strict=True):
        shown.add_column(text(title), justify="right" if numeric else "left", overflow="fold")
    for row in block.rows:
        shown.add_row(*map(text, row))
    return shown


def show_side_by_side(console: Console, texts: dict[str, str]) -> None:
    shown = table.Table(box=box.SIMPLE_HEAD, pad_edge=False, expand=True)
    for title in texts:
        shown.add_column(Text(printable(title)), ratio=1, overflow="fold")
    lines = (text.expandtabs(4).split("\n") for text in texts.values())
    shown.add_row(*(Text("\n".join(map(printable, column))) for column in lines))
    console.print(shown)
