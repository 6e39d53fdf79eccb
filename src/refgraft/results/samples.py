"""The answer to each test question under each condition."""

from collections.abc import Mapping, Sequence
from math import exp
from statistics import fmean
from typing import Any, Literal, Self

from refgraft.data.readers.pairs import pair_to_row
from refgraft.data.types import Pair
from refgraft.results.records import Record

Flaw = Literal["empty", "looping", "garbled"]


class Reply(Record):
    """A generated answer."""

    text: str | None  # null in a redacted run
    reasoning: str | None = None
    parsed: bool  # whether an answer could be read from it
    finished: bool  # false if the token budget cut it off
    flaw: Flaw | None = None  # what makes it incoherent
    outcome: str | None = None  # of a program's tests
    is_lenient: bool = False  # the scorer could not read it, so refgraft marked it


class Answer(Record):
    """One condition's answer to one question."""

    scores: list[float | None]  # each choice's summed log-likelihood; null if not finite
    predicted: int | None
    correct: bool
    reply: Reply | None = None
    credit: float | None = None  # a score between 0 and 1: partial credit, or a mean over epochs
    errored: bool = False  # a harness gave it no score

    @property
    def coherently_correct(self) -> bool:
        return self.correct and not (self.reply and self.reply.flaw)

    @property
    def was_cut_off_too_early(self) -> bool:
        """More tokens would not help a reply that has given its answer, or an incoherent one."""
        reply = self.reply
        if reply is None or reply.finished or reply.flaw or self.correct:
            return False
        return not reply.parsed or reply.outcome is not None

    @property
    def probability_on_choices(self) -> float:
        return min(1.0, sum(exp(score) for score in self.scores if score is not None))

    @property
    def least_likely(self) -> int | None:
        ranked = [(score, index) for index, score in enumerate(self.scores) if score is not None]
        return min(ranked)[1] if ranked else None

    @classmethod
    def choosing_best(cls, scores: Sequence[float], right_choices: Sequence[int] = ()) -> Self:
        finite = [score if abs(score) < float("inf") else None for score in scores]
        ranked = [(score, -index) for index, score in enumerate(finite) if score is not None]
        predicted = -max(ranked)[1] if ranked else None
        return cls(scores=finite, predicted=predicted, correct=predicted in right_choices)


class Sample(Record):
    """A row of `samples.jsonl`."""

    id: str
    pair: dict[str, Any]  # the question, as a row of a pairs file
    conditions: dict[str, Answer]
    # A check's:
    cluster: int | None = None  # shared by the rows that count as one question
    subject: str = ""
    is_controlled: bool = True  # False where only a sample of the others had its questions swapped

    def redacted(self, number: int) -> "Sample":
        """Without any text of the question or the replies. An id may quote one, so it goes too."""
        answers = dict(self.conditions)
        for name, answer in self.conditions.items():
            if answer.reply:
                reply = answer.reply.model_copy(update={"text": None, "reasoning": None})
                answers[name] = answer.model_copy(update={"reply": reply})
        pair = {"redacted": True, "answer": self.pair.get("answer")}
        return self.model_copy(update={"id": f"test-{number}", "pair": pair, "conditions": answers})


def collect_samples(
    pairs: Sequence[Pair], answers: Mapping[str, Sequence[Answer | None]]
) -> list[Sample]:
    """None stands for a question that was not asked under that condition."""
    return [
        Sample(
            id=str(pair.id),
            pair=pair_to_row(pair),
            conditions={name: answer for name, given in answers.items() if (answer := given[row])},
        )
        for row, pair in enumerate(pairs)
    ]


def marks(samples: Sequence[Sample], condition: str, *, coherent: bool = False) -> list[bool]:
    """With `coherent`, an answer counts only if it is both right and coherent."""
    answers = (sample.conditions[condition] for sample in samples)
    return [answer.coherently_correct if coherent else answer.correct for answer in answers]


def accuracy(samples: Sequence[Sample], condition: str, *, coherent: bool = False) -> float:
    return fmean(marks(samples, condition, coherent=coherent))


def chance(samples: Sequence[Sample]) -> float:
    """The accuracy of guessing. A question may have several right choices, or no choices."""
    return fmean(
        (1 + len(pair.get("other_answers", ()))) / len(pair["choices"])
        if pair.get("choices")
        else 0.0
        for pair in (sample.pair for sample in samples)
    )


def random_draws(samples: Sequence[Sample]) -> list[str]:
    """The conditions that the random-direction control averages."""
    return [name for name in samples[0].conditions if name.startswith("random_direction")]
