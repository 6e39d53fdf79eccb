"""Batched, cached decoding, with an edit on at every step."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from refgraft._util.progress import Advance, unwatched
from refgraft.blocks import REPLY_SIDE, Edit, edited_where, is_reply_side
from refgraft.engine.devices import is_out_of_memory
from refgraft.engine.model import Model
from refgraft.engine.sampling import (
    AnyDecoder,
    Continuation,
    Ranked,
    Sampling,
    draw,
    ended,
    penalised,
    ranked,
    require_room,
)
from refgraft.engine.tokens import Tokens
from refgraft.errors import InputError, RefgraftError

log = logging.getLogger(__name__)

_MOST_ROWS = 128
_FIRST_GUESS = 64  # tokens of a reply to leave room for, until longer ones are seen
_FEWEST_JOINING = 1 / 8  # as a share of the running replies, since joining copies their cache


def continue_prompts(
    model: Model,
    prompts: Sequence[Tokens],
    sampling: Sampling,
    edit: Edit | None = None,
    advance: Advance = unwatched,
) -> list[Continuation]:
    """Continue each prompt. Of the model's own generation settings, only its ends are used."""
    decoder = decoder_for(model, sampling)
    numbers = [decoder.add(prompt, edit) for prompt in prompts]
    replies: dict[int, Continuation] = {}
    while not decoder.is_idle:
        if finished := decoder.step():
            replies |= finished
            advance(len(finished))
    return [replies[number] for number in numbers]


def decoder_for(model: Model, sampling: Sampling) -> AnyDecoder:
    return model.engine.decoder(sampling) if model.engine else Decoder(model, sampling)


@dataclass(eq=False)
class _Reply:
    number: int
    prompt: Tokens
    edit: Edit | None
    tokens: Tokens = ()
    log_probs: list[Ranked] = field(default_factory=list)

    @property
    def whole(self) -> Tokens:
        return self.prompt + self.tokens


class Decoder:
    """Prompts can be added at any time. They join the running batch as its replies end."""

    def __init__(self, model: Model, sampling: Sampling) -> None:
        self._model, self._sampling = model, sampling
        self._rng = torch.Generator(model.device).manual_seed(sampling.seed)
        self._numbers, self._most_rows = count(), _MOST_ROWS
        self._waiting: list[_Reply] = []  # the next one is last
        self._is_sorted, self._longest_reply = True, 0
        self._batch: _Batch | None = None

    def add(self, prompt: Tokens, edit: Edit | None = None) -> int:
        """Returns the number by which `step` will give its reply."""
        if getattr(edit, "only_where_read", False):
            raise InputError("An edit of the answer's position alone cannot be used in generation.")
        require_room(self._model.encoder, prompt)
        self._waiting.append(_Reply(next(self._numbers), prompt, edit))
        self._is_sorted = False
        return self._waiting[-1].number

    @property
    def is_idle(self) -> bool:
        return not self._waiting and self._batch is None

    def step(self) -> dict[int, Continuation]:
        """One forward pass. Returns the replies that it ended."""
        self._make_room()
        running, joining = self._batch, self._take()
        replies = (*(running.row_of if running else ()), *joining)
        unfinished = {reply: len(reply.tokens) for reply in replies}
        try:
            batch = _Batch(self._model, joining) if joining or not running else running
            finished = batch.advance(self._sampling, self._rng)
            if running and batch is not running:
                batch = running.joined_by(batch)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if len(unfinished) == 1:
                raise RefgraftError("Out of memory on a single reply; ask for less.") from error
            self._most_rows, self._batch = len(unfinished) // 2, None
            log.warning("Out of memory; going on with %d replies at once.", self._most_rows)
            self._waiting += [  # to start them again would favour short replies
                replace(reply, tokens=reply.tokens[:count], log_probs=reply.log_probs[:count])
                for reply, count in unfinished.items()
            ]
            self._is_sorted = False
            return {}
        self._batch = batch if batch.row_of else None
        return finished

    def _make_room(self) -> None:
        """Once the cache is full, half of the replies wait. They go on from where they stopped."""
        if (batch := self._batch) is None:
            return
        self._longest_reply = max(self._longest_reply, *(len(r.tokens) for r in batch.row_of))
        if batch.size > self._model.cache_tokens and len(batch.row_of) > 1:
            self._waiting += batch.halve()
            self._is_sorted = False

    def _take(self) -> list[_Reply]:
        """Waiting prompts of similar length, as many as the cache has room for."""
        model, waiting = self._model, self._waiting
        if not waiting or (self._batch and not self._batch.can_be_joined):
            return []
        if not self._is_sorted:
            waiting.sort(key=lambda reply: (len(reply.whole), reply.whole))
            self._is_sorted = True
        running, first = list(self._batch.row_of if self._batch else ()), waiting[-1]
        longest = max(len(reply.prompt) for reply in (*running, first))
        expected = min(self._sampling.most_tokens, max(_FIRST_GUESS, 2 * self._longest_reply))
        room = min(self._most_rows, model.cache_tokens // (longest + expected))
        # Padding is only sure to be invisible in a model whose blocks all obey a mask.
        most_padding = max(16, len(first.whole) // 2) if model.fast_path.shares_prefixes else 0
        candidates = waiting[max(0, len(waiting) - max(1, room) + len(running)) :]
        if len(candidates) < _FEWEST_JOINING * len(running):
            return []
        taken = []
        for reply in reversed(candidates):
            if len(first.whole) - len(reply.whole) > most_padding:
                break
            taken.append(waiting.pop())
        return taken[::-1]


class _Batch:
    """Replies that agree so far share a row, and finished ones leave it."""

    def __init__(self, model: Model, replies: Sequence[_Reply]) -> None:
        self._model = model
        rows: dict[tuple[Tokens, Tokens, int], int] = {}
        self.row_of = {
            r: rows.setdefault((r.prompt, r.tokens, id(r.edit)), len(rows)) for r in replies
        }
        prompts = [prompt + tokens for prompt, tokens, _ in rows]
        longest = max(map(len, prompts))
        self._tokens = torch.tensor([p[:1] * (longest - len(p)) + p for p in prompts])
        self._mask = torch.tensor([[0] * (longest - len(p)) + [1] * len(p) for p in prompts])
        self.cache: Any = None

    @property
    def size(self) -> int:
        """Tokens in its cache."""
        return self._mask.numel()

    @property
    def can_be_joined(self) -> bool:
        return self.size <= self._model.cache_tokens and _is_plain_cache(self._model, self.cache)

    def halve(self) -> list[_Reply]:
        """Returns the replies that leave. The next step drops their rows."""
        leaving = sorted(self.row_of, key=lambda reply: len(reply.tokens))[: len(self.row_of) // 2]
        for reply in leaving:
            del self.row_of[reply]
        return leaving

    def advance(self, sampling: Sampling, rng: torch.Generator) -> dict[int, Continuation]:
        """Draw one more token for each reply. Returns those that end."""
        model = self._model
        logits, self.cache = model.next_logits(self._tokens, self._mask, self.cache, self._edit())
        unpadded = self._tokens.where(self._mask.bool(), self._tokens[:, -1:])
        scores = penalised(logits, unpadded, sampling)
        picks = draw(scores, list(self.row_of.values()), sampling, rng)
        branches: dict[tuple[int, int], int] = {}
        finished = {}
        for (reply, row), token in zip(list(self.row_of.items()), picks, strict=True):
            reply.tokens += (token,)
            if sampling.top_log_probs is not None:
                reply.log_probs.append(ranked(logits[row], token, sampling.top_log_probs))
            if whole := ended(
                model.encoder, model.end_tokens, reply.prompt, reply.tokens, sampling
            ):
                finished[reply.number] = replace(whole, log_probs=tuple(reply.log_probs))
                del self.row_of[reply]
            else:
                self.row_of[reply] = branches.setdefault((row, token), len(branches))
        if branches:
            rows, new = torch.tensor(list(branches)).T
            if self.cache is not None and rows.tolist() != list(range(len(self._mask))):
                self.cache.reorder_cache(rows)
            self._tokens = torch.cat([self._tokens[rows], new[:, None]], 1)
            self._mask = torch.nn.functional.pad(self._mask[rows], (0, 1), value=1)
        return finished

    def joined_by(self, other: "_Batch") -> "_Batch":
        """This batch, with the other's replies too, and without padding that no row needs."""
        if other.row_of:
            length = int(max(self._mask.sum(1).max(), other._mask.sum(1).max()))
            self.row_of |= {reply: len(self._mask) + row for reply, row in other.row_of.items()}
            self._tokens = _stacked([self._tokens, other._tokens], length, -1)
            self._mask = _stacked([self._mask, other._mask], length, -1)
            _extend_cache(self.cache, other.cache, length - 1)  # the last token is not yet run
        return self

    def _edit(self) -> Edit | None:
        edits = {id(reply.edit): reply.edit for reply in self.row_of}
        length = self._mask.shape[1] if self.cache is None else 1
        if len(edits) == 1 and not (length > 1 and is_reply_side(*edits.values())):
            return next(iter(edits.values()))
        masks = {key: torch.zeros(len(self._mask), length, dtype=torch.bool) for key in edits}
        for reply, row in self.row_of.items():
            count = REPLY_SIDE + len(reply.tokens) if is_reply_side(reply.edit) else length
            masks[id(reply.edit)][row, -count:] = True
        return _Masked([(edit, masks[key]) for key, edit in edits.items() if edit])


@dataclass(frozen=True)
class _Masked:
    """Several edits, each on rows and positions of its own."""

    edits: Sequence[tuple[Edit, Tensor]]

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(sorted({layer for edit, _ in self.edits for layer in edit.layers}))

    def __call__(self, layer: int, hidden: Tensor) -> Tensor:
        for edit, mask in self.edits:
            if layer in edit.layers:
                hidden = edited_where(edit, mask, layer, hidden)
        return hidden


def _is_plain_cache(model: Model, cache: Any) -> bool:
    """Whether every block keeps all of its keys and values, and nothing else, and obeys a mask."""
    return (
        model.fast_path.shares_prefixes
        and type(cache) is DynamicCache
        and [type(layer) for layer in cache.layers] == [DynamicLayer] * model.depth
    )


def _stacked(parts: Sequence[Tensor], length: int, dim: int) -> Tensor:
    """All their rows, each cut or padded with zeros at the start of `dim`, which is negative."""
    others = (0, 0) * (-dim - 1)
    pad = torch.nn.functional.pad
    return torch.cat([pad(part, (*others, length - part.shape[dim], 0)) for part in parts])


def _extend_cache(cache: Any, other: Any, length: int) -> None:
    """Add the other cache's rows. Both caches must be plain."""
    for ours, theirs in zip(cache.layers, other.layers, strict=True):
        ours.keys = _stacked([ours.keys, theirs.keys], length, -2)
        ours.values = _stacked([ours.values, theirs.values], length, -2)
