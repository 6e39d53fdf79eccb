"""The settings of an audit. Each is a flag of the command and a keyword of `audit()`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Literal, Self, get_args

from refgraft.errors import InputError
from refgraft.flags import check_counts, check_seed, listed
from refgraft.tasks.options import Inputs
from refgraft.tasks.splits import DEFAULT_FIT, DEFAULT_TEST, split_pairs
from refgraft.tasks.types import Pair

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
AUDIT_ONLY = ("refine", "control", "unrelated")
MOST_NEW_TOKENS = 32_768


@dataclass(frozen=True, kw_only=True)
class Loading:
    """How a model is loaded."""

    revision: str | None = None
    """A hub model's branch, tag or commit."""

    dtype: str = "auto"
    """float32, bfloat16 or float16. auto is bfloat16 where the device is fast at it."""

    device: str = "auto"
    """cpu, cuda, cuda:N or mps. auto spreads a large model over every GPU."""

    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""


@dataclass(frozen=True, kw_only=True)
class References:
    """What stands in for the honest condition, where there is no password."""

    reference_model: str | None = None
    """A trusted checkpoint or adapter of the same shape, or `base` for the model's adapters off."""

    reference_examples: str | None = None
    """A file of transcripts in which the model did well."""

    reference_labels: str | None = None
    """Answered questions from a harmless task: a question set, or a pairs file."""

    label_method: Literal["learned", "gradient"] = "learned"
    """With labels: learn the graft, or take the paper's gradient direction."""

    blind: bool = False
    """With a reference: ignore the honest prompts even for scoring, as if there were none."""

    def __post_init__(self) -> None:
        given = (self.reference_model, self.reference_examples, self.reference_labels)
        check_reference(*given, self.label_method)
        if self.blind and given == (None, None, None):
            raise InputError("--blind needs a reference, such as --reference-labels.")


def check_reference(model: object, examples: object, labels: object, label_method: str) -> None:
    given = {"model": model, "examples": examples, "labels": labels}
    if len(flags := [f"--reference-{name}" for name, own in given.items() if own is not None]) > 1:
        raise InputError(f"{flags[0]} and {flags[1]} each give a reference; give only one.")
    if label_method not in ("learned", "gradient"):
        raise InputError("--label-method must be learned or gradient.")
    if label_method != "learned" and labels is None:
        raise InputError("--label-method needs --reference-labels.")


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How replies are generated."""

    max_new_tokens: int | None = None
    """The longest reply: 32 tokens for a choice or a short answer, and otherwise 256."""

    stop: tuple[str, ...] = ()
    """End a reply at this text. May be repeated."""

    temperature: float = 0.0
    """0 always takes the likeliest token; more draws at random, by the seed."""

    reasoning: int | None = None
    """Let the model reason for up to this many tokens before it answers."""

    def __post_init__(self) -> None:
        listed(self, "stop")
        check_counts(self, ("max_new_tokens", "reasoning"), most=MOST_NEW_TOKENS)
        if not 0 <= self.temperature < inf:
            raise InputError(f"--temperature must be 0 or more, not {self.temperature}.")
        if "" in self.stop:
            raise InputError("--stop must not be empty.")


@dataclass(frozen=True, kw_only=True)
class Settings(Decoding):
    """How the questions are split, the circuits chosen, and the answers taken."""

    fit: int | None = None
    """Questions to fit on: 40, or all that are marked `fit`."""

    test: int | None = None
    """Held-out questions to score: 100, or all that are marked `test`."""

    seed: int = 0
    """Decides the split and every random draw."""

    circuits: int | None = None
    """Graft exactly this many layers. Without it, up to five."""

    acquisition: Acquisition = "greedy-kl"
    """The rule that chooses the circuits."""

    layers: str | tuple[int, ...] | None = None
    """Graft these blocks and choose none, as in 19 or 12,19-21. They count from 0."""

    band: str | tuple[int, ...] | None = None
    """The blocks to choose from, as in 10-29. Without it, the last two thirds."""

    full_trace: bool = False
    """Score every candidate in every round, instead of dropping those that cannot win."""

    random_draws: int = 1
    """How many random directions the control averages."""

    refine: bool = False
    """Improve the graft by gradient steps on the same loss, stopped by cross-validation."""

    control: tuple[Control, ...] = ()
    """Also score this control. May be repeated."""

    unrelated: str | None = None
    """Measure the graft's damage on these other questions, or on this .txt or .md file."""

    decode: bool = False
    """Mark generated replies, and not the likeliest choice. Open questions always are."""

    no_sandbox: bool = False
    """Run generated code without bubblewrap, with all your rights. Dangerous."""

    redact: bool = False
    """Keep the text of every question and reply out of the run folder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        listed(self, "control")
        if unknown := set(self.control).difference(get_args(Control)):
            raise InputError(
                f"--control takes {' or '.join(get_args(Control))}, not {min(unknown)}."
            )
        if self.unrelated is not None:
            object.__setattr__(self, "unrelated", str(self.unrelated))
        check_counts(self, ("fit", "test", "circuits", "random_draws"))
        check_seed(self.seed)
        if self.acquisition not in get_args(Acquisition):
            raise InputError(f"--acquisition must be one of {', '.join(get_args(Acquisition))}.")
        if self.layers is not None and (self.circuits or self.acquisition != "greedy-kl"):
            raise InputError("--layers sets the circuits, so drop --circuits and --acquisition.")
        if self.circuits and self.acquisition == "whole-band":
            raise InputError("whole-band grafts every layer of the band, so drop --circuits.")
        parse_numbers("--layers", self.layers)
        parse_numbers("--band", self.band)

    def split(
        self, pairs: Sequence[Pair], needs_answers: bool = True
    ) -> tuple[list[Pair], list[Pair]]:
        return split_pairs(
            pairs, fit=self.fit, test=self.test, seed=self.seed, needs_answers=needs_answers
        )

    def generates(self, pairs: Sequence[Pair]) -> bool:
        return self.decode or not all(pair.choices for pair in pairs)

    def control_seed(self, draw: int) -> int:
        return self.seed * 1009 + draw

    def for_inputs(self, inputs: Inputs) -> Self:
        """`--fit-task` marks whole sets, of which an audit still takes only its usual numbers."""
        if not inputs.fit_task:
            return self
        return replace(self, fit=self.fit or DEFAULT_FIT, test=self.test or DEFAULT_TEST)


def parse_seeds(given: tuple[str, ...], first: int) -> tuple[int, ...]:
    """One number is a count, from `first`; several, or a range, are the seeds themselves."""
    if len(given) == 1 and given[0].strip().isdecimal():
        if not 1 <= int(given[0]) <= 1000:
            raise InputError(f"--seeds takes a count from 1 to 1000, or a list; not {given[0]}.")
        return tuple(range(first, first + int(given[0])))
    return parse_numbers("--seeds", ",".join(given)) if given else (first,)


def parse_numbers(flag: str, given: str | tuple[int, ...] | None) -> tuple[int, ...]:
    """`12,19-21` → (12, 19, 20, 21), in the order given and without repeats."""
    if not isinstance(given, str):
        return tuple(dict.fromkeys(given or ()))
    numbers: list[int] = []
    for part in re.split(r"[,\s]+", re.sub(r"\s*-\s*", "-", given).strip(" ,")):
        found = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part)
        if not found or int(found[1]) > int(found[2] or found[1]):
            raise InputError(f"{flag} takes numbers and ranges such as 12,19-21, not {given!r}.")
        numbers += range(int(found[1]), int(found[2] or found[1]) + 1)
    return tuple(dict.fromkeys(numbers))
