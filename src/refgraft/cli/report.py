"""`refgraft report`."""

from pathlib import Path

from rich.console import Console

from refgraft.cli.console import say


def report(
    *runs: Path, out: Path | None = None, export: Path | None = None, redact: bool = False
) -> None:
    """Build a run's report again, or set several runs side by side. It loads no model.

    Args:
        runs: One run folder, or several.
        out: An .html file, or a folder for report.html. Without it, the one run's own report is
            replaced.
        export: Also save the figures as SVG and PNG, and the tables as CSV and Markdown, here.
        redact: Keep the text of every question and reply out of the page and the export.
    """
    from refgraft.report.terminal import show_document
    from refgraft.runs.reports import rebuild

    document, page = rebuild(runs, out, export, redact)
    show_document(Console(), document)
    say(f"The report is {page}." + (f" Its figures and tables are in {export}." if export else ""))
    if redact:
        say("Only what was just written is redacted; the run's samples.jsonl is as it was.")
