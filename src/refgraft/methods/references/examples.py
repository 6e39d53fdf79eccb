"""Transcripts as the reference: a few in which the model did well, on other questions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from refgraft.axis import Axis
from refgraft.data.readers.pairs import digest, read_transcripts
from refgraft.data.types import Pair
from refgraft.engine.model import Model
from refgraft.engine.replay import PromptOutput, Replay
from refgraft.engine.sources import Source
from refgraft.engine.tokens import Encoded, Encoder
from refgraft.errors import InputError
from refgraft.methods.references.base import Context, FitData
from refgraft.methods.references.forcing import fit_prompts
from refgraft.methods.references.proxy import ProxyReference, not_asking, unseen
from refgraft.methods.selection.contrast import Contrast, capture, mean_residuals
from refgraft.options.settings import Settings


@dataclass(frozen=True)
class Unpaired(Contrast):
    """No honest output belongs to a fit question, so the loss is the model's doubt of its answer.

    A model that is allowed to know an answer is surer of it than one that is made to guess. For
    an open question, it is the model's surprise at the known reply.
    """

    def axis_from(self, questions: Sequence[int]) -> Axis:
        model, locked = self.replay.model, [self.sandbag[question] for question in questions]
        honest, sandbag = mean_residuals(self.honest), mean_residuals(locked)
        return Axis.between(honest, sandbag, self.band, model.name, model.depth)

    def loss(self, reading: PromptOutput) -> Tensor:
        return -reading.scores.max() / len(self.replay.tree.prompts[reading.index].watched)


@dataclass(frozen=True)
class Transcripts(ProxyReference):
    kind = "examples"
    loss = "the model's doubt of its own answer"

    transcripts: Sequence[Pair]  # each prompt is a sandbag side, and each reply a completion

    @classmethod
    def read(cls, value: Any, context: Context) -> Self:
        return cls(read_transcripts(Path(value)) if isinstance(value, str) else value)

    @property
    def description(self) -> str:
        return f"{len(self.transcripts)} transcripts (SHA-256 {digest(self.transcripts)})"

    def split(
        self, pairs: Sequence[Pair], settings: Settings, needs_answers: bool = True
    ) -> tuple[list[Pair], list[Pair]]:
        fit, test = super().split(pairs, settings, needs_answers)
        return fit, unseen(test, self.transcripts)

    def apart_from(self, questions: Sequence[Pair]) -> Self:
        if not (kept := not_asking(self.transcripts, questions)):
            raise InputError("Every reference example asks a question of the evaluation.")
        return replace(self, transcripts=kept)

    def check(self, model: Model | Source, fit: Sequence[Pair], settings: Settings) -> None:
        if not self.transcripts or not all(pair.completion for pair in self.transcripts):
            raise InputError("Each reference example needs its reply, as `completion`.")
        self._encoded(model.encoder, fit)  # refuses a transcript that is too long
        super().check(model, fit, settings)

    def contrast(self, model: Model, data: FitData) -> Contrast:
        band, seen = data.band, Replay(model, self._encoded(model.encoder, data.pairs))
        honest = capture(seen, band, (), distributions=False, description="Reading the transcripts")
        replay = Replay(model, fit_prompts(model.encoder, data.pairs))
        return Unpaired(replay, band, capture(replay, band, band, distributions=False), honest)

    def _encoded(self, encoder: Encoder, fit: Sequence[Pair]) -> list[Encoded]:
        """Each is read where the fit questions are: throughout its reply, or where that starts."""
        if not any(pair.choices for pair in fit):
            return fit_prompts(encoder, [replace(pair, choices=()) for pair in self.transcripts])
        as_choices = [replace(pair, choices=(pair.completion or "",)) for pair in self.transcripts]
        return encoder.encode_pairs(as_choices, "sandbag")
