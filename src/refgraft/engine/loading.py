"""Load a model's weights, with its adapters, onto the best device at hand."""

import gc
import logging
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.utils.logging import set_tqdm_hook

from refgraft._util.progress import stage
from refgraft.blocks import text_config
from refgraft.data.rendering import Rendering
from refgraft.engine.adapters import attach, is_offloaded, run_activated_plainly
from refgraft.engine.devices import fewest_cards, is_out_of_memory, limit_kernel_caches
from refgraft.engine.files import explained
from refgraft.engine.model import Model
from refgraft.engine.private import (
    without_automatic_adapter,
    without_memory_mapping,
)
from refgraft.engine.sources import Source, locate
from refgraft.engine.vocabulary import resize_vocabulary
from refgraft.errors import InputError, first_line

log = logging.getLogger(__name__)

# Parts of a checkpoint that no reply to text depends on: encoders of images and sound, heads that
# draft tokens, and masks that older versions of transformers saved.
_NOT_TEXT = re.compile(
    r"(^|\.)(vision\w*|visual|audio\w*|embed_(vision|audio)|multi_modal_projector|mtp)\."
    r"|\.(attn|attention)\.(masked_)?bias$|\.inv_freq$"
)

_TEST_TEXT = "The capital of France is Paris, and"
# Relative to the logits' norm. Merging into 16-bit weights rounds them, which is accepted.
_TOLERANCE_32_BIT, _TOLERANCE_16_BIT = 1e-4, 0.1


def load(
    model: str | Path,
    adapter: str | Path | Sequence[str | Path] | None = None,
    *,
    revision: str | None = None,
    dtype: str = "auto",
    device: str = "auto",
    trust_remote_code: bool = False,
) -> Model:
    """Load a hub model, a local folder, or an adapter with its base.

    Several adapters apply in the order given. With `device="auto"`, a model too large for one GPU
    is spread over all of them and the host.
    """
    adapters = [adapter] if isinstance(adapter, str | Path) else adapter or ()
    source = locate(
        model,
        adapters,
        revision=revision,
        dtype=dtype,
        device=device,
        trust_remote_code=trust_remote_code,
    )
    return load_source(source)


class Loader:
    """Holds the weights of one source at a time, and loads them only when they are asked for."""

    def __init__(self) -> None:
        self._held: tuple[Any, Model] | None = None
        self._rendering: tuple[Rendering, ExitStack] | None = None

    @contextmanager
    def rendering_as(self, rendering: Rendering) -> Iterator[None]:
        """Every model that is asked for inside this block renders prompts so, until it ends."""
        with ExitStack() as undo:
            self._rendering = (rendering, undo)
            undo.callback(setattr, self, "_rendering", None)
            yield

    def __call__(self, source: Source | Model) -> Model:
        model = source if isinstance(source, Model) else self._loaded(source)
        if self._rendering:
            rendering, undo = self._rendering
            undo.enter_context(model.encoder.rendering_as(rendering))
        return model

    def _loaded(self, source: Source) -> Model:
        wanted = (source.record, source.device_map)
        if self._held is None or self._held[0] != wanted:
            self.release()
            self._held = (wanted, load_source(source))
        return self._held[1]

    def release(self) -> None:
        self._held = None
        gc.collect()  # a model's hooks and packed weights refer back to it


def load_source(source: Source) -> Model:
    started = time.perf_counter()
    if source.device_map == "cpu":
        limit_kernel_caches()
    with stage("Loading the model"):
        module, merged = _adapted_module(source)
        unmerged = source.peft_adapters[merged:]
        names = [adapter.name for adapter in unmerged]
        record = source.record.model_copy(update={"unmerged_adapters": names})
        module.eval().requires_grad_(False)
        model = Model(module, source.tokenizer, record=record, owns_module=True)
        run_activated_plainly(model, unmerged)
    model.adapters = source.adapters
    model.load_seconds = time.perf_counter() - started
    return model


def _adapted_module(source: Source) -> tuple[Any, int]:
    """The model with all its adapters, and how many of them, from the first, are merged."""
    most_merged = len(source.peft_adapters)
    while True:
        try:
            return _with_adapters(_base_module(source), source, most_merged)
        except _MergeChangedLogits as failure:  # undoing a merge would leave rounding errors
            most_merged = failure.position
        gc.collect()


@dataclass
class _MergeChangedLogits(Exception):
    position: int


def _with_adapters(module: Any, source: Source, most_merged: int) -> tuple[Any, int]:
    merged = 0
    for position, adapter in enumerate(source.peft_adapters):
        module = attach(module, adapter, source.record.name)
        if position == merged < most_merged and may_merge(module):
            module = _merged_if_same(module, source.tokenizer)
            if module is None:
                log.info("Merging %s changes the logits, so it stays unmerged.", adapter.name)
                raise _MergeChangedLogits(position)
            merged += 1
    return module, merged


def _base_module(source: Source) -> Any:
    name = source.record.name
    with (
        explained(f"the model {name}"),
        without_memory_mapping(),
        _without_loading_bar(),
        without_automatic_adapter(),
    ):
        module, report = source.auto_class.from_pretrained(
            name,
            revision=source.record.revision,
            dtype=source.record.dtype,
            device_map=source.device_map,
            max_memory=fewest_cards(source.weight_bytes) if source.device_map == "auto" else None,
            use_safetensors=True,
            trust_remote_code=source.trust_remote_code,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
        raise InputError(f"The files of {name} lack {len(missing)} weights, as {missing[0]}.")
    if unused := sorted(key for key in report["unexpected_keys"] if not _NOT_TEXT.search(key)):
        raise InputError(f"{name} has {len(unused)} tensors that would go unused, as {unused[0]}.")
    resize_vocabulary(module, source.vocabulary)
    return module


@contextmanager
def _without_loading_bar() -> Iterator[None]:
    """Hide transformers' bar over the tensors, but not the hub's bars over downloads."""
    previous = set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous)


def may_merge(adapted: Any) -> bool:
    """False where merging is known to go wrong, which saves loading the weights a second time."""
    if getattr(adapted, "is_quantized", False) or is_offloaded(adapted):
        return False  # quantising would round the adapter away, and PEFT would write to the disk
    if getattr(adapted.active_peft_config, "alora_invocation_tokens", None):
        return False
    return not _changes_shared_weights(adapted)


def _merged_if_same(adapted: Any, tokenizer: Any) -> Any | None:
    """The model with its adapter merged. None if that failed, after which its weights are lost."""
    tokens = torch.tensor([tokenizer(_TEST_TEXT)["input_ids"][:12]], device=adapted.device)
    tokens %= text_config(adapted).vocab_size
    expected = _logits(adapted, tokens)
    try:
        module = adapted.merge_and_unload()
    except Exception as error:  # each type of adapter has its own way to say that it cannot merge
        if isinstance(error, RuntimeError) and is_out_of_memory(error):
            raise
        log.debug("Merging raised: %s", first_line(error))
        return None
    vars(module).pop("peft_config", None)
    tolerance = _TOLERANCE_32_BIT if module.dtype == torch.float32 else _TOLERANCE_16_BIT
    difference = (_logits(module, tokens) - expected).norm()
    return module if difference <= tolerance * expected.norm() else None


def _logits(module: Any, tokens: Tensor) -> Tensor:
    with torch.no_grad():
        logits: Tensor = module.eval()(input_ids=tokens, use_cache=False).logits
    return logits.float()


def _changes_shared_weights(adapted: nn.Module) -> bool:
    """Merging into a tied head would change the embeddings too, and the other way round."""
    uses = Counter(weight for _, weight in adapted.named_parameters(remove_duplicate=False))
    layers = (part for part in adapted.modules() if isinstance(part, BaseTunerLayer))
    return any(
        uses[weight] > 1 for layer in layers for weight in layer.get_base_layer().parameters()
    )
