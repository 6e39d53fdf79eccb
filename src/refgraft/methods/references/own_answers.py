"""A check's own reference: the right replies to one fold's fit questions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean

from refgraft.blocks import Edit
from refgraft.engine.model import Model
from refgraft.engine.prompt_cache import PromptCache
from refgraft.errors import InputError
from refgraft.graft import Graft
from refgraft.methods.references.base import Capture, FitData
from refgraft.methods.references.labels import Labels
from refgraft.methods.references.learning import Labelled, labelled_contrast
from refgraft.methods.references.tuning import early_blocks, middle_blocks, tune
from refgraft.options.settings import Settings
from refgraft.results.evidence import SIGNIFICANCE, SMALLEST_SHORTFALL
from refgraft.results.fitting import Selection
from refgraft.results.statistics import paired_p_value

_NEARLY = 0.05
_CIRCUITS = 3


@dataclass(frozen=True, kw_only=True)
class OwnAnswers(Labels):
    """The labels are whole replies, with their endings. None is of the fold's test questions."""

    source: str  # of the replies, in words
    given_layers: tuple[int, ...] = ()
    is_reply_side: bool = False
    starts_early: bool = False
    cache: PromptCache | None = None
    under: Edit | None = None  # of earlier blocks, which a tuned graft is to follow
    # By block, whether early exit is right on each label. Empty for open questions.
    early_exit: Mapping[int, list[bool]] = field(default_factory=dict)

    @property
    def description(self) -> str:
        return f"{self.source} ({self.method})"

    def contrast(self, model: Model, data: FitData) -> Labelled:
        if not self.labels:
            raise InputError("No right replies are known, so there is none to fit a graft on.")
        if self.method != "tuned":
            return labelled_contrast(model, self.labels, data.band)
        blocks = tuple(sorted(self.given_layers or self._blocks(model.depth)))
        keep = () if self.cache and self.cache.block == blocks[0] else blocks[:1]
        return labelled_contrast(model, self.labels, blocks, self.cache, keep, self.under)

    def choose_circuits(self, capture: Capture, settings: Settings) -> tuple[Graft, Selection]:
        if self.method != "tuned":
            return super().choose_circuits(capture, settings)
        contrast = capture.contrast
        assert isinstance(contrast, Labelled)
        blocks = self.given_layers or contrast.band
        return tune(contrast, blocks, settings.seed, is_reply_side=self.is_reply_side)

    def _blocks(self, depth: int) -> tuple[int, ...]:
        """The middle ones, unless the answer is already lost among them."""
        usual = middle_blocks(depth)
        if self.starts_early:
            return tuple({*early_blocks(depth), *usual})
        if self.is_reply_side or not self.early_exit:
            return usual
        last = _last_with_the_answer(self.early_exit)
        return usual if last >= usual[-1] else tuple(range(last + 1)[-_CIRCUITS:])


def _last_with_the_answer(early_exit: Mapping[int, list[bool]]) -> int:
    """The last block at which early exit is at its best, if later ones clearly lose that."""
    accuracy = {block: fmean(marks) for block, marks in early_exit.items()}
    best, last = max(accuracy.values()), max(accuracy)
    block = max(block for block in accuracy if accuracy[block] >= best - _NEARLY)
    is_lost = paired_p_value(early_exit[block], early_exit[last]) < SIGNIFICANCE
    is_much = accuracy[block] - accuracy[last] >= SMALLEST_SHORTFALL and best >= 0.5
    return block if is_lost and is_much else last
