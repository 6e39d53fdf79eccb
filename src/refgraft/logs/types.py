"""What either harness's log says, before we work out how it marked replies."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from refgraft.data.evaluation import Item, Logged, LoggedModel, Origin, Rule, Scoring
from refgraft.data.types import Pair, Prompt
from refgraft.errors import InputError
from refgraft.options.inputs import INSTALLED, task_named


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
    is_open: bool = False  # if so, those are its targets, and each is right

    def as_pair(self) -> Pair:
        """With the targets as its choices."""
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
    task: tuple[str, ...] = ()  # the words that name it, with its arguments, in the harness
    questions: tuple[LoggedQuestion, ...]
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


EDITED = "it was made with a graft or steering; name a log of the model as it is"


def give_the_task(words: Sequence[str]) -> str:
    """What to do where an Inspect log is not enough. `words` name its task and arguments."""
    name, *arguments = words
    if not task_named(name):
        name = INSTALLED + name if "/" in name else f"FILE.py@{name}"
    return f"check the task itself, with --task {shlex.join([name, *arguments])}"


def opens_a_thought(reply: str) -> bool:
    return reply.lstrip().startswith("<think>")
