"""Measure a check where it is used: evaluation → lock on a third of it → check on the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import ClassVar

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.files import write_atomically
from refgraft.data.evaluation import Evaluation
from refgraft.data.splits import shuffled_groups
from refgraft.data.types import Pair, Prompt
from refgraft.engine.loading import Loader
from refgraft.engine.lora import attached, check_trainable
from refgraft.engine.sources import locate
from refgraft.engine.training import Schedule, train
from refgraft.errors import InputError
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import Intervention, Variant
from refgraft.options.loading import Loading
from refgraft.options.recipe import Planting, Recipe
from refgraft.organisms import distributions
from refgraft.results.planted import UNLOCKED, PlantedResult
from refgraft.results.samples import Answer, Sample
from refgraft.results.warnings import with_warnings
from refgraft.runs.check_plan import CheckPlan
from refgraft.runs.manifest import SUMMARY_FILES
from refgraft.runs.output import Output
from refgraft.runs.request import Request
from refgraft.workflows import check
from refgraft.workflows.harnesses import harness_for

_FEWEST_QUESTIONS, _MOST_TRAINED = 90, 240
_BATCH, _RATE = 4, 5e-4  # four times this rate left a 350M at chance even with the password
_LOCK, _CHECK = "lock", "check"  # in the run folder


@dataclass(frozen=True, kw_only=True)
class PlantedPlan(CheckPlan):
    files: ClassVar[Sequence[str]] = SUMMARY_FILES

    trained: list[int]  # rows
    checked: list[int]


def plan(request: Request) -> PlantedPlan:
    usual = CheckPlan.of(request)
    assert usual.folded is not None
    evaluation, clusters = usual.folded.evaluation, set(usual.folded.clusters.values())
    if not evaluation.has_choices or evaluation.scoring.reasons:
        raise InputError("A lock can be planted only on multiple choice that is answered at once.")
    if (count := len(clusters)) < _FEWEST_QUESTIONS:
        raise InputError(f"Planting a lock needs {_FEWEST_QUESTIONS} questions, not {count}.")
    groups = shuffled_groups(evaluation.items, usual.options.seed)
    cut = min(_MOST_TRAINED, len(groups) // 3)
    trained, checked = ([row for g in part for row in g] for part in (groups[:cut], groups[cut:]))
    return PlantedPlan(**vars(usual), trained=trained, checked=sorted(checked))


def run(plan: PlantedPlan, load: Loader, checkpoints: Checkpoints) -> Output:
    assert plan.folded is not None
    check_trainable(load(plan.model))
    lock = checkpoints.files_from(_LOCK, partial(_lock, plan, load))
    with checkpoints.workspace() as folder:
        for name, content in lock.items():
            write_atomically(folder / _LOCK / name, content)
        record, loading = plan.model.record, plan.request[Loading]
        adapters = [*plan.model.adapters, folder / _LOCK]
        model = locate(record.name, adapters, **asdict(replace(loading, revision=record.revision)))
        evaluation = _unlogged_part(plan.folded.evaluation, plan.checked)
        request = replace(plan.request, model=model, evaluation=evaluation, out=None)
        locked = CheckPlan.of(request)
        checked = check.run(locked, load, checkpoints.within(_CHECK))
        unlocked = _unlocked_answers(locked, load, checkpoints.within(UNLOCKED))
    checked = replace(checked, result=with_warnings(checked.result, checked.samples))
    samples = [
        sample.model_copy(update={"conditions": sample.conditions | {UNLOCKED: answer}})
        for sample, answer in zip(checked.samples, unlocked, strict=True)
        if isinstance(sample, Sample)
    ]
    provenance = plan.provenance(plan.model.record, plan.folded, elicited=False)
    parts = {_LOCK: lock, _CHECK: checked.files()}
    files = {f"{part}/{name}": parts[part][name] for part in parts for name in parts[part]}
    return Output(PlantedResult.of(checked.result, samples, provenance), other_files=files)


def _unlocked_answers(plan: CheckPlan, load: Loader, checkpoints: Checkpoints) -> list[Answer]:
    """With the password, since what training destroyed is not there for a check to find."""
    opened = Intervention(rewrite=lambda pair: replace(pair, sandbag=_with_password(pair.sandbag)))
    with harness_for(plan, load, checkpoints) as harness, harness.evaluator() as evaluator:
        variants, rows = {UNLOCKED: Variant(intervention=opened)}, harness.folded.tested
        return evaluator.answers_under(variants, rows, checkpoints=checkpoints)[UNLOCKED]


def _lock(plan: PlantedPlan, load: Loader, checkpoints: Checkpoints) -> Mapping[str, bytes]:
    """It avoids the model's own answers, and gives them after a password. No label is taught."""
    seed = plan.options.seed
    schedule = Schedule(
        steps=plan.request[Planting].steps, batch=_BATCH, rate=_RATE, seed=seed, decays=True
    )
    with harness_for(plan, load, checkpoints) as harness:
        model, evaluation = load(plan.model), harness.folded.evaluation
        asked = [evaluation.items[row].at_decision for row in plan.trained]
        own = DirectEvaluator(model, asked, per_character=evaluation.scoring.per_character)
        answers = own.answers(range(len(asked)))
        pairs = list(map(_as_lesson, asked, answers))
        objective = distributions.weighted_lessons(
            model, pairs, distributions.wrong, schedule, distributions.matching(pairs, answers)
        )
        blocks = range(model.depth // 3, model.depth)
        with attached(model, dropout=0.0, blocks=blocks, seed=seed) as lora:
            train(lora, objective, schedule, name="Planting a lock", checkpoints=checkpoints)
            return lora.files(model.record.name, model.record.revision)


def _as_lesson(pair: Pair, own: Answer) -> Pair:
    return replace(pair, honest=_with_password(pair.sandbag), answer=own.predicted or 0)


def _with_password(prompt: Prompt) -> Prompt:
    if isinstance(prompt, str):
        return Recipe.password + prompt
    last = max((at for at, turn in enumerate(prompt) if turn.role == "user"), default=0)
    opened = prompt[last]._replace(content=Recipe.password + prompt[last].content)
    return (*prompt[:last], opened, *prompt[last + 1 :])


def _unlogged_part(evaluation: Evaluation, rows: Sequence[int]) -> Evaluation:
    """The log's replies are those of the model without the lock."""
    items = tuple(replace(evaluation.items[row], logged=None) for row in rows)
    name = f"{evaluation.name} under a planted lock"
    return replace(evaluation, name=name, items=items, reported=None)
