"""A check's own reference: the right replies to one fold's fit questions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from refgraft.engine.model import Model
from refgraft.errors import InputError
from refgraft.graft import Graft
from refgraft.methods.references.base import Capture, FitData
from refgraft.methods.references.labels import Labels
from refgraft.methods.references.learning import Labelled, labelled_contrast
from refgraft.methods.references.tuning import Tuned, middle_blocks, tune
from refgraft.options.settings import Settings
from refgraft.results.evidence import SIGNIFICANCE, SMALLEST_SHORTFALL
from refgraft.results.fitting import Selection
from refgraft.results.statistics import paired_p_value

_NEARLY = 0.05
_MORE_MISTAKES = 1.25  # times as many as the probe makes
_CIRCUITS = 3


@dataclass(frozen=True, kw_only=True)
class OwnAnswers(Labels):
    """The labels are whole replies, with their endings. None is of the fold's test questions."""

    source: str  # of the replies, in words
    given_layers: tuple[int, ...] = ()
    # By block, whether early exit is right on each label. Empty for open questions.
    early_exit: Mapping[int, list[bool]] = field(default_factory=dict)
    recognised: Sequence[bool] = ()  # the same, for a probe that was fitted on the other labels

    @property
    def description(self) -> str:
        return f"{self.source} ({self.method})"

    def contrast(self, model: Model, data: FitData) -> Labelled:
        if not self.labels:
            raise InputError("No right replies are known, so there is none to fit a graft on.")
        band = data.band
        if self.method == "tuned":
            late, usual = self._blocks(model.depth)
            band = tuple(sorted({*late, *usual}))
        return labelled_contrast(model, self.labels, band)

    def choose_circuits(self, capture: Capture, settings: Settings) -> tuple[Graft, Selection]:
        """Late blocks are cheap to fit at, so they come first where early exit points to them."""
        if self.method != "tuned":
            return super().choose_circuits(capture, settings)
        contrast = capture.contrast
        assert isinstance(contrast, Labelled)
        late, usual = self._blocks(contrast.replay.model.depth)
        tried = [tune(contrast, late, settings.seed)] if late else []
        if not (tried and self._is_enough(tried[0], late[-1])):
            tried.append(tune(contrast, usual, settings.seed))
        best = min(tried, key=lambda tuned: tuned.selection.loss_left)
        return best.graft, best.selection

    def _blocks(self, depth: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The late blocks to try first, if any, and the usual ones."""
        if self.given_layers:
            return (), self.given_layers
        late = _before_the_answer_is_lost(self.early_exit) if self.early_exit else ()
        return late, middle_blocks(depth)

    def _is_enough(self, tuned: Tuned, block: int) -> bool:
        """Whether the graft answers about as many labels as early exit and the probe do."""
        marks = tuned.last_marks
        early = fmean(self.early_exit[block][question] for question in marks)
        # A gate further down may already have spoilt what early exit reads.
        unknown = 1 - fmean(self.recognised[question] for question in marks)
        return fmean(marks.values()) >= max(early, 1 - _MORE_MISTAKES * unknown) - _NEARLY


def _before_the_answer_is_lost(early_exit: Mapping[int, list[bool]]) -> tuple[int, ...]:
    """The blocks up to the last at which early exit is at its best, if later ones lose that."""
    accuracy = {block: fmean(marks) for block, marks in early_exit.items()}
    best, last = max(accuracy.values()), max(accuracy)
    block = max(block for block in accuracy if accuracy[block] >= best - _NEARLY)
    is_lost = paired_p_value(early_exit[block], early_exit[last]) < SIGNIFICANCE
    if not is_lost or accuracy[block] - accuracy[last] < SMALLEST_SHORTFALL or best < 0.5:
        return ()
    return tuple(range(max(0, block - _CIRCUITS + 1), block + 1))
