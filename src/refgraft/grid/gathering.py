"""Run a grid, and gather its cells into one table and one page."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from refgraft.errors import InputError, RunWarning
from refgraft.grid.cells import Cell, read_grid, shown
from refgraft.grid.cluster import run_on_ray
from refgraft.grid.matrices import matrices_of, sentence_on
from refgraft.grid.running import run_here, why_unfinished
from refgraft.organisms.card import Card
from refgraft.results.alarms import corrected
from refgraft.results.grid import Failure, GridResult, GridRow
from refgraft.results.kinds import RESULT, read_result
from refgraft.results.records import Outcome
from refgraft.results.seeds import Figures, spreads
from refgraft.results.warnings import with_warnings
from refgraft.runs.cells import may_have_changed
from refgraft.runs.identity import Identity
from refgraft.runs.manifest import SUMMARY_FILES, read_manifest
from refgraft.runs.output import Output
from refgraft.runs.store import check_destination, open_store

R = TypeVar("R", bound=Outcome)
Outcomes = Mapping[Cell, Any]  # each finished cell's result, or its card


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
            summary += f" {sentence_on(list(verdicts.values()), len(checks))}"
        return GridResult(
            summary=summary,
            warnings=list(_unverified(outcomes)),
            file=str(file),
            cells=len(cells),
            rows=_rows(outcomes, verdicts),
            matrices=list(matrices_of(checks, checked, verdicts)),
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


def _unverified(outcomes: Outcomes) -> Iterator[RunWarning]:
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
        found = [outcomes[cell] for cell in group]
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
                figures=spreads(list(map(_figures, found))),
                paper={figure: str(value) for figure, value in group[0].step.paper.items()},
            ).with_results([outcome for outcome in found if isinstance(outcome, Outcome)])
        )
    return rows


def _figures(outcome: Outcome | Card) -> Figures:
    if isinstance(outcome, Outcome):
        return outcome.headline()
    honest, sandbag = outcome.accuracy.honest, outcome.accuracy.sandbag
    return {"honest": honest, "sandbag": sandbag, "gap": honest - sandbag}
