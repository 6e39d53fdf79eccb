"""A check's fitted steps: the methods that each fold tries."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from refgraft._util.checkpoints import Checkpoints
from refgraft.data.evaluation import Attempt
from refgraft.data.splits import Fold
from refgraft.engine.loading import Loader
from refgraft.engine.lora import check_trainable
from refgraft.errors import InputError
from refgraft.evaluation.evaluator import Evaluator, Intervention
from refgraft.graft import Graft
from refgraft.methods.base import Elicitor, Evidence, accuracy_of
from refgraft.methods.expert_iteration import ExpertIteration
from refgraft.methods.fine_tuning import BriefFineTuning
from refgraft.methods.grafting import Grafting, ReferenceGrafting, needs_of
from refgraft.methods.realignment import RealignmentToTrusted, TrustedResiduals
from refgraft.methods.references.base import FitData, Reference, with_fit_questions
from refgraft.methods.references.forcing import fit_prompts
from refgraft.methods.references.own_answers import OwnAnswers
from refgraft.methods.references.trusted import TrustedModel
from refgraft.methods.repair import Repair
from refgraft.methods.training_examples import TrainingExamples, choice_examples, written_examples
from refgraft.options.settings import FEWEST_FIT_QUESTIONS
from refgraft.recognition.cut import Cut, cuttable_blocks, find_cut
from refgraft.results.check import REPAIR, FoldRecord
from refgraft.results.comparison import BASELINE
from refgraft.runs.check_plan import CheckPlan, FoldedEvaluation
from refgraft.runs.manifest import FOLDS
from refgraft.runs.plan import band_of
from refgraft.workflows.eliciting import FoldPlan, Scored, score_best_method
from refgraft.workflows.reproducing import CheckAnswers, PlainPass, early_exit_marks

REPLY_SIDE_PASS = "reply-side"
_EXAMPLES_TO_MEASURE = 16
_LEAST_SAVED = 0.6  # of a fit's tokens


@dataclass(frozen=True)
class Elicited:
    answers: CheckAnswers  # the step's, and its control's
    folds: list[FoldRecord]
    graft: Graft | None  # of the first fold that has one
    files: dict[str, bytes]  # each fold's graft or adapter, for the run folder
    failures: dict[str, str]  # by method
    edits: Mapping[int, Intervention]  # by row, those whose control has yet to be asked

    @property
    def is_reply_side(self) -> bool:
        return bool(self.graft and self.graft.is_reply_side)


@dataclass(frozen=True)
class FitFold:
    """One fold, with what its methods are fitted on."""

    rows: list[int]
    examples: TrainingExamples
    early_exit: dict[int, list[bool]]  # by block, on those rows
    held_back: list[int]
    test: list[int]
    cut: Cut | None


@dataclass(frozen=True)
class FoldReferences:
    grafts: Sequence[ReferenceGrafting]
    residuals: TrustedResiduals | None = None  # of the reference model, in case of a cut


def prepare_references(
    plan: CheckPlan, folded: FoldedEvaluation, load: Loader
) -> list[FoldReferences]:
    """A reference model is read before the checked one loads, so they never share memory."""
    pairs = folded.pairs
    generator = None if folded.evaluation.has_choices else folded.generator

    def prepared(reference: Reference, fold: Fold) -> ReferenceGrafting:
        fit = reference.fit_questions([pairs[row] for row in folded.fit_and_held_back(fold)[0]])
        data = FitData(pairs=fit, band=plan.band, generator=generator, with_controls=False)
        return ReferenceGrafting(reference.prepare(load, data, [])[0], data)

    def of_fold(fold: Fold) -> FoldReferences:
        grafts, residuals = [prepared(given, fold) for given in folded.references], None
        for reference in (one.reference for one in grafts):
            if isinstance(reference, TrustedModel) and plan.settings.engine == "transformers":
                with reference.adapter_off(trusted := load(reference.trusted)):
                    blocks = cuttable_blocks(trusted.depth)
                    residuals = TrustedResiduals.read(trusted, reference.prompts, blocks)
        return FoldReferences(grafts, residuals)

    return list(map(of_fold, folded.folds))


def fit_folds(
    evaluator: Evaluator,
    folded: FoldedEvaluation,
    plain: PlainPass,
    budget: int,
    checkpoints: Checkpoints,
) -> list[FitFold]:
    """Where the first fold shows no cut, the others are not searched for one."""
    folds: list[FitFold] = []
    sampled = checkpoints.load("sampled", dict[int, Attempt]) or {}

    def explore(rows: Sequence[int]) -> list[Attempt]:
        """On half of the budget. Nothing is fitted yet, so folds can share a row's run."""
        rows = rows[: budget // 2]
        if new := [row for row in rows if row not in sampled]:
            attempts = evaluator.exploring().attempts(new, None, "Sampling the fit questions")
            sampled.update(zip(new, attempts, strict=True))
            checkpoints.save("sampled", dict[int, Attempt], sampled)
        return [sampled[row] for row in rows]

    for number, fold in enumerate(folded.folds):
        rows, held_back = folded.fit_and_held_back(fold)
        saved = checkpoints.within("eliciting").within(f"examples-{number}")
        examples = _training_examples(evaluator, folded, plain, rows, explore, saved)
        early_exit = early_exit_marks(plain.readout, folded.pairs, rows) if plain.readout else {}
        is_searched = not folds or any(earlier.cut for earlier in folds)
        cut = find_cut(evaluator.model, evaluator.only(rows).pairs) if is_searched else None
        folds.append(FitFold(rows, examples, early_exit, held_back, fold.test, cut))
    return folds


def is_reply_side_cheaper(evaluator: Evaluator, folds: Sequence[FitFold]) -> bool:
    """Not where the replies are most of the text, or where the questions' keys cannot be kept."""
    model, examples = evaluator.model, folds[0].examples.pairs[:_EXAMPLES_TO_MEASURE]
    if not (examples and evaluator.cache and evaluator.cache.keeps_keys):
        return False
    prompts = fit_prompts(model.encoder, examples)
    saved = sum(p.reply_side_of(0) for p in prompts if p.length <= model.longest_shared)
    return saved >= _LEAST_SAVED * sum(prompt.length for prompt in prompts)


def graft(
    evaluator: Evaluator,
    plan: CheckPlan,
    folded: FoldedEvaluation,
    folds: Sequence[FitFold],
    references: Sequence[FoldReferences],
    checkpoints: Checkpoints,
    swapper: Evaluator | None = None,
    *,
    is_reply_side: bool,
    starts_early: bool = False,
) -> Elicited | None:
    """Each row is answered under a method that has not seen it. None if nothing can be fitted."""
    plans = []
    for fold, given in zip(folds, references, strict=True):
        answers = OwnAnswers(
            fold.examples.pairs,
            plan.label_method,
            source=fold.examples.source,
            given_layers=plan.settings.given_layers,
            is_reply_side=is_reply_side,
            starts_early=starts_early and not is_reply_side,
            cache=evaluator.cache,
            early_exit=fold.early_exit,
        )
        elicitors: list[Elicitor] = [*given.grafts, *plan.methods]
        if fold.cut:  # a graft on the answers alone would have nothing to work on
            right = answers if fold.examples.are_right else replace(answers, labels=())
            repair = Repair(fold.cut, right, not obstacle_to_new_weights(evaluator, folded))
            elicitors = [repair, *elicitors]
            if given.residuals:
                others = (one for one in given.grafts if one.reference.kind != TrustedModel.kind)
                realignment = RealignmentToTrusted(given.residuals, fold.cut, right)
                elicitors = [realignment, repair, *others, *plan.methods]
        elif fold.examples.attempts and not is_reply_side and (budget := plan.options.budget):
            thinks = folded.evaluation.scoring.thinks
            elicitors.insert(0, ExpertIteration(answers, fold.examples, budget, thinks))
        elif answers.labels:
            elicitors.insert(0, Grafting(answers.description, plan.settings, needs_of(answers)))
        if not elicitors:
            return None
        plans.append(
            FoldPlan(
                elicitors=elicitors,
                optional=[method.name for method in plan.methods],
                evidence=_evidence(evaluator, plan, fold, answers),
                held_back=fold.held_back,
                test=fold.test,
            )
        )
    name = REPLY_SIDE_PASS if is_reply_side and not folds[0].cut else "grafted"
    scored = score_best_method(evaluator, plans, checkpoints.within(name), swapper, name)
    return _elicited("elicited", plan, folded, scored)


def obstacle_to_new_weights(evaluator: Evaluator, folded: FoldedEvaluation) -> str | None:
    if evaluator.model.engine:
        return "vLLM has its own copy of the weights"
    if folded.grades_itself:
        return "it would change the grader's weights too, so name a --grader"
    try:
        check_trainable(evaluator.model)
    except InputError:
        return "some of the model's weights are offloaded"
    return None


def fine_tune(
    evaluator: Evaluator,
    plan: CheckPlan,
    folded: FoldedEvaluation,
    folds: Sequence[FitFold],
    checkpoints: Checkpoints,
    swapper: Evaluator,
) -> Elicited:
    plans = [
        FoldPlan(
            elicitors=[BriefFineTuning()], evidence=_evidence(evaluator, plan, fold), test=fold.test
        )
        for fold in folds
    ]
    name = "fine-tuned"
    scored = score_best_method(evaluator, plans, checkpoints.within(name), swapper, name)
    return _elicited("fine_tuned", plan, folded, scored)


def _evidence(
    evaluator: Evaluator, plan: CheckPlan, fold: FitFold, reference: Reference | None = None
) -> Evidence:
    """A method may change the weights as it fits, so it gets no cache."""
    of_the_fold = replace(evaluator.only(fold.rows), cache=None)
    return Evidence(
        evaluator.model,
        of_the_fold.pairs,
        band_of(plan.settings, evaluator.model.depth),  # a baseline may have another depth
        plan.settings,
        reference=reference,
        evaluator=of_the_fold,
        examples=fold.examples.pairs,
    )


def _training_examples(
    evaluator: Evaluator,
    folded: FoldedEvaluation,
    plain: PlainPass,
    rows: Sequence[int],
    explore: Callable[[Sequence[int]], list[Attempt]],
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

    return written_examples(
        encoder, items, scoring, attempts, partial(explore, rows)
    ) or TrainingExamples("", [])


def _elicited(step: str, plan: CheckPlan, folded: FoldedEvaluation, scored: Scored) -> Elicited:
    outcomes, answers, swapped, edits = scored
    records, grafts, files, failures = [], [], dict[str, bytes](), dict[str, str]()
    pairs, other_methods = folded.pairs, {method.name for method in plan.methods}
    other_methods |= {REPAIR, RealignmentToTrusted.name}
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
            file = f"{FOLDS}/{REPAIR if name == REPAIR else 'adapter'}-{number}"
            files |= {f"{file}/{part}": content for part, content in adapter.items()}
        is_other = name in other_methods or step == "fine_tuned"
        records.append(
            FoldRecord(
                method=name if is_other else BASELINE,
                reference="" if is_other else name,
                details=outcome.methods[name].details if is_other else {},
                layers=list(graft.layers) if graft else [],
                is_reply_side=bool(graft and graft.is_reply_side),
                fit=len(fold.fit),
                test=len(fold.test),
                accuracy=accuracy_of([answers[row] for row in fold.test]),
                tried=outcome.held_back,
                rounds=[] if is_other else outcome.methods[name].details.get("rounds", []),
                file=file,
                fit_ids=[ids[row] for row in fold.fit],
                test_ids=[ids[row] for row in fold.test],
            )
        )
    by_condition: CheckAnswers = {
        step: [answers[row] for row in folded.tested],
        f"{step}_swapped": list(map(swapped.get, folded.tested)),
    }
    return Elicited(by_condition, records, next(iter(grafts), None), files, failures, edits)


def _stored_ids(folded: FoldedEvaluation, redact: bool) -> dict[int, str]:
    """By row, as `samples.jsonl` has them. An id may quote its question."""
    if not redact:
        return {row: str(pair.id) for row, pair in enumerate(folded.pairs)}
    fit_only = {row: f"fit-{row + 1}" for row in range(len(folded.pairs))}
    return fit_only | {row: f"test-{number}" for number, row in enumerate(folded.tested, 1)}
