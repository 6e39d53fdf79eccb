"""Put an edit on a Hugging Face model that someone else runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from refgraft._util.swapping import shadowed
from refgraft.blocks import REPLY_SIDE, Edit, edited_where, find_blocks, hooked, is_reply_side


@contextmanager
def applied(model: Any, edit: Edit, prompt_lengths: Sequence[int] | None = None) -> Iterator[None]:
    """`prompt_lengths` say where each row's reply starts, counting any padding before it."""
    blocks = find_blocks(model)
    if not is_reply_side(edit):
        with hooked(blocks, edit.layers, edit):
            yield
        return
    side, generate = _ReplySide(edit, prompt_lengths), model.generate

    def generate_after_the_prompt(*args: Any, **kwargs: Any) -> Any:
        prompts = _inputs_in(args, kwargs)
        side.prompt_lengths = [1 if prompts is None else prompts.shape[1]]
        try:
            return generate(*args, **kwargs)
        finally:
            side.prompt_lengths = prompt_lengths

    with (
        model.get_decoder().register_forward_pre_hook(side.find, with_kwargs=True),
        shadowed(model, "generate", generate_after_the_prompt),
        hooked(blocks, edit.layers, side.change),
    ):
        yield


class _ReplySide:
    """Where no prompt's length is known, all that a pass is given counts as the prompt."""

    def __init__(self, edit: Edit, prompt_lengths: Sequence[int] | None) -> None:
        self._edit, self.prompt_lengths = edit, prompt_lengths

    def find(self, _decoder: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        inputs, attended = _inputs_in(args, kwargs), kwargs.get("attention_mask")
        assert inputs is not None
        rows, length = inputs.shape[:2]
        cache = kwargs.get("past_key_values", kwargs.get("cache"))
        earlier = 0 if cache is None else int(cache.get_seq_length())
        ends = torch.tensor(self.prompt_lengths or [earlier + length])
        if not self.prompt_lengths and isinstance(attended, Tensor) and attended.dim() == 2:
            ends = ends - attended.long().flip(1).argmax(1).cpu()  # less any padding on the right
        slots = torch.arange(earlier, earlier + length)
        self._mask = (slots >= ends[:, None] - REPLY_SIDE).expand(rows, -1)
        self._is_whole = bool(self._mask.all())

    def change(self, layer: int, hidden: Tensor) -> Tensor:
        if self._is_whole:
            return self._edit(layer, hidden)
        return edited_where(self._edit, self._mask, layer, hidden)


def _inputs_in(args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    given = (*args[:1], *map(kwargs.get, ("inputs", "inputs_embeds", "input_ids")))
    return next((inputs for inputs in given if inputs is not None), None)
