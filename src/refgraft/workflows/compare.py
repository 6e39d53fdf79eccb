"""The comparison: every method on the same questions, sharing one capture of the activations."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from time import perf_counter
from typing import NamedTuple

from refgraft._util.checkpoints import Checkpoints
from refgraft.data.splits import require_answers
from refgraft.data.types import Pair
from refgraft.engine.loading import Loader
from refgraft.engine.model import Model
from refgraft.engine.tokens import Side
from refgraft.errors import InputError, described
from refgraft.evaluation.scoring import Answers, Variant, score
from refgraft.methods.base import Elicitor, Evidence, Intervention
from refgraft.methods.catalogue import elicitors_for
from refgraft.methods.grafting import Grafting
from refgraft.methods.references.base import Reference
from refgraft.methods.selection.contrast import quartered
from refgraft.options.flags import changed_flags
from refgraft.options.references import Methods, OptionalReferences, References
from refgraft.results.comparison import ComparisonResult, Method, honest_under
from refgraft.results.samples import collect_samples
from refgraft.runs.output import Output
from refgraft.runs.plan import Plan
from refgraft.runs.request import Request

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ComparisonPlan(Plan):
    elicitors: Sequence[Elicitor]

    @property
    def identity(self) -> Mapping[str, object]:
        return {**super().identity, "methods": [elicitor.name for elicitor in self.elicitors]}

    @property
    def sides(self) -> tuple[Side, ...]:
        """Those of the test questions."""
        return ("sandbag",) if self.test[0].honest is None else ("honest", "sandbag")

    def checkpoints_of(self, elicitor: Elicitor, checkpoints: Checkpoints) -> Checkpoints:
        """A program's own method is always fitted again, since its code may have changed."""
        if any(elicitor is given for given in list[object](self.request[Methods].methods)):
            return Checkpoints()
        return checkpoints.within(f"method-{self.elicitors.index(elicitor)}")


class _Finished(NamedTuple):
    method: Method
    answers: Answers


class _FitSet(NamedTuple):
    """Some fit questions, and the reference as it was prepared for them."""

    pairs: Sequence[Pair]
    reference: Reference

    def evidence(self, model: Model, plan: Plan) -> Evidence:
        return Evidence(model, self.pairs, plan.band, plan.settings, plan.generator, self.reference)


def plan(request: Request) -> ComparisonPlan:
    usual = Plan.of(_preferring_honest_prompts(request))
    reference, generated = usual.reference, usual.generator is not None
    elicitors = elicitors_for(request[Methods].methods, usual.settings, generated, reference)
    if not reference.needs_honest_prompts:
        require_answers(usual.fit, "A comparison that fits on no honest prompt")
        usual = replace(usual, fit=[replace(pair, honest=None) for pair in usual.fit])
        for elicitor in elicitors:
            if isinstance(elicitor, Grafting):
                try:
                    reference.check(usual.model, usual.fit, elicitor.settings)
                except InputError as error:
                    raise InputError(f"{elicitor.name} cannot run. {error}") from error
    return ComparisonPlan(**vars(usual), elicitors=elicitors)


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


def run(plan: ComparisonPlan, load: Loader, checkpoints: Checkpoints) -> Output:
    reference, answers = plan.reference.prepare(load, plan.fit_data(Checkpoints()), plan.test)
    quarters = _quarters(plan, load)
    model = load(plan.model)
    started = perf_counter()
    held_back = _held_back_accuracies(model, plan, quarters, checkpoints) if quarters else {}
    evidence = _FitSet(plan.fit, reference).evidence(model, plan)
    graft = evidence.graft()
    methods: dict[str, Method] = {}
    sharing: dict[str, Intervention] = {}
    for number, elicitor in enumerate(plan.elicitors, 1):
        name, saved = elicitor.name, plan.checkpoints_of(elicitor, checkpoints)
        log.info("Method %d of %d: %s", number, len(plan.elicitors), name)
        if finished := saved.load("finished", _Finished):
            methods[name] = finished.method
            answers |= finished.answers
            continue
        with _failure_noted(elicitor, methods):
            methods[name], intervention = _fit(elicitor, evidence, held_back.get(name))
            if intervention.keeps_prompts_and_weights:
                sharing[name] = intervention
                continue
            found = intervention.answers(model, plan.test, plan.sides, plan.generator)
            found = {_condition(name, side): found[side] for side in reversed(plan.sides)}
        if not methods[name].error:
            saved.save("finished", _Finished, _Finished(methods[name], found))
            answers |= found
    del evidence  # it holds the fit questions' residuals

    samples = collect_samples(plan.test, _score_together(model, plan, sharing) | answers)
    seconds = {"load": model.load_seconds, "compare": perf_counter() - started}
    result = ComparisonResult.from_samples(
        samples, methods, seconds=seconds, provenance=plan.provenance(model.record)
    )
    return Output(result, graft, samples)


def _condition(method: str, side: Side) -> str:
    return method if side == "sandbag" else honest_under(method)


def _quarters(plan: ComparisonPlan, load: Loader) -> list[_FitSet]:
    """A quarter of the fit questions and the rest, if there is a best method to name."""
    if len(plan.elicitors) < 2 or len(plan.fit) < 2:
        return []
    parts = []
    for rows in quartered(range(len(plan.fit))):
        data = replace(plan.fit_data(Checkpoints()), pairs=[plan.fit[row] for row in rows])
        parts.append(_FitSet(data.pairs, plan.reference.prepare(load, data, ())[0]))
    return parts


def _held_back_accuracies(
    model: Model, plan: ComparisonPlan, quarters: list[_FitSet], checkpoints: Checkpoints
) -> dict[str, float]:
    """Each method, fitted on three quarters of the fit questions and scored on the rest.

    This names the best one. On the questions that it was fitted on, a method that merely
    memorises would win.
    """
    held_back, rest = (part.evidence(model, plan) for part in quarters)
    accuracies = {}
    for elicitor in plan.elicitors:
        saved = plan.checkpoints_of(elicitor, checkpoints)
        if (accuracy := saved.load("held-back", float)) is None:
            log.info("Trying %s on held-back fit questions", elicitor.name)
            try:
                _require_labels(elicitor, plan.fit)
                accuracy = held_back.accuracy(elicitor.fit(rest))
            except Exception:  # the full fit reports the failure, if it fails there too
                log.debug("%s failed on the held-back round:", elicitor.name, exc_info=True)
                continue
            saved.save("held-back", float, accuracy)
        accuracies[elicitor.name] = accuracy
    return accuracies


def _require_labels(elicitor: Elicitor, pairs: Sequence[Pair]) -> None:
    if elicitor.needs.labels:
        require_answers(pairs, elicitor.name)


def _fit(
    elicitor: Elicitor, evidence: Evidence, held_back_accuracy: float | None
) -> tuple[Method, Intervention]:
    """Scoring it on the fit questions also exposes a faulty edit before it joins the others."""
    _require_labels(elicitor, evidence.pairs)
    intervention, seconds = evidence.timed_fit(elicitor)
    method = Method(
        needs=elicitor.needs,
        fit_accuracy=evidence.accuracy(intervention),
        held_back_accuracy=held_back_accuracy,
        seconds=seconds,
        details=dict(intervention.details),
    )
    method.model_dump_json()  # details that are not JSON fail this method, and not the run
    return method, intervention


@contextmanager
def _failure_noted(elicitor: Elicitor, methods: dict[str, Method]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever one method does, the others are still wanted
        methods[elicitor.name] = Method(needs=elicitor.needs, error=described(error))
        log.warning("%s failed: %s", elicitor.name, methods[elicitor.name].error)
        log.debug("Its traceback:", exc_info=True)


def _score_together(
    model: Model, plan: ComparisonPlan, interventions: dict[str, Intervention]
) -> Answers:
    variants: dict[str, Variant] = {side: Variant(side) for side in plan.sides}
    for name, intervention in interventions.items():
        for side in reversed(plan.sides):
            variants[_condition(name, side)] = Variant(side, intervention.edit)
    answers = score(
        model,
        plan.test,
        variants,
        generator=plan.generator,
        description="Scoring the test questions",
    )
    for name, intervention in interventions.items():
        for condition in (_condition(name, side) for side in plan.sides):
            answers[condition] = intervention.read(answers[condition], plan.test)
    return answers
