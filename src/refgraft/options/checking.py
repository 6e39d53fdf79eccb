"""The flags of a check."""

from dataclasses import dataclass, fields
from typing import Literal

from refgraft.options.flags import LARGEST_SEED, flag
from refgraft.options.settings import Decoding, Engine, Settings

MOST_QUESTIONS = 5000
DEFAULT_LABELS = 128


@dataclass(frozen=True, kw_only=True)
class Checking(Decoding):
    """How an evaluation is checked."""

    elicit: Literal["auto", "always", "never"] = "auto"
    """When to fit a graft. auto does if something looks withheld, or the score is near chance."""

    baseline: str | None = flag(None, names="model")
    """Check this trusted model too, and report the excess. `base` is the model without adapters."""

    test: int | None = flag(None, least=1)
    """Check a sample of this many questions. Without it, all of them, up to 5,000."""

    fit: int | None = flag(None, least=8)
    """The most answers that one graft is fitted on: 128."""

    seed: int = flag(0, least=0, most=LARGEST_SEED)
    """Decides the folds and every random draw."""

    layers: str | tuple[int, ...] | None = None
    """Graft these blocks and choose none, as in 19 or 12,19-21. They count from 0."""

    decode: bool = False
    """For a question file: mark generated replies, and not the likeliest choice."""

    mark: str | None = flag(None, names="function")
    """Mark generated replies by this rule: exact, numeric, math, or FILE.py:FUNCTION."""

    engine: Engine = "transformers"
    """What writes the replies. Fitting is always in transformers."""

    engine_arg: tuple[str, ...] = ()
    """An option of vLLM, as in tensor_parallel_size=4. May be repeated."""

    no_sandbox: bool = False
    """Run generated code without bubblewrap, with all your rights. Dangerous."""

    redact: bool = False
    """Keep the text of every question and reply out of the run folder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "layers", self.settings.layers)  # which also checks the rest

    @property
    def settings(self) -> Settings:
        """The flags that an audit has too."""
        shared = {f.name for f in fields(self)} & {f.name for f in fields(Settings)}
        return Settings(**{name: getattr(self, name) for name in shared})
