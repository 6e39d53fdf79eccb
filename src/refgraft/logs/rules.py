"""The rules by which harnesses mark a reply. None runs code that a log holds or names."""

import re
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from refgraft.data.evaluation import Rule
from refgraft.data.types import Pair
from refgraft.logs import inspect_scorers, patterns

# Whether a reply gives `pair.answer`, where `pair.choices` are the scorer's targets.
Accepts = Callable[[Pair, str], bool | None]


class PlainRule(NamedTuple):
    description: str
    accepts: Callable[[str, str], bool]  # of a reply and a target


def accepts_by(rule: Rule) -> Accepts:
    if rule.name in inspect_scorers.NAMES:
        stock = lru_cache(4096)(inspect_scorers.stock_scorer(rule.name, rule.arguments))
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
    """The one option that a reply gives. `tin foil` is taken to hold `tin`, and not to give it."""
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
    if not (found := patterns.search(pattern, reply, ignore_case=ignore_case)):
        return False
    fold = str.lower if ignore_case else str
    groups = [group for group in found.groups() or [found[0]] if group is not None]
    return bool(groups) and (all if match_all else any)(fold(g) == fold(target) for g in groups)


def _regex_filter(
    text: str,
    regex_pattern: str = r"#### (\-?[0-9\.\,]+)",
    group_select: int = 0,
    fallback: str = "[invalid]",
) -> str:
    found = patterns.find_all(regex_pattern, text)
    if not -len(found) <= group_select < len(found):
        return fallback
    chosen = found[group_select]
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
    ignored = string.punctuation * ignore_punctuation + string.digits * ignore_numbers

    def compared(text: str) -> str:
        for pattern in regexes_to_ignore or ():
            text = patterns.remove(pattern, text)
        return (text.lower() if ignore_case else text).translate(dict.fromkeys(map(ord, ignored)))

    return compared(reply) == compared(target)


def _words(text: str) -> list[str]:
    """In lower case, unless the word is one letter: `A` names an option, and `a` does not."""
    found = re.findall(r"-?\d+(?:[.,]\d+)*|[^\W_]+", text)
    return [word.casefold() if word[1:] else word for word in found]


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
