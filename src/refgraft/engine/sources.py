"""Find a model and its adapters, and check all that can be known without reading weights."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.quantizers.auto import AutoHfQuantizer

from refgraft._util.files import file_sha256, model_folder_digest
from refgraft.blocks import find_blocks, text_config
from refgraft.engine.adapters import check_fit
from refgraft.engine.devices import choose_device, choose_dtype, weight_bytes
from refgraft.engine.files import CONFIG, WEIGHTS, Adapter, explained
from refgraft.engine.model import context_length, generation_settings
from refgraft.engine.private import hub_file
from refgraft.engine.tokens import Encoder
from refgraft.engine.vocabulary import (
    TOKENIZER_FILES,
    Tokenization,
    resize_vocabulary,
    vocabulary_size,
)
from refgraft.errors import InputError
from refgraft.results.records import AdapterRecord, ModelRecord

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """A model that has been found and checked, but not loaded."""

    record: ModelRecord
    peft_adapters: tuple[Adapter, ...]
    auto_class: Any
    architecture: str
    tokenizer: Any
    encoder: Encoder
    depth: int
    width: int
    vocabulary: int  # the number of logits at each position
    weight_bytes: int  # in the chosen dtype
    trust_remote_code: bool
    device_map: str
    generation_settings: Mapping[str, Any]
    is_from_files = True

    @property
    def adapters(self) -> tuple[Path, ...]:
        return tuple(adapter.folder for adapter in self.peft_adapters)


def locate(
    model: str | Path,
    adapters: Sequence[str | Path] = (),
    *,
    revision: str | None = None,
    dtype: str = "auto",
    device: str = "auto",
    trust_remote_code: bool = False,
    adapters_off: bool = False,
) -> Source:
    """`model` is a hub name (or `name@revision`), a folder, or an adapter naming its base.

    With `adapters_off`, the adapters decide the tokenizer and the vocabulary but add no weights.
    """
    chosen_device = choose_device(device)
    chosen_dtype = choose_dtype(dtype, chosen_device)
    name = str(model)
    if "@" in name and not Path(name).exists():
        name, revision = name.rsplit("@", 1)
    peft_adapters = [_find_adapter(str(adapter)) for adapter in adapters]
    if _is_adapter(name, revision):
        peft_adapters.insert(0, _find_adapter(name, revision))
        name, revision = _base_of(peft_adapters[0])
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
    with explained(f"the model {name}"):
        config = AutoConfig.from_pretrained(name, **options)
        _require_known_quantisation(name, config)
        auto_classes = _auto_classes(name, config, peft_adapters)
        base_tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    if not base_tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise InputError(f"The model {name} has no tokenizer files.")
    tokenization = Tokenization(base_tokenizer)
    for adapter in peft_adapters:
        tokenization = tokenization.under(adapter, config, trust_remote_code)

    def skeleton_in(auto_class: Any) -> Any:
        with explained(f"the model {name}"), torch.device("meta"):
            skeleton = auto_class.from_config(deepcopy(config), trust_remote_code=trust_remote_code)
        size = vocabulary_size(skeleton, peft_adapters, tokenization.tokenizer, base_tokenizer)
        resize_vocabulary(skeleton, size)
        return skeleton if adapters_off else check_fit(skeleton, peft_adapters, name)

    auto_class, skeleton = _first_that_fits(auto_classes, skeleton_in)
    applied = [] if adapters_off else peft_adapters
    for adapter in applied:
        if not Path(name).is_dir() and adapter.base != name:
            message = "The adapter %s was made for %s, not %s; the shapes fit."
            log.warning(message, adapter.name, adapter.base, name)
    weight_files = Path(name).glob("*.safetensors")
    record = ModelRecord(
        name=name,
        revision=_commit(name, revision),
        files_modified=max((f.stat().st_mtime for f in weight_files), default=None),
        fingerprint=model_folder_digest(Path(name)) if Path(name).is_dir() else None,
        dtype=str(chosen_dtype).removeprefix("torch."),
        adapters=[
            AdapterRecord(
                name=adapter.name,
                sha256=file_sha256(adapter.folder / WEIGHTS),
                fingerprint=model_folder_digest(adapter.folder),
            )
            for adapter in applied
        ],
        tokenizer_from=tokenization.tokenizer_from,
        template_from=tokenization.template_from,
    )
    encoder = Encoder(tokenization.tokenizer, context_length(text_config(skeleton)))
    device_map = "auto" if (device, chosen_device.type) == ("auto", "cuda") else str(chosen_device)
    return Source(
        record=record,
        peft_adapters=tuple(applied),
        auto_class=auto_class,
        architecture=_architecture_of(config),
        tokenizer=tokenization.tokenizer,
        encoder=encoder,
        depth=len(find_blocks(skeleton)),
        width=int(text_config(skeleton).hidden_size),
        vocabulary=int(text_config(skeleton).vocab_size),
        weight_bytes=weight_bytes(skeleton, chosen_dtype),
        trust_remote_code=trust_remote_code,
        device_map=device_map,
        generation_settings=generation_settings(_generation_config(name, revision, skeleton)),
    )


def _generation_config(name: str, revision: str | None, skeleton: Any) -> Any:
    try:
        return transformers.GenerationConfig.from_pretrained(name, revision=revision or "main")
    except OSError:  # it has none, so transformers takes one from its config
        return getattr(skeleton, "generation_config", None)


def _require_known_quantisation(name: str, config: Any) -> None:
    """transformers would load such weights without their scales, and only log a warning."""
    given = getattr(config, "quantization_config", None)
    if isinstance(given, dict) and not AutoHfQuantizer.supports_quant_method(given):
        method = given.get("quant_method")
        raise InputError(f"{name} is quantised by `{method}`, which transformers cannot load.")


def _first_that_fits(auto_classes: Sequence[Any], build: Callable[[Any], Any]) -> tuple[Any, Any]:
    refusals = []
    for auto_class in auto_classes:
        try:
            return auto_class, build(auto_class)
        except InputError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _require_folder_or_hub_name(name: str, kind: str) -> None:
    path = Path(name)
    hub_like = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not (
        "/" in name and path.parent.is_dir()
    )
    if not path.is_dir() and (path.exists() or not hub_like):
        raise InputError(f"There is no {kind} folder at {name}.")


def _is_adapter(name: str, revision: str | None) -> bool:
    _require_folder_or_hub_name(name, "model")
    if Path(name).is_dir():
        if Path(name, CONFIG).exists():
            return True
        if not Path(name, "config.json").exists():
            raise InputError(f"{name} holds no model: it has no config.json or {CONFIG}.")
        return False
    with explained(f"the model {name}"):
        return hub_file(name, CONFIG, revision) is not None


def _base_of(adapter: Adapter) -> tuple[str, str | None]:
    """The name and revision of the model that an adapter names."""
    name, revision = adapter.config.base_model_name_or_path, adapter.config.revision
    if not name:
        raise InputError(f"The adapter {adapter.name} names no base: give the base, and --adapter.")
    if _is_adapter(name, revision) and Path(name).resolve() != Path(adapter.name).resolve():
        raise InputError(
            f"The base of {adapter.name}, {name}, holds an adapter too. Give a whole model, and "
            "each adapter with --adapter."
        )
    return name, revision


def _commit(name: str, revision: str | None) -> str | None:
    """The commit that a hub name and revision stand for, which names its folder in the cache."""
    if Path(name).is_dir():
        return None
    config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent.name if isinstance(config, str) else revision


def _find_adapter(name: str, revision: str | None = None) -> Adapter:
    _require_folder_or_hub_name(name, "adapter")
    folder = Path(name)
    if not folder.is_dir():
        if "/" not in name:
            raise InputError(f"There is no adapter folder at {name}.")
        with explained(f"the adapter {name}"):
            files = [CONFIG, WEIGHTS, *TOKENIZER_FILES]
            folder = Path(
                huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=files)
            )
    return Adapter.read(name, folder)


def _auto_classes(name: str, config: Any, adapters: Sequence[Adapter]) -> list[Any]:
    """The classes that can run this model, the likeliest to fit its adapters first."""
    kind = type(config)
    encoder_only = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )
    classes: list[Any] = []
    if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map"):
        classes.append(AutoModelForCausalLM)
    if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        classes.append(AutoModelForImageTextToText)
    if not classes or config.is_encoder_decoder or encoder_only:
        architecture = _architecture_of(config)
        what = "an encoder-decoder" if config.is_encoder_decoder else "not a causal language model"
        raise InputError(f"{name} ({architecture}) is {what}; refgraft audits decoder-only models.")
    multimodal = any(".language_model." in key for adapter in adapters for key in adapter.shapes)
    return classes[::-1] if multimodal else classes


def _architecture_of(config: Any) -> str:
    return str((config.architectures or [config.model_type])[0])
