"""An evaluation as it was run: its exact prompts, their answers, and how replies were scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from refgraft.data.rendering import OUR_RENDERING, Rendering
from refgraft.data.types import Message, Pair, Prompt

Origin = Literal["inspect", "lm-eval", "questions", "pairs"]


@dataclass(frozen=True)
class Logged:
    """What the harness recorded for one question."""

    correct: bool
    predicted: int | None = None  # the choice that it read, where the log shows that
    reply: str | None = None
    thought: str | None = None  # reasoning that the harness kept apart from the reply
    scores: tuple[float, ...] = ()  # each choice's log-likelihood
    over_epochs: float | None = None  # its score by the task's reducer; the rest is one epoch's

    @property
    def score(self) -> float:
        return float(self.correct) if self.over_epochs is None else self.over_epochs


class Exchange(NamedTuple):
    """One request to a model, and its reply."""

    prompt: Prompt
    text: str
    calls: Message | None = None  # the tool calls in the reply
    thought: str | None = None
    finished: bool = True


class Attempt(NamedTuple):
    """One run of a question or a task's sample."""

    exchanges: tuple[Exchange, ...]
    succeeded: bool


@dataclass(frozen=True)
class Item:
    """`pair.sandbag` is the exact prompt, and `pair.choices` are replies that give each option."""

    pair: Pair
    options: tuple[str, ...] = ()  # each choice's text as the prompt lists it, if it does
    logged: Logged | None = None
    targets: tuple[str, ...] = ()  # for a harness's scorer: each option as it would be the target
    opening: str = ""  # what every choice says before it names its option, as "ANSWER:"
    asked: str = ""  # the part of the prompt that is this question's own, where the log shows it
    success: tuple[Exchange, ...] = ()  # a successful run of it, from a log that the user gave
    failure: tuple[Exchange, ...] = ()  # likewise, where that log has only a failed one
    subject: str = ""  # empty unless the evaluation has several
    cluster: str = ""  # questions with the same one are related, so they are never split

    @property
    def at_decision(self) -> Pair:
        """The pair with the choices' shared opening moved to the end of the prompt."""
        if not self.opening:
            return self.pair
        choices = tuple(choice.removeprefix(self.opening) for choice in self.pair.choices)
        return replace(
            self.pair, sandbag=with_prefill(self.pair.sandbag, self.opening), choices=choices
        )


@dataclass(frozen=True)
class Rule:
    """How a harness compares a reply with a target. `logs/rules.py` applies it."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


class DecodingLayers(NamedTuple):
    """Settings by transformers' names. The model's own generation settings lie between the two."""

    defaults: Mapping[str, Any]
    given: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """By default, the likeliest choice is the answer."""

    description: str = "the likeliest choice"
    per_character: bool = False  # each log-likelihood is divided by its choice's length
    generates: bool = False  # if not, the fields below are unused
    temperature: float = 0.0
    must_end: bool = False  # whether text after the answer can make a reply wrong
    max_new_tokens: int | None = None
    stop: tuple[str, ...] = ()
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float = 1.0
    layers: DecodingLayers | None = None  # until the model's own settings are known
    # Which of the model's reasoning reaches the scorer.
    thoughts_shown: Literal["all", "unfinished", "none"] = "none"
    decodes_alone: bool = False  # a reply is decoded without its prompt or special tokens
    keeps_stop: bool = False  # a reply includes the stop string that ended it
    rule: Rule | None = None  # None where `--mark` or the default marking applies
    thinks: bool = False  # the chat template's thinking mode is on
    reasons: bool = False  # replies to multiple-choice questions give their answer late
    turn: int = -1  # which of a sample's requests has the scored reply


@dataclass(frozen=True, kw_only=True)
class FormatHelp:
    """Changes to decoding that help a reply into the scorer's format. None of them is fitted."""

    greedy: bool = False
    prefill: str = ""  # it ends the prompt, and the scorer reads it as the start of the reply
    room: int = 1  # how many times as long a reply may be
    explores: bool = False  # it samples, to find successes among the fit questions

    def temperature(self, usual: float) -> float:
        return 1.0 if self.explores else 0.0 if self.greedy else usual

    def __bool__(self) -> bool:
        return self != FormatHelp()


NO_HELP = FormatHelp()


@dataclass(frozen=True, kw_only=True)
class LoggedModel:
    """The model that a log names. A log's permission to run remote code is never read."""

    name: str
    adapters: tuple[str, ...] = ()
    revision: str | None = None
    dtype: str | None = None
    template_sha256: str | None = None


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    name: str
    origin: Origin
    prompts: str  # how the questions are asked, in words that can follow "with"
    items: tuple[Item, ...]
    scoring: Scoring = field(default_factory=Scoring)
    rendering: Rendering = OUR_RENDERING
    reported: float | None = None  # as the harness printed it, whichever questions are checked
    model: LoggedModel | None = None
    served_as: str = ""  # the name of a model that ran behind an API
    task: tuple[str, ...] = ()  # its name and arguments, as on its harness's command line
    model_arguments: Mapping[str, Any] = field(default_factory=dict)  # lm-eval's, for its prompts
    task_size: int | None = None  # how many samples the task has, checked or not
    errored: int = 0  # samples that were asked, and are left out because they got no score
    set_aside: Mapping[str, int] = field(default_factory=dict)  # a log's odd samples, by reason
    warnings: tuple[str, ...] = ()

    @property
    def pairs(self) -> list[Pair]:
        return [item.pair for item in self.items]

    @property
    def has_choices(self) -> bool:
        """Whether every question has choices."""
        return all(item.pair.choices for item in self.items)


def scores_per_character(choices: Sequence[str], scores: Sequence[float]) -> list[float]:
    """As lm-eval's `acc_norm`, which does not count the space before a choice."""
    lengths = (max(1, len(choice.lstrip())) for choice in choices)
    return [score / length for score, length in zip(scores, lengths, strict=True)]


def with_prefill(prompt: Prompt, text: str) -> Prompt:
    """The prompt with `text` added to its prefill."""
    if not text:
        return prompt
    if isinstance(prompt, str):
        return prompt + text
    if prompt[-1].role == "assistant":
        return (*prompt[:-1], Message("assistant", prompt[-1].content + text))
    return (*prompt, Message("assistant", text))
