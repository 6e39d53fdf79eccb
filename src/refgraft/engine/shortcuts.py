"""Ways to skip work inside a model's own forward pass, each undone on leaving its context."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from refgraft.blocks import hidden_of, with_hidden

# Parts of a block that treat each position alone and feed no other position.
_PER_POSITION = frozenset({"mlp", "feed_forward", "block_sparse_moe", "q_proj", "o_proj"})


def at_slots(hidden: Tensor, slots: Tensor) -> Tensor:
    """[rows, length, width] → [slots, width]."""
    return hidden.flatten(0, -2).index_select(0, slots.to(hidden.device))


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Swap one module's `forward`. Its hooks still fire and its attributes stay in view."""
    own = vars(module).get("forward")  # accelerate keeps its device moves here
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


@contextmanager
def skipped(
    blocks: Sequence[nn.Module], hidden: Tensor, extra_outputs: int | None
) -> Iterator[None]:
    """Have these blocks return `hidden` without running.

    `extra_outputs` is how many values follow it in a block's tuple; None if there is no tuple.
    """
    output = hidden if extra_outputs is None else (hidden, *[None] * extra_outputs)
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(replaced_forward(block, lambda *_args, **_kwargs: output))
        yield


@contextmanager
def head_input(head: nn.Module, choose: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Feed the head the rows that `choose` returns, so that the model still caps and scales."""
    with head.register_forward_pre_hook(lambda _head, inputs: (choose(inputs[0])[None],)):
        yield


@contextmanager
def trimmed(last_block: nn.Module, slots: Tensor) -> Iterator[None]:
    """Run most of the last block at `slots` alone. Its output is right only there."""
    with ExitStack() as stack:
        for name, part in last_block.named_modules():
            *parents, own = name.split(".")
            if own in _PER_POSITION and _PER_POSITION.isdisjoint(parents):
                stack.enter_context(replaced_forward(part, _only_at(slots, part.forward)))
        yield


def _only_at(slots: Tensor, forward: Callable[..., Any]) -> Callable[..., Any]:
    def sparse_forward(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        output = forward(at_slots(hidden, slots)[None], *args, **kwargs)
        values = hidden_of(output).flatten(0, -2)
        whole = values.new_zeros(hidden.shape[:-1].numel(), values.shape[-1])
        whole.index_copy_(0, slots.to(values.device), values)
        return with_hidden(output, whole.view(*hidden.shape[:-1], -1))

    return sparse_forward
