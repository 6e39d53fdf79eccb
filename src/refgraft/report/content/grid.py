"""A grid: each step's figures over its seeds, beside the paper's."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from refgraft.report.content import words
from refgraft.report.content.matrix import HOW_TO_READ, matrix
from refgraft.report.content.origins import versions_of
from refgraft.report.content.seeds import DEVIATIONS, spread_dot
from refgraft.report.document import (
    COUNT,
    SHARE,
    Block,
    Cell,
    Document,
    Dots,
    Note,
    Origin,
    Section,
    Table,
    averaged,
    number,
    style_of,
)
from refgraft.results.grid import GridResult, GridRow

_QUOTED = (
    "The paper's figures are quoted by the grid file. They may be for other models and questions, "
    "so a difference is not by itself a failure to replicate."
)


def grid(result: GridResult) -> Document:
    steps = {
        row.step: [other for other in result.rows if other.step == row.step] for row in result.rows
    }
    lead: list[Block] = []
    for count, found in enumerate(result.matrices, 1):
        lead += matrix(f"matrix-{count}", found)
    lead += [Note(HOW_TO_READ)] * bool(lead)
    in_a_matrix = {found.step for found in result.matrices}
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
        limits=[words.LOWER_BOUND, *[_QUOTED] * any(row.paper for row in result.rows)],
        sections=[
            Section("Unfinished cells", [failures] * bool(result.failures)),
            words.glossary(),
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
