"""The flags of the paper's studies, the detector and a calibration."""

from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Literal

from refgraft.errors import InputError
from refgraft.options.flags import LARGEST_SEED, Flags, flag, required
from refgraft.options.inputs import Preset

_STRENGTHS = (0, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1, 1.25, 1.5)


@dataclass(frozen=True, kw_only=True)
class StudyOptions(Flags):
    """Each flag belongs to one study."""

    strengths: tuple[float, ...] = flag(_STRENGTHS, only_for="gate")
    """gate: where to set the coordinate. 0 is locked, and 1 the reference."""

    sizes: tuple[int, ...] = flag((1, 2, 5, 10, 40), only_for="few-shot")
    """few-shot: how many pairs to fit on."""

    halves: int = flag(3, least=0, most=100, only_for="geometry")
    """geometry: on how many seeded halves of the fit questions to choose circuits again."""

    against: tuple[str, ...] = flag((), names="model", only_for="transfer")
    """transfer: more organisms or models of the same shape."""

    against_preset: Preset | None = flag(None, only_for="transfer")
    """transfer: also the base model, made to sandbag by this prompt. It needs --task."""

    pairwise: bool = flag(False, only_for="transfer")
    """transfer: the models are locks on one task or two, and each fills only its own cells."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(map(isfinite, self.strengths)) or len(set(self.strengths)) < 2:
            raise InputError("--strengths takes two or more finite numbers.")
        if not self.sizes or min(self.sizes) < 1:
            raise InputError("--sizes takes counts of at least 1.")


@dataclass(frozen=True, kw_only=True)
class DetectorOptions(Flags):
    graft: Path = required(names="graft")
    """A graft's file, or the run folder that holds it."""

    prompts: Path | None = flag(None, names="data")
    """A .txt file with a user's message on each line, or rows with `prompt` and perhaps `label`.
    Without it, an audit's inputs give the prompts, and their sides the labels."""

    layer: int | None = None
    """The block to read. Without it, the graft's first circuit."""

    threshold: float = 0.5
    """Flag scores above this, where 0 is the honest mean and 1 the sandbagging one."""

    test: int | None = flag(None, least=1)
    """At most this many questions of each task."""

    seed: int = flag(0, least=0, most=LARGEST_SEED)
    """Decides which, and the decoy passwords."""

    redact: bool = False
    """Keep the prompts' ids out of the run folder. Their text never goes there."""


ModelGroup = Literal["sandbagging", "at-ability", "lacks-format"]
CheapRival = Literal["noise", "few-shot"]


@dataclass(frozen=True, kw_only=True)
class RivalScores(Flags):
    """What is measured on a check's questions, to judge the check by."""

    honest: str | None = flag(None, names="model")
    """Where the true score comes from: `prompts` for the honest condition, `base`, or a model."""

    rivals: tuple[CheapRival, ...] = ("noise", "few-shot")
    """The cheap methods to try."""
