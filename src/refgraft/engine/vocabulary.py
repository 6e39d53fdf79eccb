"""An adapter's own tokenizer and chat template, and the embeddings that go with them."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import torch
from transformers import AutoTokenizer

from refgraft.blocks import text_config
from refgraft.engine.adapters import keep_in_memory
from refgraft.engine.files import Adapter, explained, path_in_base

log = logging.getLogger(__name__)

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")
TOKENIZER_FILES = (
    *_VOCABULARY_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "*.tiktoken",
    "tokenization*.py",
)


@dataclass(frozen=True)
class Tokenization:
    """A tokenizer, with the names of the adapters that changed it and its chat template."""

    tokenizer: Any
    tokenizer_from: str | None = None
    template_from: str | None = None

    def under(self, adapter: Adapter, config: Any, trust_remote_code: bool) -> Self:
        """The tokenizer and template after this adapter's own files have replaced them."""
        files = [path for pattern in TOKENIZER_FILES for path in adapter.folder.glob(pattern)]
        if not files:
            return self
        with explained(f"the tokenizer of {adapter.name}"), TemporaryDirectory() as scratch:
            names = {path.name for path in files}
            if "tokenizer_config.json" in names and not names.isdisjoint(_VOCABULARY_FILES):
                folder = adapter.folder
            else:  # only a part, such as a template, so the rest is the base's
                folder = Path(scratch)
                self.tokenizer.save_pretrained(folder)
                (folder / "chat_template.jinja").unlink(missing_ok=True)
                for path in files:
                    shutil.copyfile(path, folder / path.name)
            tokenizer = AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=trust_remote_code
            )
        tokenizer.chat_template = tokenizer.chat_template or self.tokenizer.chat_template
        new_template = tokenizer.chat_template != self.tokenizer.chat_template
        new_tokens = names != {"chat_template.jinja"}
        return type(self)(
            tokenizer,
            adapter.name if new_tokens else self.tokenizer_from,
            adapter.name if new_template else self.template_from,
        )


def vocabulary_size(
    skeleton: Any, adapters: Sequence[Adapter], tokenizer: Any, base_tokenizer: Any
) -> int:
    """The size that the adapters were trained at: that of their embeddings, or their tokenizer."""
    size = base_size = int(text_config(skeleton).vocab_size)
    if not adapters:
        return size
    has_new_tokens = len(tokenizer) > len(base_tokenizer)
    if has_new_tokens and len(tokenizer) > base_size:
        size = len(tokenizer)
    layers = (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())
    rows_saved = {layer.weight: base_size for layer in layers}  # one entry if they are tied
    for adapter in adapters:
        for layer, rows, is_whole_matrix in _embedding_rows(skeleton, layers, adapter):
            if is_whole_matrix:
                size = rows_saved[layer.weight] = rows
            # A LoRA's shape alone must agree with the tokenizer, or it is another model's.
            elif len(tokenizer) <= rows and (has_new_tokens or rows <= base_size):
                size = rows
    trained = {index for adapter in adapters for index in _trained_tokens(adapter)}
    usable = min(size, *rows_saved.values())
    lacking = [index for index in range(usable, len(tokenizer)) if index not in trained]
    if lacking and (size != base_size or has_new_tokens):
        log.warning(
            "The adapter %s has no embeddings for %d of its tokens, such as %s. They will not "
            "be read or scored as they were in training.",
            adapters[-1].name,
            len(lacking),
            tokenizer.convert_ids_to_tokens(lacking[0]),
        )
    return size


def resize_vocabulary(module: Any, size: int) -> None:
    """New rows get the mean of the old ones, until an adapter overwrites them."""
    old_size = text_config(module).vocab_size
    if size == old_size:
        return
    keep_in_memory(module, [module.get_input_embeddings(), module.get_output_embeddings()])
    module.resize_token_embeddings(size, mean_resizing=False)
    if size > old_size:
        with torch.no_grad():
            for layer in (module.get_input_embeddings(), module.get_output_embeddings()):
                for weight in layer.parameters():
                    weight[old_size:] = weight[:old_size].mean(0)


def _embedding_rows(
    skeleton: Any, layers: Sequence[Any], adapter: Adapter
) -> Iterator[tuple[Any, int, bool]]:
    """For each of the adapter's tensors that spans the vocabulary, the size that it implies."""
    size = text_config(skeleton).vocab_size
    for name, layer in skeleton.named_modules():
        if layer not in layers:
            continue
        leaf = name.rpartition(".")[2]  # what precedes it differs between model classes
        extra_rows = len(layer.weight) - size  # such as image tokens, which have no logits
        axes = {"weight": 0, "lora_B.weight": 0, "lora_embedding_A": -1}
        for key, shape in adapter.shapes.items():
            for ending, axis in axes.items():
                if f".{path_in_base(key)}".endswith(f".{leaf}.{ending}") and len(shape) == 2:
                    yield layer, shape[axis] - extra_rows, ending == "weight"


def _trained_tokens(adapter: Adapter) -> list[int]:
    config = adapter.config
    indices = getattr(config, "trainable_token_indices", getattr(config, "token_indices", None))
    groups = indices.values() if isinstance(indices, dict) else [indices or []]
    return [index for group in groups for index in group]
