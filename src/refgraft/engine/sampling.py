"""How a reply's tokens are drawn and when it ends, and the interface of what decodes them."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from math import inf
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
)

from refgraft.blocks import Edit
from refgraft.engine.tokens import Encoder, Tokens
from refgraft.errors import InputError

# Tokens with their log-probabilities: the one that was drawn, and then the likeliest.
Ranked = tuple[tuple[int, float], ...]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    most_tokens: int
    stop: tuple[str, ...] = ()
    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float = 1.0
    seed: int = 0
    spare_context: int = 0  # tokens to leave free for what will follow
    top_log_probs: int | None = None  # None keeps no log-probabilities


@dataclass(frozen=True)
class Continuation:
    tokens: Tokens  # all that were drawn, the one that ended the reply included
    text: str  # up to that token, or to a stop string
    finished: bool  # False if it was cut off
    log_probs: tuple[Ranked, ...] = field(default=(), compare=False)  # the model's own, by token


class AnyDecoder(Protocol):
    def add(self, prompt: Tokens, edit: Edit | None = None) -> int: ...

    @property
    def is_idle(self) -> bool: ...

    def step(self) -> dict[int, Continuation]: ...


class OtherEngine(Protocol):
    """Generates in place of transformers. It calls `Model.set_aside` before it loads weights."""

    @property
    def is_running(self) -> bool: ...

    def decoder(self, sampling: Sampling) -> AnyDecoder: ...

    def log_probs(self, sequences: Sequence[Tokens]) -> list[list[float]]:
        """Of each token but the first, with no edit."""

    def stop(self) -> None: ...


def penalised(logits: Tensor, seen: Tensor, sampling: Sampling) -> Tensor:
    """`seen` holds the tokens so far of each row of the logits."""
    if sampling.repetition_penalty == 1:
        return logits
    penalise: Any = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
    scores: Tensor = penalise(seen.to(logits.device), logits.float())
    return scores


def draw(logits: Tensor, rows: list[int], sampling: Sampling, rng: torch.Generator) -> list[int]:
    """A token from each of these rows."""
    if not sampling.temperature:
        return list(logits.argmax(-1).cpu()[rows].tolist())
    scores: Any = logits.float().nan_to_num(0.0).to(rng.device)
    no_tokens: Any = None  # the warpers take the tokens so far, but do not read them
    if sampling.top_k:
        scores = TopKLogitsWarper(sampling.top_k)(no_tokens, scores)
    scores = scores - scores.amax(-1, keepdim=True)  # so that a low temperature cannot overflow
    scores = TemperatureLogitsWarper(float(sampling.temperature))(no_tokens, scores)
    chances = scores.softmax(-1)
    # TopPLogitsWarper keeps other tokens of those that tie at the cut, which 16-bit logits often
    # do. With it, a stored run's seed would draw other replies.
    if sampling.top_p is not None and sampling.top_p < 1:
        descending, order = chances.sort(descending=True)
        descending = descending.masked_fill(descending.cumsum(-1) - descending >= sampling.top_p, 0)
        chances = chances.scatter(-1, order, descending)
    if sampling.min_p:
        chances = chances * MinPLogitsWarper(sampling.min_p)(no_tokens, scores).isfinite()
    return list(torch.multinomial(chances[rows], 1, generator=rng)[:, 0].tolist())


def ranked(logits: Tensor, drawn: int, count: int) -> Ranked:
    """The drawn token and the `count` likeliest, from one row of logits."""
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    tokens = [drawn, *log_probs.topk(min(count, len(log_probs))).indices.tolist()]
    return tuple(zip(tokens, log_probs[tokens].tolist(), strict=True))


def require_room(encoder: Encoder, prompt: Tokens) -> None:
    if (context := encoder.context) and len(prompt) > context:
        raise InputError(f"A prompt has {len(prompt):,} tokens, but the context holds {context:,}.")
    if not prompt:
        raise InputError("A prompt is empty.")


def ended(
    encoder: Encoder, end_tokens: Set[int], prompt: Tokens, tokens: Tokens, sampling: Sampling
) -> Continuation | None:
    """The whole reply if these tokens end it, and otherwise None."""
    if tokens[-1] in end_tokens:
        return Continuation(tokens, encoder.decode_after(prompt, tokens[:-1]), finished=True)
    room = (encoder.context or inf) - len(prompt) - sampling.spare_context + 1
    is_full = len(tokens) >= min(sampling.most_tokens, room)
    # A stop string of n bytes spans at most n tokens, so only the tail is searched each step.
    reach = max((len(stop.encode()) + 1 for stop in sampling.stop), default=0)
    tail = encoder.decode_after(prompt + tokens[:-reach], tokens[-reach:]) if reach else ""
    if not is_full and not any(stop in tail for stop in sampling.stop):
        return None
    text = encoder.decode_after(prompt, tokens)
    ends = [text.index(stop) for stop in sampling.stop if stop in text]
    return Continuation(tokens, text[: min(ends, default=len(text))], finished=bool(ends))
