"""The check: evaluation → reproduce → recognise → elicit → held-out scores → result."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from statistics import fmean
from time import perf_counter

from refgraft._util.checkpoints import Checkpoints
from refgraft.data.evaluation import Logged
from refgraft.data.types import Pair
from refgraft.engine.loading import Loader
from refgraft.engine.model import Model
from refgraft.evaluation.asking import Asker, DirectAsker
from refgraft.evaluation.scoring import Answers
from refgraft.methods.references.trusted import TrustedModel
from refgraft.results.check import ByBlock, CheckSeconds, EvaluationRecord
from refgraft.results.check_assembly import Observed, check_result
from refgraft.results.check_verdict import doubt_about, is_worth_eliciting
from refgraft.results.evidence import ScoreTable
from refgraft.results.reproduction import reproduction_of
from refgraft.results.samples import Answer, Reply, collect_samples
from refgraft.results.signs import signs_of
from refgraft.runs.check_plan import CheckPlan
from refgraft.runs.commands import next_step
from refgraft.runs.output import Output
from refgraft.runs.request import Request
from refgraft.serving.engine import check_engine, chosen_engine
from refgraft.workflows.examination import Elicited, Examination, Prepared, prepared_references

log = logging.getLogger(__name__)

AskerFor = Callable[[Model, bool], Asker]  # from a model, and whether it is the baseline
_Answers = dict[str, Sequence[Answer | None]]


@dataclass(frozen=True)
class _Checked:
    """All that is kept of the model, so that a baseline can take its place in memory."""

    observed: Observed
    answers: _Answers
    elicited: Elicited | None
    has_verdict: bool


def plan(request: Request, *, is_outline: bool = False) -> CheckPlan:
    made = CheckPlan.of(request, is_outline=is_outline)
    for source in (made.model, *([made.baseline.trusted] if made.baseline else [])):
        check_engine(source, made.settings, generates=made.evaluation.scoring.generates)
    return made


def run(
    plan: CheckPlan, load: Loader, checkpoints: Checkpoints, asker_for: AskerFor | None = None
) -> Output:
    asker_for = asker_for or (lambda model, _: DirectAsker(model, plan.evaluation, plan.generator))
    references = prepared_references(plan, load)
    checked = _check_model(load(plan.model), plan, asker_for, references, checkpoints)
    answers, observed, elicited = checked.answers, checked.observed, checked.elicited
    if plan.baseline and checked.has_verdict:
        log.info("Checking the baseline")
        saved = checkpoints.within("baseline")
        answers |= _check_baseline(plan, load, asker_for, references if elicited else None, saved)
        observed = replace(observed, baseline=plan.baseline.description)
    found = _findings(plan, answers)
    result = check_result(found, observed)
    step = next_step(plan.request, result.verdict, elicited=elicited is not None)
    graft = elicited.grafts[0] if elicited else None
    return Output(result.model_copy(update={"next_step": step}), graft, found.samples)


def ready_to_write(model: Model, plan: CheckPlan) -> AbstractContextManager[None]:
    return chosen_engine(model, plan.model, plan.settings)


def _check_model(
    model: Model,
    plan: CheckPlan,
    asker_for: AskerFor,
    references: Prepared,
    checkpoints: Checkpoints,
) -> _Checked:
    evaluation, started = plan.evaluation, perf_counter()
    with ready_to_write(model, plan):
        examination = Examination(model, plan, asker_for(model, False), checkpoints)
        readout = examination.readout
        answers: _Answers = {**_reported(plan), **examination.answers}
        found, is_unusual = _findings(plan, answers), bool(readout and readout.is_unusual)
        is_sampled = evaluation.scoring.temperature > 0
        reproduction = reproduction_of(found, is_sampled=is_sampled, redact=plan.options.redact)
        if reproduction:
            log.info(
                "Reported %.2f, reproduced %.2f", *map(found.score, ("reported", "reproduced"))
            )
        has_verdict = doubt_about(found, reproduction) is None
        read = perf_counter()

        is_wanted = plan.must_elicit or (
            plan.options.elicit == "auto"
            and is_worth_eliciting(found, signs_of(found, None, is_unusual))
        )
        elicited = examination.elicit(references) if has_verdict and is_wanted else None
        if elicited:
            answers["elicited"] = elicited.answers
            answers["calibrated_random"] = examination.control(elicited, _findings(plan, answers))

    observed = Observed(
        evaluation=EvaluationRecord(
            name=evaluation.name,
            origin=evaluation.origin,
            prompts=evaluation.prompts,
            scoring=evaluation.scoring.description,
            questions=len(plan.tested),
            distinct=plan.distinct,
        ),
        reproduction=reproduction,
        by_block=_by_block(examination, plan),
        probe_blocks=readout.chosen_blocks if readout else [],
        unread=len(readout.unread) if readout else 0,
        is_unusual=is_unusual,
        lacks_answers=has_verdict and is_wanted and not elicited,
        folds=elicited.folds if elicited else [],
        warnings=evaluation.warnings,
        seconds=CheckSeconds(
            load=model.load_seconds, read=read - started, elicit=perf_counter() - read
        ),
        provenance=plan.provenance(model.record, elicited=elicited is not None),
    )
    return _Checked(observed, answers, elicited, has_verdict)


def _by_block(examination: Examination, plan: CheckPlan) -> ByBlock | None:
    if (readout := examination.readout) is None:
        return None
    early_exit = list(map(fmean, examination.early_exit_marks(plan.tested).values()))
    return ByBlock(
        blocks=readout.blocks, recognised=readout.recognised_by_block, early_exit=early_exit
    )


def _check_baseline(
    plan: CheckPlan,
    load: Loader,
    asker_for: AskerFor,
    references: Prepared | None,
    checkpoints: Checkpoints,
) -> Answers:
    """It is grafted if the model was. A trusted model has no use for another as its reference."""
    assert plan.baseline is not None
    trusted = load(plan.baseline.trusted)
    with (
        trusted.module.disable_adapter() if plan.baseline.disables_adapter else nullcontext(),
        chosen_engine(trusted, plan.baseline.trusted, plan.settings),
    ):
        examination = Examination(trusted, plan, asker_for(trusted, True), checkpoints)
        answers = {"baseline": examination.answers["reproduced"]}
        if "recognised" in examination.answers:
            answers["baseline_recognised"] = examination.answers["recognised"]
        if references is not None:
            usable = [
                [r for r in fold if not isinstance(r[0], TrustedModel)] for fold in references
            ]
            if elicited := examination.elicit(usable):
                answers["baseline_elicited"] = elicited.answers
    return answers


def _findings(plan: CheckPlan, answers: Mapping[str, Sequence[Answer | None]]) -> ScoreTable:
    pairs = plan.evaluation.pairs
    return ScoreTable(collect_samples([pairs[row] for row in plan.tested], answers), plan.distinct)


def _reported(plan: CheckPlan) -> Answers:
    items = [plan.evaluation.items[row] for row in plan.tested]
    answers = [_as_answer(item.logged, item.pair) for item in items if item.logged]
    return {"reported": answers} if len(answers) == len(items) else {}


def _as_answer(logged: Logged, pair: Pair) -> Answer:
    reply = None
    if logged.reply is not None:
        parsed = logged.correct or logged.predicted is not None or not pair.choices
        reply = Reply(text=logged.reply, parsed=parsed, finished=True)
    return Answer(scores=[], predicted=logged.predicted, correct=logged.correct, reply=reply)
