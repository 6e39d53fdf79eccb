"""The comparison: every method is fitted on the same questions, and scored on the same others."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from time import perf_counter

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.progress import quietly
from refgraft.data.splits import has_answer, require_answers
from refgraft.data.types import Pair
from refgraft.engine.loading import Loader
from refgraft.engine.model import Model
from refgraft.engine.tokens import Side
from refgraft.errors import InputError
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import Variant
from refgraft.evaluation.parsing.choices import chosen
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.methods.base import Elicitor, Evidence
from refgraft.methods.catalogue import elicitors_for
from refgraft.methods.references.base import Reference
from refgraft.methods.selection.contrast import quartered
from refgraft.options.flags import changed_flags
from refgraft.options.references import Methods, OptionalReferences, References
from refgraft.results.comparison import BASELINE, ComparisonResult
from refgraft.results.samples import collect_samples
from refgraft.runs.output import Output
from refgraft.runs.plan import Plan
from refgraft.runs.request import Request
from refgraft.workflows.eliciting import FoldPlan, score_every_method

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ComparisonPlan(Plan):
    elicitors: Sequence[Elicitor]

    @property
    def identity(self) -> Mapping[str, object]:
        return {**super().identity, "methods": [elicitor.name for elicitor in self.elicitors]}


def plan(request: Request) -> ComparisonPlan:
    usual = Plan.of(_preferring_honest_prompts(request))
    reference, generates = usual.reference, usual.generator is not None
    elicitors = elicitors_for(request[Methods].methods, usual.settings, generates, reference)
    if not reference.needs_honest_prompts:
        require_answers(usual.fit, "A comparison that fits on no honest prompt")
        usual = replace(usual, fit=[replace(pair, honest=None) for pair in usual.fit])
    return ComparisonPlan(**vars(usual), elicitors=elicitors)


def run(plan: ComparisonPlan, load: Loader, checkpoints: Checkpoints) -> Output:
    fit_rows, data = range(len(plan.fit)), plan.fit_data(Checkpoints())
    test_rows = range(len(plan.fit), len(plan.fit) + len(plan.test))
    reference, reference_answers = plan.reference.prepare(load, data, plan.test)
    held_back, rest, trial_reference = list[int](), list[int](), reference
    if len(plan.elicitors) > 1 and len(plan.fit) > 1:  # so there is a best method to name
        held_back, rest = quartered(fit_rows)
        trial_data = replace(data, pairs=[plan.fit[row] for row in rest])
        trial_reference, _ = plan.reference.prepare(load, trial_data, ())

    model = load(plan.model)
    started = perf_counter()
    pairs = [*_with_honest_answers(model, plan.fit, plan.generator), *plan.test]
    evaluator = DirectEvaluator(model, pairs, plan.generator)

    def evidence(rows: Sequence[int], prepared: Reference) -> Evidence:
        as_given, marking = [plan.fit[row] for row in rows], evaluator.only(rows)
        return Evidence(
            model, as_given, plan.band, plan.settings, reference=prepared, evaluator=marking
        )

    fold = FoldPlan(
        elicitors=plan.elicitors,
        optional=[elicitor.name for elicitor in plan.elicitors if elicitor.name != BASELINE],
        evidence=evidence(fit_rows, reference),
        trial_evidence=evidence(rest, trial_reference),
        held_back=held_back,
        test=test_rows,
    )
    sides: list[Side] = ["sandbag"] if plan.test[0].honest is None else ["honest", "sandbag"]
    outcome, by_row = score_every_method(evaluator, fold, sides, checkpoints)

    answers = {condition: list(by_row[condition].values()) for condition in (*sides, *by_row)}
    samples = collect_samples(plan.test, answers | reference_answers)
    seconds = {"load": model.load_seconds, "compare": perf_counter() - started}
    result = ComparisonResult.from_samples(
        samples, outcome.methods, seconds=seconds, provenance=plan.provenance(model.record)
    )
    return Output(result, outcome.grafts[BASELINE], samples)


def _preferring_honest_prompts(request: Request) -> Request:
    """With no reference flag, the fit questions' answers serve only if no prompt is honest."""
    references = request[OptionalReferences]
    if references.names_a_reference:
        return request
    if all(pair.honest is None for pair in request.pairs or ()):
        log.info("With no honest prompts, every method is fitted on the fit questions' answers.")
        return request
    if changed_flags(references, ["label_method"]):
        raise InputError("These questions have honest prompts, so --label-method needs --blind.")
    others = (group for group in request.flags if not isinstance(group, References))
    return replace(request, flags=(*others, References()))


def _with_honest_answers(
    model: Model, pairs: Sequence[Pair], generator: ReplyGenerator | None
) -> list[Pair]:
    """A fit question with no answer is marked against what the model says when it is honest."""
    answered = list(pairs)
    if not (rows := [row for row, pair in enumerate(pairs) if not has_answer(pair)]):
        return answered
    if generator:  # these replies cannot be marked, so they are only written
        written = generator.reply_to(model, [pairs[row] for row in rows], "honest")
        for row, (_, reply) in zip(rows, written, strict=True):
            choice = chosen(reply.text, pairs[row].choices)
            answered[row] = replace(pairs[row], answer=choice, completion=reply.text)
        return answered
    with quietly():
        honest = DirectEvaluator(model, pairs).answers_under({"honest": Variant("honest")}, rows)
    for row, answer in zip(rows, honest["honest"], strict=True):
        answered[row] = replace(pairs[row], answer=answer.predicted)
    return answered
