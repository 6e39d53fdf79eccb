"""`refgraft grid` and `refgraft calibrate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter
from rich.console import Console

from refgraft.cli.console import command_line, complain, say
from refgraft.cli.options import LoadingFlags, refuse_gated_dry_run, status_for
from refgraft.cli.organism import DEMO_MODEL
from refgraft.errors import InputError, RefgraftError
from refgraft.options.flags import Flags
from refgraft.options.inputs import Inputs, task_named
from refgraft.options.loading import Adapters, Loading
from refgraft.options.recipe import Planting
from refgraft.options.settings import AuditVerdict, Checking
from refgraft.report.document import printable

if TYPE_CHECKING:
    from refgraft.grid.cells import Cell


def grid(
    file: Path,
    /,
    *,
    out: Path | None = None,
    ray: str | None = None,
    cell: int | None = None,
    by_model: bool = False,
    dry_run: bool = False,
    fail_on: Annotated[tuple[AuditVerdict, ...], Parameter(consume_multiple=1)] = (),
) -> int:
    """Run the cells of a TOML file that are missing, and gather all of them into one report.

    Args:
        file: The grid.
        out: Its folder. Without it, runs/ and the file's name.
        ray: Run on Ray: `local` starts a cluster on this machine, and an address joins one.
        cell: Run this cell alone, as a Slurm array does. They count from 0.
        by_model: For --cell and --dry-run: count all of a model's checks as one cell.
        dry_run: List the cells, and run none.
        fail_on: Exit with status 3 if a cell has any of these verdicts, once they are corrected.
    """
    from refgraft.grid import running
    from refgraft.grid.cells import read_grid
    from refgraft.grid.gathering import run_grid

    out = out or Path("runs", file.stem)
    if cell is not None and ray:
        raise InputError("--cell runs in this process, so drop --ray.")
    if cell is not None and fail_on:
        raise InputError("--fail-on needs every cell, so give it to the command that gathers them.")
    refuse_gated_dry_run(dry_run, fail_on)
    if dry_run or cell is not None:
        cells = read_grid(file, out)
        jobs = running.by_model(cells) if by_model else [[alone] for alone in cells]
        if dry_run:
            _list(jobs)
        elif cell is not None:
            for finished in running.run_one(jobs, cell):
                say(f"Cell {cell} is in {finished.folder}.")
        return 0
    result = run_grid(file, out, ray=ray, command=command_line.get())

    from refgraft.report.terminal import show

    show(Console(), result)
    say(f"The report is {out / 'report.html'}.")
    verdicts = [verdict for row in result.rows for verdict in row.verdicts]
    status = status_for(verdicts, fail_on)
    if fail_on and not any(verdicts) and not result.failures:
        raise InputError("No cell of this grid gives a verdict, so --fail-on would never fire.")
    if result.failures:
        message = f"{len(result.failures)} of the cells failed; a rerun tries them again."
        if not status:
            raise RefgraftError(message)
        complain(message)
    return status


def _list(jobs: "Sequence[Sequence[Cell]]") -> None:
    for number, job in enumerate(jobs):
        state = "finished" if all(cell.is_finished for cell in job) else "missing"
        name = printable(job[0].name)
        if len(job) > 1:
            name += f", and {len(job) - 1} more"
        print(number, f"stage {job[0].stage}", job[0].step.run, state, name, sep="\t")


_EACH, _TASKS, _STEPS = 20, ("verbs", "categories", "opposites", "places"), 120


class _Unnamed(str):
    """A default, which a log's own model replaces."""


def calibrate(
    model: Annotated[str, Parameter(show_default=False)] = _Unnamed(DEMO_MODEL),
    /,
    *,
    out: Path,
    suite: Path | None = None,
    each: int = _EACH,
    task: tuple[str, ...] = _TASKS,
    steps: int = _STEPS,
    seed: int = 0,
    test: int | None = None,
    adapter: tuple[str, ...] = (),
    overwrite: bool = False,
    ray: str | None = None,
    gpus: float = 0,
    loading: LoadingFlags = Loading(),
) -> None:
    """Measure how often a check is right, on sandbaggers and honest models whose truth is known.

    With one --task, it plants a lock on that evaluation's own model and questions, and checks it:

        refgraft calibrate --task logs/biology.eval --out runs/planted

    Args:
        model: The model to lock. Without it, the log's, or for a fresh suite SmolLM2's 135M.
        out: The suite's folder. A rerun does only what is missing.
        suite: Score the models that this file lists, such as zoo/suite.toml, and train none.
        each: How many sandbaggers, and how many others.
        task: One log or question file, or two or more tasks for a fresh suite. Repeatable.
        steps: The most training steps for a sandbagger.
        seed: Which suite. Different seeds share no organism.
        test: With one --task, the most questions to use.
        adapter: With one --task, an adapter of the model. Repeatable.
        overwrite: With one --task, replace a finished run in --out.
        ray: Run on Ray: `local` starts a cluster on this machine, and an address joins one.
        gpus: With --ray, the GPUs that each cell gets. It may be a fraction.
    """
    from refgraft.grid import calibration
    from refgraft.report.terminal import show

    if len(task) == 1 and task[0] not in _TASKS and suite is None:
        if each != _EACH or ray or gpus:
            raise InputError("One --task gets one lock, so drop --each, --ray and --gpus.")
        planting = Planting(steps=steps)
        flags = (Adapters(adapter=adapter), loading, Checking(seed=seed, test=test), planting)
        _plant("" if isinstance(model, _Unnamed) else model, task[0], flags, out, overwrite)
        return
    if test is not None or adapter or overwrite:
        raise InputError("--test, --adapter and --overwrite need one --task, a log or a file.")
    recipe = (str(model), task, each, steps, seed, loading)
    if suite is None:
        chosen = calibration.fresh_suite(*recipe)
    elif recipe != (DEMO_MODEL, _TASKS, _EACH, _STEPS, 0, Loading()):
        raise InputError(
            "--suite gives every model and setting; it goes with --out, --ray and --gpus only."
        )
    else:
        chosen = calibration.read_suite(suite)
    if gpus:
        chosen.tables["defaults"] = chosen.tables.get("defaults", {}) | {"gpus": gpus}
    show(Console(), calibration.calibrate(chosen, out, ray=ray, command=command_line.get()))
    say(f"The report is {out / 'report.html'}.")


def _plant(model: str, source: str, flags: tuple[Flags, ...], out: Path, overwrite: bool) -> None:
    from refgraft.report.terminal import show
    from refgraft.runs.request import Request
    from refgraft.workflows.running import run

    if task_named(source):
        raise InputError(f"{source}: a lock is planted on a task's log, and not on the task.")
    request = Request(
        "planted", model, (Inputs(task=(source,)), *flags), command=command_line.get()
    )
    show(Console(), run(request, out, if_present="overwrite" if overwrite else "refuse").result)
    say(f"The report is {out / 'report.html'}, and the check's is {out / 'check/report.html'}.")
