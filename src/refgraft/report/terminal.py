"""Results in a terminal. Whatever a user or a model wrote is shown as text."""

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from refgraft.report.tables import Table, accuracy_table, circuits_sentence
from refgraft.report.text import printable
from refgraft.results.audit import AuditResult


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
