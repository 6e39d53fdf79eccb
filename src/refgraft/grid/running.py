"""Run a grid's missing cells. A failed cell costs only the cells that need it."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from refgraft.errors import InputError, RefgraftError, described
from refgraft.files import write_atomically
from refgraft.grid.cells import Cell

if TYPE_CHECKING:
    from refgraft.engine.loading import Loader

log = logging.getLogger(__name__)


def failure_file(cell: Cell) -> Path:
    return cell.folder.with_name(f"{cell.folder.name}.failed")


def why_unfinished(cell: Cell) -> str:
    noted = failure_file(cell)
    return noted.read_text("utf-8") if noted.exists() else "Not run."


def run_cell(cell: Cell, load: "Loader") -> None:
    """A failure is written beside the cell's folder, where whoever gathers the grid finds it."""
    if cell.is_finished:
        return
    log.info("Cell: %s", cell.name)
    failure_file(cell).unlink(missing_ok=True)
    try:
        for needed in cell.needs:
            if not needed.is_finished:
                raise RefgraftError(f"It needs {needed.name}, which has not finished.")
        # The folder's name holds the settings, so whatever is there is this cell's own.
        cell.job.run(cell.folder, overwrite=True, load=load)
    except Exception as error:  # whatever one cell does, the others are still wanted
        note_failure(cell, error)


def note_failure(cell: Cell, error: BaseException) -> None:
    write_atomically(failure_file(cell), described(error))
    warn_of_failure(cell, described(error))
    log.debug("Its traceback:", exc_info=error)


def warn_of_failure(cell: Cell, reason: str) -> None:
    log.warning("%s failed: %s", cell.name, reason)


def run_here(cells: Sequence[Cell]) -> None:
    """One after another, staying with a model for as long as a cell that uses it is ready."""
    waiting = dict.fromkeys(cell for cell in cells if not cell.is_finished)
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


def run_one(cells: Sequence[Cell], number: int) -> Cell:
    if not 0 <= number < len(cells):
        raise InputError(f"--cell must be from 0 to {len(cells) - 1}, not {number}.")
    run_here([cell := cells[number]])
    if not cell.is_finished:
        raise RefgraftError(f"Cell {number} failed: {why_unfinished(cell)}")
    return cell


def weights_of(cell: Cell) -> tuple[object, ...]:
    return cell.job.model, getattr(cell.job, "adapters", ()), cell.job.loading
