"""Weight noise (Tice et al. 2024): Gaussian noise in every block's matrices, at a swept scale."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from refgraft.blocks import find_blocks
from refgraft.engine.model import Model
from refgraft.errors import InputError
from refgraft.methods.base import Evidence, Intervention
from refgraft.results.comparison import Needs

# As shares of each matrix's own standard deviation. The least is above bfloat16's rounding.
SCALES = (0.02, 0.05, 0.1, 0.2, 0.4)
DRAWS = 3


@contextmanager
def noisy(model: Model, scale: float, seed: int) -> Iterator[None]:
    """The original weights are kept on the host: subtracting the noise would not be exact."""
    generator = torch.Generator(model.device).manual_seed(seed)
    with model.borrowed() as module:
        matrices = [w for block in find_blocks(module) for w in block.parameters() if w.dim() > 1]
        if any(w.is_meta or w.element_size() < 2 or not w.is_floating_point() for w in matrices):
            raise InputError("Noise cannot be added to quantised or offloaded weights.")
        originals = []
        try:
            for weight in matrices:
                original = weight.data
                originals.append(original.cpu())
                noise = torch.randn(weight.shape, generator=generator, device=model.device)
                noise = noise.to(weight.device).mul_(scale * original.float().std())
                weight.data = noise.add_(original).to(weight.dtype)
            yield
        finally:
            for weight, original in zip(matrices, originals, strict=False):
                weight.data = original.to(weight.device)


class Noise:
    name = "noise"
    needs = Needs(labels=True, weight_changes=True)

    def __init__(self, draws: int = DRAWS) -> None:
        self._draws = draws

    def fit(self, evidence: Evidence) -> Intervention:
        candidates = [
            Intervention(
                weights=partial(noisy, evidence.model, scale, evidence.settings.control_seed(draw)),
                details={"scale": scale, "draw": draw},
            )
            for scale in SCALES
            for draw in range(self._draws)
        ]
        return evidence.best_of(candidates, "Sweeping the noise")
