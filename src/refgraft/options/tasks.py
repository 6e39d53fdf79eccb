"""How an Inspect task is named, and the flags for one."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from refgraft.errors import InputError
from refgraft.options.flags import Flags, flag, split_task

INSTALLED = "inspect:"


class TaskName(NamedTuple):
    spec: str  # as Inspect takes it
    file: str | None


def task_named(source: str) -> TaskName | None:
    """`FILE.py`, `FILE.py@TASK`, or `inspect:PACKAGE/TASK` for an installed one."""
    if re.fullmatch(rf"{INSTALLED}[\w-]+/[\w./-]+", source):
        return TaskName(source.removeprefix(INSTALLED), None)
    file, _ = split_task(source)
    return TaskName(source, file) if file.endswith(".py") else None


@dataclass(frozen=True, kw_only=True)
class TaskOptions(Flags):
    """For a check of an Inspect task."""

    task_arg: tuple[str, ...] = ()
    """An argument of the task, as NAME=VALUE. Repeatable."""

    scorer: str | None = None
    """The scorer to check, if not the first. SCORER/KEY picks one of several values."""

    grader: str | None = None
    """The model for the task's grader role, by its name in Inspect."""

    thinking: bool = False
    """Turn the chat template's thinking mode on."""

    fit_log: tuple[str, ...] = flag((), names="data")
    """Fit on the successful samples in this Inspect log of the same task. Repeatable."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for argument in self.task_arg:
            if not re.match(r"[\w-]+=", argument):
                raise InputError(f"--task-arg takes NAME=VALUE, not {argument!r}.")
