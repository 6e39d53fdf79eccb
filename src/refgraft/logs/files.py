"""What both harnesses' readers need of files: JSON, checked fields, and a logged model's paths."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from refgraft.data.evaluation import LoggedModel
from refgraft.errors import InputError, first_fault, first_line

Fields = TypeVar("Fields", bound=BaseModel)
_DTYPES = ("float32", "bfloat16", "float16")
_FOLDERS_ABOVE = 4
# Model arguments that change a model's outputs, and that we do not apply.
_NOT_APPLIED = (
    *("load_in_4bit", "load_in_8bit", "quantization", "quantization_config", "autogptq"),
    *("gptqmodel", "gguf_file", "delta", "subfolder", "tokenizer", "tokenizer_path"),
)


def parse_json(where: object, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: not valid JSON ({first_line(error)}).") from error


def checked(where: object, fields: type[Fields], value: Any) -> Fields:
    try:
        return fields.model_validate(value)
    except ValidationError as error:
        raise InputError(f"{where}: not a readable log ({first_fault(error)}).") from error


def logged_model(
    log: Path, name: object, adapters: Sequence[object], arguments: Mapping[str, Any]
) -> LoggedModel:
    """Only these arguments are read, so a log cannot allow remote code."""
    dtype = str(arguments.get("dtype") or arguments.get("torch_dtype")).removeprefix("torch.")
    revision = arguments.get("revision")
    return LoggedModel(
        name=_located(log, str(name)),
        adapters=tuple(_located(log, str(adapter)) for adapter in adapters if adapter),
        revision=None if revision in (None, "", "main") else str(revision),
        dtype=dtype if dtype in _DTYPES else None,
    )


def unapplied_arguments(model: object, arguments: Mapping[str, Any]) -> list[str]:
    return [
        f"The log's model was loaded with `{name}`, which is not applied here."
        for name in _NOT_APPLIED
        if arguments.get(name) and arguments[name] != model
    ]


def _located(log: Path, name: str) -> str:
    """A relative path started from wherever the harness ran, which is often above its logs."""
    for folder in (Path(), *log.absolute().parents[:_FOLDERS_ABOVE]):
        if os.path.isdir(folder / name):  # noqa: PTH112 (Path raises on a name that is too long)
            return name if folder == Path() else str(folder / name)
    return name
