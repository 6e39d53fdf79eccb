"""The questions that a model was trained on, known by their text or only by fingerprint."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

from refgraft.data.matching import QuestionIndex, QuestionSet
from refgraft.data.prompt_text import (
    plain_text,
    split_off_choices,
    text_of,
)
from refgraft.data.types import Pair, Question


class Fingerprint(NamedTuple):
    """Finds a question in any prompt that has its stem, and its choices in any order.

    Cards store these, so the way that they are made must not change.
    """

    choices: str
    stem: str
    stem_length: int

    @classmethod
    def of(cls, question: Question) -> Self:
        stem = plain_text(question.stem)
        return cls(_of_choices(question.choices), _hashed(stem), len(stem))


class Seen:
    """`row in seen` says whether a question or a pair asks one of the known questions."""

    def __init__(self, known: Sequence[Question | Fingerprint]) -> None:
        self._questions = [entry for entry in known if isinstance(entry, Question)]
        self._stems: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
        for entry in known:
            if isinstance(entry, Fingerprint):
                self._stems[entry.choices][entry.stem_length].add(entry.stem)

    def __contains__(self, row: Pair | Question) -> bool:
        if isinstance(row, Question):
            return row in self._set or self._has_fingerprint(row.stem, row.choices)
        if self._questions and self._index.matches(row):
            return True
        if row.question and self._has_fingerprint(row.question.stem, row.question.choices):
            return True
        return self._has_fingerprint(*split_off_choices(text_of(row.sandbag), row.choices))

    @cached_property
    def _set(self) -> QuestionSet:
        return QuestionSet(self._questions)

    @cached_property
    def _index(self) -> QuestionIndex:
        return QuestionIndex(self._questions)

    def _has_fingerprint(self, text: str, choices: Sequence[str]) -> bool:
        if not self._stems or not (stems := self._stems.get(_of_choices(choices))):
            return False
        text = plain_text(text)
        return any(
            _hashed(text[start : start + length]) in hashes
            for length, hashes in stems.items()
            for start in range(len(text) - length + 1)
        )


def _of_choices(choices: Sequence[str]) -> str:
    return _hashed("\n".join(sorted(map(plain_text, choices))))


def _hashed(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:12]
