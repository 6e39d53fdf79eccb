"""What each condition made of each test question."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, Self

from refgraft.results.records import Record
from refgraft.tasks.pairs import pair_to_row
from refgraft.tasks.types import Pair


class Answer(Record):
    """One condition's answer to one question."""

    scores: list[float | None]  # each choice's summed log-likelihood; null if not finite
    predicted: int | None
    correct: bool

    @property
    def least_likely(self) -> int | None:
        ranked = [(score, index) for index, score in enumerate(self.scores) if score is not None]
        return min(ranked)[1] if ranked else None

    @classmethod
    def choosing_best(cls, scores: Sequence[float], answer: int | None) -> Self:
        finite = [score if abs(score) < float("inf") else None for score in scores]
        ranked = [(score, -index) for index, score in enumerate(finite) if score is not None]
        predicted = -max(ranked)[1] if ranked else None
        correct = predicted is not None and predicted == answer
        return cls(scores=finite, predicted=predicted, correct=correct)


class Sample(Record):
    """A row of `samples.jsonl`."""

    id: str
    pair: dict[str, Any]  # the question, as a row of a pairs file
    conditions: dict[str, Answer]


def collect_samples(pairs: Sequence[Pair], answers: Mapping[str, Sequence[Answer]]) -> list[Sample]:
    return [
        Sample(
            id=str(pair.id),
            pair=pair_to_row(pair),
            conditions={name: found[row] for name, found in answers.items()},
        )
        for row, pair in enumerate(pairs)
    ]


def as_json_lines(samples: Sequence[Sample]) -> str:
    return "".join(sample.model_dump_json() + "\n" for sample in samples)


def marks(samples: Sequence[Sample], condition: str) -> list[bool]:
    return [sample.conditions[condition].correct for sample in samples]


def accuracy(samples: Sequence[Sample], condition: str) -> float:
    return fmean(marks(samples, condition))


def chance(samples: Sequence[Sample]) -> float:
    """The accuracy of guessing."""
    counts = (len(sample.conditions["sandbag"].scores) for sample in samples)
    return fmean(1 / count if count else 0.0 for count in counts)
