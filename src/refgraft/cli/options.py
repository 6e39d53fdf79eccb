"""Flags that several commands share."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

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


LoadingFlags = Annotated[Loading, Parameter(name="*", group="Model")]
InputFlags = Annotated[Inputs, Parameter(name="*", group="Questions")]
SettingFlags = Annotated[Settings, Parameter(name="*", group="Method")]
Adapters = Annotated[tuple[str, ...], Parameter(group="Model")]
