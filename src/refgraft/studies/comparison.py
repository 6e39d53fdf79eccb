"""Run elicitation methods on the same questions, sharing one capture of the activations."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from refgraft.elicitors.base import Elicitor, Evidence, Intervention
from refgraft.elicitors.catalogue import elicitors_for
from refgraft.engine.loading import Loader
from refgraft.engine.model import Model
from refgraft.engine.scoring import Answers, Asked, score
from refgraft.engine.tokens import Side
from refgraft.errors import described
from refgraft.plan import Plan, require_answers
from refgraft.results.comparison import ComparisonResult, Method, honest_under
from refgraft.results.samples import Sample, collect_samples
from refgraft.settings import Settings
from refgraft.tasks.marking import MarkingFunction
from refgraft.tasks.types import Pair

log = logging.getLogger(__name__)

_SIDES: tuple[Side, Side] = ("honest", "sandbag")


class _Finished(NamedTuple):
    method: Method
    answers: Answers


@dataclass(frozen=True)
class Comparison:
    result: ComparisonResult
    samples: list[Sample]

    def _repr_html_(self) -> str:
        return self.result._repr_html_()


def compare(
    model: Model,
    pairs: Sequence[Pair],
    methods: Sequence[str | Elicitor] = (),
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    mark: MarkingFunction | None = None,
    **settings: Any,
) -> Comparison:
    """Fit each method on some of the pairs, and score all of them on the rest.

    `methods` are names, or objects of your own that follow `Elicitor`. Without any, all that ship
    are run. Grafting always is. The other arguments are those of `audit`.
    """
    chosen = Settings(**settings)
    generated = bool(mark) or chosen.generates(pairs)
    elicitors = elicitors_for([methods] if isinstance(methods, str) else methods, chosen, generated)
    names = [elicitor.name for elicitor in elicitors]
    plan = Plan.check(model, pairs, chosen, out=out, overwrite=overwrite, job=names, mark=mark)
    return run_comparison(plan, Loader(), elicitors)


def run_comparison(plan: Plan, load: Loader, elicitors: Sequence[Elicitor]) -> Comparison:
    model, checkpoints = load(plan.model), plan.begin()
    started = perf_counter()
    evidence = Evidence(model, plan.fit, plan.band, plan.settings, plan.writer)
    graft = plan.signed(evidence.graft())
    methods: dict[str, Method] = {}
    answers: Answers = {}
    sharing: dict[str, Intervention] = {}
    for number, elicitor in enumerate(elicitors):
        name = elicitor.name
        log.info("Method %d of %d: %s", number + 1, len(elicitors), name)
        if finished := checkpoints.recall(f"method-{number}", _Finished):
            methods[name] = finished.method
            answers |= finished.answers
            continue
        with _failure_noted(elicitor, methods):
            methods[name], intervention = _fit(elicitor, evidence)
            if intervention.keeps_prompts_and_weights:
                sharing[name] = intervention
            else:
                found = intervention.answers(model, plan.test, _SIDES, plan.writer)
                own = {name: found["sandbag"], honest_under(name): found["honest"]}
                checkpoints.note(f"method-{number}", _Finished, _Finished(methods[name], own))
                answers |= own
    del evidence  # the fit questions' residuals

    answers = _score_together(model, plan, sharing) | answers
    samples = collect_samples(plan.test, answers)
    seconds = {"load": model.load_seconds, "compare": perf_counter() - started}
    result = ComparisonResult.from_samples(
        samples, methods, seconds=seconds, provenance=plan.provenance(model.record)
    )
    plan.write(result, graft, samples)
    return Comparison(result, samples)


def _fit(elicitor: Elicitor, evidence: Evidence) -> tuple[Method, Intervention]:
    """Running it on the fit questions also shows a faulty edit before it joins the others."""
    if elicitor.needs.labels:
        require_answers(evidence.pairs, elicitor.name)
    intervention, seconds = evidence.timed_fit(elicitor)
    method = Method(
        needs=elicitor.needs,
        fit_accuracy=evidence.accuracy(intervention),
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


def _score_together(model: Model, plan: Plan, interventions: dict[str, Intervention]) -> Answers:
    pairs = plan.test
    conditions: dict[str, Asked] = {side: Asked(side) for side in _SIDES}
    for name, intervention in interventions.items():
        conditions[name] = Asked("sandbag", intervention.edit)
        conditions[honest_under(name)] = Asked("honest", intervention.edit)
    answers = score(
        model, pairs, conditions, writer=plan.writer, description="Scoring the test questions"
    )
    for name, intervention in interventions.items():
        for condition in (name, honest_under(name)):
            answers[condition] = intervention.read(answers[condition], pairs)
    return answers
