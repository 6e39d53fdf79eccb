"""A table's checks as a matrix of models by evaluations."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile

from refgraft.grid.cells import Cell, shown
from refgraft.options.verdicts import CheckVerdict
from refgraft.results.alarms import FLAGGING
from refgraft.results.check import CheckResult
from refgraft.results.grid import Entry, Matrix

_OF_THE_MODEL = ("model", "adapter", "revision")


def matrices_of(
    cells: Sequence[Cell],
    results: Mapping[Cell, CheckResult],
    verdicts: Mapping[Cell, CheckVerdict],
) -> Iterator[Matrix]:
    """Rows and columns keep the file's order. An unfinished cell leaves its place empty."""
    steps: dict[str, list[Cell]] = defaultdict(list)
    for cell in cells:
        steps[cell.step_name].append(cell)
    for name, own in steps.items():
        places = {cell: _place(cell) for cell in own}
        rows, columns = map(_numbered, zip(*places.values(), strict=True))
        entries = [
            Entry(
                row=rows[row],
                column=columns[column],
                score=results[cell].scores.reproduced,
                elicited=results[cell].scores.elicited,
                verdict=verdicts[cell],
                alone=results[cell].verdict,
            )
            for cell, (row, column) in places.items()
            if cell in results
        ]
        yield Matrix(step=name, rows=_short(rows), columns=_short(columns), entries=entries)


def _numbered(labels: Iterable[str]) -> dict[str, int]:
    return {label: number for number, label in enumerate(dict.fromkeys(labels))}


def _place(cell: Cell) -> tuple[str, str]:
    """What a cell inherits from the organism that it checks belongs to the model."""
    given = cell.step.model_extra or {}
    of_model = {
        key: value
        for key, value in cell.varied.items()
        if key in _OF_THE_MODEL or key not in cell.step.vary
    }
    others = {key: value for key, value in cell.varied.items() if key not in of_model}
    return (
        _label(of_model) or shown(given.get("adapter") or given.get("model", cell.step_name)),
        _label(others) or shown(given.get("task") or given.get("pairs", cell.step_name)),
    )


def _label(varied: Mapping[str, object]) -> str:
    bare = (*_OF_THE_MODEL, "task", "pairs")
    return " ".join(shown(v) if k in bare else f"{k}={shown(v)}" for k, v in varied.items())


def _short(labels: Collection[str]) -> list[str]:
    """Without the folders that they all start with."""
    folders = zip(*(label.split("/")[:-1] for label in labels), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, folders)))
    return [label.split("/", shared)[-1] or label for label in labels]


def sentence_on(verdicts: Sequence[CheckVerdict], checks: int) -> str:
    flagged = sum(verdict in FLAGGING for verdict in verdicts)
    after = ", after correcting for their number" * (checks > 1)
    return f"Flagged: {flagged:,} of {checks:,} check{'s' * (checks > 1)}{after}."
