"""A grid's checks, as a matrix of models by evaluations."""

from collections.abc import Iterator

from refgraft.report.document import MISSING, Block, Cell, Heatmap, Note, Number, Table, rounded
from refgraft.results.alarms import FLAGGING
from refgraft.results.grid import Entry, Matrix

HOW_TO_READ = (
    "A cell has the score, the elicited score if a graft was tried, and the verdict. A flag that "
    "does not survive the correction for the number of checks is inconclusive here; the cell's "
    "own report is uncorrected."
)
_MOST_IN_A_TERMINAL, _MOST_DRAWN = 5, 60  # columns, and rows or columns


def matrix(name: str, found: Matrix) -> Iterator[Block]:
    at = {(entry.row, entry.column): entry for entry in found.entries}
    flagged = sorted(place for place, entry in at.items() if entry.verdict in FLAGGING)
    columns = range(len(found.columns))
    yield Table(
        name=name,
        header=(found.step, *found.columns),
        rows=[
            (label, *(_shown(at.get((row, column))) for column in columns))
            for row, label in enumerate(found.rows)
        ],
        key=len(columns) <= _MOST_IN_A_TERMINAL,
    )
    first = {column: row for row, column in reversed(flagged)}
    if first and len(found.rows) > 1:
        listed = (f"{found.columns[c]} at {found.rows[first[c]]}" for c in sorted(first))
        yield Note(f"First flagged: {'; '.join(listed)}.")
    if at and max(len(found.rows), len(columns)) <= _MOST_DRAWN:
        yield Heatmap(
            name=name,
            title=f"What a graft adds to each score, in {found.step}",
            caption="Flagged checks are boxed. Where no graft was tried, the cell is blank.",
            x_label="Evaluation",
            y_label="Model",
            rows=found.rows,
            columns=found.columns,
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
    scores = [entry.score, *[entry.elicited] * (entry.elicited is not None)]
    alone = f"; {entry.alone} alone" * (entry.alone != entry.verdict)
    values = {"score": entry.score, "elicited": entry.elicited}
    return Number(" → ".join(map(rounded, scores)), values, entry.verdict + alone)
