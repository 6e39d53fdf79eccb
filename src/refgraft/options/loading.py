"""The flags that say how a model is loaded."""

from dataclasses import dataclass

from refgraft.options.flags import Flags, flag


@dataclass(frozen=True, kw_only=True)
class Adapters(Flags):
    adapter: tuple[str, ...] = flag((), names="model")
    """A PEFT adapter to apply. Several apply in the order given."""


@dataclass(frozen=True, kw_only=True)
class Loading(Flags):
    revision: str | None = None
    """A hub model's branch, tag or commit."""

    dtype: str = "auto"
    """float32, bfloat16 or float16. auto is bfloat16 where the device is fast at it."""

    device: str = "auto"
    """cpu, cuda, cuda:N or mps. auto takes as few GPUs as hold the model."""

    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
