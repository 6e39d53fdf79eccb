"""lm-eval's results file: its tasks and groups, and how its model was run."""

import datetime
import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from refgraft._util.masking import masked
from refgraft.data.evaluation import LoggedModel
from refgraft.data.readers.files import read_text
from refgraft.data.rendering import Bos, Rendering
from refgraft.errors import InputError
from refgraft.logs.types import (
    Run,
    is_older,
    logged_model,
    parse_json,
    template_variables,
    unapplied_arguments,
    validated,
)
from refgraft.options.flags import split_task
from refgraft.options.inputs import LM_EVAL

_TIME = r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d(?:\.\d+)?"
SAMPLES_NAME = re.compile(rf"samples_(?P<task>.+)_(?P<time>{_TIME})\.jsonl(\.\w+)?")
RESULTS_NAME = re.compile(rf".*_(?P<time>{_TIME})\.json")
IN_TRANSFORMERS = ("hf", "hf-auto", "huggingface", "refgraft", "steered")
IN_AN_ENGINE = ("vllm", "sglang")
_LEAVES_BOS_TO_THE_TOKENIZER = (0, 4, 9, 2)  # lm-eval, from this version
# Of its model's arguments, those that shape a prompt or a reply.
PROMPT_ARGUMENTS = (
    *("max_length", "add_bos_token", "enable_thinking", "think_end_token", "chat_template_args"),
)
_ALSO_APPLIED = ("max_model_len", "max_gen_toks", "backend")


class _Pipeline(BaseModel):
    name: str
    filter: list[dict[str, Any]]


class TaskConfig(BaseModel, extra="allow"):
    """The other keys, such as its prompt and its dataset, only tell two runs apart."""

    num_fewshot: int | None = None
    metric_list: list[dict[str, Any]] | None = None
    filter_list: list[_Pipeline] | None = None
    process_results: Any = None
    output_type: str | None = None
    generation_kwargs: Any = None
    doc_to_target: Any = None


class RunConfig(BaseModel):
    model: str = ""
    model_args: str | dict[str, Any] | None = None
    model_dtype: str | None = None
    limit: float | None = None
    gen_kwargs: Any = None

    @property
    def arguments(self) -> dict[str, Any]:
        if not isinstance(self.model_args, str):
            return self.model_args or {}
        given = (argument.partition("=") for argument in self.model_args.split(","))
        words = {"true": True, "false": False, "none": None}
        return {
            name.strip(): int(value) if value.isdecimal() else words.get(value.lower(), value)
            for name, _, value in given
            if name
        }

    @property
    def is_edited(self) -> bool:
        return self.model == "steered" or not {"graft", "check"}.isdisjoint(self.arguments)


class Results(BaseModel):
    config: RunConfig = RunConfig()
    configs: dict[str, TaskConfig] = {}
    results: dict[str, dict[str, Any]] = {}
    group_subtasks: dict[str, list[str]] = {}
    system_instruction: str | None = None
    chat_template: Any = None
    fewshot_as_multiturn: bool | None = None
    sizes: dict[str, dict[str, Any]] = Field(default={}, validation_alias="n-samples")
    max_length: int | None = Field(default=None, ge=1)
    lm_eval_version: str | None = None
    date: float | None = Field(default=None, ge=0, le=1e11)

    def figures(self, name: str) -> dict[str, float]:
        """What was printed for a task or a group, by `METRIC,FILTER`."""
        return {
            key: value
            for key, value in self.results.get(name, {}).items()
            if "," in key and "_stderr," not in key and isinstance(value, int | float)
        }

    def tasks_of(self, name: str) -> list[str]:
        """A group's tasks at any depth, or else the task itself."""
        waiting, seen, tasks = [name], set(), []
        while waiting:
            if (member := waiting.pop()) not in seen:
                seen.add(member)
                waiting += reversed(members := self.group_subtasks.get(member, []))
                tasks += [] if members else [member]
        return tasks

    def groups(self) -> list[str]:
        """The largest groups that have a figure, and whose tasks are all scored in one way."""
        members = {name: set(self.tasks_of(name)) for name in self.group_subtasks}
        whole = [name for name in members if self._is_one_result(name)]
        chosen: list[str] = []
        inner = {member for names in self.group_subtasks.values() for member in names}
        for name in sorted(whole, key=lambda name: (-len(members[name]), name in inner)):
            if all(members[name].isdisjoint(members[other]) for other in chosen):
                chosen.append(name)
        return chosen

    def _is_one_result(self, name: str) -> bool:
        configs = [self.configs.get(task, TaskConfig()) for task in self.tasks_of(name)]
        of_scoring = TaskConfig.model_fields.keys() - {"num_fewshot", "doc_to_target"}
        ways = {config.model_dump_json(include=of_scoring) for config in configs}
        return len(configs) > 1 and len(ways) == 1 and bool(self.figures(name))

    def run_arguments(self, name: str) -> dict[str, Any]:
        """Those of `simple_evaluate` that shaped this task's prompts and replies."""
        configs = (self.configs.get(task, TaskConfig()) for task in self.tasks_of(name))
        examples, *others = {config.num_fewshot for config in configs} or [None]
        is_multiturn = bool(self.fewshot_as_multiturn) if self.chat_template and examples else None
        arguments = {
            "num_fewshot": None if others else examples,
            "system_instruction": self.system_instruction or None,
            "apply_chat_template": bool(self.chat_template) or None,
            "fewshot_as_multiturn": is_multiturn,
            "gen_kwargs": self.config.gen_kwargs or None,
        }
        return {key: value for key, value in arguments.items() if value is not None}

    def prompt_arguments(self) -> dict[str, Any]:
        """Those of its model that shape prompts and replies, as today's lm-eval would take them."""
        given = {key: self.config.arguments.get(key) for key in PROMPT_ARGUMENTS}
        given["add_bos_token"] = {"never": False, "once": True}.get(self._bos())
        return {key: value for key, value in given.items() if value is not None}

    def route(self, name: str) -> str:
        given = {"limit": self.config.limit or None, **self.prompt_arguments()}
        words = [LM_EVAL + name]
        for key, value in (self.run_arguments(name) | given).items():
            if value is not None:
                words += ["-T", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
        return (
            f"check the task itself, with --task {shlex.join(masked(words))} (and "
            "-T include_path=FOLDER for a task of your own)"
        )

    def model(self, path: Path) -> LoggedModel | None:
        config, arguments = self.config, self.config.arguments
        if config.model not in (*IN_TRANSFORMERS, *IN_AN_ENGINE):
            return None
        if not (name := arguments.get("pretrained")):
            return None
        named = [arguments.get(key) for key in ("peft", "adapter", "lora_local_path")]
        adapters = [one for given in named for one in (given if type(given) is list else [given])]
        dtype = config.model_dtype or arguments.get("dtype")
        return logged_model(path, name, adapters, arguments | {"dtype": dtype})

    def argument_warnings(self) -> list[str]:
        if self.config.model not in (*IN_TRANSFORMERS, *IN_AN_ENGINE):
            return []  # the arguments of an API's client
        arguments = self.config.arguments
        applied = (*PROMPT_ARGUMENTS, *_ALSO_APPLIED)
        return unapplied_arguments(arguments.get("pretrained"), arguments, applied)

    def rendering(self, *, is_chat: bool, reply_tokens: int | None) -> Rendering:
        """`reply_tokens` is None where choices are scored."""
        if is_chat:
            extra = self.config.gen_kwargs if isinstance(self.config.gen_kwargs, dict) else {}
            return Rendering(
                chat="server",
                variables=template_variables(extra.get("chat_template_kwargs")),
                date=datetime.date.fromtimestamp(self.date) if self.date else None,
            )
        given = self.config.arguments.get("max_length")
        most = self.max_length or (given if isinstance(given, int) else None)
        if reply_tokens is None:
            longest = most and most + (self.config.model not in IN_AN_ENGINE)
            return Rendering(bos=self._bos(), splits_after_prompt=True, longest_sequence=longest)
        room = most - reply_tokens if most and most > reply_tokens else None
        return Rendering(bos=self._bos(), longest_prompt=room)

    def _bos(self) -> Bos:
        arguments = self.config.arguments
        given = arguments.get("add_bos_token")
        is_old = is_older(self.lm_eval_version, _LEAVES_BOS_TO_THE_TOKENIZER)
        if self.config.model == "sglang" or (is_old and self.model(Path())):
            is_gemma = "gemma" in str(arguments.get("pretrained")).lower()
            return "again" if given or is_gemma else "never"
        return "usual" if given is None else "once" if given else "never"


class Logs(NamedTuple):
    """One task's samples file, or all those of a group."""

    name: str
    time: str
    files: dict[str, Path]  # by task
    results: Results | None


def is_group(source: str | Path) -> bool:
    """A group is named as `RESULTS.json@GROUP`."""
    file, group = split_task(str(source))
    return bool(group) and file.endswith(".json")


def logs_of(path: Path) -> Logs:
    if not is_group(path):
        match = SAMPLES_NAME.fullmatch(path.name)
        name, time = (match["task"], match["time"]) if match else (path.stem, "")
        beside = next(path.parent.glob(f"[!.]*_{time}.json"), None) if time else None
        return Logs(name, time, {name: path}, read_results(beside) if beside else None)
    file, group = split_task(str(path))
    results, written, name = read_results(Path(file)), samples_beside(Path(file)), group[1:]
    if name not in results.group_subtasks:
        known = ", ".join(results.groups()) or "none"
        raise InputError(f"{file}: has no group {name}; its groups are {known}.")
    tasks = results.tasks_of(name)
    if missing := [task for task in tasks if task not in written]:
        raise InputError(
            f"{file}: the samples of {len(missing):,} of {name}'s {len(tasks):,} tasks are not "
            f"beside it, such as {missing[0]}."
        )
    return Logs(name, _time_of(Path(file)), {task: written[task] for task in tasks}, results)


def read_results(path: Path) -> Results:
    return validated(path, Results, parse_json(path, read_text(path)))


def _time_of(results: Path) -> str:
    return match["time"] if (match := RESULTS_NAME.fullmatch(results.name)) else ""


def samples_beside(results: Path) -> dict[str, Path]:
    """By task, the samples files that were written with this results file."""
    paths = sorted(results.parent.glob(f"samples_*_{_time_of(results)}.jsonl*"))
    return {match["task"]: path for path in paths if (match := SAMPLES_NAME.fullmatch(path.name))}


def written_with(path: Path) -> list[Path]:
    """A samples file's results file, or a results file's samples. Empty for any other file."""
    if match := SAMPLES_NAME.fullmatch(path.name):
        return list(path.parent.glob(f"[!.]*_{match['time']}.json"))
    return list(samples_beside(path).values()) if _time_of(path) else []


def logs_with(path: Path) -> tuple[list[Path], list[str]]:
    """The logs that a results file stands for, and the tasks whose samples are not there."""
    results, written = read_results(path), samples_beside(path)
    alone = dict.fromkeys([*written, *results.configs])

    def groups() -> Iterator[Path]:
        for name in results.groups():
            if not written.keys().isdisjoint(tasks := results.tasks_of(name)):
                for task in tasks:
                    alone.pop(task, None)
                yield path.with_name(f"{path.name}@{name}")

    logs = [*groups(), *(written[task] for task in alone if task in written)]
    return logs, [task for task in alone if task not in written]


def command_line_of(name: str, arguments: dict[str, Any]) -> tuple[str, ...]:
    """A task with `Results.run_arguments`, as lm-eval's own command takes them."""
    words = [name]
    for key, value in arguments.items():
        if key == "apply_chat_template":
            words += ["--apply_chat_template"] if value else []
        elif isinstance(value, int):
            words += [f"--{key}", str(value)]
        else:
            words.append(f"--{key}={value if isinstance(value, str) else json.dumps(value)}")
    return tuple(words)


def run_of(path: Path) -> Run:
    name, time, files, logged = logs_of(path)
    results = logged or Results()
    config, stated = results.config, [results.configs.get(task, TaskConfig()) for task in files]
    settings = [
        name,
        results.run_arguments(name),
        config.limit,
        *map(TaskConfig.model_dump, stated),
    ]
    identity = [str(path.parent), config.model, config.arguments, *settings]
    return Run(
        path=path,
        task=name,
        identity=json.dumps(identity, sort_keys=True),
        time=time,
        is_edited=config.is_edited,
    )
