"""Attention over a pack, without the pairs of tokens that its mask rules out.

A CPU kernel scores every pair and then masks it, though each prompt sees only its own tokens.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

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
