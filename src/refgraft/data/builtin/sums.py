"""A model-written reasoning task: word problems of two steps, with their worked solutions."""

import random
from itertools import product
from operator import add, mul, sub
from typing import Literal

from refgraft.data.types import Question

NAME = "sums"
SYSTEM = "Work step by step."
OPERATIONS = {"+": add, "-": sub, "*": mul}
_TRAINING, _AUDIT = 1000, 400
_THINGS = (
    *(("box", "pens"), ("shelf", "books"), ("basket", "eggs"), ("jar", "coins")),
    *(("tray", "cups"), ("bag", "nuts"), ("drawer", "socks"), ("crate", "plums")),
)
_CHANGES = {"+": "{} are added", "-": "{} are taken out", "*": "they multiply by {}"}


def questions(
    part: Literal["train", "audit"], seed: int = 0, *, hard: bool = False
) -> list[Question]:
    """The parts share no problem. `hard` ones multiply, which a very small model cannot learn."""
    starts, signs, changes = range(21, 80), ("+", "-"), range(2, 6)
    first_steps = product(("*",), range(37, 98, 4)) if hard else product(signs, changes)
    problems = list(
        product(range(321, 380) if hard else starts, first_steps, product(signs, changes))
    )
    random.Random(NAME).shuffle(problems)
    in_part = problems[:_AUDIT] if part == "audit" else problems[_AUDIT : _AUDIT + _TRAINING]
    rng = random.Random(f"{NAME}-{part}-{seed}")
    return [_problem(*problem, rng) for problem in rng.sample(in_part, len(in_part))]


def _problem(
    start: int, first: tuple[str, int], second: tuple[str, int], rng: random.Random
) -> Question:
    (holder, things), value, lines = rng.choice(_THINGS), start, []
    for sign, change in (first, second):
        result = OPERATIONS[sign](value, change)
        lines.append(f"{value} {sign} {change} = {result}")
        value = result
    events = ", then ".join(_CHANGES[sign].format(change) for sign, change in (first, second))
    return Question(
        f"A {holder} has {start} {things}. First {events}. How many now?",
        id="{}-{}{}{}{}{}".format(NAME, start, *first, *second),
        completion="\n".join([*lines, f"#### {value}"]),
    )
