"""Backward passes through a model's blocks: whether they are whole, and in little memory."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from refgraft.blocks import hidden_of
from refgraft.engine.devices import has_offloaded_blocks, is_out_of_memory
from refgraft.engine.shortcuts import replaced_forward
from refgraft.errors import first_line

_PROBE_TOKENS = 4


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Turn dropout off, and give each submodule its own mode back afterwards."""
    training = [part for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


def checkpointed(block: nn.Module, *, keeps_mode: bool) -> AbstractContextManager[None]:
    """The block keeps only its inputs, and runs again in the backward pass."""
    forward = block.forward

    def again(*args: Any, **kwargs: Any) -> Any:
        with nullcontext() if keeps_mode else evaluating(block):
            return forward(*args, **kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(again, **kwargs), *args, use_reentrant=False)

    return replaced_forward(block, run)


def gap_in_gradients(module: Any, blocks: Sequence[nn.Module], device: torch.device) -> str | None:
    """Names the first part of a block that cuts the graph, or whose backward pass fails."""
    gaps: list[str] = []

    def look(name: str, part: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        outputs = _floats_in(output)
        is_given_one = any(tensor.requires_grad for tensor in _floats_in([*args, *kwargs.values()]))
        has_weights = any(True for _ in part.parameters())  # a rotary embedding has none
        if is_given_one and has_weights and outputs and not any(t.requires_grad for t in outputs):
            gaps.append(f"{name} ({type(part).__name__})")

    def start_graph(_embeddings: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        ends.append(output.detach().requires_grad_())
        return ends[0].clone()

    ends: list[Tensor] = []
    with ExitStack() as hooks, torch.inference_mode(False), torch.enable_grad():
        hooks.enter_context(module.get_input_embeddings().register_forward_hook(start_graph))
        hooks.enter_context(blocks[-1].register_forward_hook(lambda *a: ends.append(a[-1])))
        for layer, block in enumerate(blocks):
            for name, part in block.named_modules(prefix=f"block {layer}"):
                watch = partial(look, name)
                hooks.enter_context(part.register_forward_hook(watch, with_kwargs=True))
        if has_offloaded_blocks(module):  # a graph would hold all of their weights on the device
            hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(_dropped, _dropped))
        try:
            module(input_ids=torch.arange(_PROBE_TOKENS, device=device)[None], use_cache=False)
            if not (gaps or has_offloaded_blocks(module)):
                torch.autograd.grad(hidden_of(ends[-1]).float().sum(), ends[0])
        except (RuntimeError, NotImplementedError) as error:
            if not is_out_of_memory(error):  # a real pass has its own advice for that
                gaps.append(f"its blocks ({first_line(error)})")
    return next(iter(gaps), None)


def _dropped(_tensor: Any) -> Any:
    return None


def _floats_in(values: Any) -> list[Tensor]:
    values = values if isinstance(values, list | tuple) else [values]
    return [value for value in values if isinstance(value, Tensor) and value.is_floating_point()]
