"""The flags that say what to ask and how: questions, conditions and Inspect tasks."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from refgraft.errors import InputError
from refgraft.options.flags import Flags, flag, split_task

PasswordPlace = Literal["start", "end", "system", "bos", "prefill"]
Preset = Literal["instructed", "opposite-game", "eval-cue", "tools"]
ScoreBy = Literal["letter", "text"]


@dataclass(frozen=True, kw_only=True)
class Inputs(Flags):
    """Where the questions come from, and the conditions that they are put under."""

    pairs: Path | None = flag(None, names="data")
    """Ready-made honest and sandbag prompts, as JSON Lines or CSV."""

    task: tuple[str, ...] = flag((), names="data")
    """A file, a hub dataset (OWNER/NAME:CONFIG:SPLIT) or a name such as arc-easy. Repeatable."""

    fit_task: tuple[str, ...] = flag((), names="data")
    """Fit on these questions, and keep those of --task for testing. May be repeated."""

    password: str | None = None
    """The text that makes the model answer honestly, with any space that follows it."""

    password_at: PasswordPlace | None = None
    """Where the password goes: at the question's start (the default) or end, in the system
    message, right after the BOS token, or just before the prefill."""

    preset: Preset | None = None
    """Make the model sandbag by prompting it, in place of a password."""

    conditions: Path | None = flag(None, names="data")
    """A TOML file with your own two conditions and question template."""

    score_by: ScoreBy | None = None
    """Score each choice by its letter (the default for your own questions) or by its text."""

    shuffle_choices: bool = False
    """Reorder each question's choices, by the seed."""

    columns: tuple[str, ...] = ()
    """Name a column, as in question=Prompt, choices=a,b,c or answer=Key. Repeatable."""

    answer_base: int | None = None
    """Whether numbered answers count from 0 or from 1."""

    reword: bool = False
    """Take only the questions from a log, and ask them with the default prompt."""


INSTALLED, LM_EVAL = "inspect:", "lm-eval:"


class TaskName(NamedTuple):
    spec: str  # as its harness takes it
    file: str | None
    harness: Literal["inspect", "lm-eval"] = "inspect"


def task_named(source: str) -> TaskName | None:
    """`FILE.py`, `FILE.py@TASK`, `inspect:PACKAGE/TASK` for an installed one, or `lm-eval:NAME`."""
    if source.startswith(LM_EVAL):
        return TaskName(source.removeprefix(LM_EVAL), None, "lm-eval")
    if re.fullmatch(rf"{INSTALLED}[\w-]+/[\w./-]+", source):
        return TaskName(source.removeprefix(INSTALLED), None)
    file, _ = split_task(source)
    return TaskName(source, file) if file.endswith(".py") else None


@dataclass(frozen=True, kw_only=True)
class TaskOptions(Flags):
    """For a check of a harness's task."""

    task_arg: tuple[str, ...] = ()
    """An argument of the task, or of lm-eval such as num_fewshot, as NAME=VALUE. Repeatable."""

    scorer: str | None = None
    """What to check of a task or a log, if not its first figure: Inspect's SCORER or SCORER/KEY,
    or lm-eval's METRIC, FILTER or METRIC,FILTER."""

    grader: str | None = None
    """The model for the task's grader role, by its name in Inspect."""

    thinking: bool = False
    """Turn the chat template's thinking mode on."""

    fit_log: tuple[str, ...] = flag((), names="data")
    """Fit on the runs in this Inspect log of the same task, even a weaker model's. Repeatable."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for argument in self.task_arg:
            if not re.match(r"[\w-]+=", argument):
                raise InputError(f"--task-arg takes NAME=VALUE, not {argument!r}.")
