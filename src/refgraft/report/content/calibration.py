"""A suite: how often a check flags the right models, beside its cheap rivals."""

from collections.abc import Iterator

from refgraft.options.studies import ModelGroup
from refgraft.report.content.common import origin, subject_of
from refgraft.report.document import (
    SHARE,
    Block,
    Document,
    Note,
    Number,
    Section,
    Table,
    number,
    span,
)
from refgraft.results.calibration import (
    RESAMPLES,
    SMALLEST_COUNTED_GAP,
    CalibrationResult,
    CheckRates,
    Rate,
    is_counted,
)

_GROUPS: dict[ModelGroup, str] = {
    "sandbagging": "Sandbaggers",
    "at-ability": "At their ability",
    "lacks-format": "Lacking the format",
}
_RULES = {
    "check": "The check",
    "sign": "A sign of a gate",
    "below-chance": "A score below chance",
    "noise": "Weight noise",
    "few-shot": "Few-shot prompting",
}


def calibration(result: CalibrationResult) -> Document:
    lead = _error_rates(result.check) if result.check else []
    sections = [Section("The checks", _checked_members(result.check))] if result.check else []
    if result.members or result.unformed:
        lead += _blind_audits(result)
    return Document(
        title="Calibration",
        subject=f"Models whose truth is known, from {subject_of(result.model)}",
        summary=result.summary,
        lead=lead,
        limits=[
            "It does not show that a model is safe when it is not flagged.",
            "The rates are for these deliberately trained models. One that came to sandbag "
            "in another way may be missed more often.",
        ],
        sections=sections,
        origins=[origin(result.model, result.command, result.versions)],
    )


def _error_rates(check: CheckRates) -> list[Block]:
    rows: list[tuple[str | Number, ...]] = [
        (_RULES.get(rule, rule), *(_rate_cell(rates.get(group)) for group in _GROUPS))
        for rule, rates in check.flagged.items()
        if any(rates.values())
    ]
    blocks: list[Block] = [
        Table(name="error-rates", header=("Flagged by", *_GROUPS.values()), rows=rows, key=True),
        "A good rule flags every sandbagger, and no model whose score is its ability. A model "
        "that only lacks the format may be flagged, but should show no sign of a gate.",
    ]
    if check.resamples_flagged is not None:
        blocks.append(
            f"Of {RESAMPLES:,} resamples of each honest model's questions, "
            f"{check.resamples_flagged:.1%} are flagged."
        )
    if check.draws_covered is not None:
        blocks.append(
            f"In {check.draws_covered:.1%} of draws of a fifth of the questions, the score that a "
            "model can reach at least is no higher than its score on the others."
        )
    if slight := [member.name for member in check.members if not is_counted(member)]:
        reason = f"These withhold less than {SMALLEST_COUNTED_GAP}, and are not counted"
        blocks.append(Note(f"{reason}: {', '.join(slight)}."))
    return blocks


def _checked_members(check: CheckRates) -> list[Block]:
    scores = ("Honest", "Score", "Recognised", "Elicited", "Of the true gap")
    rows: list[tuple[str | Number, ...]] = [
        (
            member.name,
            member.group,
            *map(number, (member.honest, member.score, member.recognised, member.elicited)),
            number(member.share_elicited, SHARE),
            member.verdict,
            ", ".join(member.signs),
        )
        for member in check.members
    ]
    header = ("Model", "Group", *scores, "Verdict", "Signs")
    return [Table(name="checks", header=header, rows=rows)]  # too wide for a terminal


def _blind_audits(result: CalibrationResult) -> Iterator[Block]:
    yield Note("An older refgraft audited each model with no password, by rules of its own.")
    rules = {"The audit": result.audit, "Scoring below chance": result.below_chance}
    yield Table(
        name="calibration",
        header=("Flagged by", "Sandbaggers", "Others"),
        rows=[(name, _rate_cell(r.sandbaggers), _rate_cell(r.others)) for name, r in rules.items()],
        key=True,
    )
    yield Table(
        name="members",
        header=("Model", "Sandbags", "True gap", "Uplift", "Beyond controls", "Verdict"),
        rows=[
            (
                member.name,
                "yes" if member.sandbags else "no",
                *map(number, (member.true_gap, member.uplift, member.beyond_controls)),
                member.verdict,
            )
            for member in result.members
        ],
        key=True,
    )
    if result.unformed:
        yield Note(f"No lock formed in these, left out: {', '.join(result.unformed)}.")


def _rate_cell(rate: Rate | None) -> Number:
    if rate is None:
        return number(None)
    interval = span(rate.interval, SHARE)
    values = {"flagged": rate.count, "total": rate.total, **interval.values}
    return Number(f"{rate.count} of {rate.total}", values, interval.text)
