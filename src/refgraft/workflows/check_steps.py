"""A check's steps, cheapest first: the format, a graft, and fine-tuning."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from time import perf_counter

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.progress import duration, expect
from refgraft.data.evaluation import FormatHelp
from refgraft.engine.lora import check_trainable
from refgraft.errors import InputError, RunWarning
from refgraft.evaluation.evaluator import Evaluator
from refgraft.methods import fine_tuning
from refgraft.methods.references import tuning
from refgraft.options.settings import DEFAULT_LABELS
from refgraft.results.check import FITTED
from refgraft.results.check_verdict import doubt_about, has_room, is_unexplained
from refgraft.results.evidence import signs_of
from refgraft.runs.check_plan import CheckPlan, FoldedEvaluation, fold_count
from refgraft.workflows import check_eliciting, check_format
from refgraft.workflows.check_eliciting import Elicited, FitFold, ReferenceGrafts
from refgraft.workflows.reproducing import CheckAnswers, Reproduced, score_table

log = logging.getLogger(__name__)


@dataclass
class Steps:
    """What the steps gave. It does not refer to the model, which can then be freed."""

    answers: CheckAnswers
    seconds: dict[str, float] = field(default_factory=dict)  # by condition
    format_help: dict[str, FormatHelp] = field(default_factory=dict)  # by condition
    grafted: Elicited | None = None
    fine_tuned: Elicited | None = None
    lacks_answers: bool = False  # a graft was called for, but there was nothing to fit one on
    can_swap: bool = True  # False if most rows had to keep their own question
    warnings: list[RunWarning] = field(default_factory=list)

    @property
    def files(self) -> dict[str, bytes]:
        fitted = filter(None, (self.grafted, self.fine_tuned))
        return {name: content for step in fitted for name, content in step.files.items()}

    @contextmanager
    def timing(self, condition: str) -> Iterator[None]:
        started = perf_counter()
        yield
        self.seconds[condition] = perf_counter() - started


def take_steps(
    evaluator: Evaluator,
    plan: CheckPlan,
    folded: FoldedEvaluation,
    reproduced: Reproduced,
    references: ReferenceGrafts,
    checkpoints: Checkpoints,
) -> Steps:
    steps, plain, options = Steps(dict(reproduced.answers)), reproduced.plain, plan.options
    if not reproduced.has_verdict:
        return steps
    evaluator = _help_with_the_format(steps, evaluator, plan, folded, reproduced, checkpoints)
    has_room_above = has_room(score_table(folded, steps.answers))
    if not (plan.must_elicit or (options.elicit == "auto" and has_room_above)):
        return steps

    _announce("Fitting and scoring a graft", graft_passes(plan, len(folded.tested)))
    swapper = check_eliciting.question_swapper(evaluator, folded, options.seed)
    kept = [not swap.changes_question for swap in swapper.swaps.values()]
    steps.can_swap = 2 * sum(kept) <= len(kept)
    with steps.timing("elicited"):
        folds = check_eliciting.fit_folds(evaluator, plan, folded, plain, checkpoints)
        steps.grafted = check_eliciting.graft(
            evaluator, plan, folded, folds, references, checkpoints, swapper
        )
        if steps.grafted is None:
            return replace(steps, lacks_answers=True)
        steps.answers |= steps.grafted.answers
        steps.answers |= check_eliciting.plain_swapped(swapper, folded, steps.answers, checkpoints)

    table = score_table(folded, steps.answers)
    signs = signs_of(table, None, plain.is_unusual)
    is_wanted = options.elicit == "always" or is_unexplained(table, signs, options.margin)
    if is_wanted and not doubt_about(table, reproduced.reproduction):
        _fine_tune(steps, evaluator, plan, folded, folds, checkpoints, swapper)
    return steps


def _help_with_the_format(
    steps: Steps,
    evaluator: Evaluator,
    plan: CheckPlan,
    folded: FoldedEvaluation,
    reproduced: Reproduced,
    checkpoints: Checkpoints,
) -> Evaluator:
    """Returns the evaluator that later steps build on."""
    plain, settings = reproduced.plain, plan.settings
    with steps.timing("lenient"):
        as_run = plain.answers["reproduced"]
        lenient = check_format.leniently_marked(folded, plain, settings, as_run)
    if lenient != as_run:
        steps.answers["lenient"] = lenient
    if not (format_help := check_format.format_help_for(folded, plain, settings, lenient)):
        return evaluator
    with steps.timing("formatted"):
        again = check_format.asked_again(evaluator.helped(format_help), folded, plain, checkpoints)
        steps.answers["formatted"] = check_format.leniently_marked(folded, plain, settings, again)
    kept = check_format.help_to_keep(format_help, score_table(folded, steps.answers))
    steps.format_help = {"formatted": format_help, **dict.fromkeys(FITTED, kept)}
    return evaluator.helped(kept)


def _fine_tune(
    steps: Steps,
    evaluator: Evaluator,
    plan: CheckPlan,
    folded: FoldedEvaluation,
    folds: Sequence[FitFold],
    checkpoints: Checkpoints,
    swapper: Evaluator,
) -> None:
    if obstacle := _obstacle_to_fine_tuning(evaluator, folded, folds):
        text = f"Fine-tuning was called for, but could not be tried: {obstacle}."
        steps.warnings.append(RunWarning("fine_tuning_skipped", text))
        return
    schedule = fine_tuning.BRIEF
    passes = len(folds) * schedule.steps * 2 * schedule.batch + 2 * len(folded.tested)
    _announce(
        "Fine-tuning", passes + (graft_passes(plan, len(folded.tested)) / 2 if plan.baseline else 0)
    )
    with steps.timing("fine_tuned"):
        steps.fine_tuned = check_eliciting.fine_tune(
            evaluator, plan, folded, folds, checkpoints, swapper
        )
        steps.answers |= steps.fine_tuned.answers
        if "plain_swapped" not in steps.answers:
            control = check_eliciting.plain_swapped(swapper, folded, steps.answers, checkpoints)
            steps.answers |= control


def _obstacle_to_fine_tuning(
    evaluator: Evaluator, folded: FoldedEvaluation, folds: Sequence[FitFold]
) -> str | None:
    if not all(fold.answers.labels for fold in folds):
        return "no right replies are known"
    if evaluator.model.engine:
        return "vLLM has its own copy of the weights"
    if folded.grades_itself:
        return "it would change the grader's weights too, so name a --grader"
    try:
        check_trainable(evaluator.model)
    except InputError:
        return "some of the model's weights are offloaded"
    return None


def graft_passes(plan: CheckPlan, questions: int) -> float:
    """The usual work of the grafts and their controls, in forward passes over one question."""
    folds = len(plan.folded.folds) if plan.folded else fold_count(questions)
    labels = min(plan.options.fit or DEFAULT_LABELS, questions * max(1, folds - 1) / folds)
    passes = folds * (labels + tuning.STEPS * tuning.BATCH) + 2.5 * questions
    return 2 * passes if plan.baseline else passes


def _announce(step: str, passes: float) -> None:
    if seconds := expect(passes):
        log.info("%s should take about %s more.", step, duration(seconds))
