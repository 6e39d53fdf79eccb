"""Every use of a private interface of torch or transformers.

Any release may move one. Where it only saves time or memory, we warn and do without it. Otherwise
the error names the interface and the version.
"""

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib import metadata
from pkgutil import resolve_name
from typing import Any

import safetensors
import torch
from torch import Tensor

from refgraft.errors import RefgraftError

log = logging.getLogger(__name__)

_ONEDNN = "torch:ops.mkldnn."


def has_avx512_bfloat16() -> bool:
    check = _optional("torch:cpu._is_avx512_bf16_supported", "so the CPU's default is float32")
    return bool(check and check())


def can_prepack(dtype: torch.dtype) -> bool:
    """Whether this build of torch has oneDNN's prepacked linear layers for this dtype."""
    if not torch.backends.mkldnn.is_available():
        return False
    needed = ("_reorder_linear_weight", "_linear_pointwise", "_is_mkldnn_bf16_supported")
    if not all(_optional(_ONEDNN + name, "so passes on a CPU are slower") for name in needed):
        return False
    has_bfloat16 = _required(_ONEDNN + "_is_mkldnn_bf16_supported")
    return dtype == torch.float32 or (dtype == torch.bfloat16 and bool(has_bfloat16()))


def packed_weight(weight: Tensor, typical_rows: int) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, typical_rows)
    return packed


def packed_linear(hidden: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(hidden, packed, bias, "none", [], "")
    return output


def without_memory_mapping() -> AbstractContextManager[None]:
    """Read weights one by one. A mapped file stays resident beside converted or packed copies."""

    def open_for_reading(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("backend") == "mmap":
            kwargs["backend"] = "pread"
        return safetensors.safe_open(*args, **kwargs)

    name = "transformers.modeling_utils:safe_open"
    return _replaced(name, open_for_reading, "so loading takes more memory")


@contextmanager
def without_automatic_adapter() -> Iterator[None]:
    """Stop transformers from applying an adapter that lies in the model's own folder."""
    finder = "transformers.{}:find_adapter_config_file".format
    risk = "so an adapter in its base's folder may be applied twice"
    with (
        _replaced(finder("models.auto.auto_factory"), lambda *_args, **_kwargs: None, risk),
        _replaced(finder("integrations.peft"), lambda *_args, **_kwargs: None, risk),
    ):
        yield


def offload_hook(module: torch.nn.Module) -> Any:
    """The hook with which accelerate fetches this module's offloaded weights."""
    if not hasattr(module, "_hf_hook"):
        raise RefgraftError(_moved("accelerate.hooks:_hf_hook"))
    return module._hf_hook


def hub_file(repository: str, name: str, revision: str | None) -> str | None:
    """The path of a hub file, fetched if need be; None if the repository has no such file."""
    argument = "_raise_exceptions_for_missing_entries"
    if (
        argument
        not in inspect.signature(_required("transformers.utils.hub:cached_files")).parameters
    ):
        raise RefgraftError(_moved(f"transformers.utils.hub:cached_files({argument})"))
    find = _required("transformers.utils.hub:cached_file")
    path: str | None = find(repository, name, revision=revision, **{argument: False})
    return path


def attention_implementation(config: Any) -> str | None:
    """The name of the attention function that a model runs, such as `sdpa`."""
    return getattr(config, "_attn_implementation", None)


def execution_device(layer: torch.nn.Module) -> torch.device:
    """Where a layer runs. If accelerate has offloaded it, its weights are on no real device."""
    device = next(layer.parameters()).device
    if device.type != "meta":
        return device
    hook = getattr(layer, "_hf_hook", None)
    for part in getattr(hook, "hooks", [hook]):
        if getattr(part, "execution_device", None) is not None:
            return torch.device(part.execution_device)
    raise RefgraftError("The model's weights are on the meta device, so it cannot be run.")


def _required(name: str) -> Callable[..., Any]:
    try:
        function: Callable[..., Any] = resolve_name(name)
    except (AttributeError, ImportError) as error:
        raise RefgraftError(_moved(name)) from error
    return function


def _optional(name: str, consequence: str) -> Any:
    try:
        return resolve_name(name)
    except (AttributeError, ImportError):
        _warn_once(_moved(name, consequence))
        return None


def _replaced(name: str, value: object, consequence: str) -> AbstractContextManager[None]:
    if (original := _optional(name, consequence)) is None:
        return nullcontext()
    module, attribute = name.split(":")

    @contextmanager
    def replaced() -> Iterator[None]:
        setattr(resolve_name(module), attribute, value)
        try:
            yield
        finally:
            setattr(resolve_name(module), attribute, original)

    return replaced()


def _moved(name: str, consequence: str = "which refgraft needs") -> str:
    name = name.replace(":", ".")
    library = name.partition(".")[0]
    return (
        f"{library} {metadata.version(library)} has no {name}, {consequence}. Upgrade refgraft, "
        f"or use an older {library}."
    )


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
