"""From a plan's reference to a graft: capture the contrast, choose circuits, and refine them."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from refgraft.engine.loading import Loader
from refgraft.engine.model import Model
from refgraft.engine.replay import Reading
from refgraft.engine.scoring import Answers, Asked, score
from refgraft.graft import Graft
from refgraft.plan import Plan
from refgraft.references import labels
from refgraft.references.contrast import Contrast
from refgraft.references.examples import unpaired_contrast
from refgraft.references.paired import paired_contrast
from refgraft.references.trusted import trusted_contrast, trusted_readings
from refgraft.results.fitting import Refinement, Selection
from refgraft.results.folder import Checkpoints
from refgraft.selection.acquisitions import select
from refgraft.selection.refining import refine
from refgraft.selection.trials import Trials
from refgraft.settings import parse_numbers

_GRADIENT_STRENGTHS = (2.0, 4.0, 8.0)  # in units of `labels.REACH`


class Consulted(NamedTuple):
    """What a reference model made of the fit questions, and its answers to the test ones."""

    readings: list[Reading]
    answers: Answers


@dataclass(frozen=True)
class Fitted:
    graft: Graft
    selection: Selection
    refinement: Refinement | None = None
    controls: dict[str, Asked] = field(default_factory=dict)  # those that fitting gives rise to


def consult(plan: Plan, load: Loader) -> Consulted | None:
    """Ask the reference model, if there is one, all that will be needed of it."""
    if plan.reference is None or (source := plan.reference.model) is None:
        return None
    trusted = load(plan.model if isinstance(source, str) else source)
    with trusted.module.disable_adapter() if isinstance(source, str) else nullcontext():
        answers = score(
            trusted,
            plan.test,
            {"reference_model": Asked("sandbag")},
            writer=plan.writer,
            description="Scoring the reference model",
        )
        return Consulted(trusted_readings(trusted, plan.fit, plan.band), answers)


def contrast_of(
    model: Model,
    plan: Plan,
    checkpoints: Checkpoints | None = None,
    consulted: Consulted | None = None,
) -> Contrast:
    if plan.reference is None:
        return paired_contrast(model, plan.fit, plan.band, checkpoints, plan.writer)
    if consulted:
        return trusted_contrast(model, plan.fit, plan.band, consulted.readings)
    if plan.reference.examples:
        return unpaired_contrast(model, plan.fit, plan.band, plan.reference.examples)
    return labels.labelled_contrast(model, plan.fit, plan.band)


def fit_graft(contrast: Contrast, plan: Plan, checkpoints: Checkpoints | None = None) -> Fitted:
    settings, reference = plan.settings, plan.reference
    if isinstance(contrast, labels.Labelled):
        graft, selection = _from_labels(contrast, plan)
    else:
        checkpoints = checkpoints or Checkpoints()
        selection = checkpoints.recall("selection", Selection) or select(
            Trials(contrast), settings, [pair.answer for pair in plan.fit]
        )
        checkpoints.note("selection", Selection, selection)
        graft = Graft(contrast.axis, selection.layers)
    refinement, controls = None, {}
    # Another model's mean differs by all that training changed, so that graft is always refined.
    if settings.refine or (reference and reference.model):
        plain = graft
        graft, refinement = refine(
            contrast,
            selection,
            settings.seed,
            spares_honest=not reference,
            may_spread=settings.refine and not (settings.layers or settings.circuits),
        )
        if refinement:
            controls["unrefined"] = Asked("sandbag", plain)
    if reference:
        with contrast.replay.model.ordinary_weights():
            control = labels.from_shuffled_labels(contrast, graft, settings.seed)
        controls["shuffled_labels"] = Asked("sandbag", control)
    return Fitted(plan.signed(graft), selection, refinement, controls)


def _from_labels(contrast: labels.Labelled, plan: Plan) -> tuple[Graft, Selection]:
    settings = plan.settings
    if plan.reference and plan.reference.label_method == "learned":
        given = parse_numbers("--layers", settings.layers)
        circuits = len(given) or settings.circuits or labels.CIRCUITS
        with contrast.replay.model.ordinary_weights():
            candidates = given or labels.spread_over(plan.band)
            return labels.learn(contrast, candidates, circuits, settings.seed)
    # A gradient gives a direction but no target, so the fit questions choose among a few.
    axes = (Graft(contrast.axis, ()).at_strength(own).axis for own in _GRADIENT_STRENGTHS)
    tried = {axis: select(Trials(contrast, axis), settings, contrast.answers) for axis in axes}
    axis = min(tried, key=lambda axis: tried[axis].loss_left)
    return Graft(axis, tried[axis].layers), tried[axis].model_copy(update={"reads_labels": True})
