"""Join caches of keys and values, and keep a prompt's below the first graft for later passes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from refgraft.blocks import Edit
from refgraft.engine.model import Model
from refgraft.engine.shortcuts import Resume
from refgraft.engine.tokens import Tokens


def is_plain(model: Model, cache: Any) -> bool:
    """Whether every block keeps all of its keys and values, and nothing else, and obeys a mask."""
    return (
        model.fast_path.shares_prefixes
        and type(cache) is DynamicCache
        and [type(layer) for layer in cache.layers] == [DynamicLayer] * model.depth
    )


def stacked(parts: Sequence[Tensor], length: int, dim: int) -> Tensor:
    """All their rows, each cut or padded with zeros at the start of `dim`, which is negative."""
    others = (0, 0) * (-dim - 1)
    pad = torch.nn.functional.pad
    return torch.cat([pad(part, (*others, length - part.shape[dim], 0)) for part in parts])


def extend(cache: Any, other: Any, length: int) -> None:
    """Add the other's rows. Both must be plain."""
    for ours, theirs in zip(cache.layers, other.layers, strict=True):
        ours.keys = stacked([ours.keys, theirs.keys], length, -2)
        ours.values = stacked([ours.values, theirs.values], length, -2)


class _Kept(NamedTuple):
    """One prompt's, on the host."""

    hidden: Tensor  # [1, tokens, width]
    keys_and_values: list[Tensor]  # two for each block, [1, heads, tokens, head width]


class KeptPrompts:
    """What prompts leave up to one block's output, which no edit from there on can change."""

    def __init__(self, model: Model, layer: int) -> None:
        self._model, self._layer = model, layer
        self._kept: dict[Tokens, _Kept] = {}
        self._devices: list[torch.device] = []  # of the blocks up to it
        _, self._room = model.residual_budgets

    def holds(self, prompt: Tokens, edit: Edit | None) -> bool:
        return prompt in self._kept and self._is_above(edit)

    def first_logits(
        self, prompts: Sequence[Tokens], tokens: Tensor, mask: Tensor, edit: Edit | None
    ) -> tuple[Tensor, Any]:
        """As `Model.next_logits` with no cache. `tokens` are the prompts, padded."""
        model, layer, length = self._model, self._layer, tokens.shape[1]
        if not all(self.holds(prompt, edit) for prompt in prompts):
            with model.output_of(layer) as seen:  # before any edit of that output
                logits, cache = model.next_logits(tokens, mask, None, edit)
            if self._is_above(edit) and model.fast_path.resumes and is_plain(model, cache):
                self._keep(prompts, seen[0], cache)
            return logits, cache
        kept = [self._kept[prompt] for prompt in prompts]
        hidden = stacked([each.hidden for each in kept], length, -2).to(model.device)
        with model.starting_from(Resume(layer, hidden)):
            logits, cache = model.next_logits(tokens, mask, None, edit)
        columns = zip(*(each.keys_and_values for each in kept), strict=True)
        parts = [stacked(column, length, -2) for column in columns]
        for block, device in enumerate(self._devices):
            cache.layers[block].update(parts[2 * block].to(device), parts[2 * block + 1].to(device))
        return logits, cache

    def _is_above(self, edit: Edit | None) -> bool:
        return min(edit.layers if edit else (), default=self._layer) >= self._layer

    def _keep(self, prompts: Sequence[Tokens], hidden: Tensor, cache: Any) -> None:
        below = cache.layers[: self._layer + 1]
        self._devices = [layer.keys.device for layer in below]
        whole = [hidden, *(part for layer in below for part in (layer.keys, layer.values))]
        for row, prompt in enumerate(prompts):
            own = [part[row : row + 1, ..., -len(prompt) :, :] for part in whole]
            size = sum(part.nbytes for part in own)
            if prompt not in self._kept and size <= self._room:
                self._room -= size
                first, *rest = (part.to("cpu", copy=True) for part in own)
                self._kept[prompt] = _Kept(first, rest)


@contextmanager
def sharing_prompts(model: Model, layer: int) -> Iterator[None]:
    """Meanwhile, generation runs a prompt up to this block only once. No weight may change."""
    model.kept_prompts = KeptPrompts(model, layer)
    try:
        yield
    finally:
        model.kept_prompts = None
