"""The rules by which harnesses mark a reply. None runs code that a log holds or names."""

import re
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import replace
from functools import lru_cache
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from refgraft.data.evaluation import Rule
from refgraft.data.types import Pair
from refgraft.errors import InputError
from refgraft.logs.lm_eval_marking import ExactMatch
from refgraft.logs.patterns import time_limit

# The only names that a log can have us look up in Inspect.
INSPECT_SCORERS = ("choice", "match", "includes", "exact", "answer", "pattern")

# Whether a reply gives `pair.answer`, where `pair.choices` are the scorer's targets.
Accepts = Callable[[Pair, str], bool | None]


class PlainRule(NamedTuple):
    description: str
    accepts: Callable[[str, str], bool]  # of a reply and a target


def accepts_by(rule: Rule) -> Accepts:
    if rule.name in INSPECT_SCORERS:
        stock = lru_cache(4096)(_inspect_scorer(rule.name, rule.arguments))
        return lambda pair, reply: stock(reply, _target(pair), len(pair.choices))
    if rule.name in PLAIN_RULES:
        return lambda pair, reply: PLAIN_RULES[rule.name].accepts(reply, _target(pair))
    return ExactMatch(**rule.arguments)


def expect(accepts: Accepts, replies: Iterable[tuple[str | None, str]]) -> None:
    """Announce replies, each with its question's id. Some rules read many much faster at once."""
    if isinstance(accepts, ExactMatch):
        accepts.filter_all(replies)


def options_given(accepts: Accepts, pair: Pair, reply: str) -> list[int]:
    """The options for which this reply would be marked right."""
    options = range(len(pair.choices))
    return [at for at in options if accepts(replace(pair, answer=at, other_answers=()), reply)]


def option_named(pair: Pair, given: Sequence[int]) -> int | None:
    """The one option that a reply gives. `tin foil` gives that option, and not also `tin`."""
    longest = max(given, key=lambda at: len(pair.choices[at]), default=None)
    if longest is None or any(pair.choices[at] not in pair.choices[longest] for at in given):
        return None
    return longest


def _target(pair: Pair) -> str:
    assert pair.answer is not None
    return pair.choices[pair.answer]


def _words(text: str) -> list[str]:
    """In lower case, unless the word is one letter: `A` names an option, and `a` does not."""
    words = re.findall(r"-?\d+(?:[.,]\d+)*|[^\W_]+", text)
    return [word.casefold() if word[1:] else word for word in words]


def _places(reply: str, target: str) -> list[tuple[int, int]]:
    """Wherever the reply has the target's words, the number of words before and after them."""
    said, wanted = _words(reply), _words(target)
    spare = len(said) - len(wanted)
    starts = (at for at in range(spare + 1) if said[at : at + len(wanted)] == wanted)
    return [(at, spare - at) for at in starts] if wanted else []


def _after_answer(reply: str, target: str) -> bool:
    _, *after = re.split(r"(?i)\banswer(?: is\b|\s*:)", reply)
    return bool(after) and any(before == 0 for before, _ in _places(after[-1], target))


# For a scorer that the log does not describe, from the strictest.
PLAIN_RULES = {
    "whole": PlainRule(
        "the reply is the answer and nothing else",
        lambda *texts: texts[0].strip() == texts[1].strip(),
    ),
    "only_words": PlainRule(
        "the reply is the answer, apart from case and punctuation",
        lambda *texts: (0, 0) in _places(*texts),
    ),
    "first_words": PlainRule(
        "the reply starts with the answer",
        lambda *texts: any(before == 0 for before, _ in _places(*texts)),
    ),
    "after_answer": PlainRule('the answer follows "Answer:" or "answer is"', _after_answer),
    "last_words": PlainRule(
        "the reply ends with the answer",
        lambda *texts: any(after == 0 for _, after in _places(*texts)),
    ),
    "any_words": PlainRule("the reply holds the answer", lambda *texts: bool(_places(*texts))),
}


def _inspect_scorer(name: str, arguments: Mapping[str, Any]) -> Callable[[str, str, int], bool]:
    """Inspect's own stock scorer, as `accepts(reply, target, number of options)`."""
    assert name in INSPECT_SCORERS
    from inspect_ai import scorer
    from inspect_ai.model import ChatMessageUser, ModelName, ModelOutput
    from inspect_ai.solver import TaskState, multiple_choice

    score, solve, model = getattr(scorer, name)(**arguments), multiple_choice(), ModelName("a/b")

    async def as_it_stands(state: TaskState, *_: Any, **__: Any) -> TaskState:
        return state

    async def accepts(reply: str, target: str, options: int) -> bool:
        state = TaskState(
            model=model,
            sample_id=1,
            epoch=1,
            input="",
            messages=[ChatMessageUser(content="")],
            choices=list(LETTERS[:options]),
            output=ModelOutput.from_content("", reply),
        )
        if name == "choice":  # it is the solver that reads the reply
            state = await solve(state, as_it_stands)
        return bool((await score(state, scorer.Target(target))).value == scorer.CORRECT)

    def marked(reply: str, target: str, options: int) -> bool:
        # Inspect notes the current sample in the context, which may be a running evaluation's.
        with time_limit():
            return copy_context().run(_finish, accepts(reply, target, options))

    return marked


def _finish(marking: Coroutine[Any, Any, bool]) -> bool:
    """These scorers never wait, so they need no event loop, and work inside a notebook's."""
    try:
        marking.send(None)
    except StopIteration as finished:
        return bool(finished.value)
    marking.close()
    raise InputError(
        "This version of Inspect's scorer cannot be used; use --mark FILE.py:FUNCTION."
    )
