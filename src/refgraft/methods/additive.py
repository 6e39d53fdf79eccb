"""Additive steering: add a multiple of the difference of means at one layer."""

from dataclasses import dataclass, field
from itertools import product

from torch import Tensor

from refgraft.blocks import DeviceCopies, Edit
from refgraft.methods.base import Evidence, Intervention
from refgraft.methods.selection.acquisitions import select
from refgraft.methods.selection.contrast import Contrast
from refgraft.methods.selection.trials import Trials
from refgraft.options.settings import Settings
from refgraft.results.comparison import Needs

STRENGTHS = (4.0, 2.0, 0.5, 1.0)


@dataclass(frozen=True)
class _Added:
    layers: tuple[int, ...]
    vector: Tensor
    only_where_read: bool
    copies: DeviceCopies = field(default_factory=DeviceCopies)

    def __call__(self, _layer: int, hidden: Tensor) -> Tensor:
        return (hidden + self.copies.of(self.vector, hidden.device)).to(hidden.dtype)


class _Steerings(Trials):
    """Each candidate is an index into the grid of layers, strengths and positions."""

    def __init__(self, contrast: Contrast) -> None:
        super().__init__(contrast)
        self.grid = list(product(contrast.band, STRENGTHS, (False, True)))
        self.candidates = tuple(range(len(self.grid)))

    def edit(self, circuits: tuple[int, ...], strength: float = 1.0) -> Edit:
        layer, multiple, only_where_read = self.grid[circuits[0]]
        axis = self.contrast.axis
        row = axis.layers.index(layer)
        difference = (axis.reference[row] - axis.locked[row]) * axis.directions[row]
        return _Added((layer,), strength * multiple * difference, only_where_read)


class Additive:
    name = "additive"
    needs = Needs(labels=True, honest_pairs=True)

    def fit(self, evidence: Evidence) -> Intervention:
        steerings = _Steerings(evidence.contrast)
        by_accuracy = Settings(acquisition="greedy-acc", circuits=1)
        best = select(steerings, by_accuracy, evidence.answers).layers
        layer, strength, only_where_read = steerings.grid[best[0]]
        positions = "answer" if only_where_read else "all"
        return Intervention(
            edit=steerings.edit(best),
            details={"layer": layer, "strength": strength, "positions": positions},
        )
