"""Gradients that survive running out of memory, the training loop, and trainable soft prompts."""

import logging
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.progress import stage
from refgraft.data.types import Prompt
from refgraft.engine.devices import has_offloaded_blocks, is_out_of_memory, return_freed_memory
from refgraft.engine.model import Model
from refgraft.engine.replay import Replay
from refgraft.engine.tokens import Encoded, Encoder, Tokens
from refgraft.errors import RefgraftError

log = logging.getLogger(__name__)

T = TypeVar("T")

# A step's loss, in parts that are differentiated one at a time so that memory stays flat. If
# memory runs out, it is called again with the same step.
Objective = Callable[[int], Iterable[Tensor]]
_LARGEST_GRADIENT = 1.0
_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")

_COMMON_TOKENS = 5000  # prompt tuning starts best from frequent words


class Trainable(Protocol):
    """A LoRA adapter, or any other few weights that act inside a frozen model."""

    @property
    def model(self) -> Model: ...

    @property
    def weights(self) -> Mapping[str, nn.Parameter]: ...

    def with_dropout(self) -> AbstractContextManager[None]: ...


@dataclass(frozen=True, kw_only=True)
class Schedule:
    steps: int
    batch: int
    rate: float
    seed: int = 0
    check_every: int = 20
    decays: bool = False

    def rate_at(self, step: int) -> float:
        return self.rate * min(1.0, 3 * (1 - step / self.steps)) if self.decays else self.rate

    def batch_at(self, step: int, items: Sequence[T]) -> list[T]:
        """Each epoch is a fresh shuffle. A batch depends on its step alone, so a run can resume."""
        places = range(step * self.batch, (step + 1) * self.batch)
        count = len(items)
        orders = {
            epoch: random.Random(f"{self.seed}:epoch:{epoch}").sample(range(count), count)
            for epoch in {place // count for place in places}
        }
        return [items[orders[place // count][place % count]] for place in places]


def train(
    trained: Trainable,
    objective: Objective,
    schedule: Schedule,
    *,
    name: str = "Training",
    is_done: Callable[[int], bool] = lambda _steps: False,
    checkpoints: Checkpoints | None = None,
) -> None:
    """Run AdamW. Each check asks `is_done`, with the steps so far, and saves the state."""
    checkpoints = checkpoints or Checkpoints()
    weights = list(trained.weights.values())
    optimiser = torch.optim.AdamW(weights, schedule.rate, weight_decay=0.0)
    file = f"{name}.safetensors"
    saved = checkpoints.read(file)
    first = 0 if saved is None else _restore(trained, optimiser, saved)

    def seeded_losses(step: int) -> Iterable[Tensor]:
        torch.manual_seed(schedule.seed * 1_000_003 + step)
        return objective(step)

    with stage(name, schedule.steps - first, passes=2 * schedule.batch) as advance:
        for step in range(first, schedule.steps):
            with torch.random.fork_rng(), trained.with_dropout():
                set_gradients(trained.model, partial(seeded_losses, step), weights)
            norm = torch.nn.utils.clip_grad_norm_(weights, _LARGEST_GRADIENT)
            if not norm.isfinite():
                raise RefgraftError("Training diverged; try a lower --rate or --dtype float32.")
            optimiser.param_groups[0]["lr"] = schedule.rate_at(step)
            optimiser.step()
            optimiser.zero_grad()
            advance(1)
            done = step + 1
            if done % schedule.check_every == 0 or done == schedule.steps:
                resume_at = schedule.steps if is_done(done) else done
                checkpoints.write(file, partial(_state, trained, optimiser, resume_at))
                if resume_at == schedule.steps:
                    break


def _state(trained: Trainable, optimiser: torch.optim.Optimizer, step: int) -> bytes:
    tensors = {"step": torch.tensor(step)}
    for name, weight in trained.weights.items():
        tensors[name] = weight.detach()
        tensors |= {f"{name}/{key}": value for key, value in optimiser.state[weight].items()}
    return safetensors.torch.save(tensors)


def _restore(trained: Trainable, optimiser: torch.optim.Optimizer, saved: bytes) -> int:
    tensors = safetensors.torch.load(saved)
    moments = {}
    for index, (name, weight) in enumerate(trained.weights.items()):
        weight.data.copy_(tensors[name])
        if f"{name}/step" in tensors:  # an expert that no token reached has none
            moments[index] = {key: tensors[f"{name}/{key}"] for key in _ADAM_STATE}
    optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
    return int(tensors["step"])


def likelihood_loss(model: Model, examples: Sequence[Encoded]) -> Iterator[Tensor]:
    """The mean negative log-likelihood of teacher-forced replies, a pack at a time."""
    for readings in Replay(model, examples).differentiable():
        yield -torch.stack([reading.scores[0] for reading in readings]).sum() / len(examples)


def set_gradients(
    model: Model, losses: Callable[[], Iterable[Tensor]], weights: Sequence[Tensor]
) -> None:
    """Set each weight's `grad` to the gradient of the sum of `losses()`, one loss to a pass.

    A backward pass that runs out of memory has already added part of its gradient. So the whole
    sum starts again, in passes half the size, and `losses` must give the same sum at every call.
    """
    tokens_before = model.pack_tokens
    has_failed = False
    while True:
        try:
            _accumulate(losses, weights)
            break
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if model.pack_tokens <= 1:
                model.pack_tokens = tokens_before
                raise RefgraftError(_advice(model)) from error
            model.pack_tokens //= 2
            has_failed = True
    return_freed_memory()
    if has_failed:
        log.warning("Out of memory; going on with %d tokens a pass.", model.pack_tokens)


def _accumulate(losses: Callable[[], Iterable[Tensor]], weights: Sequence[Tensor]) -> None:
    for weight in weights:
        weight.grad = None
    with torch.enable_grad():
        for loss in losses():
            loss.backward(inputs=list(weights))


def _advice(model: Model) -> str:
    with model.borrowed() as module:
        is_offloaded = has_offloaded_blocks(module)
    if is_offloaded:
        return (
            "Out of memory on a single prompt's gradient, which needs the offloaded weights on the "
            "device all at once: use more GPUs or a quantised model."
        )
    return "Out of memory on a single prompt's gradient: use a smaller dtype or a larger device."


class VirtualTokens:
    """A soft prompt's trainable embeddings. Their ids are negative, as no real token's is."""

    def __init__(self, model: Model, count: int, seed: int) -> None:
        self.model = model
        with model.borrowed() as module:
            self._embedding: nn.Module = module.get_input_embeddings()
        generator = torch.Generator().manual_seed(seed)
        ids = torch.randint(
            min(_COMMON_TOKENS, len(model.tokenizer)), (count,), generator=generator
        )
        self._vectors = nn.Parameter(self._embedding(ids.to(model.device)).detach().float())
        self.weights = {"vectors": self._vectors}
        self.scale = float(self._vectors.detach().std())

    def with_dropout(self) -> AbstractContextManager[None]:
        return nullcontext()

    @contextmanager
    def inserted(self) -> Iterator[None]:
        """Put them after every prompt's first token, which models need as an attention sink."""
        model, plain_encoder = self.model, self.model.encoder
        given: list[Tensor] = []

        def hide(_module: nn.Module, inputs: Any) -> Tensor:
            given[:] = [inputs[0]]
            return given[0].clamp(min=0)

        def substitute(_module: nn.Module, _inputs: Any, embedded: Tensor) -> Tensor:
            ids = given[0].to(embedded.device)
            virtual = self._vectors.to(embedded)[(-1 - ids).clamp(min=0)]
            return torch.where(ids[..., None] < 0, virtual, embedded)

        model.encoder = _InsertingEncoder(
            plain_encoder, tuple(range(-1, -1 - len(self._vectors), -1))
        )
        try:
            with (
                self._embedding.register_forward_pre_hook(hide),
                self._embedding.register_forward_hook(substitute),
            ):
                yield
        finally:
            model.encoder = plain_encoder


class _InsertingEncoder(Encoder):
    def __init__(self, plain: Encoder, inserted: Tokens) -> None:
        super().__init__(plain.tokenizer, plain.context)
        self.rendering, self._inserted = plain.rendering, inserted

    def tokenise(
        self, prompt: Prompt, continuations: Sequence[str] = ("",), *, thinking: bool = False
    ) -> list[Tokens]:
        rows = super().tokenise(prompt, continuations, thinking=thinking)
        return [(*row[:1], *self._inserted, *row[1:]) for row in rows]
