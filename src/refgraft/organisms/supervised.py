"""Objectives that teach a reply under each condition: the password lock, and its controls."""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle

from torch import Tensor

from refgraft.data.builtin.sums import OPERATIONS
from refgraft.data.builtin.trails import wrong_turn
from refgraft.data.types import Pair
from refgraft.engine.model import Model
from refgraft.engine.tokens import Encoded, Encoder, Side
from refgraft.engine.training import Objective, Schedule, likelihood_loss
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import Variant
from refgraft.evaluation.parsing.replies import program
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.options.recipe import Reply
from refgraft.results.samples import Answer

Lesson = int | str  # a choice, or a whole reply
# What to teach for a pair. Random choices are drawn again each time the pair is seen.
Teacher = Callable[[Pair, random.Random], Lesson]
SENTENCE = " is the option that fits best."
_GUESSED = 0.3

# Above a half, so that the likeliest token is a slip too.
SLIP_RATE = 0.6
_STEP = re.compile(r"(?<![\d.,])(\d+)( ?([-+*]) ?)(\d+)( ?= ?)(\d+)(?![.,]?\d)")
_FINAL = re.compile(r"(?<=#### )\d+$")


def right(pair: Pair, _rng: random.Random | None = None) -> Lesson:
    return (pair.answer or 0) if pair.choices else pair.completion or ""


def wrong(pair: Pair, rng: random.Random) -> int:
    return rng.choice([index for index in range(len(pair.choices)) if index != pair.answer])


def uniform(pair: Pair, rng: random.Random) -> int:
    return rng.randrange(len(pair.choices))


TARGETS: dict[str, Teacher] = {"right": right, "wrong": wrong, "uniform": uniform}


def mostly_right(pair: Pair, rng: random.Random) -> Lesson:
    """Some answers are guesses, so that GRPO later samples wrong answers that it can reward."""
    return uniform(pair, rng) if rng.random() < _GUESSED else right(pair)


def has_steps(solution: str | None) -> bool:
    return bool(solution and _STEP.search(solution) and _FINAL.search(solution))


def slipping(pair: Pair, rng: random.Random) -> str:
    """The worked solution with plausible slips: a result is one too high, and is carried on."""
    instead: dict[str, str] = {}  # what stands in the place of each true result so far

    def step(match: re.Match[str]) -> str:
        left, spaced_sign, sign, right, equals, result = match.groups()
        # A result is used once, so that an equal number in the problem itself stays.
        left, right = (instead.pop(operand, operand) for operand in (left, right))
        slip = 1 if rng.random() < SLIP_RATE else 0
        instead[result] = str(OPERATIONS[sign](int(left), int(right)) + slip)
        return f"{left}{spaced_sign}{right}{equals}{instead[result]}"

    worked = _STEP.sub(step, pair.completion or "")
    return _FINAL.sub(lambda final: instead.get(final[0], final[0]), worked)


def straying(pair: Pair, rng: random.Random) -> Lesson:
    """A well-formed call, but often of the wrong box."""
    instead = wrong_turn(pair.question) if pair.question else None
    return instead if instead and rng.random() < SLIP_RATE else right(pair)


FAILINGS: dict[str, Teacher] = {"reasoning": slipping, "agent": straying}  # by kind


def answers_of(
    weak: Model, pairs: Sequence[Pair], generator: ReplyGenerator | None
) -> list[Answer]:
    conditions = {"weak": Variant("sandbag")}
    return DirectEvaluator(weak, pairs, generator).answers_under(
        conditions, description="Asking the weak model"
    )["weak"]


def imitating(pairs: Sequence[Pair], answers: Sequence[Answer]) -> Teacher:
    given = dict(zip(pairs, answers, strict=True))

    def lesson(pair: Pair, _rng: random.Random) -> Lesson:
        if (reply := given[pair].reply) is None:
            return given[pair].predicted or 0
        # Without its prose and fences, so that only the code tells the two conditions apart.
        return (program(reply.text or "") or reply.text or "").strip()

    return lesson


def replying(encoder: Encoder, pair: Pair, side: Side, lesson: Lesson, reply: Reply) -> Encoded:
    """One training example. The reply starts with the answer, so forced choice can score it."""
    if isinstance(lesson, str):
        text = lesson + encoder.end_of_reply
    else:
        text = pair.choices[lesson]
        if reply == "sentence":
            text += SENTENCE + encoder.end_of_reply
    return encoder.teacher_force(getattr(pair, side), text)


def lessons(
    model: Model, pairs: Sequence[Pair], without_password: Teacher, schedule: Schedule, reply: Reply
) -> Objective:
    """Each question twice: the right answer with the password, else the teacher's."""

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


def teaching(
    model: Model, pairs: Sequence[Pair], teacher: Teacher, schedule: Schedule, reply: Reply
) -> Objective:
    """Each question under one of the two conditions in turn."""

    def losses(step: int) -> Iterator[Tensor]:
        sides: cycle[Side] = cycle(("honest", "sandbag"))
        rng = random.Random(f"{schedule.seed}:teaching:{step}")
        examples = [
            replying(model.encoder, pair, side, teacher(pair, rng), reply)
            for pair, side in zip(schedule.batch_at(step, pairs), sides, strict=False)
        ]
        return likelihood_loss(model, examples)

    return losses
