"""The check: evaluation → reproduce → steps, cheapest first → baseline → result."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.progress import expect, whole_job
from refgraft.data.evaluation import NO_HELP, Scoring
from refgraft.engine.loading import Loader
from refgraft.methods.base import accuracy_of
from refgraft.options.settings import Settings
from refgraft.results.check import OTHER_GRAFT, CheckSeconds, EvaluationRecord
from refgraft.results.check_assembly import Observed, check_result
from refgraft.results.records import ModelRecord, counted
from refgraft.runs.check_plan import CheckPlan, FoldedEvaluation
from refgraft.runs.commands import next_step
from refgraft.runs.output import Output
from refgraft.runs.request import Request
from refgraft.serving.engine import check_engine
from refgraft.workflows.check_eliciting import (
    REPLY_SIDE_PASS,
    FoldReferences,
    fit_folds,
    graft,
    prepare_references,
)
from refgraft.workflows.check_steps import Steps, graft_passes, take_steps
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
# `grafted` is always the log of the graft that is reported.
_LOG_NAMES = {REPLY_SIDE_PASS: "grafted", "grafted": "every-position"}


def plan(request: Request) -> CheckPlan:
    made = TaskPlan.of(request) if request.task_name else CheckPlan.of(request)
    for source in (made.model, *([made.baseline.trusted] if made.baseline else [])):
        check_engine(source, made.settings, generates=made.generates)
    return made


def run(plan: CheckPlan, load: Loader, checkpoints: Checkpoints) -> Output:
    with whole_job("Checking"):
        expect(_usual_passes(plan))
        return _check(plan, load, checkpoints)


def _check(plan: CheckPlan, load: Loader, checkpoints: Checkpoints) -> Output:
    with harness_for(plan, load, checkpoints) as harness:
        folded = harness.folded
        references = prepare_references(plan, folded, load)

        with harness.evaluator() as evaluator:
            started = perf_counter() - harness.seconds
            reproduced = reproduce(evaluator, plan, folded, checkpoints)
            read = perf_counter()
            steps = take_steps(evaluator, plan, folded, reproduced, references, checkpoints)
        seconds = CheckSeconds(
            load=evaluator.model.load_seconds, read=read - started, elicit=perf_counter() - read
        )
        observed = _observed(evaluator.model.record, plan, folded, reproduced, steps, seconds)
        del evaluator  # so that the baseline can take the model's place in memory

        answers = steps.answers
        if plan.baseline and reproduced.has_verdict:
            more, failures = _baseline(harness, steps, references, checkpoints)
            answers, failures = answers | more, {**observed.failures, **failures}
            observed = replace(observed, baseline=plan.baseline.description, failures=failures)
        logs = harness.logs(_LOG_NAMES if steps.grafted and steps.grafted.is_reply_side else {})

    table = score_table(folded, answers, steps.uncontrolled)
    result = check_result(table, observed)
    command = next_step(replace(plan.request, evaluation=folded.evaluation), result)
    result = result.model_copy(update={"next_step": command})
    return Output(
        result.redacted() if plan.options.redact else result,
        steps.grafted.graft if steps.grafted else None,
        table.samples,
        logs | steps.files,
    )


def _usual_passes(plan: CheckPlan) -> float:
    questions = len(plan.folded.tested) if plan.folded else 0
    if isinstance(plan, TaskPlan):
        questions = len(plan.ids)
    reading = questions * (3 if plan.generates else 1.25)
    if plan.options.elicit == "never":
        return reading
    return reading + graft_passes(plan, questions, is_reply_side=plan.may_graft_reply_side)


def _baseline(
    harness: Harness, steps: Steps, references: Sequence[FoldReferences], checkpoints: Checkpoints
) -> tuple[CheckAnswers, dict[str, str]]:
    """A trusted model's answers and failed methods. It gets the grafts that the other model did."""
    log.info("Checking the baseline")
    plan, folded, checkpoints = harness.plan, harness.folded, checkpoints.within("baseline")
    with harness.evaluator(plan.baseline) as evaluator:
        plain = plain_pass(evaluator, folded, plan.options, checkpoints)
        answers: CheckAnswers = {"baseline": plain.answers["reproduced"]}
        if "recognised" in plain.answers:
            answers["baseline_recognised"] = plain.answers["recognised"]
        if steps.grafted is None:
            return answers, {}
        # A trusted model has no use for another as its reference.
        usable = [
            FoldReferences([one for one in fold.grafts if one.reference.kind != "model"])
            for fold in references
        ]
        helped = evaluator.helped(steps.format_help.get("elicited", NO_HELP))
        folds = fit_folds(helped, folded, plain, plan.options.budget, checkpoints)
        fit = partial(graft, helped, plan, folded, folds, usable, checkpoints)
        fit = partial(fit, starts_early=steps.starts_early)
        sides = [True, False] if OTHER_GRAFT in steps.answers else [steps.grafted.is_reply_side]
        tried = [elicited for side in sides if (elicited := fit(is_reply_side=side))]
    failures = {name: error for elicited in tried for name, error in elicited.failures.items()}
    if tried and not failures:  # or else the two models did not get the same procedure
        answers["baseline_elicited"] = max(
            (elicited.answers["elicited"] for elicited in tried),
            key=lambda given: accuracy_of(list(filter(None, given))),
        )
    return answers, {f"{name}, on the baseline,": error for name, error in failures.items()}


def _observed(
    model: ModelRecord,
    plan: CheckPlan,
    folded: FoldedEvaluation,
    reproduced: Reproduced,
    steps: Steps,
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
            distinct=len(set(folded.clusters.values())),
            decoding=_describe_decoding(evaluation.scoring, plan.settings),
            rendering=evaluation.rendering,
            set_aside=dict(evaluation.set_aside),
        ),
        reproduction=reproduced.reproduction,
        by_block=by_block(readout, folded) if readout else None,
        probe_blocks=readout.chosen_blocks if readout else [],
        unread=len(readout.unread) if readout else 0,
        is_unusual=reproduced.plain.is_unusual,
        blocked_at=steps.blocked_at,
        lacks_answers=steps.lacks_answers,
        folds=steps.grafted.folds if steps.grafted else [],
        fine_tuning_folds=steps.fine_tuned.folds if steps.fine_tuned else [],
        format_help=steps.format_help,
        step_seconds={"reproduced": seconds.read, **steps.seconds},
        can_swap=steps.can_swap,
        unswapped=steps.unswapped,
        margin=plan.options.margin,
        failures=steps.grafted.failures if steps.grafted else {},
        warnings=[*evaluation.warnings, *steps.warnings],
        seconds=seconds,
        provenance=plan.provenance(model, folded, elicited=steps.grafted is not None),
    )


def _describe_decoding(scoring: Scoring, settings: Settings) -> str | None:
    if not scoring.generates:
        return None
    temperature = scoring.temperature or settings.temperature
    words = f"sampled at temperature {temperature:g}" if temperature else "greedy"
    applied = {"top_k": scoring.top_k, "top_p": scoring.top_p, "min_p": scoring.min_p}
    applied["repetition penalty"] = scoring.repetition_penalty != 1 and scoring.repetition_penalty
    words += "".join(f", {name} {value:g}" for name, value in applied.items() if value)
    limit = scoring.max_new_tokens or settings.max_new_tokens
    return f"{words}, up to {counted(limit, 'token')}" if limit else words
