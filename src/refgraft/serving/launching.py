"""What vLLM is told about a model, for a server and for a run alike."""

import os
from importlib.util import find_spec
from typing import Any

from refgraft.engine.sources import Source
from refgraft.errors import InputError
from refgraft.serving.plugin import KEY, require_readable


def require_vllm() -> None:
    if find_spec("vllm") is None:
        raise InputError("vLLM is not installed: pip install 'refgraft[vllm]'")


def engine_arguments(source: Source) -> dict[str, Any]:
    """For the base model. Refuses one that vLLM would not run as transformers does."""
    require_readable(source.architecture)
    record = source.record
    arguments: dict[str, Any] = {
        "model": record.name,
        "revision": record.revision,
        "tokenizer_revision": record.revision,
        "dtype": record.dtype,
        "trust_remote_code": source.trust_remote_code,
        "load_format": "safetensors",  # and so never a pickle
    }
    return {name: value for name, value in arguments.items() if value}


def graft_arguments(settings: dict[str, str]) -> dict[str, Any]:
    return {
        "additional_config": {KEY: settings},
        "worker_extension_cls": "refgraft.serving.extension.Extension",
    }


def environment() -> dict[str, str]:
    """Defaults that keep vLLM's own sockets on loopback, and its statistics on this machine."""
    defaults = {"VLLM_NO_USAGE_STATS": "1"}
    if "VLLM_HOST_IP" not in os.environ:  # a cluster's user sets it
        defaults |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    return {name: value for name, value in defaults.items() if name not in os.environ}
