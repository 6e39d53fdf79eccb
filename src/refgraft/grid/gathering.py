"""Run a grid, and gather its cells into one table and one page."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from refgraft.errors import InputError
from refgraft.files import write_atomically
from refgraft.grid.cells import Cell, read_grid, shown
from refgraft.grid.cluster import run_on_ray
from refgraft.grid.running import run_here, why_unfinished
from refgraft.organisms.card import Card
from refgraft.results.calibration import CalibrationResult
from refgraft.results.folder import RESULT, check_destination
from refgraft.results.grid import Failure, GridResult, GridRow
from refgraft.results.kinds import read_result
from refgraft.results.seeds import Figures, spreads


def run_grid(
    file: str | Path, out: str | Path, *, ray: str | None = None, command: str | None = None
) -> GridResult:
    """Run the cells that `out` lacks: here, or with `ray` on "local" or at a cluster's address."""
    out = Path(out)
    cells = read_grid(Path(file), out)
    run_missing(cells, out, "grid", ray)
    failures = failures_of(cells)
    result = GridResult(
        summary=f"{len(cells) - len(failures):,} of {len(cells):,} cells have finished.",
        file=str(file),
        cells=len(cells),
        rows=_rows(cells),
        failures=failures,
        command=command,
    )
    write_summary(result, out)
    return result


def run_missing(cells: Sequence[Cell], out: Path, kind: str, ray: str | None) -> None:
    check_destination(out, overwrite=True)
    if (out / RESULT).exists() and (held := read_result(out).kind) != kind:
        raise InputError(f"{out} holds another kind of run ({held}); choose another --out.")
    if ray:
        run_on_ray(cells, ray)
    else:
        run_here(cells)


def write_summary(result: GridResult | CalibrationResult, out: Path) -> None:
    from refgraft.report.html import page_of

    write_atomically(out / "report.html", page_of(result))
    write_atomically(out / RESULT, result.model_dump_json(indent=2))


def failures_of(cells: Sequence[Cell]) -> list[Failure]:
    return [
        Failure(cell=number, name=cell.name, error=why_unfinished(cell))
        for number, cell in enumerate(cells)
        if not cell.is_finished
    ]


def _rows(cells: Sequence[Cell]) -> list[GridRow]:
    groups: dict[tuple[str, tuple[tuple[str, str], ...]], list[Cell]] = defaultdict(list)
    for cell in cells:
        if cell.is_finished:
            varied = tuple((k, shown(value)) for k, value in cell.varied.items() if k != "seed")
            groups[cell.step_name, varied].append(cell)
    rows = []
    for (name, varied), group in groups.items():
        figures, verdicts = zip(*map(_outcome, group), strict=True)
        rows.append(
            GridRow(
                step=name,
                run=group[0].step.run,
                varied=dict(varied),
                folders=[f"cells/{cell.folder.name}" for cell in group],
                verdicts=list(filter(None, verdicts)),
                figures=spreads(figures),
                paper={figure: str(value) for figure, value in group[0].step.paper.items()},
            )
        )
    return rows


def _outcome(cell: Cell) -> tuple[Figures, str | None]:
    if card := Card.find(cell.folder):
        honest, sandbag = card.accuracy.honest, card.accuracy.sandbag
        return {"honest": honest, "sandbag": sandbag, "gap": honest - sandbag}, None
    result = read_result(cell.folder)
    return result.headline(), getattr(result, "verdict", None)
