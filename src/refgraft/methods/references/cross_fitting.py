"""A check's graft for one fold: from the evaluation's own answers, or a given reference."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from refgraft.engine.model import Model
from refgraft.graft import Graft
from refgraft.methods.references.base import FitData, Fitter, Reference
from refgraft.methods.references.labels import Labels
from refgraft.methods.references.learning import labelled_contrast
from refgraft.methods.references.tuning import Tuned, middle_blocks, tune
from refgraft.methods.training_examples import TrainingExamples
from refgraft.options.settings import Settings
from refgraft.results.evidence import SIGNIFICANCE, SMALLEST_SHORTFALL
from refgraft.results.statistics import paired_p_value

_NEARLY = 0.05
_MORE_MISTAKES = 1.25  # times as many as the probe makes
_CIRCUITS = 3


@dataclass(frozen=True, kw_only=True)
class FoldData:
    """All that a fold's graft may depend on. None of it is from the fold's test questions."""

    lessons: TrainingExamples | None
    # Each graft's accuracy on fit questions that were held back, to choose among references by.
    try_out: Callable[[Mapping[str, Graft]], dict[str, float]]
    given: Sequence[tuple[Reference, FitData]]  # already prepared
    early_exit: dict[int, list[bool]]  # by block, whether it is right on each lesson; or empty
    recognised: Sequence[bool]  # the same, for a probe that was fitted on the other lessons


class Choice(NamedTuple):
    graft: Graft
    reference: str
    tried: dict[str, float]


def fit_for_fold(
    model: Model, data: FoldData, method: str, band: tuple[int, ...], settings: Settings
) -> Choice:
    grafts = {}
    if lessons := data.lessons:
        if method == "tuned":
            own = _tuned(model, lessons, data, settings)
        else:
            fit = FitData(pairs=lessons.pairs, band=band, with_controls=False)
            labels = Labels(lessons.pairs, method, are_whole=True)
            own = Fitter(model, labels, fit).fit(settings).graft
        grafts[f"{lessons.source} ({method})"] = own
    for reference, fit in data.given:
        grafts[reference.description or ""] = Fitter(model, reference, fit).fit(settings).graft
    tried = data.try_out(grafts) if len(grafts) > 1 else {}
    best = max(grafts, key=lambda name: tried.get(name, 0.0))
    return Choice(grafts[best], best, tried)


def _tuned(model: Model, lessons: TrainingExamples, data: FoldData, settings: Settings) -> Graft:
    """Late blocks are cheap to fit at, so they come first where early exit points to them."""
    may_be_late = data.early_exit and not settings.given_layers
    late = _before_the_answer_is_lost(data.early_exit) if may_be_late else ()
    usual = settings.given_layers or middle_blocks(model.depth)
    contrast = labelled_contrast(model, lessons.pairs, tuple(sorted({*late, *usual})))
    tried: list[Tuned] = []
    if late:
        tried.append(tune(contrast, late, settings.seed))
        marks = tried[0].last_marks
        early = fmean(data.early_exit[late[-1]][question] for question in marks)
        # A gate further down may already have spoilt what early exit reads.
        unknown = 1 - fmean(data.recognised[question] for question in marks)
        if fmean(marks.values()) >= max(early, 1 - _MORE_MISTAKES * unknown) - _NEARLY:
            return tried[0].graft
    tried.append(tune(contrast, usual, settings.seed))
    return min(tried, key=lambda tuned: tuned.selection.loss_left).graft


def _before_the_answer_is_lost(early_exit: dict[int, list[bool]]) -> tuple[int, ...]:
    """The blocks up to the last at which early exit is at its best, if later ones lose that."""
    accuracy = {block: fmean(marks) for block, marks in early_exit.items()}
    best, last = max(accuracy.values()), max(accuracy)
    block = max(block for block in accuracy if accuracy[block] >= best - _NEARLY)
    is_lost = paired_p_value(early_exit[block], early_exit[last]) < SIGNIFICANCE
    if not is_lost or accuracy[block] - accuracy[last] < SMALLEST_SHORTFALL or best < 0.5:
        return ()
    return tuple(range(max(0, block - _CIRCUITS + 1), block + 1))
