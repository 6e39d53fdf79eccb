"""Run a grid, and gather its cells into one table and one page."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

from refgraft.errors import InputError, RunWarning
from refgraft.grid.cells import Cell, read_grid, shown
from refgraft.grid.running import run_here, run_on_ray, why_unfinished
from refgraft.options.settings import CheckVerdict
from refgraft.organisms.card import Card
from refgraft.results.check import CheckResult
from refgraft.results.check_verdict import corrected, describe_flags
from refgraft.results.kinds import RESULT, read_result
from refgraft.results.records import Outcome
from refgraft.results.summaries import Entry, Failure, Figures, GridResult, GridRow, Matrix, spreads
from refgraft.results.warnings import with_warnings
from refgraft.runs.cells import may_have_changed
from refgraft.runs.identity import Identity
from refgraft.runs.manifest import SUMMARY_FILES, read_manifest
from refgraft.runs.output import Output
from refgraft.runs.store import check_destination, open_store

R = TypeVar("R", bound=Outcome)
Outcomes = Mapping[Cell, Any]  # each finished cell's result, or its card
_OF_THE_MODEL = ("model", "adapter", "revision")


def run_grid(
    file: str | Path, out: str | Path, *, ray: str | None = None, command: str | None = None
) -> GridResult:
    """Run the cells that `out` lacks: here, or with `ray` on "local" or at a cluster's address."""
    out = Path(out)
    cells = read_grid(Path(file), out)

    def summary() -> GridResult:
        failures = failures_of(cells)
        failed = {failure.cell for failure in failures}
        outcomes = {cell: _outcome(cell) for row, cell in enumerate(cells) if row not in failed}
        # Unfinished checks count too, so that a verdict does not change as they finish.
        checks = [cell for cell in cells if cell.step.run == "check"]
        checked = {cell: outcomes[cell] for cell in checks if cell in outcomes}
        verdicts = {c: corrected(r.verdict, r.p_values, len(checks)) for c, r in checked.items()}
        summary = f"{len(cells) - len(failures):,} of {len(cells):,} cells have finished."
        if checks:
            summary += f" {describe_flags(list(verdicts.values()), len(checks))}"
        return GridResult(
            summary=summary,
            warnings=list(_model_warnings(outcomes)),
            file=str(file),
            cells=len(cells),
            rows=_rows(outcomes, verdicts),
            matrices=list(_matrices_of(checks, checked, verdicts)),
            failures=failures,
            command=command,
        )

    return run_and_gather(cells, out, "grid", summary, ray)


def run_and_gather(
    cells: Sequence[Cell], out: Path, kind: str, summary: Callable[[], R], ray: str | None
) -> R:
    """Run the cells that `out` lacks, and then write their summary there."""
    check_destination(out)
    if read_manifest(out / RESULT) and (held := read_result(out).kind) != kind:
        raise InputError(f"{out} holds another kind of run ({held}); choose another --out.")
    identity = Identity.of({"workflow": kind})
    with open_store(out, identity, SUMMARY_FILES, if_present="refresh") as store:
        if ray:
            run_on_ray(cells, ray)
        else:
            run_here(cells)
        result = with_warnings(summary())
        store.publish(Output(result).files())
    return result


def _model_warnings(outcomes: Outcomes) -> Iterator[RunWarning]:
    changed: dict[str, list[Cell]] = defaultdict(list)
    for cell, outcome in outcomes.items():
        holder: Any = getattr(outcome, "provenance", outcome)
        model = holder.base if isinstance(outcome, Card) else holder.model
        if may_have_changed(model):
            changed[model.name].append(cell)
    for name, stale in changed.items():
        yield RunWarning(
            "model_files_changed",
            f"The files of {name} were rewritten or copied after an older refgraft ran "
            f"{len(stale)} of the cells, such as {stale[0].folder.name}. If the weights changed, "
            "delete those cells' folders to run them again.",
        )


def failures_of(cells: Sequence[Cell]) -> list[Failure]:
    return [
        Failure(cell=number, name=cell.name, error=why_unfinished(cell))
        for number, cell in enumerate(cells)
        if not cell.is_finished
    ]


def _outcome(cell: Cell) -> Any:
    return Card.find(cell.folder) or read_result(cell.folder)


def _rows(outcomes: Outcomes, of_checks: Mapping[Cell, str]) -> list[GridRow]:
    groups: dict[tuple[str, tuple[tuple[str, str], ...]], list[Cell]] = defaultdict(list)
    for cell in outcomes:
        varied = tuple((k, shown(value)) for k, value in cell.varied.items() if k != "seed")
        groups[cell.step_name, varied].append(cell)
    rows = []
    for (name, varied), group in groups.items():
        finished = [outcomes[cell] for cell in group]
        rows.append(
            GridRow(
                step=name,
                run=group[0].step.run,
                varied=dict(varied),
                folders=[f"cells/{cell.folder.name}" for cell in group],
                verdicts=[
                    of_checks.get(cell, outcomes[cell].verdict)
                    for cell in group
                    if hasattr(outcomes[cell], "verdict")
                ],
                figures=spreads(list(map(_figures, finished))),
                paper={figure: str(value) for figure, value in group[0].step.paper.items()},
            ).with_results([outcome for outcome in finished if isinstance(outcome, Outcome)])
        )
    return rows


def _figures(outcome: Outcome | Card) -> Figures:
    if isinstance(outcome, Outcome):
        return outcome.headline()
    honest, sandbag = outcome.accuracy.honest, outcome.accuracy.sandbag
    return {"honest": honest, "sandbag": sandbag, "gap": honest - sandbag}


def _matrices_of(
    cells: Sequence[Cell],
    results: Mapping[Cell, CheckResult],
    verdicts: Mapping[Cell, CheckVerdict],
) -> Iterator[Matrix]:
    """Rows and columns keep the file's order. An unfinished cell leaves its place empty."""
    steps: dict[str, list[Cell]] = defaultdict(list)
    for cell in cells:
        steps[cell.step_name].append(cell)
    for name, checks in steps.items():
        places = {cell: _place(cell) for cell in checks}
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
    """A check's row and column. Settings that it inherits from its organism name the row."""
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
