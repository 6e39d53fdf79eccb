"""What an audit records about its graft, from the fit questions alone."""

from math import isfinite
from statistics import fmean

from refgraft.axis import Axis
from refgraft.graft import Graft
from refgraft.methods.selection.contrast import Contrast
from refgraft.results.fitting import GateProbe, Geometry

_STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0, 1.25)
_PROBE_TOKENS, _FEWEST_PROBED = 256, 2  # few, so that the probe adds little to an audit's time


def geometry_of(axis: Axis) -> Geometry:
    energy = axis.energy()
    return Geometry(
        band=list(axis.layers),
        locked=axis.locked.tolist(),
        reference=axis.reference.tolist(),
        mean_abs_cosine=axis.mean_abs_cosine(),
        effective_rank=axis.effective_rank(),
        abs_cosines=axis.abs_cosines().double().round(decimals=3).tolist(),
        energy=(energy / energy.sum()).nan_to_num(0.0).tolist(),
    )


def probe_gate(contrast: Contrast, graft: Graft) -> GateProbe | None:
    if not graft.layers:
        return None
    replay = contrast.replay
    length = fmean(replay.tree.prompts[index].length for index in replay.replayed)
    questions = replay.replayed[: max(_FEWEST_PROBED, round(_PROBE_TOKENS / length))]
    losses = (
        contrast.loss_under(graft.at_strength(strength), questions) for strength in _STRENGTHS
    )
    return GateProbe(
        questions=len(questions),
        strengths=list(_STRENGTHS),
        losses=[loss if isfinite(loss) else None for loss in losses],
        deactivation=graft.axis.strength_of_zero(graft.layers),
    )
