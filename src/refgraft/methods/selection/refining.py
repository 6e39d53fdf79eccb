"""Refine a graft on the loss that chose it, for as many steps as cross-validation favours."""

from math import inf
from statistics import fmean

from refgraft._util.progress import stage
from refgraft.graft import Graft
from refgraft.methods.selection.contrast import Contrast, honest_side, spread_over
from refgraft.methods.selection.descent import DirectionDescent
from refgraft.results.fitting import NEGLIGIBLE_LOSS, Refinement, Selection

RATE = 0.08
FEWEST_TO_REFINE = 4
FOLDS, STRIDE, MOST_STEPS, PATIENCE = 2, 5, 40, 2
LEAST_GAIN = 0.002  # as a share of the ungrafted loss
LOSS_LEFT_TO_SPREAD = 0.2


def refine(
    contrast: Contrast,
    selection: Selection,
    seed: int,
    *,
    spares_honest: bool,
    may_spread: bool,
) -> tuple[Graft, Refinement | None]:
    """Refine the chosen circuits. If much loss remains, try blocks across the band instead.

    Selection sees only plain grafts, which may do nothing where refined ones open the lock.
    """
    start = selection.starting_loss

    def refined_at(layers: tuple[int, ...]) -> tuple[Graft, Refinement]:
        unharmed = honest_side(contrast, min(layers)) if spares_honest else None
        with contrast.replay.model.borrowed():
            return _descend(contrast, Graft(contrast.axis, layers), start, unharmed, seed)

    graft, refinement = Graft(contrast.axis, ()), None
    if selection.layers:
        graft, refinement = refined_at(selection.layers)
    left = (refinement or selection).loss_left
    if may_spread and left > max(NEGLIGIBLE_LOSS, LOSS_LEFT_TO_SPREAD * start):
        spread, its_refinement = refined_at(tuple(spread_over(contrast.band)))
        if its_refinement.loss_left < min(left, start) - LEAST_GAIN * start:
            return spread, its_refinement
    return graft, refinement


def _descend(
    contrast: Contrast, graft: Graft, starting_loss: float, unharmed: Contrast | None, seed: int
) -> tuple[Graft, Refinement]:
    questions = range(len(contrast.sandbag))

    def descent_on(fit: list[int]) -> DirectionDescent:
        # A fold starts from its own axis, which has not seen the questions that judge it.
        start = Graft(contrast.axis_from(fit), graft.layers)
        return DirectionDescent(contrast, start, fit, rate=RATE, seed=seed, unharmed=unharmed)

    folds = [
        (descent_on([q for q in questions if q % FOLDS != fold]), questions[fold::FOLDS])
        for fold in range(FOLDS)
    ]
    losses: dict[int, float] = {}
    best = 0
    with stage("Cross-validating the refinement", MOST_STEPS) as advance:
        for steps in range(0, MOST_STEPS + 1, STRIDE):
            for descent, _ in folds:
                descent.advance(steps - descent.steps)
            losses[steps] = fmean(descent.loss_on(held_back) for descent, held_back in folds)
            if losses[steps] < losses[best] - LEAST_GAIN * starting_loss:
                best = steps
            if steps - best >= PATIENCE * STRIDE:
                break
            advance(STRIDE)
    final = descent_on(list(questions))
    with stage("Refining the graft"):
        final.advance(best)
    refined = final.graft if best else graft
    turned = refined.axis.abs_cosine_to(graft.axis, graft.layers)
    finite = {steps: loss for steps, loss in losses.items() if loss < inf}
    return refined, Refinement(steps=best, held_back_losses=finite, abs_cosine=turned)
