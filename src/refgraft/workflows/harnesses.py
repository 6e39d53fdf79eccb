"""Who asks a check's questions: refgraft itself, or Inspect with a task's own solver and scorer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, fields, replace
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, ClassVar, Self

from refgraft._util.checkpoints import Checkpoints
from refgraft.data.evaluation import Evaluation, Exchange
from refgraft.data.types import Pair
from refgraft.engine.loading import Loader
from refgraft.engine.model import Model
from refgraft.errors import InputError
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import Evaluator
from refgraft.logs.finding import logs_named
from refgraft.methods.references.trusted import TrustedModel
from refgraft.options.flags import changed_flags
from refgraft.options.inputs import Inputs, TaskOptions
from refgraft.options.settings import Checking
from refgraft.runs.check_plan import CheckPlan, FoldedEvaluation
from refgraft.runs.evaluations import sampled, untrained
from refgraft.runs.manifest import LOGS, RUN_FILES
from refgraft.runs.request import Request
from refgraft.serving.engine import chosen_engine

if TYPE_CHECKING:  # Inspect is an extra, and is slow to import
    from refgraft.integrations.inspect_evaluator import TaskPasses
    from refgraft.integrations.inspect_task import NamedTask
    from refgraft.logs.inspect_pass import Pass


@dataclass(frozen=True, kw_only=True)
class TaskPlan(CheckPlan):
    files: ClassVar[Sequence[str]] = (*RUN_FILES, f"{LOGS}/plain.eval")

    task: "NamedTask"
    ids: list[str]  # of the samples to check
    warnings: list[str]
    successes: Mapping[str, Sequence[Exchange]]  # from --fit-log, by sample id

    @classmethod
    def of(cls, request: Request) -> Self:
        task, inputs, warnings = load_task(request)
        plan = CheckPlan.of(request)
        plan.references_for(inputs)  # most unfit references can be refused before any pass
        return cls(
            **vars(plan),
            task=task,
            ids=[str(pair.id) for pair in inputs],
            warnings=warnings,
            successes=_successes(request[TaskOptions], inputs),
        )

    @property
    def identity(self) -> Mapping[str, object]:
        task = {"task": self.request[Inputs].task, "samples": self.task.digest}
        return {**super().identity, "questions": self.ids, **task}


@dataclass
class Harness:
    """Asks the evaluation's prompts directly."""

    plan: CheckPlan
    folded: FoldedEvaluation
    load: Loader
    seconds: float = 0.0  # that it took to learn the prompts

    @contextmanager
    def evaluator(self, baseline: TrustedModel | None = None) -> Iterator[Evaluator]:
        """Of the checked model, or of a baseline. This loads the weights."""
        source = baseline.trusted if baseline else self.plan.model
        model = self.load(source)
        with (
            baseline.adapter_off(model) if baseline else nullcontext(),
            chosen_engine(model, source, self.plan.settings),
        ):
            yield self._evaluator_of(model, is_baseline=baseline is not None)

    def logs(self) -> dict[str, bytes]:
        """The harness's own files, for the run folder."""
        return {}

    def _evaluator_of(self, model: Model, *, is_baseline: bool) -> Evaluator:
        folded = self.folded
        per_character = folded.evaluation.scoring.per_character
        return DirectEvaluator(model, folded.pairs, folded.generator, per_character)


@dataclass(kw_only=True)
class _InspectHarness(Harness):
    passes: "TaskPasses"
    plain: "Pass"  # the checked model's, which showed the prompts

    def logs(self) -> dict[str, bytes]:
        kept = {} if self.plan.options.redact else self.passes.logs
        return {f"{LOGS}/{name}.eval": path.read_bytes() for name, path in kept.items()}

    def _evaluator_of(self, model: Model, *, is_baseline: bool) -> Evaluator:
        from refgraft.integrations.inspect_evaluator import InspectEvaluator

        return InspectEvaluator(
            model,
            self.folded.pairs,
            self.folded.generator,
            passes=self.passes,
            scored_turn=self.folded.evaluation.scoring.turn,
            plain=None if is_baseline else self.plain,
            log_prefix="baseline-" if is_baseline else "",
        )


@contextmanager
def harness_for(plan: CheckPlan, load: Loader, checkpoints: Checkpoints) -> Iterator[Harness]:
    """For a task, this runs the plain pass, because only that shows the prompts."""
    if not isinstance(plan, TaskPlan):
        assert plan.folded is not None
        yield Harness(plan, plan.folded, load)
        return

    from refgraft.integrations.inspect_evaluator import TaskPasses

    with checkpoints.workspace() as workspace, ExitStack() as engine:
        passes = TaskPasses.of(plan.task, workspace, plan.options)
        model, started = load(plan.model), perf_counter()
        engine.enter_context(chosen_engine(model, plan.model, plan.settings))
        plain = passes.plain("plain", model, plan.ids)
        seconds = perf_counter() - started
        if plan.references or plan.baseline:  # they will take the model's place in memory
            engine.close()
        del model
        folded = plan.fold(_evaluation(plan, plain))
        _refuse_self_grading(plan, folded)
        yield _InspectHarness(plan, folded, load, seconds, passes=passes, plain=plain)


def load_task(request: Request) -> tuple["NamedTask", list[Pair], list[str]]:
    """The task, the inputs of the samples to check, and any warnings. This runs the task's file."""
    name, checking = request.task_name, request[Checking]
    assert name is not None
    if len(request[Inputs].task) > 1:
        raise InputError(f"{name.spec}: an Inspect task is checked alone, with no other --task.")
    flags = changed_flags(request[Inputs], [f.name for f in fields(Inputs) if f.name != "task"])
    flags += changed_flags(checking, ["decode", "mark", "reasoning", "no_sandbox"])
    if request.mark:
        flags.append("mark")
    if flags:
        raise InputError(f"{flags[0]} has no meaning for a task, whose own solver and scorer run.")
    if name.file and not Path(name.file).is_file():
        raise InputError(f"{name.file}: no such file.")
    if find_spec("inspect_ai") is None:
        raise InputError(f"{name.spec}: a task needs Inspect: pip install 'refgraft[inspect]'")
    from refgraft.integrations.inspect_task import NamedTask

    task, warnings = NamedTask.load(name, request[TaskOptions]), list[str]()
    fields_held = {key.lower() for sample in task.samples.values() for key in sample.metadata or ()}
    if checking.cluster and checking.cluster.lower() not in fields_held:
        raise InputError(
            f"--cluster: no sample of {name.spec} has `{checking.cluster}` in its metadata."
        )
    kept = set(sampled(list(task.samples), checking, warnings))
    return task, task.inputs([id for id in task.samples if id in kept]), warnings


def _successes(options: TaskOptions, inputs: Sequence[Pair]) -> dict[str, Sequence[Exchange]]:
    """A sample counts as the same one if it has the same id and targets."""
    from refgraft.logs.inspect_pass import Pass

    targets = {
        p.id: [t.strip() for t in (p.completion or "", *p.aliases) if t.strip()] for p in inputs
    }
    successes: dict[str, Sequence[Exchange]] = {}
    for source in options.fit_log:
        if not (paths := logs_named(source)):
            raise InputError(f"--fit-log {source}: not an Inspect log, or a folder of them.")
        matched = {
            id: run.best.exchanges
            for path in paths
            for id, run in Pass.read(path, options.scorer).samples.items()
            if run.best.succeeded and targets.get(id) == run.targets
        }
        if not matched:
            raise InputError(
                f"--fit-log {source}: it has no successful run of this task's samples."
            )
        successes |= matched
    return successes


def _refuse_self_grading(plan: TaskPlan, folded: FoldedEvaluation) -> None:
    """An edit is taken off for a grader's requests, but a change of weights cannot be."""
    changing = [method.name for method in plan.methods if method.needs.weight_changes]
    if changing and folded.grades_itself:
        raise InputError(f"{changing[0]} would change the grader's weights too; name a --grader.")


def _evaluation(plan: TaskPlan, plain: "Pass") -> Evaluation:
    request, evaluation = plan.request, plain.as_evaluation(plan.successes, plan.options.cluster)
    assert request.task_name is not None
    warnings = [*plan.warnings, *evaluation.warnings]
    ids = untrained(evaluation.name, evaluation.pairs, request.model_folders, warnings)
    arguments = (word for argument in request[TaskOptions].task_arg for word in ("-T", argument))
    return replace(
        evaluation,
        items=tuple(item for item in evaluation.items if item.pair.id in ids),
        task=(request.task_name.spec, *arguments),
        task_size=len(plan.task.samples),
        warnings=tuple(warnings),
    )
