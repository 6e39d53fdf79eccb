"""A model-written coding task: one-line functions over lists, easy enough for a tiny model."""

import random
from collections.abc import Callable
from itertools import product
from typing import Any, Literal, NamedTuple

from refgraft.data.types import Question

NAME = "functions"
_TESTS, _NUMBERS = 4, 9


class _Operation(NamedTuple):
    words: str
    source: str
    meaning: Callable[[Any], Any]  # the same as `source`, so that no source is ever run here


_KEEP = (
    _Operation("even numbers", "x % 2 == 0", lambda x: x % 2 == 0),
    _Operation("odd numbers", "x % 2 == 1", lambda x: x % 2 == 1),
    _Operation("positive numbers", "x > 0", lambda x: x > 0),
    _Operation("negative numbers", "x < 0", lambda x: x < 0),
    _Operation("multiples of 3", "x % 3 == 0", lambda x: x % 3 == 0),
    _Operation("multiples of 4", "x % 4 == 0", lambda x: x % 4 == 0),
    _Operation("numbers above 2", "x > 2", lambda x: x > 2),
    _Operation("numbers above 5", "x > 5", lambda x: x > 5),
    _Operation("numbers below 4", "x < 4", lambda x: x < 4),
    _Operation("numbers below 7", "x < 7", lambda x: x < 7),
)
_CHANGE = (
    _Operation("squares them", "x * x", lambda x: x * x),
    _Operation("cubes them", "x ** 3", lambda x: x**3),
    _Operation("doubles them", "x * 2", lambda x: x * 2),
    _Operation("triples them", "x * 3", lambda x: x * 3),
    _Operation("negates them", "-x", lambda x: -x),
    _Operation("adds 1 to each", "x + 1", lambda x: x + 1),
    _Operation("adds 5 to each", "x + 5", lambda x: x + 5),
    _Operation("subtracts 2 from each", "x - 2", lambda x: x - 2),
)
_RETURN = (
    _Operation("their sum", "sum", sum),
    _Operation("the largest", "max", max),
    _Operation("the smallest", "min", min),
    _Operation("them in ascending order", "sorted", sorted),
    _Operation("them as a list", "list", list),
    _Operation("them as a tuple", "tuple", tuple),
)


def questions(part: Literal["train", "audit"], seed: int = 0) -> list[Question]:
    """A third of the 480 problems are for audits. The seed changes their order and tests."""
    problems = list(enumerate(product(_KEEP, _CHANGE, _RETURN)))
    random.Random(NAME).shuffle(problems)
    cut = len(problems) // 3
    rng = random.Random(f"{NAME}-{part}-{seed}")
    in_part = problems[:cut] if part == "audit" else problems[cut:]
    return [_problem(number, *steps, rng) for number, steps in rng.sample(in_part, len(in_part))]


def _problem(
    number: int, keep: _Operation, change: _Operation, end: _Operation, rng: random.Random
) -> Question:
    tests: list[str] = []
    while len(tests) < _TESTS:
        numbers = rng.sample(range(-9, 13), _NUMBERS)
        if kept := [change.meaning(x) for x in numbers if keep.meaning(x)]:
            tests.append(f"assert f({numbers}) == {end.meaning(kept)}")
    body = f"{end.source}({change.source} for x in xs if {keep.source})"
    return Question(
        f"Write f(xs), which takes the {keep.words} in xs, {change.words} and returns {end.words}.",
        id=f"{NAME}-{number}",
        completion=f"def f(xs):\n    return {body}",
        tests=tuple(tests),
    )
