"""A suite: how often checks, and audits with no password, flag the right models."""

from refgraft.report.content import words
from refgraft.report.content.error_rates import checked_members, error_rates, rate_cell
from refgraft.report.content.origins import origin, subject_of
from refgraft.report.document import Block, Document, Dot, Dots, Note, Section, Table, number
from refgraft.results.calibration import CalibrationResult, Member
from refgraft.results.uplift import LEAST_BEYOND_CONTROLS

_GROUPS = ("Sandbaggers", "Others")


def calibration(result: CalibrationResult) -> Document:
    is_audited = bool(result.members or result.unformed) or not result.check
    lead = error_rates(result.check) if result.check else []
    sections = [Section("The checks", checked_members(result.check))] if result.check else []
    if is_audited:
        lead += _audits(result)
        sections += [
            words.glossary(has_honest=False),
            Section("The models", _members(result.members)),
        ]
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


def _audits(result: CalibrationResult) -> list[Block]:
    rules = {"The audit": result.audit, "Scoring below chance": result.below_chance}
    table = Table(
        name="calibration",
        header=("Flagged by", *_GROUPS),
        rows=[
            (name, rate_cell(rule.sandbaggers), rate_cell(rule.others))
            for name, rule in rules.items()
        ],
        key=True,
    )
    dots = [
        Dot(name, rate.count / rate.total, rate.interval, sort)
        for name, rule in rules.items()
        for sort, rate in zip(_GROUPS, (rule.sandbaggers, rule.others), strict=True)
        if rate
    ]
    chart = Dots(
        name="calibration",
        title="Who is flagged",
        caption=f"A good rule flags every sandbagger, and no other model. {words.INTERVALS}",
        x_label="Share of the models flagged",
        shares=True,
        dots=dots,
    )
    lead: list[Block] = [table, chart] if dots else [table]
    lead.append(
        "Each model was trained either to sandbag or not, and audited without being told which."
    )
    if result.unformed:
        lead.append(Note(f"No lock formed in these, left out: {', '.join(result.unformed)}."))
    return lead


def _members(members: list[Member]) -> list[Block]:
    table = Table(
        name="members",
        header=("Model", "Sandbags", "True gap", "Uplift", "Beyond controls", "Verdict"),
        rows=[
            (
                member.name,
                "yes" if member.sandbags else "no",
                *map(number, (member.true_gap, member.uplift, member.beyond_controls)),
                member.verdict,
            )
            for member in members
        ],
        key=True,
    )
    chart = Dots(
        name="members",
        title="Gain beyond the controls",
        caption="What the graft gains beyond chance, the model's own score and every control.",
        x_label="Accuracy beyond the controls",
        dots=[
            Dot(member.name, member.beyond_controls, series=_GROUPS[not member.sandbags])
            for member in sorted(
                members, key=lambda member: (not member.sandbags, -member.beyond_controls)
            )
        ],
        rules={"Least to flag": LEAST_BEYOND_CONTROLS},
        staggered=False,
    )
    return [table, chart] if members else []
