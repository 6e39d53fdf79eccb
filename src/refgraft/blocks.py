"""Find any causal language model's decoder blocks, and edit their outputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from math import inf
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from refgraft.errors import InputError

# Settings that count the residual streams of a model that has several, as Gemma 3n does.
_STREAM_COUNTS = ("altup_num_inputs", "hc_mult", "hc_count")
REPLY_SIDE = 5  # a prompt's last tokens, which as a rule open the reply and hold no question


class Edit(Protocol):
    """A function of the residual stream at some layers, applied to each position on its own.

    One with a true attribute `only_where_read` acts only at the positions that predict an answer.
    One with a true `is_reply_side` acts only on a prompt's last few tokens, and on its reply.
    """

    @property
    def layers(self) -> Sequence[int]: ...

    def __call__(self, layer: int, hidden: Tensor, /) -> Tensor: ...


def is_reply_side(edit: Edit | None) -> bool:
    return getattr(edit, "is_reply_side", False)


def edited_where(edit: Edit, mask: Tensor, layer: int, hidden: Tensor) -> Tensor:
    """`mask` is [rows, length]."""
    mask = mask.to(hidden.device)
    return hidden.index_put((mask,), edit(layer, hidden[mask]))


def text_config(model: Any) -> Any:
    """The decoder's settings, which a multimodal model nests inside its own."""
    config = getattr(model, "config", None)
    if not hasattr(config, "get_text_config"):
        raise InputError(f"{type(model).__name__} is not a transformers language model.")
    return model.config.get_text_config(decoder=True)


def find_blocks(model: Any) -> list[nn.Module]:
    """The decoder blocks in order, through PEFT and multimodal wrappers."""
    config = text_config(model)
    if (streams := max(getattr(config, name, None) or 1 for name in _STREAM_COUNTS)) > 1:
        raise InputError(
            f"{type(model).__name__} is not supported: it has {streams} residual streams, and a "
            "graft is defined on one."
        )
    depth = getattr(config, "num_hidden_layers", None)
    if not model.config.is_encoder_decoder:
        # Asking for the decoder keeps a vision tower of the same depth out of the search.
        for root in (model.get_decoder(), model):
            for module in root.modules():
                if isinstance(module, nn.ModuleList) and len(module) == depth:
                    return list(module)
    raise InputError(
        f"{type(model).__name__} is not supported: refgraft needs a decoder-only language model "
        "with one list of decoder blocks."
    )


def hidden_of(output: Any) -> Tensor:
    """The residual stream in a block's output, which is a tensor or begins with one."""
    hidden: Tensor = output if isinstance(output, Tensor) else output[0]
    return hidden


def with_hidden(output: Any, hidden: Tensor) -> Any:
    return hidden if isinstance(output, Tensor) else (hidden, *output[1:])


@contextmanager
def hooked(
    blocks: Sequence[nn.Module], layers: Sequence[int], change: Callable[[int, Tensor], Tensor]
) -> Iterator[None]:
    """Pass these blocks' outputs through `change(layer, hidden)`. No hook outlives the context."""

    def hook(layer: int, block: nn.Module, _inputs: Any, output: Any) -> Any:
        hidden = hidden_of(output)
        if hidden.dim() > 3:
            raise InputError(
                f"{type(block).__name__} is not supported: it returns several residual streams, "
                "and a graft is defined on one."
            )
        return with_hidden(output, change(layer, hidden))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(blocks[layer].register_forward_hook(partial(hook, layer)))
        yield


class DeviceCopies:
    """A cache of copies. `room` gives the bytes that it may fill on a device."""

    def __init__(self, room: Callable[[torch.device], float] = lambda _device: inf) -> None:
        self._room = room
        self._bytes_left: dict[torch.device, float] = {}
        # The original is held too, so that no other tensor can take its id.
        self._copies: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}

    def of(self, tensor: Tensor, device: torch.device) -> Tensor:
        if tensor.device == device or tensor.requires_grad:  # each pass needs its own graph
            return tensor.to(device)
        key = (id(tensor), device)
        if key not in self._copies:
            if device not in self._bytes_left:
                self._bytes_left[device] = self._room(device)
            if tensor.nbytes > self._bytes_left[device]:
                return tensor.to(device)
            with torch.inference_mode(False):  # a later pass may need gradients
                self._copies[key] = (tensor, tensor.to(device))
            self._bytes_left[device] -= tensor.nbytes
        return self._copies[key][1]

    def __reduce__(self) -> tuple[Any, ...]:
        """An edit that is sent to another process leaves its copies behind."""
        return DeviceCopies, ()
