"""The document of a result that has no content of its own: its summary and headline figures."""

from refgraft.report.content import words
from refgraft.report.content.origins import origin_of, subject_of
from refgraft.report.content.studies import study
from refgraft.report.document import Document, Number, Table, number, style_of
from refgraft.results.records import Outcome
from refgraft.results.studies import StudyResult

_LIMIT = "Its headline figures have no intervals here; result.json has all that was measured."


def default(result: Outcome) -> Document:
    title, rows = result.kind.capitalize(), list(headline_cells(result).items())
    table = Table(name="figures", header=("Figure", "Value"), rows=rows, key=True)
    if isinstance(result, StudyResult):
        return study(result, title, [table], _LIMIT)
    provenance = getattr(result, "provenance", None)
    return Document(
        title=title,
        subject=f"A run on {subject_of(provenance.model)}" if provenance else "A refgraft run",
        summary=result.summary,
        lead=[table],
        limits=[words.LOWER_BOUND, _LIMIT],
        origins=[origin_of(provenance)] if provenance else [],
    )


def headline_cells(result: Outcome) -> dict[str, Number]:
    formats = result.headline_formats()
    return {
        name: number(value, style_of(formats[name])) for name, value in result.headline().items()
    }
