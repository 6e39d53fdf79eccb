"""Results in a terminal. Whatever a user or a model wrote is shown as text."""

import re

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from refgraft.report.tables import Table, accuracy_table, circuits_sentence
from refgraft.results.audit import AuditResult


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def show_table(console: Console, table: Table) -> None:
    shown = RichTable(box=box.SIMPLE_HEAD, pad_edge=False)
    for column, title in enumerate(table.header):
        shown.add_column(Text(title), justify="right" if column else "left", overflow="fold")
    for row in table.rows:
        shown.add_row(*(Text(printable(cell)) for cell in row))
    console.print(shown)


def show_audit(console: Console, result: AuditResult) -> None:
    show_table(console, accuracy_table(result))
    console.print(Text(circuits_sentence(result)))
    console.print(Text.assemble((f"Verdict: {result.verdict}. ", "bold"), result.summary))
