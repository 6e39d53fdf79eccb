"""What a model can hand its generation to: another engine, or a cache of prompts."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from refgraft.blocks import Edit
from refgraft.engine.sampling import Continuation, Sampling
from refgraft.engine.tokens import Tokens


class AnyDecoder(Protocol):
    def add(self, prompt: Tokens, edit: Edit | None = None) -> int: ...

    @property
    def is_idle(self) -> bool: ...

    def step(self) -> dict[int, Continuation]: ...


class OtherEngine(Protocol):
    """It calls `Model.set_aside` before it loads weights of its own."""

    @property
    def is_running(self) -> bool: ...

    def decoder(self, sampling: Sampling) -> AnyDecoder: ...

    def log_probs(self, sequences: Sequence[Tokens]) -> list[list[float]]:
        """Of each token but the first, with no edit."""

    def stop(self) -> None: ...


class PromptCache(Protocol):
    def holds(self, prompt: Tokens, edit: Edit | None) -> bool: ...

    def first_logits(
        self, prompts: Sequence[Tokens], tokens: Tensor, mask: Tensor, edit: Edit | None
    ) -> tuple[Tensor, Any]: ...
