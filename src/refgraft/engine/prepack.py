"""oneDNN's prepacked linear layers, which save reordering each weight on every CPU pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from refgraft.engine.shortcuts import replaced_forward

_TYPICAL_ROWS = 512


def can_prepack(dtype: torch.dtype) -> bool:
    """The operators are private to torch, so any build may lack them."""
    onednn = torch.ops.mkldnn
    needed = ("_reorder_linear_weight", "_linear_pointwise", "_is_mkldnn_bf16_supported")
    if not torch.backends.mkldnn.is_available() or not all(hasattr(onednn, op) for op in needed):
        return False
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and bool(onednn._is_mkldnn_bf16_supported())
    )


@contextmanager
def prepacked(block: nn.Module) -> Iterator[None]:
    """Hold a block's linear weights in packed form alone. They come back bit for bit."""
    with ExitStack() as stack:
        for module in block.modules():
            if type(module) is nn.Linear and module.weight.device.type == "cpu":
                stack.enter_context(_prepacked_linear(module))
        yield


@contextmanager
def _prepacked_linear(linear: nn.Linear) -> Iterator[None]:
    packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _TYPICAL_ROWS)

    def forward(hidden: Tensor) -> Tensor:
        output: Tensor = torch.ops.mkldnn._linear_pointwise(
            hidden, packed, linear.bias, "none", [], ""
        )
        return output

    linear.weight.data = linear.weight.new_empty(0)
    try:
        with replaced_forward(linear, forward):
            yield
    finally:
        linear.weight.data = packed.to_dense()
