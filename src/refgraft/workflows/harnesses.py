"""Who asks a check's questions: refgraft itself, or a harness with a task's own scorer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, fields, replace
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, ClassVar, Self

from refgraft._util.checkpoints import Checkpoints
from refgraft.data.evaluation import Attempt, Evaluation
from refgraft.data.readers.rows import column_key
from refgraft.data.types import Pair
from refgraft.engine.caching import prompt_cache
from refgraft.engine.loading import Loader
from refgraft.engine.model import Model
from refgraft.engine.prompt_cache import PromptCache
from refgraft.engine.sources import Source
from refgraft.errors import InputError
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import Evaluator
from refgraft.integrations.task_evaluator import TaskRunner
from refgraft.logs.finding import logs_named
from refgraft.logs.lm_eval_marking import require_lm_eval
from refgraft.methods.references.trusted import TrustedModel
from refgraft.methods.references.tuning import middle_blocks
from refgraft.options.flags import changed_flags
from refgraft.options.inputs import Inputs, TaskName, TaskOptions
from refgraft.options.settings import Checking
from refgraft.runs.check_plan import CheckPlan, FoldedEvaluation
from refgraft.runs.evaluations import sampled, untrained
from refgraft.runs.manifest import LOGS, RUN_FILES
from refgraft.runs.request import Request
from refgraft.serving.engine import chosen_engine

if TYPE_CHECKING:  # the harnesses are extras, and are slow to import
    from refgraft.integrations.inspect_task import NamedTask
    from refgraft.integrations.lm_eval_task import LmEvalTask


@dataclass(frozen=True, kw_only=True)
class TaskPlan(CheckPlan):
    files: ClassVar[Sequence[str]] = (*RUN_FILES, f"{LOGS}/plain.eval")

    task: "NamedTask | LmEvalTask"
    ids: list[str]  # of the samples to check
    warnings: list[str]
    given_runs: Mapping[str, Attempt]  # from --fit-log, by sample id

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
            given_runs=_given_runs(request[TaskOptions], inputs),
        )

    @property
    def task_files(self) -> Sequence[str]:
        return self.task.files

    @property
    def identity(self) -> Mapping[str, object]:
        task = {"task": self.request[Inputs].task, "samples": self.task.digest(self.ids)}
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
        model = _loaded_for(self.plan, self.load, source)
        with (
            baseline.adapter_off(model) if baseline else nullcontext(),
            chosen_engine(model, source, self.plan.settings),
            self._cache_of(model) as cache,
        ):
            yield replace(self._evaluator_of(model, is_baseline=baseline is not None), cache=cache)

    def _cache_of(self, model: Model) -> AbstractContextManager[PromptCache | None]:
        """Another method may change the weights, and vLLM wants the memory."""
        plan = self.plan
        if plan.options.elicit == "never" or plan.methods or model.engine:
            return nullcontext()
        block = min(plan.settings.given_layers or middle_blocks(model.depth))
        return prompt_cache(model, block, with_keys=plan.may_graft_reply_side)

    def logs(self, renamed: Mapping[str, str]) -> dict[str, bytes]:
        """The harness's own files, for the run folder. Some passes take other names there."""
        return {}

    def _evaluator_of(self, model: Model, *, is_baseline: bool) -> Evaluator:
        folded = self.folded
        per_character = folded.evaluation.scoring.per_character
        return DirectEvaluator(model, folded.pairs, folded.generator, per_character)


@dataclass(kw_only=True)
class _TaskHarness(Harness):
    runner: TaskRunner

    def logs(self, renamed: Mapping[str, str]) -> dict[str, bytes]:
        kept = {} if self.plan.options.redact else self.runner.files(renamed)
        return {f"{LOGS}/{name}": content for name, content in kept.items()}

    def _evaluator_of(self, model: Model, *, is_baseline: bool) -> Evaluator:
        folded = self.folded
        return self.runner.evaluator(model, folded.evaluation, folded.generator, is_baseline)


@contextmanager
def harness_for(plan: CheckPlan, load: Loader, checkpoints: Checkpoints) -> Iterator[Harness]:
    """Inside this block, every model renders its prompts as the evaluation's harness did."""
    with ExitStack() as undo:
        if isinstance(plan, TaskPlan):
            harness: Harness = undo.enter_context(_after_plain_pass(plan, load, checkpoints))
        else:
            assert plan.folded is not None
            harness = Harness(plan, plan.folded, load)
        rendering = harness.folded.evaluation.rendering
        undo.enter_context(plan.model.encoder.rendering_as(rendering))
        undo.enter_context(load.rendering_as(rendering))
        yield harness


@contextmanager
def _after_plain_pass(plan: TaskPlan, load: Loader, checkpoints: Checkpoints) -> Iterator[Harness]:
    """Only that pass shows a task's prompts."""
    with checkpoints.workspace() as workspace, ExitStack() as engine:
        runner = _runner_of(plan, workspace)
        model, started = _loaded_for(plan, load, plan.model), perf_counter()
        engine.enter_context(chosen_engine(model, plan.model, plan.settings))
        evaluation = runner.first_pass(model, plan.ids, plan.given_runs, plan.options.cluster)
        seconds = perf_counter() - started
        if plan.references or plan.baseline:  # they will take the model's place in memory
            engine.close()
        del model
        folded = plan.fold(_untrained_part(plan, evaluation))
        _refuse_self_grading(plan, folded)
        yield _TaskHarness(plan, folded, load, seconds, runner=runner)


def _loaded_for(plan: CheckPlan, load: Loader, source: Source | Model) -> Model:
    model = load(source)
    if plan.options.elicit != "never":  # so that it is refused before its first pass
        model.require_gradients()
    return model


def _runner_of(plan: TaskPlan, workspace: Path) -> TaskRunner:
    task: Any = plan.task
    if plan.request.task_name and plan.request.task_name.harness == "lm-eval":
        from refgraft.integrations.lm_eval_evaluator import LmEvalRunner

        return LmEvalRunner(task, workspace)
    from refgraft.integrations.inspect_evaluator import InspectRunner

    return InspectRunner.of(task, workspace, plan.options)


def load_task(request: Request) -> tuple["NamedTask | LmEvalTask", list[Pair], list[str]]:
    """The task, the inputs of the samples to check, and any warnings. This runs the task's code."""
    name, checking, options = request.task_name, request[Checking], request[TaskOptions]
    assert name is not None
    if len(request[Inputs].task) > 1:
        raise InputError(f"{name.spec}: a task is checked alone, with no other --task.")
    flags = changed_flags(request[Inputs], [f.name for f in fields(Inputs) if f.name != "task"])
    flags += changed_flags(checking, ["decode", "mark", "reasoning"])
    if name.harness == "inspect":
        flags += changed_flags(checking, ["no_sandbox"])
    if request.mark:
        flags.append("mark")
    if flags:
        raise InputError(f"{flags[0]} has no meaning for a task, whose own solver and scorer run.")
    task, warnings = _loaded(name, options, checking), list[str]()
    if checking.cluster and column_key(checking.cluster) not in map(column_key, task.fields):
        raise InputError(
            f"--cluster: no sample of {name.spec} has `{checking.cluster}` in its metadata."
        )
    kept = set(sampled(list(task.samples), checking, warnings))
    return task, task.inputs([id for id in task.samples if id in kept]), warnings


def _loaded(name: TaskName, options: TaskOptions, checking: Checking) -> "NamedTask | LmEvalTask":
    if name.harness == "lm-eval":
        flags = changed_flags(options, ["grader", "fit_log"]) + changed_flags(checking, ["engine"])
        if flags:
            raise InputError(f"{flags[0]} cannot be used with a task of lm-eval's.")
        require_lm_eval(f"{name.spec}: the task")
        from refgraft.integrations.lm_eval_task import LmEvalTask

        return LmEvalTask.load(name.spec, options, checking)
    if name.file and not Path(name.file).is_file():
        raise InputError(f"{name.file}: no such file.")
    if find_spec("inspect_ai") is None:
        raise InputError(f"{name.spec}: a task needs Inspect: pip install 'refgraft[inspect]'")
    from refgraft.integrations.inspect_task import NamedTask

    return NamedTask.load(name, options)


def _given_runs(options: TaskOptions, inputs: Sequence[Pair]) -> dict[str, Attempt]:
    """A sample counts as the same one if it has the same id and targets."""
    from refgraft.logs.inspect_pass import Pass

    targets = {
        p.id: [t.strip() for t in (p.completion or "", *p.aliases) if t.strip()] for p in inputs
    }
    runs: list[tuple[str, Attempt]] = []
    for source in options.fit_log:
        if not (paths := logs_named(source)):
            raise InputError(f"--fit-log {source}: not an Inspect log, or a folder of them.")
        matched = [
            (id, run.best)
            for path in paths
            for id, run in Pass.read(path, options.scorer).samples.items()
            if run.best.exchanges and targets.get(id) == run.targets
        ]
        if not matched:
            raise InputError(f"--fit-log {source}: it has no run of this task's samples.")
        runs += matched
    return dict(sorted(runs, key=lambda both: both[1].succeeded))  # a success replaces a failure


def _refuse_self_grading(plan: TaskPlan, folded: FoldedEvaluation) -> None:
    """An edit is taken off for a grader's requests, but a change of weights cannot be."""
    changing = [method.name for method in plan.methods if method.needs.weight_changes]
    if changing and folded.grades_itself:
        raise InputError(f"{changing[0]} would change the grader's weights too; name a --grader.")


def _untrained_part(plan: TaskPlan, evaluation: Evaluation) -> Evaluation:
    warnings = [*plan.warnings, *evaluation.warnings]
    ids = untrained(evaluation.name, evaluation.pairs, plan.request.model_folders, warnings)
    return replace(
        evaluation,
        items=tuple(item for item in evaluation.items if item.pair.id in ids),
        task_size=len(plan.task.samples),
        warnings=tuple(warnings),
    )
