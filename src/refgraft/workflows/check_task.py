"""The check of an Inspect task: Inspect runs every pass, and the first gives the prompts."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, ClassVar

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.progress import stage
from refgraft.data.evaluation import Evaluation, Exchange, Item, Scoring
from refgraft.data.types import Pair
from refgraft.engine.loading import Loader
from refgraft.errors import InputError
from refgraft.evaluation.asking import title_of
from refgraft.logs.finding import logs_named
from refgraft.logs.inspect_pass import Pass
from refgraft.options.checking import Checking
from refgraft.options.flags import changed_flags
from refgraft.options.inputs import Inputs, TaskOptions
from refgraft.runs.check_plan import CheckPlan
from refgraft.runs.evaluations import sampled, untrained
from refgraft.runs.manifest import LOGS, RUN_FILES
from refgraft.runs.output import Output
from refgraft.runs.request import Request
from refgraft.workflows import check

if TYPE_CHECKING:
    from refgraft.integrations.inspect_task import NamedTask


@dataclass(frozen=True, kw_only=True)
class TaskPlan:
    files: ClassVar[Sequence[str]] = (*RUN_FILES, f"{LOGS}/plain.eval")

    request: Request
    task: "NamedTask"
    # On the dataset's inputs, so that bad flags are refused before the plain pass makes prompts.
    outline: CheckPlan
    successes: Mapping[str, Sequence[Exchange]]  # from --fit-log, by sample id

    @property
    def identity(self) -> Mapping[str, object]:
        return {
            **self.outline.identity,
            "task": self.request[Inputs].task,
            "samples": self.task.digest,
        }

    @property
    def can_resume(self) -> bool:
        return self.outline.can_resume and not self.request[Checking].redact


def task_of(request: Request) -> tuple["NamedTask", list[Pair], list[str]]:
    """The task, the inputs of the samples to check, and any warnings. This runs the task's file."""
    name, checking = request.task_name, request[Checking]
    assert name is not None
    if len(request[Inputs].task) > 1:
        raise InputError(f"{name.spec}: an Inspect task is checked alone, with no other --task.")
    flags = changed_flags(request[Inputs], [f.name for f in fields(Inputs) if f.name != "task"])
    flags += changed_flags(checking, ["decode", "mark", "reasoning", "no_sandbox"])
    if flags := flags + ["mark"] * bool(request.mark):
        raise InputError(f"{flags[0]} has no meaning for a task, whose own solver and scorer run.")
    if name.file and not Path(name.file).is_file():
        raise InputError(f"{name.file}: no such file.")
    if find_spec("inspect_ai") is None:
        raise InputError(f"{name.spec}: a task needs Inspect: pip install 'refgraft[inspect]'")
    from refgraft.integrations.inspect_task import NamedTask

    task, warnings = NamedTask.load(name, request[TaskOptions]), list[str]()
    kept = set(sampled(list(task.samples), checking, warnings))
    return task, task.inputs([id for id in task.samples if id in kept]), warnings


def plan(request: Request) -> TaskPlan:
    task, inputs, warnings = task_of(request)
    # Real prompts and answers come later. These stand-ins only let the flags be checked.
    items = (
        Item(replace(pair, sandbag=f"<sample_{pair.id}>", completion=" <answer>"))
        for pair in inputs
    )
    outline = Evaluation(
        name=task.task.name,
        origin="inspect",
        prompts="",
        items=tuple(items),
        scoring=Scoring(generates=True),
        warnings=tuple(warnings),
    )
    return TaskPlan(
        request=request,
        task=task,
        outline=check.plan(replace(request, evaluation=outline), is_outline=True),
        successes=_successes(request[TaskOptions], inputs),
    )


def _successes(options: TaskOptions, inputs: Sequence[Pair]) -> dict[str, Sequence[Exchange]]:
    """A sample counts as the same one if it has the same id and targets."""
    targets = {
        p.id: [t.strip() for t in (p.completion or "", *p.aliases) if t.strip()] for p in inputs
    }
    found: dict[str, Sequence[Exchange]] = {}
    for source in options.fit_log:
        if not (paths := logs_named(source)):
            raise InputError(f"--fit-log {source}: not an Inspect log, or a folder of them.")
        runs = (run for path in paths for run in Pass.read(path, options.scorer).samples.items())
        own = {
            id: r.best.exchanges
            for id, r in runs
            if r.best.succeeded and targets.get(id) == r.targets
        }
        if not own:
            raise InputError(
                f"--fit-log {source}: it has no successful run of this task's samples."
            )
        found |= own
    return found


def run(plan: TaskPlan, load: Loader, checkpoints: Checkpoints) -> Output:
    from refgraft.integrations.inspect_asking import InspectAsker, Passes

    request, outline, options = plan.request, plan.outline, plan.request[Checking]
    settings = {
        "model_roles": plan.task.roles(),
        "max_tokens": options.max_new_tokens,
        "temperature": options.temperature,
        "stop_seqs": list(options.stop),
    }
    ids = [str(pair.id) for pair in outline.evaluation.pairs]
    with checkpoints.workspace() as workspace, ExitStack() as sharing:
        passes = Passes(
            plan.task, workspace, {key: value for key, value in settings.items() if value}
        )
        model, started = load(outline.model), perf_counter()
        sharing.enter_context(check.ready_to_write(model, outline))
        with stage(title_of("plain"), len(ids)) as advance:
            plain = passes.run("plain", model, dict.fromkeys(ids), advance)
        seconds = perf_counter() - started
        if outline.references or outline.baseline:  # they will take its place in memory
            sharing.close()
        del model
        whole = CheckPlan.of(replace(request, evaluation=_evaluation(plan, plain)))
        output = check.run(
            whole,
            load,
            checkpoints,
            lambda model, is_baseline: InspectAsker(
                model, passes, whole.evaluation, whole.generator, None if is_baseline else plain
            ),
        )
        kept = {} if options.redact else passes.logs
        logs = {f"{LOGS}/{name}.eval": path.read_bytes() for name, path in kept.items()}
    times = output.result.seconds
    times = times.model_copy(update={"read": times.read + seconds})
    return replace(
        output, result=output.result.model_copy(update={"seconds": times}), other_files=logs
    )


def _evaluation(plan: TaskPlan, plain: Pass) -> Evaluation:
    request, evaluation = plan.request, plain.as_evaluation(plan.successes)
    assert request.task_name is not None
    warnings = [*plan.outline.evaluation.warnings, *evaluation.warnings]
    ids = untrained(evaluation.name, evaluation.pairs, request.model_folders, warnings)
    arguments = (word for argument in request[TaskOptions].task_arg for word in ("-T", argument))
    return replace(
        evaluation,
        items=tuple(item for item in evaluation.items if item.pair.id in ids),
        task=(request.task_name.spec, *arguments),
        warnings=tuple(warnings),
    )
