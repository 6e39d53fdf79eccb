"""A folder's checks: a row for each log, and every log that was not checked."""

from urllib.parse import quote

from refgraft.report.content.check_record import share
from refgraft.report.content.common import LOWER_BOUND, versions_of
from refgraft.report.document import Block, Cell, Document, Link, Note, Origin, Table, number
from refgraft.results.index import IndexResult, IndexRow
from refgraft.results.records import counted

_ON_CORRECTION = (
    "A flag that does not survive the correction for the number of logs is inconclusive here. "
    "Each log's own report is uncorrected."
)


def index(result: IndexResult) -> Document:
    has_models = len({row.model for row in result.rows}) > 1
    header = ("Evaluation", *["Model"] * has_models, "Reported", "At least", "Verdict")
    rows = [_row(row, has_models) for row in result.rows]
    lead: list[Block] = [Table(name="checks", header=header, rows=rows, key=True)]
    if any(row.verdict != row.alone for row in result.rows):
        lead.append(Note(_ON_CORRECTION))
    if unchecked := [(log.log, log.kind, log.reason) for log in result.unchecked]:
        titles = ("Not checked", "It was", "Because")
        lead.append(Table(name="unchecked", header=titles, rows=unchecked, key=True))
    facts = {row.folder: row.log for row in result.rows}
    return Document(
        title="Checks",
        subject=f"A folder of {counted(len(result.rows) + len(result.unchecked), 'log')}",
        summary=result.summary,
        summary_first=True,
        lead=lead,
        limits=[LOWER_BOUND],
        origins=[Origin(result.command, facts | {"Versions": versions_of(result.versions)})],
    )


def _row(row: IndexRow, has_models: bool) -> list[Cell]:
    verdict = row.verdict if row.verdict == row.alone else f"{row.verdict} ({row.alone} alone)"
    at_least = number(int(100 * row.at_least) / 100, ".0%")
    link = Link(row.name, f"./{quote(row.folder)}/report.html")
    return [link, *[row.model] * has_models, share(row.reported), at_least, verdict]
