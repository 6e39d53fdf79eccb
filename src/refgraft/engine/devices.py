"""What suits each kind of device, and how much of its memory a model takes."""

import ctypes
import os
import sys
from collections.abc import Sequence
from typing import Any

import psutil
import torch

from refgraft.blocks import find_blocks
from refgraft.engine.private import has_avx512_bfloat16
from refgraft.errors import InputError

MIB = 2**20
WIDTHS_PER_TOKEN = 30  # a block's activations for one token, in multiples of the model's width
HOST_GRAPH_BYTES = 640 * MIB  # for the activations that one backward pass on a CPU needs
_MOST_FOR_WEIGHTS = 0.75  # of the free memory of the cards that a model is put on
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

_BITS_BY_METHOD = {"mxfp4": 4, "fp_quant": 4, "awq": 4, "gptq": 4}


def choose_device(name: str) -> torch.device:
    available = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return available or torch.device("cpu")
    try:
        device = torch.device(name.lower())
    except RuntimeError as error:
        raise InputError(f"Unknown device {name!r}: use auto, cpu, cuda, cuda:N or mps.") from error
    if device.type != "cpu" and (
        available is None
        or available.type != device.type
        or (device.index or 0) >= torch.accelerator.device_count()
    ):
        raise InputError(f"This machine has no {name} device that torch can use.")
    return device


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """`auto` is the fastest dtype that cannot overflow on this device."""
    if name == "auto":
        return torch.bfloat16 if _has_fast_bfloat16(device) else torch.float32
    if (dtype := _DTYPES.get(_SHORT_NAMES.get(name.lower(), name.lower()))) is None:
        raise InputError(f"Unknown dtype {name!r}: use auto, {', '.join(_DTYPES)}.")
    return dtype


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type == "mps":
        return bool(torch.backends.mps.is_macos_or_newer(14, 0))
    return has_avx512_bfloat16()


def pack_tokens(device: torch.device, width: int) -> int:
    """Tokens in one pass. Narrow models get fewer, as quadratic attention dominates them sooner."""
    return max(320, min(width // 3, 768)) if device.type == "cpu" else 4096


def graph_tokens(device: torch.device, row_bytes: int, blocks: int) -> int:
    """Tokens in a pass that keeps these blocks' activations for a gradient."""
    room = HOST_GRAPH_BYTES if device.type == "cpu" else free_bytes(device) // 4
    return room // (blocks * WIDTHS_PER_TOKEN * row_bytes)


def fewest_cards(weight_bytes: int) -> dict[int, int] | None:
    """The free bytes of the fewest GPUs that hold a model with room to work. None if all cannot."""
    free = {n: free_bytes(torch.device("cuda", n)) for n in range(torch.cuda.device_count())}
    chosen: dict[int, int] = {}
    for card in sorted(free, key=lambda card: -round(free[card] / 2**30)):
        chosen[card] = free[card]
        if weight_bytes <= _MOST_FOR_WEIGHTS * sum(chosen.values()):
            return dict(sorted(chosen.items()))
    return None


def free_bytes(device: torch.device) -> int:
    """Memory that new tensors can take on an accelerator. What torch has cached counts as free."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return 0


def residual_budgets(device: torch.device) -> tuple[int, int]:
    """Bytes that one set of kept residuals may take on the accelerator, and on the host."""
    return free_bytes(device) // 8, (4096 if device.type == "cuda" else 384) * MIB


def host_room() -> int:
    """What an accelerator's cache of prompts may take of the host's memory."""
    return int(psutil.virtual_memory().available) // 4


def cache_bytes(device: torch.device) -> int:
    """What the keys and values of one batch of replies may take."""
    return free_bytes(device) // 4 if device.type == "cuda" else 1536 * MIB


def weight_bytes(skeleton: Any, dtype: torch.dtype) -> int:
    """Tied weights count once. In a quantised model, only the blocks' matrices are smaller."""
    bits = 8 * dtype.itemsize
    matrix_bits = _quantised_bits(skeleton.config) or bits
    matrices = {
        weight
        for block in find_blocks(skeleton)
        for weight in block.parameters()
        if weight.ndim > 1
    }
    total = sum(w.numel() * (matrix_bits if w in matrices else bits) for w in skeleton.parameters())
    return int(total // 8)


def _quantised_bits(config: Any) -> float | None:
    """Bits per weight, without the scales. A method that does not say is taken to use 8."""
    if not (quantisation := getattr(config, "quantization_config", None)):
        return None
    settings = quantisation if isinstance(quantisation, dict) else quantisation.to_dict()
    groups = (settings.get("config_groups") or {}).values()
    stated = [
        settings.get("bits"),
        4 if settings.get("load_in_4bit") else None,
        *((group.get("weights") or {}).get("num_bits") for group in groups),
        _BITS_BY_METHOD.get(settings.get("quant_method", "")),
    ]
    return next((bits for bits in stated if isinstance(bits, int | float)), 8)


def cached_values_per_token(config: Any) -> int:
    """About how many numbers the key-value cache holds for one token."""
    total = 0
    for layer in layer_configs(config):
        heads = getattr(layer, "num_attention_heads", 1)
        cached_heads = getattr(layer, "num_key_value_heads", None) or heads
        total += 2 * layer.hidden_size * cached_heads // heads
    return total


def layer_configs(config: Any) -> Sequence[Any]:
    """Where a setting differs between layers, as in Gemma 4, only a layer's config gives it."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * int(config.num_hidden_layers)


def has_offloaded_blocks(module: Any) -> bool:
    """Whether accelerate keeps some of their weights on the host or the disk between passes."""
    return any(weight.is_meta for block in find_blocks(module) for weight in block.parameters())


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only CUDA has an exception class for this."""
    return isinstance(error, torch.OutOfMemoryError) or any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )


def limit_kernel_caches() -> None:
    """oneDNN keeps half a megabyte for each of its last 1,024 shapes, and passes differ in length.

    Both caches hold the same kernels, and read their size when they are first used.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")


def return_freed_memory() -> None:
    """glibc keeps the holes that freed weights and activations leave, which reach a gigabyte."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
