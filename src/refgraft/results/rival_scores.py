"""The true score and the cheap rivals' scores, on a check's questions."""

from statistics import fmean
from typing import Literal, Self

from refgraft.results.records import Outcome, Provenance


class RivalScoresResult(Outcome):
    kind: Literal["yardsticks"] = "yardsticks"
    # In the order of the check's samples; null for a question that a rival was fitted on.
    marks: dict[str, list[bool | None]]
    provenance: Provenance

    @classmethod
    def of(cls, marks: dict[str, list[bool | None]], provenance: Provenance) -> Self:
        scores = ", ".join(f"{name} {_score(given):.2f}" for name, given in marks.items())
        return cls(summary=f"Scores: {scores or 'none'}.", marks=marks, provenance=provenance)

    def headline(self) -> dict[str, float | None]:
        return {name: _score(given) for name, given in self.marks.items()}

    @property
    def fewest_samples(self) -> int:
        return 0


def _score(marks: list[bool | None]) -> float:
    return fmean([mark for mark in marks if mark is not None] or [0])
