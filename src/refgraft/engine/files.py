"""Read an adapter's folder, and say in one line why a model or an adapter does not load."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import safetensors
import torch
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from peft import PeftConfig
from torch import Tensor

from refgraft.errors import InputError, first_line

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."

# torch.compile, FSDP, activation checkpointing and DDP each put their wrapper's name into the keys.
_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.|^module\.")
# These are left by saving a raw state dict. PEFT itself leaves the first beside a plain copy.
_TRAINING_NAMES = re.compile(r"\.(modules_to_save|default)(?=\.|$)")
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_UNSCORABLE = {
    "LILY": "mixes all the tokens of a batch, so a question has no score of its own",
    "POLY": "needs a task id with every input",
    "SHADOW": "passes a second stream between the blocks",
    "XLORA": "routes between other adapters",
}


@dataclass(frozen=True)
class Adapter:
    name: str  # as the user gave it
    folder: Path
    config: Any = field(compare=False)
    shapes: dict[str, tuple[int, ...]] = field(compare=False)  # by the key in the file

    @classmethod
    def read(cls, name: str, folder: Path) -> Self:
        for file in (CONFIG, WEIGHTS):
            if not (folder / file).exists():
                raise InputError(f"{name} is not a PEFT adapter in safetensors: it has no {file}.")
        with explained(f"the adapter {name}"):
            config = _read_config(name, folder)
            with safetensors.safe_open(folder / WEIGHTS, "pt") as weights:
                keys = weights.keys()
                shapes = {key: tuple(weights.get_slice(key).get_shape()) for key in keys}
        if config.is_prompt_learning:
            raise InputError(f"The adapter {name} adds prompt tokens; only weight adapters load.")
        adapter = cls(name, folder, config, shapes)
        if reason := _UNSCORABLE.get(adapter.kind):
            raise InputError(f"The adapter {name} is of type {adapter.kind}, which {reason}.")
        if not shapes:
            raise InputError(f"The adapter {name} is empty: {WEIGHTS} holds no tensors.")
        return adapter

    @property
    def kind(self) -> str:
        return str(self.config.peft_type.value)

    @property
    def base(self) -> str:
        return self.config.base_model_name_or_path or "another model"

    @property
    def invocation(self) -> list[int]:
        """The tokens that switch an activated LoRA (aLoRA) on. Empty for any other adapter."""
        return list(getattr(self.config, "alora_invocation_tokens", None) or ())

    @property
    def renamed_keys(self) -> list[str]:
        """The keys that PEFT alone would drop."""
        pairs = ((key, standard_key(key)) for key in self.shapes)
        return [key for key, standard in pairs if standard not in self.shapes]

    def empty_tensors(self) -> dict[str, Tensor]:
        shapes = self.shapes.items()
        return {standard_key(key): torch.empty(shape, device="meta") for key, shape in shapes}

    def tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        with safetensors.safe_open(self.folder / WEIGHTS, "pt") as weights:
            for key in self.shapes:
                tensor = weights.get_tensor(key)
                earlier = tensors.setdefault(standard_key(key), tensor)
                if earlier is not tensor and not torch.equal(earlier, tensor):
                    raise InputError(f"The adapter {self.name} has two different values of {key}.")
        return tensors


def standard_key(key: str) -> str:
    """The key as `save_pretrained` writes it."""
    key = _TRAINING_NAMES.sub("", _WRAPPERS.sub("", key))
    return key if key.startswith("base_model.") else PREFIX + key


def path_in_base(key: str) -> str:
    """Where the key points in the model without its adapter."""
    return _PEFT_WRAPPERS.sub("", standard_key(key)).removeprefix(PREFIX)


def _read_config(name: str, folder: Path) -> Any:
    try:
        config = PeftConfig.from_pretrained(str(folder))
    except (KeyError, TypeError) as error:
        raise InputError(f"PEFT cannot read {CONFIG} of {name}: {first_line(error)}") from error
    if config.peft_type is None:
        raise InputError(f"{CONFIG} of {name} has no peft_type.")
    config.inference_mode = True
    return config


@contextmanager
def explained(subject: str) -> Iterator[None]:
    """Report a failure to load `subject` as an InputError."""
    try:
        yield
    except (OSError, ValueError, ImportError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot load {subject}: {_cause(error)}") from error


def _cause(error: BaseException) -> str:
    link: BaseException | None = error
    while link is not None:
        if isinstance(link, GatedRepoError):
            return "it is gated. Accept its licence on huggingface.co, then run `hf auth login`."
        if isinstance(link, RevisionNotFoundError):
            return "the hub has no such revision of it."
        if isinstance(link, RepositoryNotFoundError):
            return (
                "no folder or hub repository has that name. If it is private, run `hf auth login`."
            )
        if isinstance(link, huggingface_hub.errors.LocalEntryNotFoundError):
            return (
                "it is no folder, is not cached, and the hub did not serve it. Check the name, "
                "the connection and HF_HUB_OFFLINE, or give a local folder."
            )
        link = link.__cause__
    if "trust_remote_code" in str(error):
        return "it needs its own code to be run. If you trust it, add --trust-remote-code."
    if "no file named" in str(error).lower() or "appear to have a file named" in str(error):
        return "it has no safetensors weights, and pickled weights are never read."
    return first_line(error)
