"""The flags that say what to ask and how."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from refgraft.options.flags import Flags, flag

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
