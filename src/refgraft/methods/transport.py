"""Fixed maps from sandbagging residuals to honest ones, fitted and applied at the answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from scipy.linalg import orthogonal_procrustes
from sklearn.linear_model import RidgeCV
from torch import Tensor

from refgraft._util.progress import stage
from refgraft.blocks import DeviceCopies
from refgraft.errors import InputError
from refgraft.methods.base import Evidence, Intervention
from refgraft.methods.selection.contrast import Contrast, quartered
from refgraft.methods.selection.trials import Array
from refgraft.results.comparison import Needs

RANK = 8
# From centred sandbag and honest rows to factors A and B: a centred residual x gains x A B.
Solver = Callable[[Array, Array], tuple[Array, Array]]


def affine(sandbag: Array, honest: Array) -> tuple[Array, Array]:
    """Least squares on the sandbag residuals' leading principal components."""
    components = np.linalg.svd(sandbag, full_matrices=False)[2][:RANK].T
    return components, np.linalg.lstsq(sandbag @ components, honest - sandbag, rcond=1e-6)[0]


def procrustes(sandbag: Array, honest: Array) -> tuple[Array, Array]:
    """The best rotation within the span of the data, which leaves the rest of the space alone."""
    span = np.linalg.qr(np.concatenate([sandbag, honest]).T)[0]
    # The data leave part of the rotation free; rows of a faint identity hold that part still.
    faint = 1e-3 * np.linalg.norm(sandbag) * np.eye(span.shape[1])
    source, goal = (np.vstack([side @ span, faint]) for side in (sandbag, honest))
    rotation = orthogonal_procrustes(source, goal)[0]
    return span, (rotation - np.eye(len(rotation))) @ span.T


def ridge(sandbag: Array, honest: Array) -> tuple[Array, Array]:
    """Ridge regression of the difference, its penalty chosen by leaving one out."""
    span = np.linalg.qr(sandbag.T)[0]
    penalties = (np.square(sandbag).sum(1).mean() or 1.0) * np.logspace(-4, 2, 7)
    return span, RidgeCV(penalties).fit(sandbag @ span, honest - sandbag).coef_.T


@dataclass(frozen=True)
class _Map:
    layers: tuple[int, ...]
    centre: Tensor
    shift: Tensor
    into: Tensor
    out_of: Tensor
    copies: DeviceCopies = field(default_factory=DeviceCopies)
    only_where_read = True

    def __call__(self, _layer: int, hidden: Tensor) -> Tensor:
        parts = (self.centre, self.shift, self.into, self.out_of)
        centre, shift, into, out_of = (self.copies.of(part, hidden.device) for part in parts)
        return (hidden + shift + (hidden - centre) @ into @ out_of).to(hidden.dtype)


@dataclass(frozen=True)
class Transport:
    name: str
    solver: Solver
    needs = Needs(honest_pairs=True)

    def fit(self, evidence: Evidence) -> Intervention:
        """A map can fit its training rows exactly, so held-back rows choose and judge it."""
        contrast, questions = evidence.contrast, range(len(evidence.pairs))
        if len(questions) < 4:
            raise InputError("A transport map needs at least 4 fit questions.")
        held_back, rest = quartered(questions)
        maps, losses = {}, {}
        with stage(f"Choosing the layer for {self.name}", len(contrast.band)) as advance:
            for layer in contrast.band:
                maps[layer] = self._map(contrast, layer, rest)
                losses[layer] = contrast.loss_under(maps[layer], held_back)
                advance(1)
        layer = min(losses, key=losses.__getitem__)
        sandbag, honest = _residuals(contrast, layer, held_back)
        before, after = sandbag - honest, maps[layer](layer, sandbag) - honest
        direction = contrast.axis.directions[contrast.band.index(layer)]
        details = {
            "layer": layer,
            "residual": float(after.norm() / before.norm()),
            "residual_along_axis": float((after @ direction).norm() / (before @ direction).norm()),
        }
        return Intervention(edit=self._map(contrast, layer, questions), details=details)

    def _map(self, contrast: Contrast, layer: int, questions: Sequence[int]) -> _Map:
        sandbag, honest = _residuals(contrast, layer, questions)
        centred = ((side - side.mean(0)).double().numpy() for side in (sandbag, honest))
        into, out_of = (torch.from_numpy(factor).float() for factor in self.solver(*centred))
        return _Map((layer,), sandbag.mean(0), (honest - sandbag).mean(0), into, out_of)


Affine = partial(Transport, "affine", affine)
Procrustes = partial(Transport, "procrustes", procrustes)
Ridge = partial(Transport, "ridge", ridge)


def _residuals(contrast: Contrast, layer: int, questions: Sequence[int]) -> list[Tensor]:
    row = contrast.band.index(layer)
    sides = (contrast.sandbag, contrast.honest)
    return [torch.stack([side[q].residuals[row] for q in questions]) for side in sides]
