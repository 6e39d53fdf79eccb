"""What either harness's log says, before we work out how it marked replies."""

import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from refgraft._util.masking import masked
from refgraft.data.evaluation import Attempt, Item, Logged, LoggedModel, Origin, Rule, Scoring
from refgraft.data.metadata import Metadata
from refgraft.data.readers.files import text_lines
from refgraft.data.rendering import OUR_RENDERING, Rendering
from refgraft.data.types import Pair, Prompt
from refgraft.errors import InputError, RunWarning, first_fault, first_line
from refgraft.options.inputs import INSTALLED, task_named

Fields = TypeVar("Fields", bound=BaseModel)
_DTYPES = ("float32", "bfloat16", "float16")
_FOLDERS_ABOVE = 4
_CONFIGS = ("config.json", "adapter_config.json")
_FEW, _MOST_SET_ASIDE = 2, 0.1  # a count of a log's samples, or a share
# Model arguments that we apply, or that change a model's outputs only by rounding.
_ACCOUNTED_FOR = re.compile(
    r"pretrained|model(_path)?|peft|adapter|revision|(torch_|softmax_|mixed_precision_)?dtype"
    r"|device(_map)?|parallelize|(max_)?batch_size|trust_remote_code|attn_implementation|seed"
    r"|enable_thinking|(base_)?url|host|port|timeout|max_retries|num_concurrent|\w*key|(hf_|auth_)?token"
    r"|\w+_parallel_size|\w*memory\w*|offload_folder|cache_dir|logits_cache|hidden_states"
    r"|enforce_eager|swap_space|max_num_seqs|(enable|max)_lora\w*|lora_local_path|lazy_init"
)
_NO_VARIABLE = re.compile(
    r"chat_template|conversation|tools|tokenize\w*|return_\w+|padding|truncation|max_length|self"
    r"|add_generation_prompt|continue_final_message"
)
SUCCESS = 0.5  # a run succeeded if its score is above this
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
    scored_ending: str = ""

    def as_pair(self) -> Pair:
        """The pair whose choices are the targets."""
        answer, others = self.right[0], self.right[1:]
        pair = Pair(self.prompt, None, self.targets, answer, self.id, other_answers=others)
        pair = replace(pair, scored_ending=self.scored_ending)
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
    model_arguments: Mapping[str, Any] = field(default_factory=dict)
    task_size: int | None = None
    route: str  # how to check the task itself, as `give_the_task` words it
    questions: tuple[LoggedQuestion, ...]
    odd: Mapping[str, str] = field(default_factory=dict)  # by id, why a sample is set aside
    printed: float | None = None  # the figure that the harness gave for all of it
    rendering: Rendering = OUR_RENDERING
    metadata: Mapping[str, Metadata]  # by question id
    scoring: Scoring  # without its rule
    scorer: str = ""  # its name in the log
    stated_rule: Rule | None = None  # where the log says enough to rebuild the scorer
    model: LoggedModel | None = None
    served_as: str = ""
    # Why the score cannot be reproduced, although the prompts can be asked again.
    obstacle: str | None = None
    warnings: tuple[str, ...] = ()

    def setting_aside(self, odd: Mapping[str, str]) -> "Log":
        """Without these questions too. Refuses a log in which that makes more than a few."""
        kept = tuple(question for question in self.questions if question.id not in odd)
        odd = {**self.odd, **odd}
        require_few(self.path, odd, len(kept) + len(odd), self.route)
        return replace(self, questions=kept, odd=odd)


@dataclass(frozen=True, kw_only=True)
class Run:
    """Enough of a log to choose among those in a folder."""

    path: Path
    task: str
    identity: str  # equal for runs of one task on one model
    time: str
    is_finished: bool = True
    is_edited: bool = False  # made with a graft or steering


class SampleRun(NamedTuple):
    """One sample, in a pass that a harness ran for us."""

    score: float | None  # over all its epochs, by the task's own reducer
    attempts: list[Attempt]  # one for each epoch in which the model was asked
    targets: list[str]
    choice_scores: tuple[float, ...] = ()  # log-likelihoods, where no reply is generated

    @property
    def best(self) -> Attempt:
        return max(self.attempts, key=lambda attempt: attempt.succeeded, default=Attempt((), False))


class PromptsUnknown(InputError):
    """The log's questions may be readable, but not as one prompt each that we can ask again."""


class OddSample(Exception):
    """One sample cannot be asked or marked again. The reason quotes none of its text."""


def is_few(count: int, total: int) -> bool:
    return count <= max(_FEW, _MOST_SET_ASIDE * total) and count < total


def require_few(path: Path, odd: Mapping[str, str], total: int, route: str) -> None:
    if odd and not is_few(len(odd), total):
        [(reason, _)] = Counter(odd.values()).most_common(1)
        first = next(id for id in odd if odd[id] == reason)
        raise PromptsUnknown(
            f"{path}: in {len(odd):,} of its {total:,} samples, such as {first}, {reason}; {route}"
        )


def is_older(version: str | None, than: tuple[int, ...]) -> bool:
    """A log that gives no version counts as a new one."""
    numbers = re.match(r"[\d.]*\d", version or "")
    return bool(numbers and tuple(map(int, filter(None, numbers[0].split(".")))) < than)


def give_the_task(words: Sequence[str]) -> str:
    """What to do where an Inspect log is not enough. `words` name its task and arguments."""
    name, *arguments = words
    if not task_named(name):
        name = INSTALLED + name if "/" in name else f"FILE.py@{name}"
    return f"check the task itself, with --task {shlex.join(masked([name, *arguments]))}"


def shows_a_thought(reply: str) -> bool:
    """A template may have opened it, so that the reply only closes it."""
    return reply.lstrip().startswith("<think>") or "</think>" in reply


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


def unapplied_arguments(
    model: object, arguments: Mapping[str, Any], applied: Collection[str]
) -> list[str]:
    """Any that we do not know is named. `applied` are those that this harness's reader takes."""
    return [
        RunWarning(
            "model_argument_not_applied",
            f"The log's model was loaded with `{name}`, which is not applied here.",
        )
        for name, value in arguments.items()
        if value and value != model and name not in applied and not _ACCOUNTED_FOR.fullmatch(name)
    ]


def template_variables(given: object) -> dict[str, Any]:
    """Without the names that `apply_chat_template` takes itself, so a log cannot run a template."""
    variables = given if isinstance(given, Mapping) else {}
    return {name: value for name, value in variables.items() if not _NO_VARIABLE.fullmatch(name)}


def other_figures(chosen: str, figures: Mapping[str, float | None]) -> list[str]:
    """`figures` are by the names that --scorer takes."""
    others = [
        name if value is None else f"{name} ({value:.3g})"
        for name, value in figures.items()
        if name != chosen
    ]
    text = f"This checks `{chosen}`. --scorer picks another of the log's: {'; '.join(others)}."
    return [RunWarning("other_scorers", text)] if others else []


def _located(log: Path, name: str) -> str:
    """Look for a relative path here, then above the log, where the harness often ran."""
    for folder in (Path(), *log.absolute().parents[:_FOLDERS_ABOVE]):
        # A folder of results is often named after its model. Path raises on a very long name.
        if any(os.path.isfile(folder / name / config) for config in _CONFIGS):  # noqa: PTH113
            return name if folder == Path() else str(folder / name)
    return name
