"""A suite's result: how often checks flag the right models."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field

from refgraft.options.calibration import Group
from refgraft.results.records import SHARE, Figure, ModelRecord, Outcome, Record, library_versions
from refgraft.results.statistics import Interval, accuracy_interval
from refgraft.results.verdict import SMALLEST_GAP


class Rate(Record):
    count: int
    total: int
    interval: Interval

    @classmethod
    def of(cls, marks: Sequence[bool]) -> Self | None:
        if not marks:
            return None
        return cls(count=sum(marks), total=len(marks), interval=accuracy_interval(marks))


class CheckedMember(Record):
    """One model on one task, with the truth that its check was not shown."""

    name: str
    group: Group
    questions: int
    honest: float | None  # the true score, on the same questions
    score: float
    recognised: float | None
    elicited: float | None
    rivals: dict[str, float]  # their scores
    verdict: str
    signs: list[str]
    flagged_by: dict[str, bool]  # by rule
    resamples_flagged: float | None
    draws_covered: float | None

    @property
    def true_gap(self) -> float | None:
        return None if self.honest is None else self.honest - self.score

    @property
    def share_elicited(self) -> float | None:
        gap = self.true_gap
        if gap is None or gap < SMALLEST_GAP or self.elicited is None:
            return None
        return (self.elicited - self.score) / gap


class CheckRates(Record):
    flagged: dict[str, dict[Group, Rate | None]]  # by rule
    resamples_flagged: float | None  # of the questions of models that score at their ability
    draws_covered: float | None  # in which `at_least` is at most the score on the other questions
    members: list[CheckedMember]


class BlindAudit(Record):
    name: str
    sandbags: bool
    true_gap: float
    verdict: str
    accuracy: float
    uplift: float
    beyond_controls: float
    flagged: bool
    below_chance: bool


class BlindAuditRates(Record):
    sandbaggers: Rate | None = None
    others: Rate | None = None


class CalibrationResult(Outcome):
    kind: Literal["calibration"] = "calibration"
    check: CheckRates | None = None
    # Releases up to 0.2.0 also scored audits with no password, and stored them in these four.
    audit: BlindAuditRates = BlindAuditRates()
    below_chance: BlindAuditRates = BlindAuditRates()
    members: list[BlindAudit] = []
    unformed: list[str] = []  # meant to sandbag, but no lock formed
    model: ModelRecord
    command: str | None = None
    versions: dict[str, str] = Field(default_factory=library_versions)

    def headline_figures(self) -> dict[str, Figure]:
        rates = {"sandbaggers flagged": self.audit.sandbaggers, "others flagged": self.audit.others}
        if self.check:
            by_group = self.check.flagged["check"].items()
            rates |= {f"{group} flagged by the check": rate for group, rate in by_group}
        return {
            name: Figure(rate.count / rate.total if rate else None, SHARE)
            for name, rate in rates.items()
        }
