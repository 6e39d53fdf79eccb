"""The fast path's shortcuts inside a model's own forward pass. Each is undone after use.

They skip blocks and positions whose outputs are not needed. On a CPU they also prepack linear
layers, and tile attention, because its kernel scores every pair of tokens before it masks them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Size, Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from refgraft._util.swapping import shadowed
from refgraft.blocks import hidden_of, with_hidden
from refgraft.engine.devices import return_freed_memory
from refgraft.engine.private import packed_linear, packed_weight

Hook = tuple[Sequence[int], Callable[[int, Tensor], Tensor]]  # layers, and their change
# Parts of a block that treat each position alone and feed no other position.
_PER_POSITION = frozenset(
    {"mlp", "shared_mlp", "feed_forward", "block_sparse_moe", "q_proj", "o_proj"}
)

_TYPICAL_ROWS = 512  # of the inputs that packed weights are laid out for

TILE, _LEAST_TILE = 48, 16  # queries in one tile of attention
NARROWEST_TILED = 256  # a narrower model has too little work in a tile to pay for the calls


@dataclass(frozen=True)
class Resume:
    """Start from a block's kept output, [rows, length, width], instead of from the tokens."""

    layer: int
    hidden: Tensor


def at_slots(hidden: Tensor, slots: Tensor) -> Tensor:
    """[rows, length, width] → [slots, width]."""
    return hidden.flatten(0, -2).index_select(0, slots.to(hidden.device))


def replaced_forward(
    module: nn.Module, forward: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Swap one module's `forward`. Its hooks still fire and its attributes stay in view."""
    return shadowed(module, "forward", forward)


def block_output(hidden: Tensor, extra_outputs: int | None) -> Any:
    """`extra_outputs` is how many values follow `hidden` in a block's tuple; None for no tuple."""
    return hidden if extra_outputs is None else (hidden, *[None] * extra_outputs)


@contextmanager
def skipped(
    blocks: Sequence[nn.Module], hidden: Tensor, extra_outputs: int | None
) -> Iterator[None]:
    """Have these blocks return `hidden` without running."""
    output = block_output(hidden, extra_outputs)
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(replaced_forward(block, lambda *_args, **_kwargs: output))
        yield


@contextmanager
def head_input(head: nn.Module, choose: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Feed the head the rows that `choose` returns, so that the model still caps and scales."""
    with head.register_forward_pre_hook(lambda _head, inputs: (choose(inputs[0])[None],)):
        yield


def head_of_only(head: nn.Module, tokens: Tensor) -> AbstractContextManager[None]:
    """Have a plain head work out these tokens' logits alone, in float32. The others are 0."""
    if type(head) is not nn.Linear or "forward" in vars(head):  # adapted, or offloaded
        return nullcontext()
    columns = tokens.unique().to(head.weight.device)
    weight = head.weight.detach()[columns].float()
    bias = None if head.bias is None else head.bias.detach()[columns].float()

    def forward(rows: Tensor) -> Tensor:
        logits = nn.functional.linear(rows.float(), weight, bias)
        whole = logits.new_zeros(*logits.shape[:-1], len(head.weight))
        return whole.index_copy_(-1, columns, logits)

    return replaced_forward(head, forward)


@contextmanager
def trimmed(last_block: nn.Module, slots: Tensor) -> Iterator[None]:
    """Run most of the last block at `slots` alone. Its output is right only there."""
    with ExitStack() as stack:
        for name, part in last_block.named_modules():
            *parents, last = name.split(".")
            if last in _PER_POSITION and _PER_POSITION.isdisjoint(parents):
                stack.enter_context(_only_at(slots, part))
        yield


@contextmanager
def _only_at(slots: Tensor, part: nn.Module) -> Iterator[None]:
    """Give a module these slots alone, and fill the rest of its output with zeros.

    Hooks leave its `forward` alone, so its weights can be unpacked in the middle of a pass.
    """
    shapes: list[Size] = []

    def gather(_part: nn.Module, inputs: Any) -> Any:
        shapes.append(inputs[0].shape[:-1])
        return at_slots(inputs[0], slots)[None], *inputs[1:]

    def scatter(_part: nn.Module, _inputs: Any, output: Any) -> Any:
        shape, values = shapes.pop(), hidden_of(output).flatten(0, -2)
        whole = values.new_zeros(shape.numel(), values.shape[-1])
        whole.index_copy_(0, slots.to(values.device), values)
        return with_hidden(output, whole.view(*shape, -1))

    with part.register_forward_pre_hook(gather), part.register_forward_hook(scatter, prepend=True):
        yield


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


class TiledMask(Tensor):
    """An additive mask, [1, 1, queries, keys]. To all but attention it is a plain tensor."""

    tiles: Sequence[Tensor]  # the masks of a few queries each, over the keys that those see
    keys: Tensor  # of all the tiles in turn

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is scaled_dot_product_attention and len(args) == 3:
            return _attend(*args, **kwargs)
        return Tensor.__torch_function__(func, (Tensor,), args, kwargs)  # type: ignore[no-untyped-call]


def tiled(mask: Tensor, visible: Tensor) -> Tensor:
    queries, keys = visible.shape
    size = max(_LEAST_TILE, TILE * queries // keys)  # each query of a reply's side brings more keys
    if queries < 3 * size:
        return mask
    marked = mask.as_subclass(TiledMask)
    seen = [rows.any(0).nonzero()[:, 0] for rows in visible.split(size)]
    marked.tiles = [rows[..., at] for rows, at in zip(mask.split(size, -2), seen, strict=True)]
    marked.keys = torch.cat(seen)
    return marked


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: TiledMask, **options: Any) -> Any:
    tiles = attn_mask.tiles
    queries = query.split([tile.shape[-2] for tile in tiles], -2)
    sizes = [tile.shape[-1] for tile in tiles]

    def by_tile(states: Tensor) -> Iterable[Tensor]:
        """One lookup has a cheaper gradient, but tiles that share many keys would fill memory."""
        if sum(sizes) <= 2 * states.shape[-2]:
            return torch.split(states.index_select(-2, attn_mask.keys), sizes, -2)
        return (states.index_select(-2, seen) for seen in attn_mask.keys.split(sizes))

    parts = [
        scaled_dot_product_attention(q, k, v, attn_mask=tile, **options).transpose(1, 2)
        for q, k, v, tile in zip(queries, by_tile(key), by_tile(value), tiles, strict=True)
    ]
    return torch.cat(parts, 1).transpose(1, 2)  # laid out as the output projection wants it
