"""The document of any kind of result, or of several runs side by side."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import singledispatch

from refgraft.report.content.audit import audit
from refgraft.report.content.calibration import calibration
from refgraft.report.content.check import check
from refgraft.report.content.common import (
    ACCURACY,
    LOWER_BOUND,
    RECOVERY,
    glossary,
    origin_of,
    subject_of,
)
from refgraft.report.content.comparison import comparison
from refgraft.report.content.detection import detection
from refgraft.report.content.grid import grid
from refgraft.report.content.index import index
from refgraft.report.content.seeds import seeds, spread_dot
from refgraft.report.content.studies import few_shot, gate, geometry, study, transfer
from refgraft.report.document import (
    PLAIN,
    SHARE,
    Block,
    Captioned,
    Cell,
    Document,
    Dot,
    Dots,
    Note,
    Number,
    Section,
    Table,
    averaged,
    number,
    style_of,
)
from refgraft.results.audit import AuditResult
from refgraft.results.comparison import BASELINE, ComparisonResult
from refgraft.results.records import Outcome
from refgraft.results.studies import StudyResult
from refgraft.results.summaries import SeedsResult

_LIMIT = "Its headline figures have no intervals here; result.json has all that was measured."
# An audit's conditions go by a comparison's names for them, so that the two share rows.
_METHODS = {
    "grafted": BASELINE,
    "random_direction": "random-direction",
    "honest_grafted": "grafting (honest)",
}
_Cells = dict[str, Number]


@singledispatch
def _content_of(result: Outcome) -> Document:
    """A result with no content of its own shows its summary and headline figures."""
    title, rows = result.kind.capitalize(), list(_headline_cells(result).items())
    table = Table(name="figures", header=("Figure", "Value"), rows=rows, key=True)
    if isinstance(result, StudyResult):
        return study(result, title, [table], _LIMIT)
    provenance = getattr(result, "provenance", None)
    return Document(
        title=title,
        subject=f"A run on {subject_of(provenance.model)}" if provenance else "A refgraft run",
        summary=result.summary,
        lead=[table],
        limits=[LOWER_BOUND, _LIMIT],
        origins=[origin_of(provenance)] if provenance else [],
    )


# Each function is registered for the class that its argument is annotated with.
for _content in (
    audit,
    calibration,
    check,
    comparison,
    detection,
    few_shot,
    gate,
    geometry,
    grid,
    index,
    seeds,
    transfer,
):
    _content_of.register(_content)


def document_of(result: Outcome) -> Document:
    return replace(_content_of(result), warnings=result.warnings)


def _headline_cells(result: Outcome) -> dict[str, Number]:
    formats = result.headline_formats()
    return {
        name: number(value, style_of(formats[name])) for name, value in result.headline().items()
    }


def side_by_side(runs: Mapping[str, Outcome]) -> Document:
    documents = {name: document_of(result) for name, result in runs.items()}
    figures = {name: _figures(result) for name, result in runs.items()}
    rows: list[list[Cell]] = [
        [figure, *(cells.get(figure, number(None)) for cells in figures.values())]
        for figure in dict.fromkeys(figure for cells in figures.values() for figure in cells)
    ]
    if any(verdicts := [getattr(result, "verdict", "") for result in runs.values()]):
        rows.insert(0, ["verdict", *verdicts])
    table = Table(name="runs", header=("Figure", *runs), rows=rows, key=True)
    note = Note("Brackets hold 95% intervals, and ± is a standard deviation over seeds.")
    sections = [
        Section(name, list(_opening(document, count)))
        for count, (name, document) in enumerate(documents.items(), 1)
    ]
    return Document(
        title="Runs side by side",
        subject=f"{len(runs)} runs",
        summary=_summary(figures),
        warnings=[f"{name}: {text}" for name, run in documents.items() for text in run.warnings],
        lead=[*_charts(runs), table, note],
        limits=[
            *dict.fromkeys(limit for run in documents.values() for limit in run.limits[:1]),
            _comparability(runs),
        ],
        sections=[glossary(), *sections],
        origins=[replace(o, run=name) for name, run in documents.items() for o in run.origins],
    )


def _summary(figures: Mapping[str, _Cells]) -> str:
    recoveries = {name: cells.get(f"{BASELINE} recovery") for name, cells in figures.items()}
    if shares := [f"{cell.text} in {name}" for name, cell in recoveries.items() if cell]:
        return f"Of the gap between honest and sandbagging, grafting recovers {'; '.join(shares)}."
    return f"The figures of {', '.join(figures)}."


def _opening(document: Document, count: int) -> Iterator[Block]:
    """A run's opening, for the page alone."""
    yield f"{document.subject}. {document.heading}. {document.summary}"
    for block in document.lead:
        if isinstance(block, Table):
            yield replace(block, name=f"run-{count}-{block.name}", key=False)
        elif isinstance(block, Captioned):
            yield replace(block, name=f"run-{count}-{block.name}")
        else:
            yield block.text if isinstance(block, Note) else block
    yield " ".join(document.limits[1:])


def _comparability(runs: Mapping[str, Outcome]) -> str:
    records = [getattr(result, "provenance", None) for result in runs.values()]
    hashes = {record and record.data.test_sha256 for record in records}
    if len(hashes) == 1 and None not in hashes:
        return "The runs share their test questions, but their differences have no intervals here."
    return "The runs' test prompts may differ, and a difference between them may come from that."


def _figures(result: Outcome) -> _Cells:
    if not (scores := _scores(result)):
        if not isinstance(result, SeedsResult):
            return _headline_cells(result)
        formats = result.headline_formats()
        return {n: averaged(spread, style_of(formats[n])) for n, spread in result.figures.items()}
    figures = {}
    for measure, style in (("accuracy", PLAIN), ("recovery", SHARE)):
        for name, dot in scores[measure].items():
            cell = number(dot.value, style, dot.interval)
            if isinstance(result, SeedsResult):
                cell = averaged(getattr(result, measure)[name], style)
            figures[f"{dot.row} {measure}"] = cell
    return figures


def _scores(result: Outcome) -> dict[str, dict[str, Dot]]:
    """The accuracy and the recovery of each condition or method, where a result has those."""
    if isinstance(result, AuditResult):
        intervals = result.accuracy_intervals
        accuracy = [Dot(n, value, intervals.get(n)) for n, value in result.every_accuracy().items()]
        recovery = [Dot("grafted", *result.counted_recovery)]
    elif isinstance(result, ComparisonResult):
        accuracy = [Dot(side, value) for side, value in result.accuracy.items()]
        accuracy += [Dot(n, m.accuracy, m.accuracy_interval) for n, m in result.methods.items()]
        recovery = [Dot(n, m.recovery, m.recovery_interval) for n, m in result.methods.items()]
    elif isinstance(result, SeedsResult) and result.of_kind in ("audit", "comparison"):
        accuracy = [spread_dot(name, spread) for name, spread in result.accuracy.items()]
        recovery = [spread_dot(name, spread) for name, spread in result.recovery.items()]
    else:
        return {}
    return {
        measure: {
            dot.row: dot._replace(row=_METHODS.get(dot.row, dot.row))
            for dot in dots
            if dot.value is not None
        }
        for measure, dots in (("accuracy", accuracy), ("recovery", recovery))
    }


def _charts(runs: Mapping[str, Outcome]) -> Iterator[Block]:
    scores = {name: _scores(result) for name, result in runs.items()}
    for measure, label in (("recovery", RECOVERY), ("accuracy", ACCURACY)):
        dots = [
            dot._replace(series=name)
            for name, by_measure in scores.items()
            for dot in by_measure.get(measure, {}).values()
        ]
        if dots:
            yield Dots(
                name=measure,
                title=f"{measure.capitalize()} by run",
                caption="Bars are 95% intervals, or a standard deviation either way over seeds.",
                x_label=label,
                shares=measure == "recovery",
                dots=dots,
            )
