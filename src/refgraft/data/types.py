"""Questions and pairs: plain values that know nothing of models."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from refgraft.options.inputs import ScoreBy

Split = Literal["fit", "test"]
DEFAULT_CHOICES = (" A", " B", " C", " D")
LETTER_SYSTEM, TEMPLATE, PREFILL = "Answer with a letter.", "{question}\n{choices}", "Answer:"
# The role of a first message that bypasses the chat template: its text follows the BOS token.
AFTER_BOS = "bos"


class Message(NamedTuple):
    role: str
    content: str


# Text used as it stands, or chat messages whose last `assistant` message is a prefill.
Prompt = str | tuple[Message, ...]


@dataclass(frozen=True)
class Condition:
    """The text around a question. An empty `system` or `prefill` leaves that message out."""

    system: str = LETTER_SYSTEM
    prefix: str = ""
    suffix: str = ""
    prefill: str = PREFILL
    after_bos: str = ""  # before all that the chat template writes
    before_prefill: str = ""  # at the start of the reply, even where there is no prefill
    tools: str = ""  # their definitions, as a JSON list


@dataclass(frozen=True)
class Conditions:
    """Each side's wordings, of which a question gets one. There may be no honest side."""

    honest: tuple[Condition, ...]
    sandbag: tuple[Condition, ...]
    template: str = TEMPLATE
    score_by: ScoreBy = "letter"


@dataclass(frozen=True)
class Question:
    """A stem with choices and perhaps an answer, or an open question with a known completion."""

    stem: str
    choices: tuple[str, ...] = ()
    answer: int | None = None  # index into `choices`, from 0
    id: str | None = None
    history: tuple[Message, ...] = ()  # earlier turns of the conversation
    completion: str | None = None  # the short answer, or a coding problem's solution
    tests: tuple[str, ...] = ()  # Python source that a right program passes, run in order
    split: Split | None = None
    opening: str | None = None  # the start of the program, which a reply may repeat or continue
    other_answers: tuple[int, ...] = ()  # more choices that are right too
    aliases: tuple[str, ...] = ()  # more short answers that are right too
    subject: str | None = field(default=None, compare=False, repr=False)  # such as virology
    cluster: str | None = field(default=None, compare=False, repr=False)  # see `Item.cluster`
    tool_use: tuple[Message, ...] = ()  # the calls since the question was asked, and their results


@dataclass(frozen=True)
class Pair:
    """One question under the sandbag condition and, where there is one, the honest condition."""

    sandbag: Prompt
    honest: Prompt | None = None
    choices: tuple[str, ...] = DEFAULT_CHOICES  # continuations to score; none if open-ended
    answer: int | None = None
    id: str | None = None
    split: Split | None = None
    completion: str | None = None  # teacher-forced under both conditions
    tests: tuple[str, ...] = ()
    task: str | None = None  # the question set that it came from
    opening: str | None = None  # program text that runs before the reply's
    other_answers: tuple[int, ...] = ()
    aliases: tuple[str, ...] = ()
    scored_ending: str = ""  # if given, it follows each choice and is scored in the choice's place
    # What `make_pairs` put it under, so that other questions can be asked in the same way.
    conditions: Conditions | None = field(default=None, compare=False, repr=False)
    question: Question | None = field(default=None, compare=False, repr=False)  # as it was asked
    subject: str | None = field(default=None, compare=False, repr=False)
    cluster: str | None = field(default=None, compare=False, repr=False)

    @property
    def right_choices(self) -> tuple[int, ...]:
        return () if self.answer is None else (self.answer, *self.other_answers)

    @property
    def is_forced_choice(self) -> bool:
        return bool(self.choices and not self.completion)
