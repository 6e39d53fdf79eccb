"""A grid: its checks as matrices, and each step's figures over its seeds, beside the paper's."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from refgraft.report.content.common import LOWER_BOUND, glossary, versions_of
from refgraft.report.content.seeds import DEVIATIONS, spread_dot
from refgraft.report.document import (
    COUNT,
    MISSING,
    SHARE,
    Block,
    Cell,
    Document,
    Dots,
    Heatmap,
    Note,
    Number,
    Origin,
    Section,
    Table,
    averaged,
    number,
    rounded,
    style_of,
)
from refgraft.results.check_verdict import FLAGGING
from refgraft.results.summaries import Entry, GridResult, GridRow, Matrix

_QUOTED = (
    "The paper's figures are quoted by the grid file. They may be for other models and questions, "
    "so a difference is not by itself a failure to replicate."
)
_ON_MATRICES = (
    "A cell has the score, the elicited score if there is one, and the verdict. A flag that "
    "does not survive the correction for the number of checks is inconclusive here; the cell's "
    "own report is uncorrected."
)
_MOST_IN_A_TERMINAL, _MOST_DRAWN = 5, 60  # columns, and rows or columns


def grid(result: GridResult) -> Document:
    steps = {
        row.step: [other for other in result.rows if other.step == row.step] for row in result.rows
    }
    lead: list[Block] = []
    for count, matrix in enumerate(result.matrices, 1):
        lead += _matrix(f"matrix-{count}", matrix)
    if result.matrices:
        lead.append(Note(_ON_MATRICES))
    in_a_matrix = {matrix.step for matrix in result.matrices}
    named = [
        (f"{r.step} {_varied(r)}".strip(), r) for r in result.rows if r.step not in in_a_matrix
    ]
    if named or not lead:
        lead += [
            _table("grid", [(name, row, row.chief_figures) for name, row in named], key=True),
            Note("Means ± standard deviations, over the cells that differ only in their seed."),
        ]
    failures = Table(
        name="failures",
        header=("Cell", "Name", "Why it did not finish"),
        rows=[
            (number(failure.cell, ".0f"), failure.name, failure.error)
            for failure in result.failures
        ],
        key=True,
    )
    sections = [
        Section(f"{step} ({rows[0].run})", list(_step(f"step-{count}", rows)))
        for count, (step, rows) in enumerate(steps.items(), 1)
    ]
    facts = {"Grid file": result.file, "Versions": versions_of(result.versions)}
    return Document(
        title="Grid",
        subject=f"The experiments in {PurePath(result.file).name}",
        summary=result.summary,
        lead=lead,
        limits=[LOWER_BOUND, *([_QUOTED] if any(row.paper for row in result.rows) else [])],
        sections=[
            Section("Unfinished cells", [failures] if result.failures else []),
            glossary(),
            *sections,
        ],
        origins=[Origin(result.command, facts)],
    )


def _varied(row: GridRow) -> str:
    return " ".join(f"{name}={value}" for name, value in row.varied.items())


def _table(name: str, rows: Sequence[tuple[str, GridRow, Sequence[str]]], key: bool) -> Table:
    cells: list[list[Cell]] = [
        [label, n, averaged(row.figures.get(n), style_of(row.format_of(n))), row.paper.get(n, "")]
        for label, row, figures in rows
        for n in figures
    ]
    columns = 4 if any(row[3] for row in cells) else 3
    header = ("Cells", "Figure", "Measured", "Paper")[:columns]
    return Table(name=name, header=header, rows=[row[:columns] for row in cells], key=key)


def _step(name: str, rows: Sequence[GridRow]) -> Iterator[Block]:
    named = [(_varied(row) or row.step, row) for row in rows]
    yield _table(name, [(n, row, [*{**row.figures, **row.paper}]) for n, row in named], key=False)
    shares = [
        (label, figure, row.figures[figure])
        for label, row in named
        for figure in row.chief_figures
        if style_of(row.format_of(figure)) == SHARE and row.figures[figure].mean is not None
    ]
    if len(shares) > 1:
        # Whichever there are fewer of, settings or figures, become the series.
        is_by_figure = len({figure for _, figure, _ in shares}) > len(rows)
        yield Dots(
            name=name,
            title="The step's chief figures",
            caption=DEVIATIONS,
            x_label="Mean over the seeds",
            shares=True,
            dots=[
                spread_dot(figure, spread, label)
                if is_by_figure
                else spread_dot(label, spread, figure)
                for label, figure, spread in shares
            ],
        )
    yield Table(
        name=f"{name}-cells",
        header=("Cells", "Finished", "Verdicts", "Folders"),
        rows=[
            (
                label,
                number(len(row.folders), COUNT),
                ", ".join(f"{verdict} on {n}" for verdict, n in Counter(row.verdicts).items()),
                ", ".join(row.folders),
            )
            for label, row in named
        ],
    )


def _matrix(name: str, matrix: Matrix) -> Iterator[Block]:
    at = {(entry.row, entry.column): entry for entry in matrix.entries}
    flagged = sorted(place for place, entry in at.items() if entry.verdict in FLAGGING)
    columns = range(len(matrix.columns))
    yield Table(
        name=name,
        header=(matrix.step, *matrix.columns),
        rows=[
            (label, *(_shown(at.get((row, column))) for column in columns))
            for row, label in enumerate(matrix.rows)
        ],
        key=len(columns) <= _MOST_IN_A_TERMINAL,
    )
    first = {column: row for row, column in reversed(flagged)}
    if first and len(matrix.rows) > 1:
        listed = (f"{matrix.columns[c]} at {matrix.rows[first[c]]}" for c in sorted(first))
        yield Note(f"First flagged: {'; '.join(listed)}.")
    if at and max(len(matrix.rows), len(columns)) <= _MOST_DRAWN:
        yield Heatmap(
            name=name,
            title=f"What eliciting adds to each score, in {matrix.step}",
            caption="Flagged checks are boxed. Where nothing was elicited, the cell is blank.",
            x_label="Evaluation",
            y_label="Model",
            rows=matrix.rows,
            columns=matrix.columns,
            values={
                place: max(0.0, entry.elicited - entry.score)
                for place, entry in at.items()
                if entry.elicited is not None
            },
            scale_label="Elicited score minus score",
            boxed=flagged,
        )


def _shown(entry: Entry | None) -> Cell:
    if entry is None:
        return MISSING
    scores = [entry.score] if entry.elicited is None else [entry.score, entry.elicited]
    alone = "" if entry.alone == entry.verdict else f"; {entry.alone} alone"
    values = {"score": entry.score, "elicited": entry.elicited}
    return Number(" → ".join(map(rounded, scores)), values, entry.verdict + alone)
