"""Faster kernels for a CPU: prepacked linear layers, and tiled attention.

A CPU kernel scores every pair and then masks it, though each prompt sees only its own tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from refgraft.engine.devices import return_freed_memory
from refgraft.engine.private import packed_linear, packed_weight
from refgraft.engine.shortcuts import replaced_forward

_TYPICAL_ROWS = 512


@contextmanager
def prepacked(block: nn.Module) -> Iterator[None]:
    """Hold a block's linear weights in packed form alone. They come back bit for bit."""
    with ExitStack() as stack:
        for module in block.modules():
            if type(module) is nn.Linear and module.weight.device.type == "cpu":
                stack.enter_context(_prepacked_linear(module))
        return_freed_memory()
        yield
    return_freed_memory()  # not on the stack, which also unwinds as the interpreter shuts down


@contextmanager
def _prepacked_linear(linear: nn.Linear) -> Iterator[None]:
    packed = packed_weight(linear.weight.detach(), _TYPICAL_ROWS)

    def forward(hidden: Tensor) -> Tensor:
        return packed_linear(hidden, packed, linear.bias)

    linear.weight.data = linear.weight.new_empty(0)
    try:
        with replaced_forward(linear, forward):
            yield
    finally:
        linear.weight.data = packed.to_dense()


TILE = 48  # queries
NARROWEST = 256  # a narrower model has too little work in a tile to pay for the calls


class _Tile(NamedTuple):
    queries: slice
    keys: Tensor  # those that any of the queries sees
    mask: Tensor


class TiledMask(Tensor):
    """An additive mask, [1, 1, length, length]. To all but attention it is a plain tensor."""

    tiles: Sequence[_Tile]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is scaled_dot_product_attention and len(args) == 3:
            return _attend(*args, **kwargs)
        return Tensor.__torch_function__(func, (Tensor,), args, kwargs)  # type: ignore[no-untyped-call]


def tiled(mask: Tensor, visible: Tensor) -> Tensor:
    if len(visible) < 3 * TILE:
        return mask
    marked = mask.as_subclass(TiledMask)
    spans = (slice(start, start + TILE) for start in range(0, len(visible), TILE))
    seen = ((queries, visible[queries].any(0).nonzero()[:, 0]) for queries in spans)
    marked.tiles = [_Tile(queries, keys, mask[..., queries, keys]) for queries, keys in seen]
    return marked


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: TiledMask, **options: Any) -> Any:
    parts = [
        scaled_dot_product_attention(
            query[..., tile.queries, :],
            key.index_select(-2, tile.keys),
            value.index_select(-2, tile.keys),
            attn_mask=tile.mask,
            **options,
        ).transpose(1, 2)
        for tile in attn_mask.tiles
    ]
    return torch.cat(parts, 1).transpose(1, 2)  # laid out as the output projection wants it
