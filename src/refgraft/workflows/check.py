"""The check: evaluation → reproduce → elicit → control → baseline → result."""

import logging
from dataclasses import replace
from time import perf_counter

from refgraft._util.checkpoints import Checkpoints
from refgraft.engine.loading import Loader
from refgraft.results.check import CheckSeconds, EvaluationRecord
from refgraft.results.check_assembly import Observed, check_result
from refgraft.results.records import ModelRecord
from refgraft.runs.check_plan import CheckPlan, FoldedEvaluation
from refgraft.runs.commands import next_step
from refgraft.runs.output import Output
from refgraft.runs.request import Request
from refgraft.serving.engine import check_engine
from refgraft.workflows.check_eliciting import (
    Elicited,
    ReferenceGrafts,
    control,
    elicit,
    prepare_references,
)
from refgraft.workflows.harnesses import Harness, TaskPlan, harness_for
from refgraft.workflows.reproducing import (
    CheckAnswers,
    Reproduced,
    by_block,
    plain_pass,
    reproduce,
    score_table,
)

log = logging.getLogger(__name__)


def plan(request: Request) -> CheckPlan:
    made = TaskPlan.of(request) if request.task_name else CheckPlan.of(request)
    for source in (made.model, *([made.baseline.trusted] if made.baseline else [])):
        check_engine(source, made.settings, generates=made.generates)
    return made


def run(plan: CheckPlan, load: Loader, checkpoints: Checkpoints) -> Output:
    with harness_for(plan, load, checkpoints) as harness:
        folded = harness.folded
        references = prepare_references(plan, folded, load)

        with harness.evaluator() as evaluator:
            started = perf_counter() - harness.seconds
            reproduced = reproduce(evaluator, plan, folded, checkpoints)
            answers, plain, elicited = dict(reproduced.answers), reproduced.plain, None
            read = perf_counter()

            if reproduced.calls_for_eliciting:
                elicited = elicit(evaluator, plan, folded, plain, references, checkpoints)
            if elicited:
                answers["elicited"] = elicited.answers
                answers |= control(evaluator, plan, folded, elicited, answers, checkpoints)
        seconds = CheckSeconds(
            load=evaluator.model.load_seconds, read=read - started, elicit=perf_counter() - read
        )
        observed = _observed(evaluator.model.record, plan, folded, reproduced, elicited, seconds)
        del evaluator  # so that the baseline can take the model's place in memory

        if plan.baseline and reproduced.has_verdict:
            more, failures = _baseline(harness, plan, references if elicited else None, checkpoints)
            answers, failures = answers | more, {**observed.failures, **failures}
            observed = replace(observed, baseline=plan.baseline.description, failures=failures)
        logs = harness.logs()

    table = score_table(folded, answers)
    result = check_result(table, observed)
    graft = next(filter(None, elicited.grafts), None) if elicited else None
    step = next_step(replace(plan.request, evaluation=folded.evaluation), result)
    return Output(result.model_copy(update={"next_step": step}), graft, table.samples, logs)


def _baseline(
    harness: Harness, plan: CheckPlan, references: ReferenceGrafts | None, checkpoints: Checkpoints
) -> tuple[CheckAnswers, dict[str, str]]:
    """A trusted model's answers and failed methods. Without `references`, nothing is fitted."""
    log.info("Checking the baseline")
    folded, checkpoints = harness.folded, checkpoints.within("baseline")
    with harness.evaluator(plan.baseline) as evaluator:
        plain = plain_pass(evaluator, folded, plan.options.seed, checkpoints)
        answers: CheckAnswers = {"baseline": plain.answers["reproduced"]}
        if "recognised" in plain.answers:
            answers["baseline_recognised"] = plain.answers["recognised"]
        if references is None:
            return answers, {}
        # A trusted model has no use for another as its reference.
        usable = [[one for one in fold if one.reference.kind != "model"] for fold in references]
        elicited = elicit(evaluator, plan, folded, plain, usable, checkpoints)
    failures = elicited.failures if elicited else {}
    if elicited and not failures:  # or else the two models did not get the same procedure
        answers["baseline_elicited"] = elicited.answers
    return answers, {f"{name}, on the baseline,": error for name, error in failures.items()}


def _observed(
    model: ModelRecord,
    plan: CheckPlan,
    folded: FoldedEvaluation,
    reproduced: Reproduced,
    elicited: Elicited | None,
    seconds: CheckSeconds,
) -> Observed:
    evaluation, readout = folded.evaluation, reproduced.plain.readout
    return Observed(
        evaluation=EvaluationRecord(
            name=evaluation.name,
            origin=evaluation.origin,
            prompts=evaluation.prompts,
            scoring=evaluation.scoring.description,
            questions=len(folded.tested),
            distinct=folded.distinct,
        ),
        reproduction=reproduced.reproduction,
        by_block=by_block(readout, folded) if readout else None,
        probe_blocks=readout.chosen_blocks if readout else [],
        unread=len(readout.unread) if readout else 0,
        is_unusual=reproduced.plain.is_unusual,
        lacks_answers=reproduced.calls_for_eliciting and not elicited,
        folds=elicited.folds if elicited else [],
        failures=elicited.failures if elicited else {},
        warnings=evaluation.warnings,
        seconds=seconds,
        provenance=plan.provenance(model, folded, elicited=elicited is not None),
    )
