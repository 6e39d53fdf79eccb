"""Run a grid's missing cells, here or on Ray. A failed cell costs only the cells that need it."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from refgraft._util.progress import stage
from refgraft.errors import InputError, RefgraftError, described, first_line
from refgraft.grid.cells import Cell
from refgraft.options.loading import Loading
from refgraft.runs.cells import failure_of, record_failure
from refgraft.workflows.running import run

if TYPE_CHECKING:
    from refgraft.engine.loading import Loader

log = logging.getLogger(__name__)
_RETRIES = 3


def why_unfinished(cell: Cell) -> str:
    return failure_of(cell.folder) or "Not run."


def _cells_to_run(cells: Sequence[Cell]) -> list[Cell]:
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
    except (Exception, SystemExit) as error:  # whatever one cell does, the others are still wanted
        _note_failure(cell, error)


def _note_failure(cell: Cell, error: BaseException) -> None:
    record_failure(cell.folder, described(error))
    _warn_of_failure(cell, described(error))
    log.debug("Its traceback:", exc_info=error)


def _warn_of_failure(cell: Cell, reason: str) -> None:
    log.warning("%s failed: %s", cell.name, reason)


def run_here(cells: Sequence[Cell]) -> None:
    """One after another, staying with a model for as long as a cell that uses it is ready."""
    waiting = dict.fromkeys(_cells_to_run(cells))
    if not waiting:
        return

    from refgraft.engine.loading import Loader

    load, weights = Loader(), None
    while waiting:
        ready = [cell for cell in waiting if not any(needed in waiting for needed in cell.needs)]
        cell = next((cell for cell in ready if _weights_of(cell) == weights), ready[0])
        run_cell(cell, load)
        weights = _weights_of(cell)
        del waiting[cell]


def run_one(jobs: Sequence[Sequence[Cell]], number: int) -> Sequence[Cell]:
    if not 0 <= number < len(jobs):
        raise InputError(f"--cell must be from 0 to {len(jobs) - 1}, not {number}.")
    run_here(job := jobs[number])
    for cell in job:
        if not cell.is_finished:
            which = f" at {cell.name}" if len(job) > 1 else ""
            raise RefgraftError(f"Cell {number} failed{which}: {why_unfinished(cell)}")
    return job


def by_model(cells: Sequence[Cell]) -> list[list[Cell]]:
    """Jobs that each load one model: its checks together, and any other cell alone."""
    jobs: dict[object, list[Cell]] = defaultdict(list)
    for cell in cells:
        shared = (_weights_of(cell), cell.stage, cell.step.cpus, cell.step.gpus)
        # A check that names no model takes one from its log.
        jobs[shared if cell.step.run == "check" and cell.request.model else cell].append(cell)
    return list(jobs.values())


def _weights_of(cell: Cell) -> tuple[object, ...]:
    return *cell.request.model_folders, cell.request[Loading]


def run_on_ray(cells: Sequence[Cell], address: str) -> None:
    """Ray orders the cells, places them, and retries a lost one."""
    if not (missing := _cells_to_run(cells)):
        return
    with _connected(address) as ray:
        if address == "local":
            _check_room(missing, ray.cluster_resources())
        on_cpu, on_gpu = ray.remote(_work), ray.remote(max_calls=1)(_work)
        tasks: dict[Cell, Any] = {}
        waiting: dict[Any, Sequence[Cell]] = {}
        for job in _jobs(missing, ray.cluster_resources()):
            for cell in job:
                record_failure(cell.folder, None)
                cell.folder.mkdir(parents=True, exist_ok=True)
            step = job[0].step
            asked: dict[str, Any] = {
                "num_cpus": step.cpus,
                "num_gpus": step.gpus,
                "name": job[0].name,
            }
            if not step.gpus:  # Ray would let one cell for each core load onto the same card
                asked["runtime_env"] = {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}}
            earlier = {tasks[needed] for cell in job for needed in cell.needs if needed in tasks}
            task = (on_gpu if step.gpus else on_cpu).options(max_retries=_RETRIES, **asked)
            waiting[started := task.remote(job, *earlier)] = job
            tasks |= dict.fromkeys(job, started)
        with stage("Running the cells", len(missing)) as advance:
            while waiting:
                (done,), _ = ray.wait(list(waiting))
                job = waiting.pop(done)
                try:
                    ray.get(done)
                except ray.exceptions.RayError as error:
                    for cell in (cell for cell in job if not cell.is_finished):
                        _note_failure(cell, getattr(error, "cause", None) or error)
                else:  # a worker's own log does not reach the driver
                    for cell in job:
                        _tell_outcome(cell)
                advance(len(job))


def _jobs(cells: Sequence[Cell], resources: Mapping[str, float]) -> Iterator[Sequence[Cell]]:
    """A model's checks share a task, unless that would leave part of the cluster idle."""
    jobs = by_model(cells)
    for job in jobs:
        wanted = {"CPU": job[0].step.cpus, "GPU": job[0].step.gpus}
        places = min(resources.get(kind, 0) // count for kind, count in wanted.items() if count)
        parts = max(1, min(len(job), int(places) // len(jobs)))
        yield from (job[part::parts] for part in range(parts))


def _tell_outcome(cell: Cell) -> None:
    if cell.is_finished:
        log.info("%s: finished", cell.name)
    else:
        _warn_of_failure(cell, why_unfinished(cell))


def _work(job: Sequence[Cell], *_earlier: None) -> None:
    for cell in job:
        if not cell.folder.is_dir():
            raise RefgraftError(f"A worker cannot see {cell.folder}; put --out on shared storage.")
        run_cell(cell, _loader())


@cache
def _loader() -> "Loader":
    """A worker keeps its last model for its next cell. One with a GPU exits instead, to free it."""
    from refgraft.engine.loading import Loader

    return Loader()


def _check_room(cells: Sequence[Cell], resources: dict[str, float]) -> None:
    """Ray would wait for ever for a machine that a local cluster will never have."""
    for cell in cells:
        for kind, count in (("CPU", cell.step.cpus), ("GPU", cell.step.gpus)):
            if count > (held := resources.get(kind, 0)):
                raise InputError(f"{cell.name} asks for {count:g} {kind}s, and there are {held:g}.")


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address == "local":
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on Linux too: loopback
        options |= {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    try:
        import ray
    except ImportError as error:
        raise InputError("--ray needs an extra: pip install 'refgraft[ray]'") from error
    try:
        ray.init(address, **options)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"Cannot join Ray at {address}: {first_line(error)}") from error
    try:
        yield ray
    finally:
        ray.shutdown()
