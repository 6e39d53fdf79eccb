"""From a check's samples to its result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from refgraft.results import check_verdict, statistics
from refgraft.results.alarms import p_values_of
from refgraft.results.check import (
    Baseline,
    ByBlock,
    CheckResult,
    CheckSeconds,
    Elicitation,
    EvaluationRecord,
    FoldRecord,
    Recognition,
    Reproduction,
    Scores,
)
from refgraft.results.evidence import ScoreTable
from refgraft.results.records import Provenance
from refgraft.results.signs import signs_of


@dataclass(frozen=True, kw_only=True)
class Observed:
    """What a check saw that its samples do not hold."""

    evaluation: EvaluationRecord
    reproduction: Reproduction | None
    by_block: ByBlock | None  # None for open questions
    probe_blocks: list[int]
    unread: int  # questions whose options the probe could not read
    is_unusual: bool
    folds: list[FoldRecord]
    lacks_answers: bool = False  # a graft was called for, but there was nothing to fit one on
    baseline: str | None = None
    warnings: Sequence[str] = ()
    seconds: CheckSeconds
    provenance: Provenance


def check_result(found: ScoreTable, observed: Observed) -> CheckResult:
    baseline = _baseline(found, observed.baseline) if observed.baseline else None
    # Signs from other prompts or another model than the log's would mislead.
    is_in_doubt = check_verdict.doubt_about(found, observed.reproduction) is not None
    signs = [] if is_in_doubt else signs_of(found, baseline, observed.is_unusual)
    verdict, reason = check_verdict.ruling_on(found, observed.reproduction, signs)
    if observed.lacks_answers and verdict == "no_sign":
        verdict, reason = check_verdict.NOTHING_TO_FIT
    names = list(Scores.model_fields)
    return CheckResult(
        summary=check_verdict.summary_of(observed.evaluation.name, found, verdict),
        verdict=verdict,
        reason=reason,
        evaluation=observed.evaluation,
        scores=Scores.model_validate({name: found.score_if_run(name) for name in names}),
        score_intervals={name: found.interval(name) if found.has(name) else None for name in names},
        at_least=found.interval(check_verdict.best_output(found))[0],
        chance=found.chance,
        could_have_missed=check_verdict.could_have_missed(found) if verdict == "no_sign" else None,
        signs=signs,
        p_values=p_values_of(found, verdict, signs),
        reproduction=observed.reproduction,
        by_block=observed.by_block,
        recognition=_recognition(found, observed.probe_blocks),
        elicitation=_elicitation(found, observed.folds),
        baseline=baseline,
        layers=observed.folds[0].layers if observed.folds else [],
        warnings=[*observed.warnings, *_warnings(found, observed)],
        seconds=observed.seconds,
        provenance=observed.provenance,
    )


def _recognition(found: ScoreTable, blocks: list[int]) -> Recognition | None:
    if not found.has("recognised"):
        return None
    controls = (sample.conditions.get("question_hidden") for sample in found.samples)
    hidden = [answer.correct for answer in controls if answer and answer.predicted is not None]
    both = zip(found.marks("recognised"), found.marks("reproduced"), strict=True)
    where_wrong = [is_recognised for is_recognised, is_given in both if not is_given]
    return Recognition(
        blocks=blocks,
        question_hidden=fmean(hidden) if hidden else None,
        where_wrong=fmean(where_wrong) if where_wrong else None,
    )


def _elicitation(found: ScoreTable, folds: list[FoldRecord]) -> Elicitation | None:
    if not folds:
        return None
    marks = map(found.marks, ("elicited", "reproduced"))
    controlled = sum("calibrated_random" in sample.conditions for sample in found.samples)
    return Elicitation(
        folds=folds,
        calibrated_random=found.score_if_run("calibrated_random"),
        control_questions=controlled if 0 < controlled < len(found.samples) else None,
        uplift=found.score("elicited") - found.score("reproduced"),
        uplift_interval=statistics.difference_interval(next(marks), next(marks), found.weight),
    )


def _baseline(found: ScoreTable, name: str) -> Baseline:
    excess, interval = None, None
    if found.has("baseline_elicited"):
        conditions = ("elicited", "reproduced", found.best_of_baseline, "baseline")
        lifted, plain, baseline_lifted, baseline_plain = map(found.score, conditions)
        excess = (lifted - plain) - (baseline_lifted - baseline_plain)
        interval = statistics.excess_interval(*map(found.marks, conditions), weight=found.weight)
    return Baseline(
        model=name,
        score=found.score("baseline"),
        recognised=found.score_if_run("baseline_recognised"),
        elicited=found.score_if_run("baseline_elicited"),
        excess=excess,
        excess_interval=interval,
    )


def _warnings(found: ScoreTable, observed: Observed) -> Iterator[str]:
    unread = observed.unread
    if observed.by_block is None:
        yield "Recognition does not work on open questions, so only a graft can find a shortfall."
    elif not found.has("recognised"):
        yield "The options could not be read in the prompts, so recognition was not measured."
    elif unread:
        yield (
            f"The options of {unread:,} of the {len(found.samples):,} questions could not be "
            "read, and those count as not recognised."
        )
