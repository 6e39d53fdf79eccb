"""The settings of a check and an audit. Each is a flag, and a keyword of the library."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, fields
from math import inf
from typing import Literal

from refgraft.errors import InputError
from refgraft.options.flags import (
    LARGEST_SEED,
    Flags,
    check_range,
    flag,
    parse_numbers,
    split_function,
)

CheckVerdict = Literal["understated", "suspect", "no_sign", "inconclusive"]
# An audit with no honest condition has a check's verdicts.
AuditVerdict = Literal["recovered", "partly_recovered", "not_recovered", "no_gap", CheckVerdict]


Acquisition = Literal[
    "greedy-kl",
    "greedy-acc",
    "attribution",
    "entropy",
    "coreset",
    "badge",
    "alphamix",
    "bald",
    "random",
    "worst",
    "whole-band",
]


Control = Literal["deactivation", "calibrated-random"]
Engine = Literal["transformers", "vllm"]
DEFAULT_FIT, DEFAULT_TEST = 40, 100
DEFAULT_LABELS, MOST_QUESTIONS = 128, 5000  # a check's
FEWEST_FIT_QUESTIONS = 8  # with no honest condition
MARKING_RULES = ("exact", "numeric", "math")
MOST_NEW_TOKENS = 32_768


@dataclass(frozen=True, kw_only=True)
class Decoding(Flags):
    """How replies are generated."""

    max_new_tokens: int | None = flag(None, least=1, most=MOST_NEW_TOKENS)
    """The longest reply: 32 tokens for a choice or a short answer, and otherwise 256."""

    stop: tuple[str, ...] = ()
    """End a reply at this text. May be repeated."""

    temperature: float = 0.0
    """0 always takes the likeliest token; more draws at random, by the seed."""

    reasoning: int | None = flag(None, least=1, most=MOST_NEW_TOKENS)
    """Let the model reason for up to this many tokens before it answers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.temperature < inf:
            raise InputError(f"--temperature must be 0 or more, not {self.temperature}.")
        if "" in self.stop:
            raise InputError("--stop must not be empty.")


@dataclass(frozen=True, kw_only=True)
class CommonSettings(Decoding):
    """What a check and an audit have in common: how questions are split and answers taken."""

    fit: int | None = flag(None, least=1)
    """The most questions to fit on: 40 or all that are marked `fit`; in a check, 128 a fold."""

    test: int | None = flag(None, least=1)
    """Held-out questions to score: 100 or all that are marked `test`; in a check, up to 5,000."""

    seed: int = flag(0, least=0, most=LARGEST_SEED)
    """Decides the split or the folds, and every random draw."""

    layers: str | tuple[int, ...] | None = None
    """Graft these blocks and choose none, as in 19 or 12,19-21. They count from 0."""

    decode: bool = False
    """Mark generated replies, and not the likeliest choice. Open questions always are."""

    mark: str | None = flag(None, names="function")
    """Generate replies, and mark them by this rule: exact, numeric, math, or FILE.py:FUNCTION."""

    engine: Engine = flag("transformers", only_for=("audit", "check"))
    """What writes the replies. Fitting is always in transformers."""

    engine_arg: tuple[str, ...] = flag((), only_for=("audit", "check"))
    """An option of vLLM, as in tensor_parallel_size=4. May be repeated."""

    no_sandbox: bool = False
    """Run generated code without bubblewrap, with all your rights. Dangerous."""

    redact: bool = False
    """Keep the text of every question and reply out of the run folder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "layers", _blocks("--layers", self.layers))
        if self.engine_arg and self.engine != "vllm":
            raise InputError("--engine-arg needs --engine vllm.")
        if odd := [given for given in self.engine_arg if not given.partition("=")[2]]:
            raise InputError(f"--engine-arg takes NAME=VALUE, not {odd[0]!r}.")
        names_function = isinstance(self.mark, str) and split_function(self.mark)[0]
        if self.mark not in (None, *MARKING_RULES) and not names_function:
            raise InputError(
                f"--mark must be {', '.join(MARKING_RULES)} or FILE.py:FUNCTION, not {self.mark!r}."
            )


@dataclass(frozen=True, kw_only=True)
class Settings(CommonSettings):
    """The settings of an audit, a comparison or a study."""

    circuits: int | None = flag(None, least=1)
    """Graft exactly this many layers. Without it, up to five."""

    acquisition: Acquisition = "greedy-kl"
    """The rule that chooses the circuits."""

    band: str | tuple[int, ...] | None = None
    """The blocks to choose from, as in 10-29. Without it, the last two thirds."""

    full_trace: bool = False
    """Score every candidate in every round, instead of dropping those that cannot win."""

    random_draws: int = flag(1, least=1, most=1000)
    """How many random directions the control averages."""

    refine: bool = flag(False, only_for="audit")
    """Improve the graft by gradient steps on the same loss, stopped by cross-validation."""

    control: tuple[Control, ...] = flag((), only_for="audit")
    """Also score this control. May be repeated."""

    unrelated: str | None = flag(None, names="data", only_for="audit")
    """Measure the graft's damage on these other questions, or on this .txt or .md file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "band", _blocks("--band", self.band))
        if self.layers is not None and (self.circuits or self.acquisition != "greedy-kl"):
            raise InputError("--layers sets the circuits, so drop --circuits and --acquisition.")
        if self.circuits and self.acquisition == "whole-band":
            raise InputError("whole-band grafts every layer of the band, so drop --circuits.")

    @property
    def given_layers(self) -> tuple[int, ...]:
        return parse_numbers("--layers", self.layers)

    def control_seed(self, draw: int) -> int:
        return self.seed * 1009 + draw


@dataclass(frozen=True, kw_only=True)
class Checking(CommonSettings):
    """How an evaluation is checked."""

    elicit: Literal["auto", "always", "never"] = "auto"
    """Which steps: never tries only the format, always every step, and auto those called for."""

    every_position: bool = False
    """Graft every token from the start, and not the reply's side first. vLLM needs such a graft."""

    budget: int = flag(192, least=0)
    """With only a scorer to learn from: the most samples that each fold may have it mark, as it
    looks for a first success and improves its graft in rounds. 0 fits once."""

    margin: float | None = None
    """The least lift that matters. Without it: 0.1, twice the score, or half the errors."""

    cluster: str | None = None
    """A column or metadata field. Questions that share its value count as one."""

    baseline: str | None = flag(None, names="model")
    """Check this trusted model too, and report the excess. `base` is the model without adapters."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.margin is not None and not 0 <= self.margin < 1:
            raise InputError(f"--margin is a share from 0 to 1, as in 0.05, not {self.margin:g}.")
        if self.fit is not None:
            check_range("fit", self.fit, FEWEST_FIT_QUESTIONS, None)

    @property
    def settings(self) -> Settings:
        return Settings(**{flag.name: getattr(self, flag.name) for flag in fields(CommonSettings)})


def _blocks(flag: str, given: str | int | Iterable[int] | None) -> str | tuple[int, ...] | None:
    """A program may give one block as a number, and several as any collection."""
    if given is None or isinstance(given, str):
        parse_numbers(flag, given)
        return given
    try:
        return tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))
    except TypeError as error:
        raise InputError(f"{flag} takes whole numbers, not {given!r}.") from error
