"""A graft on vLLM's blocks, and the proof that it acts."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from refgraft.errors import RefgraftError
from refgraft.graft import Circuit

_PUSH = 1e4  # large beside a residual, and within float16's range
_OVER_NOISE = 4


def _buffers_of(block: nn.Module) -> Circuit:
    return Circuit(*(block.get_buffer(f"refgraft_{name}") for name in Circuit._fields))


def _edit_output(block: Any, _inputs: Any, output: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    hidden, residual = output
    precise = hidden.float()  # a 16-bit sum over the width would miss the target
    coordinate = ((precise + residual) * block.refgraft_direction).sum(-1, keepdim=True)
    shortfall = block.refgraft_target - coordinate
    return torch.addcmul(precise, shortfall, block.refgraft_along).to(hidden.dtype), residual


class HookedBlocks:
    """Circuits live in buffers and are changed in place, so that compiled graphs see them."""

    def __init__(self, blocks: Mapping[int, nn.Module], width: int) -> None:
        self._blocks, self._width = blocks, width
        for block in blocks.values():
            device = next(block.parameters()).device
            for name, size in zip(Circuit._fields, (width, 1, width), strict=True):
                zeros = torch.zeros(size, dtype=torch.float32, device=device)
                block.register_buffer(f"refgraft_{name}", zeros, persistent=False)
            block.register_forward_hook(_edit_output)

    def set(self, circuits: Mapping[int, Circuit]) -> None:
        """Blocks that have no circuit pass their output on unchanged."""
        nothing = Circuit(*torch.zeros(3))
        for layer, block in self._blocks.items():
            for buffer, value in zip(_buffers_of(block), circuits.get(layer, nothing), strict=True):
                buffer.copy_(value)

    def prove(self, run: Callable[[], Tensor]) -> None:
        """Pushing each block's target must move the output of `run`, by more than a rerun does."""
        self.set({})
        plain = run()
        noise = (run() - plain).abs().max()
        spread = torch.full((self._width,), self._width**-0.5)
        for layer in self._blocks:
            self.set({layer: Circuit(spread, torch.tensor(_PUSH), spread)})
            if not (run() - plain).abs().max() > _OVER_NOISE * noise:
                raise RefgraftError(
                    f"The graft does not act at block {layer}, so vLLM would run the plain model. "
                    "If the model is compiled, try vLLM's enforce-eager option."
                )
        self.set({})
