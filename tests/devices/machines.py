"""The machines that a model is loaded onto: pretend ones, and real ones where they are present."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch
from accelerate import dispatch_model
from transformers import PreTrainedModel

from tests import tiny
from tests.devices.pretend import pretending


@dataclass(frozen=True)
class Machine:
    """`blocks` holds each block's device, as `device_map="auto"` might have chosen them."""

    kind: str
    blocks: tuple[str, ...]
    is_real: bool = False

    @property
    def count(self):
        return len(set(self.blocks) - {"cpu"})

    @property
    def offloads(self):
        return "cpu" in self.blocks

    @property
    def device_map(self):
        first, last = self.blocks[0], self.blocks[-1]
        blocks = {f"model.layers.{layer}": device for layer, device in enumerate(self.blocks)}
        ends = {"model.norm": last, "model.rotary_emb": last, "lm_head": last}
        return {"model.embed_tokens": first, **blocks, **ends}

    @contextmanager
    def running(self):
        """Within this, refgraft finds the machine, and loads every model onto it."""
        load = PreTrainedModel.from_pretrained.__func__

        def from_pretrained(cls, *args, **options):
            if self.is_real:
                if options["device_map"] == "auto":
                    options["device_map"] = self.device_map
                return load(cls, *args, **options)
            # transformers reads weights in other threads and in Rust, where no mode applies.
            loaded = load(cls, *args, **options | {"device_map": "cpu"})
            module = loaded[0] if isinstance(loaded, tuple) else loaded
            if options["device_map"] == "auto":
                skipped = module._skip_keys_device_placement
                dispatch_model(module, self.device_map, self.blocks[0], skip_keys=skipped)
            else:
                module.to(options["device_map"])
            return loaded

        with (
            nullcontext() if self.is_real else pretending(self.kind, self.count) as rules,
            patch.object(PreTrainedModel, "from_pretrained", classmethod(from_pretrained)),
        ):
            yield rules


@contextmanager
def on_the_cpu():
    """For exact results: prepacked weights round differently, and dropout follows the packs."""
    with (
        patch("torch.backends.mkldnn.is_available", lambda: False),
        patch("refgraft.engine.devices.pack_tokens", lambda *_: 4096),
    ):
        yield


# The gate's block is the first one away from the embeddings, so that edits act on both sides.
_LAYOUTS = {
    "two GPUs": ("cuda", ("cuda:0",) * tiny.GATE + ("cuda:1",) * (tiny.DEPTH - tiny.GATE)),
    "offloaded": ("cuda", ("cuda:0",) * (tiny.DEPTH - 1) + ("cpu",)),
    "MPS": ("mps", ("mps:0",) * tiny.DEPTH),
}
PRETEND = {name: Machine(*layout) for name, layout in _LAYOUTS.items()}
REAL = {
    name: Machine(*layout, is_real=True)
    for name, layout in {"one GPU": ("cuda", ("cuda:0",) * tiny.DEPTH), **_LAYOUTS}.items()
}


def skip_without(machine):
    backend = getattr(torch, machine.kind)
    if not backend.is_available() or backend.device_count() < machine.count:
        pytest.skip(f"needs {machine.count} real {machine.kind} device(s)")
