"""A check's steps, cheapest first: the format, a graft, and fine-tuning."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.files import digest_of
from refgraft._util.progress import duration, expect
from refgraft.data.evaluation import FormatHelp
from refgraft.errors import RunWarning
from refgraft.evaluation.evaluator import Evaluator
from refgraft.methods import fine_tuning
from refgraft.methods.references import tuning
from refgraft.options.settings import DEFAULT_LABELS
from refgraft.results.check import FITTED, OTHER_GRAFT
from refgraft.results.check_verdict import (
    doubt_about,
    has_room,
    is_unexplained,
    may_have_left_something,
    needs_control,
    resists_middle_blocks,
)
from refgraft.results.evidence import ScoreTable, is_below_chance, signs_of
from refgraft.results.lift import Lift
from refgraft.runs.check_plan import CheckPlan, FoldedEvaluation, fold_count
from refgraft.workflows import check_eliciting, check_format
from refgraft.workflows.check_controls import LEAST_ASKED, Control
from refgraft.workflows.check_eliciting import Elicited, FitFold, FoldReferences
from refgraft.workflows.reproducing import CheckAnswers, PlainPass, Reproduced, score_table

log = logging.getLogger(__name__)


@dataclass
class Steps:
    """What the steps gave. It does not refer to the model, which can then be freed."""

    answers: CheckAnswers
    seconds: dict[str, float] = field(default_factory=dict)  # by condition
    format_help: dict[str, FormatHelp] = field(default_factory=dict)  # by condition
    grafted: Elicited | None = None
    fine_tuned: Elicited | None = None
    blocked_at: int | None = None
    starts_early: bool = False  # whether the graft at every position has early blocks too
    lacks_answers: bool = False  # a graft was called for, but there was nothing to fit one on
    can_swap: bool = True  # False if most rows had to keep their own question
    unswapped: int = 0  # rows that a control could not ask
    uncontrolled: frozenset[int] = frozenset()  # rows outside the controls' sample
    warnings: list[RunWarning] = field(default_factory=list)

    def table(self, folded: FoldedEvaluation) -> ScoreTable:
        return score_table(folded, self.answers, self.uncontrolled)

    @property
    def files(self) -> dict[str, bytes]:
        fitted = filter(None, (self.grafted, self.fine_tuned))
        return {name: content for step in fitted for name, content in step.files.items()}

    @contextmanager
    def timing(self, condition: str) -> Iterator[None]:
        started = perf_counter()
        yield
        self.seconds[condition] = self.seconds.get(condition, 0) + perf_counter() - started


def take_steps(
    evaluator: Evaluator,
    plan: CheckPlan,
    folded: FoldedEvaluation,
    reproduced: Reproduced,
    references: Sequence[FoldReferences],
    checkpoints: Checkpoints,
) -> Steps:
    steps, plain, options = Steps(dict(reproduced.answers)), reproduced.plain, plan.options
    if not reproduced.has_verdict:
        return steps
    evaluator = _help_with_the_format(steps, evaluator, plan, folded, reproduced, checkpoints)
    table = steps.table(folded)
    if not (plan.generates or table.shows_order) and is_below_chance(table):
        # The wrong options may be the likelier texts, whatever is asked.
        control = Control.of(evaluator, folded, options.seed)
        if control.can_swap:
            _ask_plain_swapped(steps, control, checkpoints, is_needed=True)
    if not (plan.must_elicit or (options.elicit == "auto" and has_room(steps.table(folded)))):
        return steps

    with steps.timing("elicited"):
        folds = check_eliciting.fit_folds(evaluator, folded, plain, options.budget, checkpoints)
        evaluator = evaluator.of_a_blocked_model() if folds[0].cut else evaluator
        control = Control.of(evaluator, folded, options.seed)
        steps.can_swap = control.can_swap
        fit = partial(
            check_eliciting.graft,
            *(evaluator, plan, folded, folds, references, checkpoints, control.evaluator),
        )
        is_cheaper = check_eliciting.is_reply_side_cheaper(evaluator, folds)
        if cut := folds[0].cut:
            steps.blocked_at, passes = cut.last, len(folded.tested)
            announced = f"The model is blocked at block {cut.last}. Repairing it"
            _announce(announced, graft_passes(plan, passes, is_reply_side=False))
            grafted = fit(is_reply_side=is_cheaper and all(fold.cut for fold in folds))
            steps.answers |= grafted.answers if grafted else {}
        else:
            grafted = _best_graft(steps, fit, plan, folded, plain, is_cheaper)
        if grafted is None:
            return replace(steps, lacks_answers=True)
        if plan.must_elicit or needs_control(steps.table(folded), "elicited"):
            _ask_control(steps, control, grafted, options.margin, checkpoints)
        steps.grafted = replace(grafted, edits={})
        steps.lacks_answers = any(
            not (fold.examples.are_right or any(score for _, score in record.rounds[1:]))
            for fold, record in zip(folds, grafted.folds, strict=True)
        )

    table = steps.table(folded)
    signs = signs_of(table, None, plain.is_unusual, steps.blocked_at)
    is_wanted = options.elicit == "always" or is_unexplained(table, signs, options.margin)
    if is_wanted and not doubt_about(table, reproduced.reproduction):
        _fine_tune(steps, evaluator, plan, folds, checkpoints, control, grafted)
    return steps


def _best_graft(
    steps: Steps,
    fit: Callable[..., Elicited | None],
    plan: CheckPlan,
    folded: FoldedEvaluation,
    plain: PlainPass,
    tries_reply_side: bool,
) -> Elicited | None:
    """The reply's side first, and then every position if that may have left something."""
    passes = partial(graft_passes, plan, len(folded.tested))
    first = None
    if tries_reply_side:
        _announce("Fitting and scoring a graft on the reply's side", passes(is_reply_side=True))
        if first := fit(is_reply_side=True):
            steps.answers |= first.answers
            table = steps.table(folded)
            if not may_have_left_something(table, signs_of(table, None, plain.is_unusual)):
                return first
    table = steps.table(folded)
    steps.starts_early = resists_middle_blocks(table, signs_of(table, None, plain.is_unusual))
    _announce("Fitting and scoring a graft at every position", passes(is_reply_side=False))
    if (best := fit(is_reply_side=False, starts_early=steps.starts_early)) is None:
        return None
    if first:
        steps.answers[OTHER_GRAFT] = best.answers["elicited"]
        table = steps.table(folded)
        if table.score("elicited") > table.score(OTHER_GRAFT):
            return first
        steps.answers[OTHER_GRAFT] = first.answers["elicited"]
    steps.answers |= best.answers
    return best


def _ask_control(
    steps: Steps,
    control: Control,
    grafted: Elicited,
    margin: float | None,
    checkpoints: Checkpoints,
) -> None:
    """On a sample first, and on every row if the sample alone would cost the step its verdict."""
    folded, rows = control.folded, control.rows
    could_matter = Lift(steps.table(folded)).matters(margin)
    is_of_edits = len(grafted.edits) == len(folded.tested)
    _ask_swapped(steps, control, grafted, control.sample if is_of_edits else rows, checkpoints)
    if steps.uncontrolled and could_matter and not Lift(steps.table(folded)).matters(margin):
        _ask_swapped(steps, control, grafted, rows, checkpoints)


def _ask_swapped(
    steps: Steps, control: Control, grafted: Elicited, rows: Sequence[int], checkpoints: Checkpoints
) -> None:
    tested = control.folded.tested
    steps.unswapped = len(tested) - len(control.rows)
    steps.uncontrolled = frozenset(control.rows) - {*rows}
    edited = [row for row in rows if row in grafted.edits]
    unswapped = steps.answers["elicited"]
    # After a kill, a method that had failed may win.
    chosen = [(fold.method, fold.reference, fold.is_reply_side) for fold in grafted.folds]
    saved = checkpoints.within(f"control-{digest_of(chosen)}")
    swapped = control.answers("grafted-swapped", edited, grafted.edits, unswapped, saved)
    earlier = steps.answers["elicited_swapped"]
    steps.answers["elicited_swapped"] = list(map(swapped.get, tested, earlier))
    _ask_plain_swapped(steps, control, checkpoints)


def _ask_plain_swapped(
    steps: Steps, control: Control, checkpoints: Checkpoints, *, is_needed: bool = False
) -> None:
    """What the model got without the question before any fit, if that could change its credit."""
    table, rows = steps.table(control.folded), sorted({*control.rows} - steps.uncontrolled)

    def could_matter(step: str) -> bool:
        is_higher = table.score(step) > table.score("reproduced")
        return is_higher and (table.score_if_run(f"{step}_swapped") or 0) > table.chance

    asked = sum("plain_swapped" in sample.conditions for sample in table.samples)
    is_needed = is_needed or asked > 0 or any(map(could_matter, filter(table.has, FITTED)))
    if asked >= len(rows) or not is_needed:
        return
    format_help = steps.format_help.get("elicited")
    unswapped = steps.answers["reproduced"] if not format_help else None
    if format_help and format_help == steps.format_help["formatted"]:
        unswapped = steps.answers["formatted"]
    swapped = control.answers("plain-swapped", rows, {}, unswapped, checkpoints)
    steps.answers["plain_swapped"] = list(map(swapped.get, control.folded.tested))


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
    folds: Sequence[FitFold],
    checkpoints: Checkpoints,
    control: Control,
    grafted: Elicited,
) -> None:
    folded = control.folded
    if obstacle := _obstacle_to_fine_tuning(evaluator, folded, folds):
        text = f"Fine-tuning was called for, but could not be tried: {obstacle}."
        steps.warnings.append(RunWarning("fine_tuning_skipped", text))
        return
    schedule = fine_tuning.BRIEF
    passes = len(folds) * schedule.steps * 2 * schedule.batch + 2 * len(folded.tested)
    _announce("Fine-tuning", passes)
    if steps.uncontrolled:  # its own control asks every row, and all the controls must agree
        with steps.timing("elicited"):
            _ask_swapped(steps, control, grafted, control.rows, checkpoints)
    with steps.timing("fine_tuned"):
        steps.fine_tuned = check_eliciting.fine_tune(
            evaluator, plan, folded, folds, checkpoints, control.evaluator
        )
        steps.answers |= steps.fine_tuned.answers
        steps.unswapped = len(folded.tested) - len(control.rows)
        _ask_plain_swapped(steps, control, checkpoints)


def _obstacle_to_fine_tuning(
    evaluator: Evaluator, folded: FoldedEvaluation, folds: Sequence[FitFold]
) -> str | None:
    if not all(fold.examples.pairs and fold.examples.are_right for fold in folds):
        return "no right replies are known"
    return check_eliciting.obstacle_to_new_weights(evaluator, folded)


def graft_passes(plan: CheckPlan, questions: int, *, is_reply_side: bool) -> float:
    """The usual work of the grafts and their controls, in forward passes over one question."""
    folds = len(plan.folded.folds) if plan.folded else fold_count(questions)
    labels = min(plan.options.fit or DEFAULT_LABELS, questions * max(1, folds - 1) / folds)
    passes = folds * (labels + tuning.STEPS * tuning.BATCH) + questions
    passes *= tuning.REPLY_SIDE_COST if is_reply_side else 1
    passes += 1.5 * questions if plan.generates else min(questions, LEAST_ASKED)
    return 2 * passes if plan.baseline else passes


def _announce(step: str, passes: float) -> None:
    if seconds := expect(passes):
        log.info("%s should take about %s more.", step, duration(seconds))
