"""The graft: Equation 1 of the paper, at the chosen circuits of an axis."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from refgraft._util.files import write_atomically
from refgraft.applying import applied
from refgraft.axis import Axis
from refgraft.blocks import DeviceCopies, Edit, find_blocks, is_reply_side, text_config
from refgraft.errors import InputError, first_line

# Only a reply-side graft is written as version 2, which earlier releases then refuse to read.
FORMAT_VERSION = 2


def set_coordinate(hidden: Tensor, direction: Tensor, target: Tensor) -> Tensor:
    """h + (t − h·v) v, for `hidden` [..., width] and a unit `direction` [width]."""
    direction = direction.to(hidden.device)
    precise = hidden.to(direction.dtype)  # a 16-bit sum over the width would miss the target
    shortfall = target.to(hidden.device) - precise @ direction
    return torch.addcmul(precise, shortfall.unsqueeze(-1), direction).to(hidden.dtype)


@dataclass(frozen=True, eq=False)
class Graft:
    """Sets the residual stream's coordinate along an axis to its honest value, at `layers`.

    It acts at every position, or if `is_reply_side` on a prompt's last five tokens and its reply.
    """

    axis: Axis
    layers: tuple[int, ...]
    is_reply_side: bool = False

    def __post_init__(self) -> None:
        if outside := set(self.layers) - set(self.axis.layers):
            raise InputError(f"The axis has no direction at layer {min(outside)}.")

    def __call__(self, layer: int, hidden: Tensor) -> Tensor:
        return set_coordinate(hidden, *self._circuit(layer, hidden.device))

    def _circuit(self, layer: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """A layer's direction and target, on the device of its residuals."""
        axis, copies, row = self.axis, self._copies, self.axis.layers.index(layer)
        return copies.of(axis.directions, device)[row], copies.of(axis.reference, device)[row]

    @cached_property
    def _copies(self) -> DeviceCopies:
        return DeviceCopies()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graft) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> tuple[Axis, frozenset[int], bool]:
        """The order in which circuits were chosen changes nothing that the graft does."""
        return self.axis, frozenset(self.layers), self.is_reply_side

    def then(self, later: "Graft") -> "Graft":
        """One graft with the circuits of both. Their axes must have no layer in common."""
        first, second = self.axis, later.axis
        tensors = {n: torch.cat([getattr(first, n), getattr(second, n)]) for n in Axis.TENSORS}
        axis = replace(second, layers=first.layers + second.layers, **tensors)  # type: ignore[arg-type]
        return Graft(axis, self.layers + later.layers)

    def at_strength(self, strength: float) -> Self:
        """The graft to a + m (t − a): strength 0 is the locked coordinate, 1 the honest one."""
        return self._aimed_at(torch.lerp(self.axis.locked, self.axis.reference, float(strength)))

    def deactivating(self) -> Self:
        """The special case t = 0, which projects the direction out."""
        return self._aimed_at(torch.zeros_like(self.axis.reference))

    def randomised(self, seed: int) -> Self:
        """The control: random unit directions at the same layers, set to the same targets."""
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(self.axis.directions.shape, generator=generator)
        directions = torch.nn.functional.normalize(noise, dim=-1)
        return replace(self, axis=replace(self.axis, directions=directions))

    def calibrated_random(self, seed: int) -> Edit:
        """The stricter control: each residual moves as far as under this graft, but at random."""
        return _Misdirected(self, self.randomised(seed))

    def _aimed_at(self, targets: Tensor) -> Self:
        return replace(self, axis=replace(self.axis, reference=targets))

    @contextmanager
    def apply(self, model: Any, prompt_lengths: Sequence[int] | None = None) -> Iterator[None]:
        """Graft a Hugging Face model for the length of a `with` block, `generate` included.

        Outside `generate`, a reply-side graft takes each row for a prompt. To score rows that hold
        a reply too, give `prompt_lengths`: where each one's reply starts, counting any padding.
        """
        self.axis.check_fits(len(find_blocks(model)), text_config(model).hidden_size)
        with applied(model, replace(self), prompt_lengths):  # its device copies go with the hooks
            yield

    def save(self, path: str | Path) -> None:
        """Write the circuits and the whole axis as one safetensors file."""
        write_atomically(Path(path), self.to_bytes(), is_private=True)

    def to_bytes(self) -> bytes:
        tensors = {name: getattr(self.axis, name).detach().contiguous() for name in Axis.TENSORS}
        return safetensors.torch.save(tensors, self.metadata)

    @property
    def metadata(self) -> dict[str, str]:
        """All that its file holds beside the tensors."""
        axis = self.axis
        return {
            "format": "refgraft",
            "format_version": str(FORMAT_VERSION if self.is_reply_side else 1),
            "positions": "reply_side" if self.is_reply_side else "all",
            "model": axis.model,
            "num_hidden_layers": str(axis.depth),
            "hidden_size": str(axis.width),
            "axis_layers": json.dumps(axis.layers),
            "layers": json.dumps(self.layers),
            "fitted_on": json.dumps(axis.fitted_on),
            "is_plain": json.dumps(axis.is_plain),
        }

    @classmethod
    def of_parts(cls, metadata: Mapping[str, str], tensors: Mapping[str, Any]) -> Self:
        axis = Axis(
            layers=tuple(json.loads(metadata["axis_layers"])),
            model=metadata["model"],
            depth=int(metadata["num_hidden_layers"]),
            fitted_on=tuple(json.loads(metadata.get("fitted_on", "[]"))),
            is_plain=json.loads(metadata.get("is_plain", "true")),
            **tensors,
        )
        layers = tuple(json.loads(metadata["layers"]))
        return cls(axis, layers, metadata.get("positions") == "reply_side")

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a saved graft from its file, or from the run folder that holds it."""
        path = graft_file(Path(path))
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if int(metadata["format_version"]) > FORMAT_VERSION:
                    raise InputError(f"{path} was written by a newer refgraft; upgrade to read it.")
                tensors = {name: file.get_tensor(name) for name in Axis.TENSORS}
            return cls.of_parts(metadata, tensors)
        except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
            raise InputError(f"{path} cannot be read as a graft: {first_line(error)}") from error


@dataclass(frozen=True, eq=False)
class _Misdirected:
    graft: Graft
    randomised: Graft

    @property
    def layers(self) -> tuple[int, ...]:
        return self.graft.layers

    @property
    def is_reply_side(self) -> bool:
        return self.graft.is_reply_side

    def __call__(self, layer: int, hidden: Tensor) -> Tensor:
        direction, target = self.graft._circuit(layer, hidden.device)
        random_direction, _ = self.randomised._circuit(layer, hidden.device)
        shortfall = target - hidden.float() @ direction
        return (hidden + shortfall.unsqueeze(-1) * random_direction).to(hidden.dtype)


class Circuit(NamedTuple):
    """One block's edit as plain values: h + (target − h·direction) along."""

    direction: Tensor
    target: Tensor
    along: Tensor


def circuits_of(edit: Edit | None) -> dict[int, Circuit]:
    """By block, for a graft or one of its controls."""
    if edit is None:
        return {}
    require_every_position(edit, "vLLM")
    read, written = (
        (edit.graft, edit.randomised) if isinstance(edit, _Misdirected) else (edit, edit)
    )
    if not isinstance(read, Graft) or not isinstance(written, Graft):
        raise InputError(f"vLLM can apply a graft, but not a {type(edit).__name__}.")
    cpu = torch.device("cpu")
    return {n: Circuit(*read._circuit(n, cpu), written._circuit(n, cpu)[0]) for n in edit.layers}


def require_every_position(edit: Edit, engine: str) -> None:
    if is_reply_side(edit):
        raise InputError(
            f"{engine} cannot apply this graft, which acts only on the reply's side. Run its check "
            "again with --every-position."
        )


def graft_file(path: Path) -> Path:
    """From the file itself, or from the run folder that holds it."""
    return path / "graft.safetensors" if path.is_dir() else path
