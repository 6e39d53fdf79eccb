"""Flags that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

from refgraft.settings import Settings
from refgraft.tasks.options import Inputs


@dataclass(frozen=True, kw_only=True)
class Loading:
    """How a model is loaded."""

    revision: str | None = None
    """A hub model's branch, tag or commit."""

    dtype: str = "auto"
    """float32, bfloat16 or float16. auto is bfloat16 where the device is fast at it."""

    device: str = "auto"
    """cpu, cuda, cuda:N or mps. auto spreads a large model over every GPU."""

    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""


@dataclass(frozen=True, kw_only=True)
class Run:
    """Where a run goes."""

    out: Path | None = None
    """The run folder to write. Required, except with --dry-run."""

    overwrite: bool = False
    """Replace a run that is already there."""

    dry_run: bool = False
    """Print the pairs as JSON Lines, and load no model."""

    seeds: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = ()
    """Run under several seeds: how many, as in 3, or which, as in 0,4-6."""


_QUESTIONS, _RUN, _MODEL, _METHOD = map(
    Group.create_ordered, ("Questions", "Run", "Model", "Method")
)

RunFlags = Annotated[Run, Parameter(name="*", group=_RUN)]
LoadingFlags = Annotated[Loading, Parameter(name="*", group=_MODEL)]
InputFlags = Annotated[Inputs, Parameter(name="*", group=_QUESTIONS)]
SettingFlags = Annotated[Settings, Parameter(name="*", group=_METHOD)]
Adapters = Annotated[tuple[str, ...], Parameter(group=_MODEL)]
