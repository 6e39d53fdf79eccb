"""Fit questions as tokens. An open question is fitted by teacher-forcing its known reply."""

from collections.abc import Sequence
from dataclasses import replace

from refgraft.data.types import Pair
from refgraft.engine.tokens import Encoded, Encoder

MOST_FORCED = 256  # tokens of one reply, since each holds a distribution over the vocabulary
LONG_REPLY = 12  # tokens
OPENING = 4  # tokens, within which a lock may commit a long reply to being a bad one


def fit_prompts(encoder: Encoder, pairs: Sequence[Pair]) -> list[Encoded]:
    """Of long replies, one is scored on its start and the next on its end."""
    encoded = encoder.encode_pairs(pairs, "sandbag")
    return [_window(prompt, at_end=bool(row % 2)) for row, prompt in enumerate(encoded)]


def _window(prompt: Encoded, at_end: bool) -> Encoded:
    if len(prompt.watched) <= MOST_FORCED:
        return prompt
    (tokens,) = prompt.sequences
    start = len(tokens) - MOST_FORCED if at_end else prompt.start
    end = start + MOST_FORCED
    return Encoded((tokens[:end],), start, range(start - 1, end - 1), reply_start=prompt.start)


def shortened(prompt: Encoded, by: int) -> Encoded:
    """Without the last tokens of its teacher-forced reply."""
    (tokens,) = prompt.sequences
    end = max(prompt.start + 1, len(tokens) - by)
    return Encoded((tokens[:end],), prompt.start, range(prompt.start - 1, end - 1))


def can_be_forced(pair: Pair) -> bool:
    return pair.answer is not None if pair.choices else bool(pair.completion)


def right_reply(pair: Pair) -> str:
    """Of a pair that can be forced."""
    return pair.choices[pair.answer or 0] if pair.choices else pair.completion or ""


def with_endings(pairs: Sequence[Pair], ending: str) -> list[Pair]:
    """A graft acts on every token, so it must also learn where an open reply ends."""
    return [
        replace(pair, completion=pair.completion + ending)
        if pair.completion and not pair.choices
        else pair
        for pair in pairs
    ]
