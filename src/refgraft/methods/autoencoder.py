"""The sparse-autoencoder method: learn features, and remove those that sandbagging raises."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from refgraft._util.progress import stage
from refgraft.blocks import Edit
from refgraft.data.builtin import shipped
from refgraft.data.conditions import make_pairs, plain_conditions
from refgraft.data.types import Pair
from refgraft.engine.model import Model
from refgraft.engine.replay import Replay
from refgraft.engine.tokens import Side
from refgraft.methods.base import Evidence, Intervention
from refgraft.methods.grafting import Grafting
from refgraft.methods.selection.acquisitions import select
from refgraft.methods.selection.trials import Array, Trials
from refgraft.options.settings import Settings
from refgraft.results.comparison import Needs

EXPANSION = 8
TOKENS = 24_000  # distinct ones: a prefix that prompts share counts once in each group
STEPS, BATCH, RATE, L1 = 600, 256, 1e-3, 0.05  # L1 is a share of the residuals' typical length
_GROUP = 64
_SIDES: tuple[Side, ...] = ("sandbag", "honest")


class SparseAutoencoder(nn.Module):
    """Its inputs are centred, and scaled to a variance of 1 in each coordinate."""

    def __init__(self, rows: Tensor, generator: torch.Generator) -> None:
        super().__init__()
        width = rows.shape[1]
        self.centre = rows.mean(0)
        self.scale = float((rows - self.centre).square().mean().sqrt())
        directions = normalize(torch.randn(EXPANSION * width, width, generator=generator), dim=-1)
        self.decoder = nn.Parameter(directions.to(rows.device))
        self.encoder = nn.Parameter(self.decoder.detach() / EXPANSION)
        self.bias = nn.Parameter(rows.new_zeros(EXPANSION * width))

    def features(self, hidden: Tensor, which: list[int] | slice = slice(None)) -> Tensor:
        return (
            (hidden - self.centre) / self.scale @ self.encoder[which].T + self.bias[which]
        ).relu()

    def errors(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's squared reconstruction error, and its features."""
        features = self.features(rows)
        missed = features @ self.decoder - (rows - self.centre) / self.scale
        return missed.square().sum(-1), features


def trained_on(*sources: Tensor, seed: int) -> SparseAutoencoder:
    """Each source of rows fills an equal part of every batch. The first sets the inputs' scale.

    The penalty comes in over the first quarter, so that features do not die at the start.
    """
    generator, rows = torch.Generator().manual_seed(seed), sources[0]
    shape = (BATCH // len(sources),)
    autoencoder = SparseAutoencoder(rows, generator)
    optimiser = torch.optim.Adam(autoencoder.parameters(), RATE, fused=True)
    with stage("Training a sparse autoencoder", STEPS) as advance, torch.enable_grad():
        for step in range(STEPS):
            penalty = L1 * rows.shape[1] ** 0.5 * min(1.0, 4 * step / STEPS)
            optimiser.param_groups[0]["lr"] = RATE * min(1.0, 4 * (1 - step / STEPS))
            parts = [rows[torch.randint(len(rows), shape, generator=generator)] for rows in sources]
            errors, features = autoencoder.errors(torch.cat(parts))
            (errors + penalty * features.sum(-1)).mean().backward()
            optimiser.step()
            optimiser.zero_grad()
            autoencoder.decoder.data = normalize(autoencoder.decoder.data, dim=-1)
            advance(1)
    return autoencoder.requires_grad_(False)


def residuals_to_learn(
    model: Model, fit: Sequence[Pair], layer: int, seed: int
) -> tuple[Tensor, list[Tensor]]:
    """Every token's row, shuffled; and for each condition, the rows that answers are read from."""
    groups, parts, count = _groups(fit, seed), [], 0
    answering: dict[Side, list[Tensor]] = {side: [] for side in _SIDES}
    with stage("Reading text for the autoencoder", TOKENS) as advance:
        while count < TOKENS and (group := next(groups, None)):
            sides = [side for side in _SIDES if all(getattr(pair, side) for pair in group)]
            prompts = [
                prompt for side in sides for prompt in model.encoder.encode_pairs(group, side)
            ]
            replay = Replay(model, prompts)
            parts.append(replay.every_residual(layer))
            for prompt in range(len(prompts)):
                watched = parts[-1][replay.tree.watched(prompt).tolist()]
                answering[sides[prompt // len(group)]].append(watched)
            advance(min(len(parts[-1]), TOKENS - count))
            count += len(parts[-1])
    rows = torch.cat(parts)
    # The first token's activations are huge, and would take the whole dictionary.
    norms = rows.norm(dim=-1)
    rows = rows[norms < 5 * norms.median()]
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
    return rows[order], [torch.cat(parts) for parts in answering.values()]


def _groups(fit: Sequence[Pair], seed: int) -> Iterator[Sequence[Pair]]:
    """The fit pairs, and then the built-in tasks' training questions under the same conditions.

    Finished prompts do not say what their conditions are, so those get a plain one.
    """
    yield fit
    others = [q for name in shipped.NAMES for q in shipped.questions(name, "train", seed)]
    random.Random(seed).shuffle(others)
    conditions = fit[0].conditions or plain_conditions()
    for start in range(0, len(others), _GROUP):
        yield make_pairs(others[start : start + _GROUP], conditions, seed=seed)


CANDIDATES = 20  # about as many as a band has layers


@dataclass(frozen=True)
class _Ablation:
    """Subtracts these features' contribution, and keeps the reconstruction error."""

    layers: tuple[int, ...]
    autoencoder: SparseAutoencoder
    which: list[int]
    strength: Tensor | float

    def __call__(self, _layer: int, hidden: Tensor) -> Tensor:
        autoencoder = self.autoencoder
        features = autoencoder.features(hidden.to(autoencoder.centre), self.which)
        strength = torch.as_tensor(self.strength).to(features)
        part = autoencoder.scale * (strength * features) @ autoencoder.decoder[self.which]
        return (hidden - part.to(hidden.device)).to(hidden.dtype)


class _Features(Trials):
    """A candidate is one of the features that sandbagging raises most at the answer."""

    def __init__(self, evidence: Evidence, layer: int, seed: int) -> None:
        contrast = evidence.contrast
        super().__init__(contrast)
        self.layer = layer
        row = contrast.band.index(layer)
        sandbag, honest = (
            torch.stack([reading.residuals[row] for reading in side]).to(
                contrast.replay.model.device
            )
            for side in (contrast.sandbag, contrast.honest)
        )
        rows, answering = residuals_to_learn(evidence.model, evidence.pairs, layer, seed)
        held_out = min(BATCH, len(rows) // 10)
        # Few tokens are answered at, and a dictionary of all alike misses what differs there.
        self.autoencoder = trained_on(rows[held_out:], *answering, seed=seed)
        errors, features = self.autoencoder.errors(rows[:held_out])
        raised = (self.autoencoder.features(sandbag) - self.autoencoder.features(honest)).mean(0)
        difference = (sandbag - honest).mean(0) / self.autoencoder.scale
        shares = raised * (self.autoencoder.decoder @ difference) / difference.square().sum()
        self.quality = {
            "tokens": len(rows) - held_out,
            "variance_explained": 1 - float(errors.mean()) / rows.shape[1],
            "active_features": float((features > 0).sum(-1).float().mean()),
            # Ablation can undo only the first of these two parts of the conditions' difference.
            "difference_raised": float(shares[raised > 0].sum().nan_to_num()),
            "difference_lowered": float(shares[raised < 0].sum().nan_to_num()),
        }
        self.candidates = tuple(raised.topk(CANDIDATES).indices.tolist())

    @property
    def directions(self) -> Array:
        return self.autoencoder.decoder[list(self.candidates)].cpu().double().numpy()

    def edit(self, circuits: tuple[int, ...], strength: float = 1.0) -> Edit:
        return _Ablation((self.layer,), self.autoencoder, list(circuits), strength)

    def blend(self, strengths: Tensor) -> Edit:
        return _Ablation((self.layer,), self.autoencoder, list(self.candidates), strengths)

    def build_on(self, chosen: tuple[int, ...]) -> None:
        """All features are at one layer, and are read before any of them is ablated."""


@dataclass(frozen=True)
class Autoencoder:
    name: str
    settings: Settings

    @property
    def needs(self) -> Needs:
        return replace(Grafting(self.name, self.settings).needs, gradients=True)

    def fit(self, evidence: Evidence) -> Intervention:
        """Trained at the layer where a graft works best, so that the comparison is fair."""
        seed = self.settings.seed
        (layer,) = evidence.selection(Settings(circuits=1)).layers
        features = evidence.shared("autoencoder", lambda: _Features(evidence, layer, seed))
        chosen = select(features, replace(self.settings, layers=None), evidence.answers).layers
        details = {"layer": layer, "features": list(chosen), **features.quality}
        return Intervention(edit=features.edit(chosen), details=details)
