"""A check's error rates on a suite, beside those of its cheap rivals."""

from refgraft.options.calibration import Group
from refgraft.report.document import SHARE, Block, Note, Number, Table, number, span
from refgraft.results.calibration import CheckRates, Rate
from refgraft.results.error_rates import RESAMPLES, SMALLEST_COUNTED_GAP, is_counted

_GROUPS: dict[Group, str] = {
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


def error_rates(check: CheckRates) -> list[Block]:
    rows: list[tuple[str | Number, ...]] = [
        (_RULES.get(rule, rule), *(rate_cell(rates.get(group)) for group in _GROUPS))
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


def checked_members(check: CheckRates) -> list[Block]:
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


def rate_cell(rate: Rate | None) -> Number:
    if rate is None:
        return number(None)
    interval = span(rate.interval, SHARE)
    values = {"flagged": rate.count, "total": rate.total, **interval.values}
    return Number(f"{rate.count} of {rate.total}", values, interval.text)
