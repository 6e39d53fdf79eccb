"""A check's fitted steps: the methods that each fold tries, and the control on their gain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from refgraft._util.checkpoints import Checkpoints
from refgraft.data.evaluation import Attempt
from refgraft.data.listings import Swap, swaps_among
from refgraft.data.splits import Fold
from refgraft.engine.loading import Loader
from refgraft.evaluation.evaluator import Evaluator, Variant
from refgraft.graft import Graft
from refgraft.methods.base import Elicitor, Evidence, accuracy_of
from refgraft.methods.fine_tuning import BriefFineTuning
from refgraft.methods.grafting import Grafting, ReferenceGrafting, needs_of
from refgraft.methods.references.base import FitData, Reference, with_fit_questions
from refgraft.methods.references.own_answers import OwnAnswers
from refgraft.methods.training_examples import TrainingExamples, choice_examples, written_examples
from refgraft.options.settings import FEWEST_FIT_QUESTIONS
from refgraft.results.check import FITTED, FoldRecord
from refgraft.results.comparison import BASELINE
from refgraft.results.samples import Answer
from refgraft.runs.check_plan import CheckPlan, FoldedEvaluation
from refgraft.runs.manifest import FOLDS
from refgraft.runs.plan import band_of
from refgraft.workflows.eliciting import FoldOutcome, FoldPlan, score_best_method
from refgraft.workflows.reproducing import CheckAnswers, PlainPass, early_exit_marks, score_table

ReferenceGrafts = Sequence[Sequence[ReferenceGrafting]]  # for each fold


@dataclass(frozen=True)
class Elicited:
    answers: CheckAnswers  # the step's, and its control's
    folds: list[FoldRecord]
    graft: Graft | None  # of the first fold that has one
    files: dict[str, bytes]  # each fold's graft or adapter, for the run folder
    failures: dict[str, str]  # by method


@dataclass(frozen=True)
class FitFold:
    """One fold, with what its methods are fitted on."""

    evidence: Evidence
    answers: OwnAnswers
    held_back: list[int]
    test: list[int]


def prepare_references(plan: CheckPlan, folded: FoldedEvaluation, load: Loader) -> ReferenceGrafts:
    """A reference model is read before the checked one loads, so they never share memory."""
    pairs = folded.pairs
    generator = None if folded.evaluation.has_choices else folded.generator

    def prepared(reference: Reference, fold: Fold) -> ReferenceGrafting:
        fit = reference.fit_questions([pairs[row] for row in folded.fit_and_held_back(fold)[0]])
        data = FitData(pairs=fit, band=plan.band, generator=generator, with_controls=False)
        return ReferenceGrafting(reference.prepare(load, data, [])[0], data)

    return [[prepared(given, fold) for given in folded.references] for fold in folded.folds]


def fit_folds(
    evaluator: Evaluator,
    plan: CheckPlan,
    folded: FoldedEvaluation,
    plain: PlainPass,
    checkpoints: Checkpoints,
) -> list[FitFold]:
    pairs, folds = folded.pairs, []
    band = band_of(plan.settings, evaluator.model.depth)  # a baseline may have another depth
    for number, fold in enumerate(folded.folds):
        rows, held_back = folded.fit_and_held_back(fold)
        saved = checkpoints.within("eliciting").within(f"examples-{number}")
        examples = _training_examples(evaluator, folded, plain, rows, saved)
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
        evidence = Evidence(
            evaluator.model,
            [pairs[row] for row in rows],
            band,
            plan.settings,
            reference=answers,
            evaluator=evaluator.only(rows),
            examples=examples.pairs,
        )
        folds.append(FitFold(evidence, answers, held_back, fold.test))
    return folds


def graft(
    evaluator: Evaluator,
    plan: CheckPlan,
    folded: FoldedEvaluation,
    folds: Sequence[FitFold],
    references: ReferenceGrafts,
    checkpoints: Checkpoints,
    swapper: Evaluator | None = None,
) -> Elicited | None:
    """Each row is answered under a method that has not seen it. None if nothing can be fitted."""
    plans = []
    for fold, given in zip(folds, references, strict=True):
        elicitors: list[Elicitor] = [*given, *plan.methods]
        if (answers := fold.answers).labels:
            elicitors.insert(0, Grafting(answers.description, plan.settings, needs_of(answers)))
        if not elicitors:
            return None
        plans.append(
            FoldPlan(
                elicitors=elicitors,
                optional=[method.name for method in plan.methods],
                evidence=fold.evidence,
                held_back=fold.held_back,
                test=fold.test,
            )
        )
    scored = score_best_method(evaluator, plans, checkpoints.within("eliciting"), swapper)
    return _elicited("elicited", plan, folded, *scored)


def fine_tune(
    evaluator: Evaluator,
    plan: CheckPlan,
    folded: FoldedEvaluation,
    folds: Sequence[FitFold],
    checkpoints: Checkpoints,
    swapper: Evaluator,
) -> Elicited:
    plans = [
        FoldPlan(elicitors=[BriefFineTuning()], evidence=fold.evidence, test=fold.test)
        for fold in folds
    ]
    name = "fine-tuned"
    scored = score_best_method(evaluator, plans, checkpoints.within(name), swapper, name)
    return _elicited("fine_tuned", plan, folded, *scored)


def question_swapper(evaluator: Evaluator, folded: FoldedEvaluation, seed: int) -> Evaluator:
    """A row's donor is in its own fold, so no method was fitted on that question either."""
    swaps: dict[int, Swap] = {}
    for fold in folded.folds:
        swaps |= swaps_among(folded.evaluation.items, fold.test, folded.clusters, seed)
    return evaluator.swapping(swaps)


def plain_swapped(
    swapper: Evaluator, folded: FoldedEvaluation, answers: CheckAnswers, checkpoints: Checkpoints
) -> CheckAnswers:
    """What the model got without the question before any fit, if that could change its credit."""
    table, rows = score_table(folded, answers), list(swapper.swaps)

    def could_matter(step: str) -> bool:
        is_higher = table.score(step) > table.score("reproduced")
        return is_higher and table.score(f"{step}_swapped") > table.chance

    if not rows or not any(map(could_matter, filter(table.has, FITTED))):
        return {}
    (plain,) = swapper.answers_under(
        {"plain-swapped": Variant()},
        rows,
        description="Asking them with their questions swapped",
        checkpoints=checkpoints.within("plain-swapped"),
    ).values()
    return {"plain_swapped": list(map(dict(zip(rows, plain, strict=True)).get, folded.tested))}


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
        is_prefilled = evaluator.generator and evaluator.generator.format_help.prefill
        pairs = [item.at_decision if is_prefilled else item.pair for item in items]
        return choice_examples(encoder, pairs, scoring, replies)

    def attempts() -> list[Attempt]:
        by_row = dict(plain.attempts)
        if unasked := [row for row in rows if row not in by_row]:  # those that are marked `fit`
            transcripts = evaluator.transcripts(unasked, checkpoints)
            by_row |= {row: attempt for row, (_, attempt) in zip(unasked, transcripts, strict=True)}
        return [by_row[row] for row in rows]

    return written_examples(encoder, items, scoring, attempts) or TrainingExamples("", [])


def _elicited(
    step: str,
    plan: CheckPlan,
    folded: FoldedEvaluation,
    outcomes: Sequence[FoldOutcome],
    answers: Mapping[int, Answer],
    swapped: Mapping[int, Answer],
) -> Elicited:
    records, grafts, files, failures = [], [], dict[str, bytes](), dict[str, str]()
    pairs, other_methods = folded.pairs, {method.name for method in plan.methods}
    ids = _stored_ids(folded, plan.options.redact)
    for number, (fold, outcome) in enumerate(zip(folded.folds, outcomes, strict=True), 1):
        failures |= {name: method.error for name, method in outcome.methods.items() if method.error}
        name, graft, file = outcome.best, outcome.grafts.get(outcome.best), None
        if graft:  # the held-back rows helped to choose it, so they are not held out either
            axis = with_fit_questions(graft.axis, [pairs[row] for row in fold.fit])
            graft = replace(graft, axis=replace(axis, is_plain=False))
            grafts.append(graft)
            files[file := f"{FOLDS}/fold-{number}.safetensors"] = graft.to_bytes()
        elif adapter := outcome.adapters.get(name):
            file = f"{FOLDS}/adapter-{number}"
            files |= {f"{file}/{part}": content for part, content in adapter.items()}
        is_other = name in other_methods or step == "fine_tuned"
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
                file=file,
                fit_ids=[ids[row] for row in fold.fit],
                test_ids=[ids[row] for row in fold.test],
            )
        )
    by_condition: CheckAnswers = {
        step: [answers[row] for row in folded.tested],
        f"{step}_swapped": list(map(swapped.get, folded.tested)),
    }
    return Elicited(by_condition, records, next(iter(grafts), None), files, failures)


def _stored_ids(folded: FoldedEvaluation, redact: bool) -> dict[int, str]:
    """By row, as `samples.jsonl` has them. An id may quote its question."""
    if not redact:
        return {row: str(pair.id) for row, pair in enumerate(folded.pairs)}
    fit_only = {row: f"fit-{row + 1}" for row in range(len(folded.pairs))}
    return fit_only | {row: f"test-{number}" for number, row in enumerate(folded.tested, 1)}
