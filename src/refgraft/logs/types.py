"""What either harness's log says, before we work out how it marked replies."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from refgraft._util.masking import masked
from refgraft.data.evaluation import Item, Logged, LoggedModel, Origin, Rule, Scoring
from refgraft.data.metadata import Metadata
from refgraft.data.readers.files import text_lines
from refgraft.data.types import Pair, Prompt
from refgraft.errors import InputError, RunWarning, first_fault, first_line
from refgraft.options.inputs import INSTALLED, task_named

Fields = TypeVar("Fields", bound=BaseModel)
TRANSFORMERS_TOP_K = 50  # its default
_DTYPES = ("float32", "bfloat16", "float16")
_FOLDERS_ABOVE = 4
# Model arguments that change a model's outputs, and that we do not apply.
_NOT_APPLIED = (
    *("load_in_4bit", "load_in_8bit", "quantization", "quantization_config", "autogptq"),
    *("gptqmodel", "gguf_file", "delta", "subfolder", "tokenizer", "tokenizer_path"),
)
EDITED = "it was made with a graft or steering; name a log of the model as it is"


@dataclass(frozen=True, kw_only=True)
class LoggedQuestion:
    id: str
    prompt: Prompt
    # The continuations that were scored, or else each option as the scorer's target. An open
    # question has none.
    targets: tuple[str, ...] = ()
    right: tuple[int, ...] = ()
    options: tuple[str, ...] = ()  # as the prompt lists them
    logged: Logged | None = None
    span: tuple[int, int] | None = None  # where a prompt that is one string asks the question
    answers: tuple[str, ...] = ()  # the right ones, as the harness has them
    is_open: bool = False  # if so, `targets` are its answers, and all are right

    def as_pair(self) -> Pair:
        """The pair whose choices are the targets."""
        answer, others = self.right[0], self.right[1:]
        pair = Pair(self.prompt, None, self.targets, answer, self.id, other_answers=others)
        return replace(pair, completion=self.targets[0]) if self.is_open else pair

    def as_item(self) -> Item:
        asked = self.prompt[slice(*self.span)] if self.span and isinstance(self.prompt, str) else ""
        return Item(self.as_pair(), self.options, self.logged, asked=asked)


@dataclass(frozen=True, kw_only=True)
class Log:
    path: Path
    name: str
    origin: Origin
    task: tuple[str, ...] = ()  # its name and arguments, as on the harness's command line
    task_size: int | None = None
    questions: tuple[LoggedQuestion, ...]
    metadata: Mapping[str, Metadata]  # by question id
    scoring: Scoring  # without its rule
    scorer: str = ""  # its name in the log
    stated_rule: Rule | None = None  # where the log says enough to rebuild the scorer
    model: LoggedModel | None = None
    # Why the score cannot be reproduced, although the prompts can be asked again.
    obstacle: str | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Run:
    """Enough of a log to choose among those in a folder."""

    path: Path
    task: str
    identity: str  # equal for runs of one task on one model
    time: str
    is_finished: bool = True
    is_edited: bool = False  # made with a graft or steering


class PromptsUnknown(InputError):
    """The log's questions may be readable, but not as one prompt each that we can ask again."""


def give_the_task(words: Sequence[str]) -> str:
    """What to do where an Inspect log is not enough. `words` name its task and arguments."""
    name, *arguments = words
    if not task_named(name):
        name = INSTALLED + name if "/" in name else f"FILE.py@{name}"
    return f"check the task itself, with --task {shlex.join(masked([name, *arguments]))}"


def opens_a_thought(reply: str) -> bool:
    return reply.lstrip().startswith("<think>")


def parse_json(where: object, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: not valid JSON ({first_line(error)}).") from error


def validated_lines(path: Path, fields: type[Fields]) -> Iterator[Fields]:
    for number, line in enumerate(text_lines(path), 1):
        if line.strip():
            where = f"{path}, line {number}"
            yield validated(where, fields, parse_json(where, line))


def validated(where: object, fields: type[Fields], value: Any) -> Fields:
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
        RunWarning(
            "model_argument_not_applied",
            f"The log's model was loaded with `{name}`, which is not applied here.",
        )
        for name in _NOT_APPLIED
        if arguments.get(name) and arguments[name] != model
    ]


def unapplied_setting(name: str) -> RunWarning:
    return RunWarning(
        "decoding_not_applied",
        f"The log's replies were generated with `{name}`, which is not applied here.",
    )


def _located(log: Path, name: str) -> str:
    """Look for a relative path here, then above the log, where the harness often ran."""
    for folder in (Path(), *log.absolute().parents[:_FOLDERS_ABOVE]):
        if os.path.isdir(folder / name):  # noqa: PTH112 (Path raises on a name that is too long)
            return name if folder == Path() else str(folder / name)
    return name
