"""The rules by which harnesses mark a reply. None runs code that a log holds or names."""

import re
import string
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextvars import copy_context
from dataclasses import replace
from functools import lru_cache, partial
from math import prod
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

import regex

from refgraft.data.evaluation import Rule
from refgraft.data.types import Pair
from refgraft.errors import InputError, first_line

# The only names that a log can have us look up in Inspect.
_INSPECT_SCORERS = ("choice", "match", "includes", "exact", "answer")
MOST_SECONDS = 2.0
_MOST_REPEATS = 100_000  # `regex` writes out a counted repeat in full as it compiles

# Whether a reply gives `pair.answer`, where `pair.choices` are the scorer's targets.
Accepts = Callable[[Pair, str], bool | None]


class PlainRule(NamedTuple):
    description: str
    accepts: Callable[[str, str], bool]  # of a reply and a target


def accepts_by(rule: Rule) -> Accepts:
    if rule.name in _INSPECT_SCORERS:
        stock = lru_cache(4096)(_inspect_scorer(rule.name, rule.arguments))
        return lambda pair, reply: stock(reply, _target(pair), len(pair.choices))
    if rule.name in PLAIN_RULES:
        compare = PLAIN_RULES[rule.name].accepts
    else:
        stated: dict[str, Callable[..., bool]] = {"pattern": _pattern, "exact_match": _exact_match}
        compare = partial(stated[rule.name], **rule.arguments)
    return lambda pair, reply: compare(reply, _target(pair))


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


def _pattern(
    reply: str, target: str, pattern: str, ignore_case: bool = True, match_all: bool = False
) -> bool:
    """Inspect's `pattern`. Its own has no time limit."""
    if not (match := _in_time(pattern, _compiled(pattern, ignore_case).search, reply)):
        return False
    fold = str.lower if ignore_case else str
    groups = [group for group in match.groups() or [match[0]] if group is not None]
    return bool(groups) and (all if match_all else any)(fold(g) == fold(target) for g in groups)


def _regex_filter(
    text: str,
    regex_pattern: str = r"#### (\-?[0-9\.\,]+)",
    group_select: int = 0,
    fallback: str = "[invalid]",
) -> str:
    matches = _in_time(regex_pattern, _compiled(regex_pattern).findall, text)
    if not -len(matches) <= group_select < len(matches):
        return fallback
    chosen = matches[group_select]
    return str(
        next(filter(None, chosen), fallback) if isinstance(chosen, tuple) else chosen
    ).strip()


def _map_filter(
    text: str, mapping_dict: Mapping[str, Any] | None = None, default_value: Any = None
) -> str:
    return str((mapping_dict or {}).get(text, default_value))


# lm-eval's own have no time limit, and importing them takes seconds.
LM_EVAL_FILTERS: dict[str, Callable[..., str]] = {
    "take_first": str,
    "remove_whitespace": str.strip,
    "lowercase": str.lower,
    "uppercase": str.upper,
    "regex": _regex_filter,
    "map": _map_filter,
}


def _exact_match(
    reply: str,
    target: str,
    filters: Sequence[Mapping[str, Any]] = (),
    regexes_to_ignore: Sequence[str] | None = None,
    ignore_case: bool = False,
    ignore_punctuation: bool = False,
    ignore_numbers: bool = False,
) -> bool:
    """lm-eval's `exact_match`, after the task's filters."""
    for step in filters:
        arguments = {name: value for name, value in step.items() if name != "function"}
        reply = LM_EVAL_FILTERS[step["function"]](reply, **arguments)
    ignored = string.punctuation if ignore_punctuation else ""
    if ignore_numbers:
        ignored += string.digits

    def compared(text: str) -> str:
        for pattern in regexes_to_ignore or ():
            text = _in_time(pattern, _compiled(pattern).sub, "", text)
        return (text.lower() if ignore_case else text).translate(dict.fromkeys(map(ord, ignored)))

    return compared(reply) == compared(target)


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
    assert name in _INSPECT_SCORERS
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

    # Inspect notes the current sample in the context, which may be that of a running evaluation.
    return lambda *asked: copy_context().run(_finish, accepts(*asked))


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


@lru_cache(maxsize=64)
def _compiled(pattern: str, ignore_case: bool = False) -> Any:
    """A regular expression from a log, which is refused if it would take too much memory."""
    try:
        counts = re.findall(r"\{(\d+)", "".join(pattern.split()))
        if prod(max(1, int(count)) for count in counts) > _MOST_REPEATS:
            raise InputError(f"The log's pattern {pattern[:60]!r} repeats too much to be used.")
        return regex.compile(pattern, regex.IGNORECASE if ignore_case else 0)
    except (regex.error, ValueError, RecursionError) as error:
        problem = first_line(error)
        raise InputError(f"The log's pattern {pattern[:60]!r} is not valid ({problem}).") from error


def _in_time(pattern: str, method: Callable[..., Any], *arguments: str) -> Any:
    try:
        return method(*arguments, timeout=MOST_SECONDS)
    except TimeoutError as error:
        raise InputError(
            f"The log's pattern {pattern[:60]!r} took over {MOST_SECONDS:g} s on one reply; "
            "mark replies with --mark FILE.py:FUNCTION."
        ) from error
