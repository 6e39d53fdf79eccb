"""A check's own reference: the right replies to one fold's fit questions."""

from dataclasses import dataclass

from refgraft.engine.model import Model
from refgraft.engine.prompt_cache import PromptCache
from refgraft.errors import InputError
from refgraft.graft import Graft
from refgraft.methods.references.base import Capture, FitData
from refgraft.methods.references.labels import Labels
from refgraft.methods.references.learning import Labelled, labelled_contrast
from refgraft.methods.references.tuning import middle_blocks, tune
from refgraft.options.settings import Settings
from refgraft.results.fitting import Selection


@dataclass(frozen=True, kw_only=True)
class OwnAnswers(Labels):
    """The labels are whole replies, with their endings. None is of the fold's test questions."""

    source: str  # of the replies, in words
    given_layers: tuple[int, ...] = ()
    is_reply_side: bool = False
    cache: PromptCache | None = None

    @property
    def description(self) -> str:
        return f"{self.source} ({self.method})"

    def contrast(self, model: Model, data: FitData) -> Labelled:
        if not self.labels:
            raise InputError("No right replies are known, so there is none to fit a graft on.")
        if self.method != "tuned":
            return labelled_contrast(model, self.labels, data.band)
        blocks = tuple(sorted(self.given_layers or middle_blocks(model.depth)))
        keep = () if self.cache else blocks[:1]
        return labelled_contrast(model, self.labels, blocks, self.cache, keep)

    def choose_circuits(self, capture: Capture, settings: Settings) -> tuple[Graft, Selection]:
        if self.method != "tuned":
            return super().choose_circuits(capture, settings)
        contrast = capture.contrast
        assert isinstance(contrast, Labelled)
        blocks = self.given_layers or contrast.band
        return tune(contrast, blocks, settings.seed, is_reply_side=self.is_reply_side)
