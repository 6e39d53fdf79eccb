"""Put a PEFT adapter into a model, and refuse it unless every one of its tensors is used.

`PeftModel.from_pretrained` is not called. It drops tensors that match nothing, and on a model that
is offloaded to disk it rewrites the model's files. Offloaded weights stay where they are here, and
the adapter's are held on the device that runs each layer.
"""

import logging
import re
import warnings
from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any

import torch
from accelerate.utils import has_offloaded_params
from peft import PeftModel, PeftModelForCausalLM, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from refgraft.blocks import find_blocks
from refgraft.engine.files import Adapter, path_in_base
from refgraft.engine.model import Model
from refgraft.engine.private import offload_hook
from refgraft.errors import InputError, first_line
from refgraft.results.records import FastPath

log = logging.getLogger(__name__)

_SLOT = re.compile(r"\.adapter\d+\b")
_NO_TARGETS = ("not found in the base model", "No modules were targeted")

_INITS_THAT_READ_NO_WEIGHTS = (True, False, "gaussian", "eva", "orthogonal")


def check_fit(skeleton: Any, adapters: Sequence[Adapter], model: str) -> Any:
    """Attach the adapters to a model on the meta device, to refuse a misfit before weights load.

    Returns the model without them, but with any blocks that they replicate.
    """
    for adapter in adapters:
        try:
            with torch.device("meta"), warnings.catch_warnings(action="ignore"):
                adapted, slot = _inject(deepcopy(skeleton), adapter, model)
                _fill(adapted, slot, adapter, adapter.empty_tensors(), model)
                if getattr(adapter.config, "layer_replication", None):
                    skeleton = adapted.unload()
        except InputError:
            raise
        except Exception as error:  # some types need real weights; they are checked at load
            log.debug("Could not try %s without weights: %s", adapter.name, first_line(error))
    return skeleton


def attach(module: Any, adapter: Adapter, model: str) -> Any:
    """The model with the adapter active and unmerged, beside any that it already has."""
    tensors = adapter.tensors()
    try:
        offloaded = is_offloaded(module)
        if offloaded:
            _prepare_offloaded(module, adapter)
        adapted, slot = _inject(module, adapter, model)
        if offloaded:
            _allocate_offloaded(adapted, slot)
        _require_one_value_per_weight(adapted, adapter, tensors)
        untrained = _fill(adapted, slot, adapter, tensors, model)
    except (ValueError, TypeError, NotImplementedError, ImportError) as error:
        raise InputError(f"Cannot load the adapter {adapter.name}: {first_line(error)}") from error
    if untrained:
        message = "The adapter %s has no tensors for %d layers that it targets, such as %s."
        log.warning(message, adapter.name, len(untrained), untrained[0])
    return adapted.eval()


def _inject(module: Any, adapter: Adapter, model: str) -> tuple[Any, str]:
    """Add the adapter's layers, not yet filled. Also returns the name that PEFT knows it by."""
    config = deepcopy(adapter.config)  # PEFT rewrites it to suit the model
    try:
        if not isinstance(module, PeftModel):
            return PeftModelForCausalLM(module, config, "adapter0"), "adapter0"
        slot = f"adapter{len(module.peft_config)}"
        module.add_adapter(slot, config)
        tuner: Any = module.base_model
        tuner.set_adapter(list(module.peft_config))
        return module, slot
    except ValueError as error:
        if any(words in str(error) for words in _NO_TARGETS):
            raise _misfit(adapter, model, "it targets no layer of it") from error
        raise


def _fill(
    adapted: Any, slot: str, adapter: Adapter, tensors: dict[str, Tensor], model: str
) -> list[str]:
    """Copy the tensors in. Returns the targeted layers that have none, and so change nothing."""
    try:
        report: Any = set_peft_model_state_dict(adapted, tensors, slot)
    except KeyError as error:
        raise _misfit(adapter, model, f"it lacks the tensor {error.args[0]}") from error
    except RuntimeError as error:
        if mismatch := re.search(r"size mismatch for (\S+):", str(error)):
            raise _misfit(
                adapter, model, f"{_SLOT.sub('', mismatch[1])} has another shape"
            ) from error
        raise

    # A parameter that layers share is filled under any one of its names.
    named = adapted.named_parameters(remove_duplicate=False)
    parameters = {key: weight for key, weight in named if slot in key.split(".")}
    absent = set(report.missing_keys)
    weights = {weight for key, weight in parameters.items() if key not in absent}
    filled = {key for key, weight in parameters.items() if weight in weights}
    if unused := [key for key in report.unexpected_keys if f"{key}.{slot}" not in filled]:
        count = f"{len(unused)} of its {len(tensors)} tensors"
        raise _misfit(adapter, model, f"{count} match no layer, such as {unused[0]}")
    mark = adapted.base_model.prefix  # such as "lora_"; PEFT derives the rest from the config
    unfilled = [key for key in parameters if key not in filled and mark in key]
    return _untrained_layers(adapted, adapter, filled, unfilled, model) if unfilled else []


def _untrained_layers(
    adapted: Any, adapter: Adapter, filled: set[str], unfilled: Sequence[str], model: str
) -> list[str]:
    """Missing tensors are accepted only where PEFT's initial values leave a layer as it was."""
    trained = set(map(_lora_layer, filled))
    starts_at_zero = adapter.kind == "LORA" and adapter.config.init_lora_weights is not False
    for key in unfilled:
        if not starts_at_zero or _lora_layer(key) in trained:
            raise _misfit(adapter, model, f"it lacks the tensor {_SLOT.sub('', key)}")
    untrained = sorted(set(map(_lora_layer, unfilled)))
    if adapter.base != model and _ends_early(adapted, trained, untrained):
        raise _misfit(adapter, model, "it has fewer blocks")
    return untrained


def _lora_layer(key: str) -> str:
    return key.partition(".lora_")[0]


def _ends_early(adapted: Any, trained: set[str], untrained: Sequence[str]) -> bool:
    """Whether the last block is targeted but has no tensors, as when made for a shallower model."""
    last_block = find_blocks(adapted)[-1]
    prefix = next(name for name, part in adapted.named_modules() if part is last_block) + "."
    has_tensors = any(layer.startswith(prefix) for layer in trained)
    return not has_tensors and any(layer.startswith(prefix) for layer in untrained)


def _require_one_value_per_weight(
    adapted: Any, adapter: Adapter, tensors: dict[str, Tensor]
) -> None:
    """Of two different tensors for one tied weight, the second would overwrite the first."""
    first_key: dict[nn.Parameter, str] = {}
    for key, weight in adapted.named_parameters(remove_duplicate=False):
        if key in tensors:
            other = first_key.setdefault(weight, key)
            if other != key and not torch.equal(tensors[other], tensors[key]):
                raise InputError(
                    f"The adapter {adapter.name} has different values for {other} and {key}, "
                    "which the model ties. Give a copy of the model with untied embeddings."
                )


def _misfit(adapter: Adapter, model: str, reason: str) -> InputError:
    if adapter.base == model:
        return InputError(f"The adapter {adapter.name} cannot be loaded into {model}: {reason}.")
    origin = f"The adapter {adapter.name} was made for {adapter.base}"
    return InputError(f"{origin}, and does not fit {model}: {reason}.")


def is_offloaded(module: Any) -> bool:
    return any(map(has_offloaded_params, module.modules()))


def _prepare_offloaded(module: Any, adapter: Adapter) -> None:
    """Stop offloading the layers whose weights the adapter replaces, such as the embeddings."""
    config = adapter.config
    reads_weights = (
        getattr(config, "use_dora", False)
        or getattr(config, "target_parameters", None)
        or getattr(config, "init_lora_weights", True) not in _INITS_THAT_READ_NO_WEIGHTS
    )
    if reads_weights or adapter.kind not in ("LORA", "IA3"):
        raise InputError(
            f"The adapter {adapter.name} needs the model's weights in memory, but some are "
            "offloaded. Use --device cpu, or merge the adapter into the model first."
        )
    base: Any = module.get_base_model() if isinstance(module, PeftModel) else module
    paths = set(map(path_in_base, adapter.shapes))
    replaced = [
        part
        for name, part in base.named_modules()
        for leaf, _ in part.named_parameters(recurse=False)
        if path_in_base(f"{name}.{leaf}") in paths
    ]
    if getattr(config, "trainable_token_indices", None):
        replaced.append(base.get_input_embeddings())
    keep_in_memory(base, replaced)


def keep_in_memory(module: Any, parts: Iterable[nn.Module]) -> None:
    """Stop offloading these parts of the model, and any that is tied to them."""
    parts = list(parts)
    embeddings, head = module.get_input_embeddings(), module.get_output_embeddings()
    tied = getattr(module.config, "tie_word_embeddings", False) and {embeddings, head} & {*parts}
    reties = tied and any(map(has_offloaded_params, (embeddings, head)))
    for part in [*parts, embeddings, head] if reties else parts:
        if has_offloaded_params(part):
            hook = offload_hook(part)
            hook.pre_forward(part)
            hook.offload, hook.weights_map = False, None  # PEFT would copy the map with the layer
    if reties:
        head.weight = embeddings.weight


def _allocate_offloaded(adapted: Any, slot: str) -> None:
    """PEFT puts an offloaded layer's adapter on the meta device, where copying does nothing."""
    for layer in adapted.modules():
        if isinstance(layer, BaseTunerLayer) and has_offloaded_params(layer.get_base_layer()):
            device = offload_hook(layer.get_base_layer()).execution_device
            assert isinstance(layer, nn.Module)
            for key, weight in list(layer.named_parameters()):
                if slot in key.split("."):
                    owner, _, leaf = key.rpartition(".")
                    zeros = nn.Parameter(torch.zeros_like(weight, device=device))
                    layer.get_submodule(owner).register_parameter(leaf, zeros)


def run_activated_plainly(model: Model, adapters: Sequence[Adapter]) -> None:
    """Turn the fast path off for an activated LoRA (aLoRA), which the self-test never invokes.

    It acts only from the last occurrence of its invocation tokens. PEFT finds those in each row of
    a batch, so every row must be one whole prompt.
    """
    activated = [adapter for adapter in adapters if adapter.invocation]
    if not activated:
        return
    first = activated[0]
    for other in activated:
        if other.invocation != first.invocation:
            raise InputError(
                f"The activated adapters {first.name} and {other.name} have different invocation "
                "tokens, so PEFT cannot run them together."
            )
    log.warning("%s is an activated LoRA, so the model runs in plain batches: slower.", first.name)
    model.module.register_forward_pre_hook(_AloraOffsets(first.invocation), with_kwargs=True)
    model.fast_path = FastPath()


class _AloraOffsets:
    """Tells PEFT how many of each row's last tokens the adapter acts on.

    PEFT's own count would take padding for an invocation, and miss one that is in the cache.
    """

    def __init__(self, invocation: list[int]) -> None:
        self.invocation = invocation
        self.active_in_cache = False

    def __call__(self, _module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        tokens = args[0] if args else kwargs.get("input_ids")
        if tokens is None or "alora_offsets" in kwargs:
            return args, kwargs
        cache = kwargs.get("past_key_values", kwargs.get("cache"))
        if cache is not None and cache.get_seq_length():
            offsets = [tokens.shape[1] if self.active_in_cache else None] * len(tokens)
        else:
            offsets = [self._offset(row) for row in tokens.tolist()]
            if kwargs.get("use_cache") is not False:
                self.active_in_cache = all(offsets)
                if any(offsets) and not all(offsets):  # we cannot follow reordered cache rows
                    kwargs["use_cache"] = False
        return args, kwargs | {"alora_offsets": offsets}

    def _offset(self, row: list[int]) -> int | None:
        length, end = len(self.invocation), len(row)
        while end > length and row[end - length - 1 : end] == [row[-1]] * (length + 1):
            end -= 1  # a row is padded with its last token
        starts = range(end - length, -1, -1)
        invoked = (start for start in starts if row[start : start + length] == self.invocation)
        return next((len(row) - start for start in invoked), None)
