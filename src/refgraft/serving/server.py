"""The command that starts vLLM's own server with a graft."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from refgraft._util.files import file_sha256
from refgraft.engine.sources import Source
from refgraft.errors import InputError
from refgraft.graft import Graft, graft_file, require_every_position
from refgraft.options.flags import spelled
from refgraft.serving.launching import engine_arguments, graft_arguments

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM has kernels for


def server_command(
    source: Source, name: str, graft: Path | None, host: str, port: int, others: Sequence[str]
) -> list[str]:
    """Requests give `name` as their model. `others` are vLLM's own flags."""
    arguments = engine_arguments(source) | {"host": host, "port": port, "served_model_name": name}
    model = str(arguments.pop("model"))
    for adapter in source.peft_adapters:
        arguments |= {"enable_lora": True, "max_lora_rank": _lora_rank(source)}
        if source.record.tokenizer_from:
            arguments["tokenizer"] = str(adapter.folder)
        # vLLM serves the base too, which must not be taken for the model.
        arguments["served_model_name"] = "without-the-adapter"
        arguments["lora_modules"] = {"name": name, "path": str(adapter.folder.absolute())}
        if source.record.template_from and (template := source.encoder.template.record):
            arguments["chat_template"] = template.text
    if graft is not None:
        edit, file = Graft.load(graft), graft_file(graft).absolute()
        edit.axis.check_fits(source.depth, source.width)
        require_every_position(edit, "vLLM")
        arguments |= graft_arguments({"graft": str(file), "sha256": file_sha256(file)})
    given = {other.partition("=")[0].partition(".")[0].replace("_", "-") for other in others}
    for flag in sorted(given & {"--model", *map(spelled, arguments)}):
        raise InputError(f"refgraft sets vLLM's {flag} itself, so it cannot follow `--`.")
    ours = (word for name, value in arguments.items() for word in _flag(name, value))
    # Ours come last, and so win over a shortened flag or a file of settings.
    return [sys.executable, "-m", "refgraft.serving", "serve", model, *others, *ours]


def _flag(name: str, value: Any) -> list[str]:
    if value is True:
        return [spelled(name)]
    return [spelled(name), json.dumps(value) if isinstance(value, dict) else str(value)]


def _lora_rank(source: Source) -> int:
    adapter, *others = source.peft_adapters
    ranks = [shape[0] for key, shape in adapter.shapes.items() if key.endswith(".lora_A.weight")]
    is_plain = adapter.kind == "LORA" and 2 * len(ranks) == len(adapter.shapes)
    # vLLM would pass over tensors whose names it does not expect, and serve the base model.
    if others or not is_plain or adapter.invocation or adapter.renamed_keys:
        raise InputError(
            f"vLLM takes one plain LoRA, so merge {source.peft_adapters[-1].name} into the model."
        )
    return next((rank for rank in _LORA_RANKS if rank >= max(ranks)), max(ranks))
