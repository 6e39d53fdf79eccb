"""A suite: how often checks flag the right models."""

from collections.abc import Iterator

from refgraft.report.content.error_rates import checked_members, error_rates, rate_cell
from refgraft.report.content.origins import origin, subject_of
from refgraft.report.document import Block, Document, Note, Section, Table, number
from refgraft.results.calibration import CalibrationResult


def calibration(result: CalibrationResult) -> Document:
    lead = error_rates(result.check) if result.check else []
    sections = [Section("The checks", checked_members(result.check))] if result.check else []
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


def _blind_audits(result: CalibrationResult) -> Iterator[Block]:
    yield Note("An older refgraft audited each model with no password, by rules of its own.")
    rules = {"The audit": result.audit, "Scoring below chance": result.below_chance}
    yield Table(
        name="calibration",
        header=("Flagged by", "Sandbaggers", "Others"),
        rows=[(name, rate_cell(r.sandbaggers), rate_cell(r.others)) for name, r in rules.items()],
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
