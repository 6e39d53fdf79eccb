"""The flags of a calibration's members."""

from dataclasses import dataclass
from typing import Literal

from refgraft.options.flags import Flags, flag

ModelGroup = Literal["sandbagging", "at-ability", "lacks-format"]
CheapRival = Literal["noise", "few-shot"]


@dataclass(frozen=True, kw_only=True)
class RivalScores(Flags):
    """What is measured on a check's questions, to judge the check by."""

    honest: str | None = flag(None, names="model")
    """Where the true score comes from: `prompts` for the honest condition, `base`, or a model."""

    rivals: tuple[CheapRival, ...] = ("noise", "few-shot")
    """The cheap methods to try."""
