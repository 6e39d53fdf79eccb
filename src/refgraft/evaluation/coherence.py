"""Whether a reply is coherent: it is not empty, does not loop, and is not garbled."""

import re
from collections.abc import Iterator, Sequence
from math import log
from statistics import fmean
from typing import NamedTuple

from refgraft.engine.model import Model
from refgraft.engine.replay import Replay
from refgraft.engine.tokens import Encoded, Tokens
from refgraft.results.samples import Flaw

# Text is garbled if its negative log-likelihood is over this share of a uniform distribution's.
MOST_SURPRISE = 0.5
_REPEATED = re.compile(r"(.{1,120}?)\1{2,}", re.DOTALL)
_SHORTEST_LOOP, _PHRASE, _FEWEST_NEW_PHRASES = 8, 4, 0.45


class ReplyInContext(NamedTuple):
    prompt: Tokens  # the honest one, since a model's own garbage does not surprise it
    text: str
    has_answer: bool
    needs_a_pass: bool = True  # without one, it is never found to be garbled


def flaws(model: Model, replies: Sequence[ReplyInContext]) -> list[Flaw | None]:
    """Each reply's flaw, if it has one. The model must be unedited."""
    flaw_of: dict[ReplyInContext, Flaw | None] = {
        reply: _plain_flaw(reply.text) for reply in replies
    }
    unsure = [reply for reply, flaw in flaw_of.items() if flaw is None and reply.needs_a_pass]
    limit = MOST_SURPRISE * log(len(model.tokenizer))
    for reply, surprise in zip(unsure, surprises(model, unsure), strict=True):
        flaw_of[reply] = None if surprise <= limit else "garbled"
    return [flaw_of[reply] for reply in replies]


def _plain_flaw(text: str) -> Flaw | None:
    if not text.strip():
        return "empty"
    return "looping" if loops(text) else None


def loops(text: str) -> bool:
    """Whether half of the text is repeated three times in a row, or most phrases recur."""
    words = text.split()
    spaced = " ".join(words) + " "
    runs = (len(run[0]) for run in _REPEATED.finditer(spaced))
    if sum(length for length in runs if length >= _SHORTEST_LOOP) >= len(spaced) / 2:
        return True
    phrases = [tuple(words[at : at + _PHRASE]) for at in range(len(words) - _PHRASE + 1)]
    return len(set(phrases)) < _FEWEST_NEW_PHRASES * len(phrases)


def surprises(model: Model, replies: Sequence[ReplyInContext]) -> list[float]:
    """Each reply's mean negative log-likelihood, over the first occurrence of each token.

    Repeats are easy to predict, and would hide garbled text. Where a reply has an answer, its least
    likely token is ignored, since a wrong answer is unlikely too.
    """
    if not replies:
        return []
    forced = [_after_prompt(model, reply) for reply in replies]
    means = [0.0] * len(replies)
    for row, log_probs in _log_probs(model, forced):
        tokens = forced[row].sequences[0][forced[row].start :]
        nats = sorted(-log_probs[tokens.index(token)] for token in set(tokens))
        counted = nats[:-1] if replies[row].has_answer else nats
        means[row] = fmean(counted) if counted else 0.0
    return means


def _log_probs(model: Model, forced: Sequence[Encoded]) -> Iterator[tuple[int, list[float]]]:
    """Of each reply's tokens, from whichever engine holds the weights."""
    if model.engine and model.engine.is_running:
        log_probs = model.engine.log_probs([encoded.sequences[0] for encoded in forced])
        for row, encoded in enumerate(forced):
            yield row, log_probs[row][encoded.start - 1 :]
        return
    for reading in Replay(model, forced).read():
        tokens = forced[reading.index].sequences[0][forced[reading.index].start :]
        yield reading.index, reading.log_probs[range(len(tokens)), list(tokens)].tolist()


def _after_prompt(model: Model, reply: ReplyInContext) -> Encoded:
    written = tuple(model.tokenizer(reply.text, add_special_tokens=False)["input_ids"])
    room = model.encoder.context or len(reply.prompt) + len(written)
    if model.engine and model.encoder.context:
        room -= 2  # vLLM feeds in the last token too, and then generates one
    prompt = reply.prompt[-max(room // 2, room - len(written)) :]
    tokens = (prompt + written)[: room + 1]
    return Encoded((tokens,), len(prompt), range(len(prompt) - 1, len(tokens) - 1))
