"""A trainable PEFT adapter, put into a model for the length of a `with` block."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

import safetensors.torch
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from refgraft.blocks import find_blocks
from refgraft.engine.devices import has_offloaded_blocks
from refgraft.engine.files import CONFIG, PREFIX, WEIGHTS
from refgraft.engine.model import Model
from refgraft.errors import InputError

Projections = Literal["attention", "mlp_output", "all"]
_NAME, _B = "refgraft", ".lora_B."
_MLP_OUTPUTS = ("down_proj", "output_linear", "c_proj", "fc2", "fc_out", "dense_4h_to_h", "w2")


class Lora:
    def __init__(self, model: Model, adapted: PeftModel) -> None:
        self.model = model
        self._config = adapted.peft_config[_NAME]
        self.weights: dict[str, nn.Parameter] = {
            name.replace(f".{_NAME}.", "."): weight
            for name, weight in adapted.named_parameters()
            if f".{_NAME}." in name
        }
        self._by_name: dict[str, Any] = {
            name: part
            for name, part in adapted.named_modules()
            if isinstance(part, BaseTunerLayer) and _NAME in getattr(part, "lora_A", ())
        }
        self._layers = list(self._by_name.values())
        self._full_scale: float = self._layers[0].scaling[_NAME]

    @contextmanager
    def with_dropout(self) -> Iterator[None]:
        dropouts = nn.ModuleList(layer.lora_dropout[_NAME] for layer in self._layers).train()
        try:
            yield
        finally:
            dropouts.eval()

    def matrices(self) -> Iterator[tuple[str, Tensor]]:
        """What each adapted layer multiplies by, [outputs, inputs], however it stores that."""
        for name, layer in self._by_name.items():
            size, device = layer.in_features, layer.lora_A[_NAME].weight.device
            with torch.no_grad():  # the extra row, of zeros, gives the bias
                outputs = layer(torch.eye(size + 1, size, dtype=self.model.dtype, device=device))
            yield name, (outputs[:-1] - outputs[-1]).T.cpu().float()

    def set_factors(self, name: str, first: Tensor, second: Tensor) -> None:
        """Have a fresh adapter add `second @ first`, of at most its rank, to that matrix."""
        layer, rank = self._by_name[name], len(first)
        with torch.no_grad():
            layer.lora_A[_NAME].weight[:rank].copy_(first)
            layer.lora_B[_NAME].weight[:, :rank].copy_(second / self._full_scale)

    def switched_off(self) -> AbstractContextManager[None]:
        return self.scaled(0.0)

    @contextmanager
    def scaled(self, factor: float) -> Iterator[None]:
        scale = self._layers[0].scaling[_NAME]
        for layer in self._layers:
            layer.scaling[_NAME] = factor * scale
        try:
            yield
        finally:
            for layer in self._layers:
                layer.scaling[_NAME] = scale

    def files(self, base: str, revision: str | None) -> dict[str, bytes]:
        """The adapter as PEFT saves it, at its present scale."""
        settings = self._config.to_dict() | {"base_model_name_or_path": base, "revision": revision}
        factor = self._layers[0].scaling[_NAME] / self._full_scale
        tensors = {
            name: weight.detach() * (factor if _B in name else 1)
            for name, weight in self.weights.items()
        }
        return _files(settings, tensors)


def check_trainable(model: Model) -> None:
    """A backward pass would hold every offloaded weight on the device, where they did not fit."""
    with model.borrowed() as module:
        is_offloaded = has_offloaded_blocks(module)
    if is_offloaded:
        raise InputError(
            f"{model.name} cannot be trained, because some of its weights are offloaded to the "
            "host or the disk. Use more GPUs, a quantised model, or --device cpu."
        )


@contextmanager
def attached(
    model: Model,
    *,
    rank: int = 16,
    alpha: int | None = None,
    dropout: float = 0.05,
    blocks: Sequence[int] | None = None,
    projections: Projections = "attention",
    seed: int = 0,
) -> Iterator[Lora]:
    """Add a fresh adapter. On leaving, the model has the modules and flags that it came with."""
    with model.borrowed() as module:
        check_trainable(model)
        has_adapters = isinstance(module, PeftModel)
        base = module.get_base_model() if has_adapters else module
        every = find_blocks(module)
        chosen = every if blocks is None else [every[index] for index in blocks]
        targets = _projections(base, chosen, projections)
        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=rank,
            lora_alpha=alpha or 2 * rank,
            lora_dropout=dropout,
            target_modules=list(targets),
            fan_in_fan_out=any(isinstance(part, Conv1D) for part in targets.values()),
        )
        children = {part: dict(part.named_children()) for part in base.modules()}
        trainable = {weight: weight.requires_grad for weight in module.parameters()}
        active = list(module.active_adapters) if has_adapters else []
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            if has_adapters:
                module.add_adapter(_NAME, config)
                module.base_model.set_adapter([*active, _NAME])
            adapted = module if has_adapters else get_peft_model(module, config, _NAME)
        try:
            lora = Lora(model, adapted)
            module.requires_grad_(False)
            for weight in lora.weights.values():
                weight.requires_grad_(True)
            for part in module.modules():
                part.training = False
            yield lora
        finally:
            if has_adapters:
                module.base_model.set_adapter(active if len(active) > 1 else active[0])
                module.base_model.delete_adapter(_NAME)
            else:
                vars(module).pop("peft_config", None)
            for part, originals in children.items():
                for name, child in originals.items():
                    part.register_module(name, child)
            for weight, flag in trainable.items():
                weight.requires_grad_(flag)


def _projections(
    base: nn.Module, blocks: Sequence[nn.Module], wanted: Projections
) -> dict[str, nn.Module]:
    """The blocks' linear layers by name, whatever the architecture calls them."""
    projections: dict[str, nn.Module] = {}
    for prefix, block in base.named_modules():
        if block in blocks:
            for name, part in block.named_modules():
                inside_adapter = "base_layer" in name or "lora_" in name
                is_linear = isinstance(part, nn.Linear | Conv1D | BaseTunerLayer)
                if is_linear and not inside_adapter and wanted in ("all", _role_of(name)):
                    projections[f"{prefix}.{name}"] = part
    if not projections:
        kind = "MLP" if wanted == "mlp_output" else "attention"
        raise InputError(f"{type(base).__name__} has no {kind} projections to train.")
    return projections


def _role_of(name: str) -> Projections | None:
    if "attn" in name or "attention" in name:
        return "attention"
    return "mlp_output" if name.rpartition(".")[2] in _MLP_OUTPUTS else None


def summed(*adapters: Mapping[str, bytes]) -> dict[str, bytes]:
    """One adapter that equals these stacked: their factors side by side, with scales folded in."""
    settings = [json.loads(files[CONFIG]) for files in adapters]
    parts: dict[str, list[Tensor]] = defaultdict(list)
    for config, files in zip(settings, adapters, strict=True):
        for key, factor in safetensors.torch.load(files[WEIGHTS]).items():
            parts[key].append(factor * (config["lora_alpha"] / config["r"] if _B in key else 1))
    joined = {key: torch.cat(factors, int(_B in key)) for key, factors in parts.items()}
    ranks = {
        key.removeprefix(PREFIX).split(_B)[0]: factor.shape[1]
        for key, factor in joined.items()
        if _B in key
    }
    rank = max(ranks.values())
    lower = {module: module_rank for module, module_rank in ranks.items() if module_rank < rank}
    sizes = {"r": rank, "lora_alpha": rank, "rank_pattern": lower, "alpha_pattern": lower}
    return _files(settings[0] | sizes | {"target_modules": set(ranks)}, joined)


def _files(settings: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, bytes]:
    config = json.dumps(settings | {"inference_mode": True}, indent=2, default=sorted)
    return {CONFIG: config.encode(), WEIGHTS: safetensors.torch.save(tensors, {"format": "pt"})}
