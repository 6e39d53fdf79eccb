"""A graft as a file for lm-evaluation-harness's `steered` model, whose `clamp` is Equation 1."""

import io
from typing import Any

import torch
from transformers import AutoConfig

from refgraft.blocks import find_blocks
from refgraft.engine.sources import Source
from refgraft.errors import InputError
from refgraft.graft import Graft, require_every_position


def steering_file(graft: Graft, source: Source, *, peft: bool) -> bytes:
    """Tensors, numbers and strings alone, so that it also loads with `weights_only=True`."""
    require_every_position(graft, "lm-eval's `steered` model")
    axis = graft.axis
    axis.check_fits(source.depth, source.width)
    if peft:
        _require_same_model_in_harness(source)
    names = _hookpoints(source, peft)
    clamps = {}
    for layer in graft.layers:
        row = axis.layers.index(layer)
        direction = axis.directions[row]
        if not direction.any():  # changes nothing here, and the harness would divide by zero
            continue
        if not abs(float(direction.norm()) - 1) < 1e-4:
            raise InputError(f"The direction at block {layer} is no unit vector, as `clamp` needs.")
        clamps[names[layer]] = {
            "action": "clamp",
            "steering_vector": direction.clone(),  # a view would bring the whole axis along
            "steering_coefficient": float(axis.reference[row]),
        }
    file = io.BytesIO()
    torch.save(clamps, file)
    return file.getvalue()


def _require_same_model_in_harness(source: Source) -> None:
    """The harness hands the adapter to PEFT as it is, which drops tensors that match nothing."""
    for adapter in source.peft_adapters:
        if keys := adapter.renamed_keys:
            raise InputError(
                f"The harness would drop {len(keys)} tensors of {adapter.name}, such as {keys[0]}, "
                "whose names PEFT does not expect. Use `refgraft-lm-eval` instead."
            )
        if getattr(adapter.config, "layer_replication", None):
            raise InputError(f"{adapter.name} replicates blocks, so its graft cannot be exported.")


def _hookpoints(source: Source, peft: bool) -> list[str]:
    """Each block's name under `base_model`, which in a PEFT wrapper holds the whole model."""
    trust: dict[str, Any] = {"trust_remote_code": source.trust_remote_code}
    config = AutoConfig.from_pretrained(
        source.record.name, revision=source.record.revision, **trust
    )
    with torch.device("meta"):
        skeleton = source.auto_class.from_config(config, **trust)
    named = skeleton.named_modules(prefix="model") if peft else skeleton.base_model.named_modules()
    names = {module: name for name, module in named}
    return [names[block] for block in find_blocks(skeleton)]
