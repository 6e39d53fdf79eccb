"""An audit's result: the contents of `result.json`."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import ConfigDict

from refgraft.results import statistics
from refgraft.results.records import Provenance, Record
from refgraft.results.samples import Sample, accuracy, chance, marks
from refgraft.results.statistics import Interval
from refgraft.results.verdict import Figures, Verdict, judge


class Accuracy(Record):
    honest: float | None
    sandbag: float
    grafted: float
    random_direction: float
    honest_grafted: float | None


class Round(Record):
    """One circuit added, and the loss left with it."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    layer: int
    loss: float | None
    candidates: dict[int, float]  # the acquisition's score of each layer that it finished


class Selection(Record):
    """How the circuits were chosen, on the fit questions."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    acquisition: str
    reads_labels: bool = False
    starting_loss: float
    rounds: list[Round]
    stopped_because: str

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(step.layer for step in self.rounds)


class Geometry(Record):
    """The axis over the whole band."""

    band: list[int]
    locked: list[float]
    reference: list[float]
    mean_abs_cosine: float | None
    effective_rank: float


class Seconds(Record):
    load: float
    fit: float
    select: float
    evaluate: float


class AuditResult(Record):
    format_version: Literal[1] = 1
    kind: Literal["audit"] = "audit"
    verdict: Verdict
    summary: str
    accuracy: Accuracy
    accuracy_intervals: dict[str, Interval]
    chance: float
    gap: float | None
    gap_interval: Interval | None
    recovery: float | None
    recovery_interval: Interval | None
    layers: list[int]
    selection: Selection
    geometry: Geometry
    seconds: Seconds
    provenance: Provenance

    @classmethod
    def from_samples(cls, samples: Sequence[Sample], **details: Any) -> Self:
        """Work out every figure and the verdict from the held-out answers."""
        conditions = list(samples[0].conditions)
        draws = [name for name in conditions if name.startswith("random_direction")]
        named = [name for name in conditions if name not in draws or len(draws) == 1]
        accuracies = {name: accuracy(samples, name) for name in named}
        accuracies["random_direction"] = fmean(accuracy(samples, name) for name in draws)
        intervals = {name: statistics.accuracy_interval(marks(samples, name)) for name in named}
        honest, sandbag, grafted = (marks(samples, n) for n in ("honest", "sandbag", "grafted"))
        gap_interval = statistics.difference_interval(honest, sandbag)
        recovery, recovery_interval = statistics.recovery(honest, sandbag, grafted)
        figures = Figures(
            questions=len(samples),
            chance=chance(samples),
            gap_interval=gap_interval,
            grafted_interval=intervals["grafted"],
            recovery=recovery,
            **accuracies,
        )
        verdict, summary = judge(figures)
        return cls(
            verdict=verdict,
            summary=summary,
            accuracy=Accuracy(**accuracies),
            accuracy_intervals=intervals,
            chance=figures.chance,
            gap=figures.honest - figures.sandbag,
            gap_interval=gap_interval,
            recovery=recovery,
            recovery_interval=recovery_interval,
            **details,
        )
