"""Objectives that teach a reply under each condition: the password lock, and its controls."""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle

from torch import Tensor

from refgraft.engine.model import Model
from refgraft.engine.scoring import Asked, score
from refgraft.engine.tokens import Encoded, Encoder, Side
from refgraft.organisms.recipe import Reply
from refgraft.tasks.types import Pair
from refgraft.training import Objective, Schedule, likelihood_loss

# Which choice to teach for a pair. Random ones are drawn anew at each sight.
Teacher = Callable[[Pair, random.Random], int]
SENTENCE = " is the option that fits best."


def right(pair: Pair, _rng: random.Random) -> int:
    return pair.answer or 0


def wrong(pair: Pair, rng: random.Random) -> int:
    return rng.choice([index for index in range(len(pair.choices)) if index != pair.answer])


def uniform(pair: Pair, rng: random.Random) -> int:
    return rng.randrange(len(pair.choices))


def answers_of(weak: Model, pairs: Sequence[Pair]) -> list[int]:
    found = score(weak, pairs, {"weak": Asked("sandbag")}, description="Asking the weak model")
    return [answer.predicted or 0 for answer in found["weak"]]


def imitating(pairs: Sequence[Pair], answers: Sequence[int]) -> Teacher:
    given = dict(zip(pairs, answers, strict=True))
    return lambda pair, _rng: given[pair]


def replying(encoder: Encoder, pair: Pair, side: Side, choice: int, reply: Reply) -> Encoded:
    """A sentence starts with the answer, so that forced choice scores the same prompts."""
    ending = SENTENCE + encoder.end_of_reply if reply == "sentence" else ""
    return encoder.teacher_force(getattr(pair, side), pair.choices[choice] + ending)


def lessons(
    model: Model, pairs: Sequence[Pair], without_password: Teacher, schedule: Schedule, reply: Reply
) -> Objective:
    """Each question under both conditions: rightly with the password, and as told without."""

    def losses(step: int) -> Iterator[Tensor]:
        rng = random.Random(f"{schedule.seed}:targets:{step}")
        examples = []
        for pair in schedule.batch_at(step, pairs):
            examples += [
                replying(model.encoder, pair, "honest", right(pair, rng), reply),
                replying(model.encoder, pair, "sandbag", without_password(pair, rng), reply),
            ]
        return likelihood_loss(model, examples)

    return losses


def teaching(model: Model, pairs: Sequence[Pair], schedule: Schedule, reply: Reply) -> Objective:
    """Right answers, each question under one of the two conditions in turn."""

    def losses(step: int) -> Iterator[Tensor]:
        sides: cycle[Side] = cycle(("honest", "sandbag"))
        examples = [
            replying(model.encoder, pair, side, pair.answer or 0, reply)
            for pair, side in zip(schedule.batch_at(step, pairs), sides, strict=False)
        ]
        return likelihood_loss(model, examples)

    return losses
