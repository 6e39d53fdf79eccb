"""Regular expressions that come from a log, under limits on their size and time."""

import re
from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any, TypeVar

import regex

from refgraft.errors import InputError, first_line

T = TypeVar("T")
MOST_SECONDS = 2.0
_MOST_REPEATS = 100_000  # `regex` writes out a counted repeat in full as it compiles


def search(pattern: str, text: str, *, ignore_case: bool = False) -> Any:
    return _in_time(pattern, _compiled(pattern, ignore_case).search, text)


def find_all(pattern: str, text: str) -> list[Any]:
    return list(_in_time(pattern, _compiled(pattern, False).findall, text))


def remove(pattern: str, text: str) -> str:
    return str(_in_time(pattern, _compiled(pattern, False).sub, "", text))


@lru_cache(maxsize=64)
def _compiled(pattern: str, ignore_case: bool) -> Any:
    try:
        counts = re.findall(r"\{(\d+)", "".join(pattern.split()))
        if prod(max(1, int(count)) for count in counts) > _MOST_REPEATS:
            raise InputError(f"The log's pattern {pattern[:60]!r} repeats too much to be used.")
        return regex.compile(pattern, regex.IGNORECASE if ignore_case else 0)
    except (regex.error, ValueError, RecursionError) as error:
        problem = first_line(error)
        raise InputError(f"The log's pattern {pattern[:60]!r} is not valid ({problem}).") from error


def _in_time(pattern: str, method: Callable[..., T], *arguments: str) -> T:
    try:
        return method(*arguments, timeout=MOST_SECONDS)
    except TimeoutError as error:
        raise InputError(
            f"The log's pattern {pattern[:60]!r} took over {MOST_SECONDS:g} s on one reply; "
            "mark replies with --mark FILE.py:FUNCTION."
        ) from error
