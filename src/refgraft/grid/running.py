"""Run a grid's missing cells. A failed cell costs only the cells that need it."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from refgraft.errors import InputError, RefgraftError, described
from refgraft.grid.cells import Cell
from refgraft.options.loading import Loading
from refgraft.runs.cells import failure_of, record_failure
from refgraft.workflows.running import run

if TYPE_CHECKING:
    from refgraft.engine.loading import Loader

log = logging.getLogger(__name__)


def why_unfinished(cell: Cell) -> str:
    return failure_of(cell.folder) or "Not run."


def cells_to_run(cells: Sequence[Cell]) -> list[Cell]:
    """Those that are unfinished, and those whose inputs may change because they need one."""
    chosen: dict[Cell, None] = {}
    for cell in cells:
        if not cell.is_finished or any(needed in chosen for needed in cell.needs):
            chosen[cell] = None
    return list(chosen)


def run_cell(cell: Cell, load: "Loader") -> None:
    if cell.is_finished:
        return
    log.info("Cell: %s", cell.name)
    record_failure(cell.folder, None)
    try:
        for needed in cell.needs:
            if not needed.is_finished:
                raise RefgraftError(f"It needs {needed.name}, which has not finished.")
        # The folder's name holds the settings, so whatever is there is this cell's own.
        run(cell.request, cell.folder, if_present="claim", load=load)
    except Exception as error:  # whatever one cell does, the others are still wanted
        note_failure(cell, error)


def note_failure(cell: Cell, error: BaseException) -> None:
    record_failure(cell.folder, described(error))
    warn_of_failure(cell, described(error))
    log.debug("Its traceback:", exc_info=error)


def warn_of_failure(cell: Cell, reason: str) -> None:
    log.warning("%s failed: %s", cell.name, reason)


def run_here(cells: Sequence[Cell]) -> None:
    """One after another, staying with a model for as long as a cell that uses it is ready."""
    waiting = dict.fromkeys(cells_to_run(cells))
    if not waiting:
        return

    from refgraft.engine.loading import Loader

    load, weights = Loader(), None
    while waiting:
        ready = [cell for cell in waiting if not any(needed in waiting for needed in cell.needs)]
        cell = next((cell for cell in ready if weights_of(cell) == weights), ready[0])
        run_cell(cell, load)
        weights = weights_of(cell)
        del waiting[cell]


def run_one(jobs: Sequence[Sequence[Cell]], number: int) -> Sequence[Cell]:
    if not 0 <= number < len(jobs):
        raise InputError(f"--cell must be from 0 to {len(jobs) - 1}, not {number}.")
    run_here(job := jobs[number])
    for cell in job:
        if not cell.is_finished:
            which = f" at {cell.name}" * (len(job) > 1)
            raise RefgraftError(f"Cell {number} failed{which}: {why_unfinished(cell)}")
    return job


def by_model(cells: Sequence[Cell]) -> list[list[Cell]]:
    """Jobs that each load one model: its checks together, and any other cell alone."""
    jobs: dict[object, list[Cell]] = defaultdict(list)
    for cell in cells:
        shared = (weights_of(cell), cell.stage, cell.step.cpus, cell.step.gpus)
        # A check that names no model takes one from its log.
        jobs[shared if cell.step.run == "check" and cell.request.model else cell].append(cell)
    return list(jobs.values())


def weights_of(cell: Cell) -> tuple[object, ...]:
    return *cell.request.model_folders, cell.request[Loading]
