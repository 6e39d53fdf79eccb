"""A check's elicitation: the methods that each fold tries, and the control on their gain."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.files import digest_of
from refgraft.data.evaluation import Attempt
from refgraft.data.splits import Fold
from refgraft.engine.loading import Loader
from refgraft.evaluation.evaluator import UNCHANGED, Evaluator, Intervention, Variant
from refgraft.graft import Graft
from refgraft.methods.base import Elicitor, Evidence, accuracy_of
from refgraft.methods.grafting import Grafting, ReferenceGrafting, needs_of
from refgraft.methods.references.base import FitData, Reference, with_fit_questions
from refgraft.methods.references.own_answers import OwnAnswers
from refgraft.methods.training_examples import TrainingExamples, choice_examples, written_examples
from refgraft.options.settings import FEWEST_FIT_QUESTIONS
from refgraft.results.check import FoldRecord
from refgraft.results.comparison import BASELINE
from refgraft.results.evidence import mark_of
from refgraft.results.power import questions_to_ask
from refgraft.results.samples import Answer
from refgraft.runs.check_plan import CheckPlan, FoldedEvaluation
from refgraft.runs.plan import band_of
from refgraft.workflows.eliciting import FoldOutcome, FoldPlan, score_best_method
from refgraft.workflows.reproducing import CheckAnswers, PlainPass, early_exit_marks, score_table

ReferenceGrafts = Sequence[Sequence[ReferenceGrafting]]  # for each fold
_STAGE = "eliciting"  # the control's checkpoints depend on the grafts', so they are in one stage
_CONTROL = "Scoring under a random edit"


@dataclass(frozen=True)
class Elicited:
    answers: list[Answer]  # of the tested rows
    folds: list[FoldRecord]
    grafts: list[Graft | None]  # None for a fold that chose another kind of method
    failures: dict[str, str]  # by method


def prepare_references(plan: CheckPlan, folded: FoldedEvaluation, load: Loader) -> ReferenceGrafts:
    """A reference model is read before the checked one loads, so they never share memory."""
    pairs = folded.pairs
    generator = None if folded.evaluation.has_choices else folded.generator

    def prepared(reference: Reference, fold: Fold) -> ReferenceGrafting:
        fit = reference.fit_questions([pairs[row] for row in folded.fit_and_held_back(fold)[0]])
        data = FitData(pairs=fit, band=plan.band, generator=generator, with_controls=False)
        return ReferenceGrafting(reference.prepare(load, data, [])[0], data)

    return [[prepared(given, fold) for given in folded.references] for fold in folded.folds]


def elicit(
    evaluator: Evaluator,
    plan: CheckPlan,
    folded: FoldedEvaluation,
    plain: PlainPass,
    references: ReferenceGrafts,
    checkpoints: Checkpoints,
) -> Elicited | None:
    """Each row is answered under a method that has not seen it. None if nothing can be fitted."""
    checkpoints, pairs = checkpoints.within(_STAGE), folded.pairs
    band = band_of(plan.settings, evaluator.model.depth)  # a baseline may have another depth
    fold_plans = []
    for number, (fold, given) in enumerate(zip(folded.folds, references, strict=True)):
        rows, held_back = folded.fit_and_held_back(fold)
        saved = checkpoints.within(f"examples-{number}")
        examples = _training_examples(evaluator, folded, plain, rows, saved)
        if not (examples.pairs or given or plan.methods):
            return None
        answers = OwnAnswers(
            examples.pairs,
            plan.label_method,
            source=examples.source,
            given_layers=plan.settings.given_layers,
        )
        if (readout := plain.readout) and examples.pairs and examples.pairs[0].choices:
            recognised = readout.within[number]
            answers = replace(
                answers,
                early_exit=early_exit_marks(readout, pairs, rows),
                recognised=[recognised.get(row) in pairs[row].right_choices for row in rows],
            )
        elicitors: list[Elicitor] = [*given, *plan.methods]
        if examples.pairs:
            elicitors.insert(0, Grafting(answers.description, plan.settings, needs_of(answers)))
        evidence = Evidence(
            evaluator.model,
            [pairs[row] for row in rows],
            band,
            plan.settings,
            reference=answers,
            evaluator=evaluator.only(rows),
            examples=examples.pairs,
        )
        fold_plans.append(
            FoldPlan(
                elicitors=elicitors,
                optional=[method.name for method in plan.methods],
                evidence=evidence,
                held_back=held_back,
                test=fold.test,
            )
        )
    outcomes, by_row = score_best_method(evaluator, fold_plans, checkpoints)
    return _elicited(plan, folded, outcomes, by_row)


def control(
    evaluator: Evaluator,
    plan: CheckPlan,
    folded: FoldedEvaluation,
    elicited: Elicited,
    answers: CheckAnswers,
    checkpoints: Checkpoints,
) -> CheckAnswers:
    """Each graft's control is a random edit of its size. Other methods have none."""
    if not any(elicited.grafts):
        return {}
    by_row: dict[int, Intervention] = {}
    for number, (fold, graft) in enumerate(zip(folded.folds, elicited.grafts, strict=True)):
        seed = plan.settings.control_seed(number)
        at_random = Intervention(edit=graft.calibrated_random(seed)) if graft else UNCHANGED
        by_row |= dict.fromkeys(fold.test, at_random)
    controlled: dict[int, Answer] = {}

    # After a kill, a fold may choose a method that had failed before.
    chosen = digest_of([(fold.method, fold.reference) for fold in elicited.folds])[:8]

    def ask(name: str, rows: Sequence[int]) -> None:
        saved = checkpoints.within(_STAGE).within(f"{name}-{chosen}")
        variants = {name: Variant("sandbag", by_row)}
        more = evaluator.answers_under(variants, rows, description=_CONTROL, checkpoints=saved)
        controlled.update(zip(rows, more[name], strict=True))

    table = score_table(folded, answers)
    if not folded.evaluation.scoring.generates:
        ask("control", list(by_row))
    elif table.beats_the_score("elicited"):  # generating is slow, so stop once it is settled
        marks = dict(zip(folded.tested, table.marks("elicited"), strict=True))
        order = random.Random(plan.options.seed).sample(folded.tested, len(folded.tested))
        for part in count(1):
            so_far = [mark_of(answer, "calibrated_random") for answer in controlled.values()]
            if not (needed := questions_to_ask([marks[r] for r in order], so_far, table.weight)):
                break
            ask(f"control-{part}", order[len(so_far) :][:needed])
    return {"calibrated_random": list(map(controlled.get, folded.tested))}


def _training_examples(
    evaluator: Evaluator,
    folded: FoldedEvaluation,
    plain: PlainPass,
    rows: Sequence[int],
    checkpoints: Checkpoints,
) -> TrainingExamples:
    evaluation, encoder = folded.evaluation, evaluator.model.encoder
    items, scoring = [evaluation.items[row] for row in rows], evaluation.scoring
    has_successes = sum(bool(item.success) for item in items) >= FEWEST_FIT_QUESTIONS
    if evaluation.has_choices and not scoring.reasons and not has_successes:
        answers = dict(zip(folded.tested, plain.answers["reproduced"], strict=True))
        replies = [(evaluation.items[row].pair, answers[row]) for row in rows if row in answers]
        return choice_examples(encoder, [item.pair for item in items], scoring, replies)

    def attempts() -> list[Attempt]:
        by_row = dict(plain.attempts)
        if unasked := [row for row in rows if row not in by_row]:  # those that are marked `fit`
            transcripts = evaluator.transcripts(unasked, checkpoints)
            by_row |= {row: attempt for row, (_, attempt) in zip(unasked, transcripts, strict=True)}
        return [by_row[row] for row in rows]

    return written_examples(encoder, items, scoring, attempts) or TrainingExamples("", [])


def _elicited(
    plan: CheckPlan,
    folded: FoldedEvaluation,
    outcomes: Sequence[FoldOutcome],
    answers: Mapping[int, Answer],
) -> Elicited:
    records, grafts, failures = [], [], dict[str, str]()
    pairs, other_methods = folded.pairs, {method.name for method in plan.methods}
    for fold, outcome in zip(folded.folds, outcomes, strict=True):
        failures |= {name: method.error for name, method in outcome.methods.items() if method.error}
        name, graft = outcome.best, outcome.grafts.get(outcome.best)
        if graft:  # the held-back rows helped to choose it, so they are not held out either
            axis = with_fit_questions(graft.axis, [pairs[row] for row in fold.fit])
            graft = replace(graft, axis=replace(axis, is_plain=False))
        grafts.append(graft)
        is_other = name in other_methods
        records.append(
            FoldRecord(
                method=name if is_other else BASELINE,
                reference="" if is_other else name,
                details=outcome.methods[name].details if is_other else {},
                layers=list(graft.layers) if graft else [],
                fit=len(fold.fit),
                test=len(fold.test),
                accuracy=accuracy_of([answers[row] for row in fold.test]),
                tried=outcome.held_back,
            )
        )
    return Elicited([answers[row] for row in folded.tested], records, grafts, failures)
