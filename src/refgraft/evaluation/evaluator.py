"""The one way to get a model's marked answers, under any intervention."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from math import nan
from typing import Any, ClassVar, NamedTuple, Self

from refgraft._util.checkpoints import Checkpoints
from refgraft.blocks import Edit
from refgraft.data.evaluation import Attempt, FormatHelp
from refgraft.data.listings import Swap
from refgraft.data.types import Pair
from refgraft.engine.model import Model
from refgraft.engine.prompt_cache import PromptCache
from refgraft.engine.tokens import Side
from refgraft.errors import InputError
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.graft import Graft
from refgraft.results.samples import Answer

Answers = dict[str, list[Answer]]  # by the name of a condition
ASKING = "Asking the questions"
# The fields of a pair that give its answer away, and their values when hidden.
_ANSWER_FIELDS: dict[str, Any] = {
    "answer": None,
    "other_answers": (),
    "completion": None,
    "aliases": (),
    "tests": (),
    "question": None,
}


@dataclass(frozen=True, kw_only=True)
class Intervention:
    """Any of four ways to change what a model answers. With none, it changes nothing."""

    edit: Edit | None = None  # of the residual stream
    rewrite: Callable[[Pair], Pair] | None = None  # of both prompts; it is not shown the answer
    weights: Callable[[], AbstractContextManager[Any]] | None = None  # a change that undoes itself
    readout: Callable[[list[float]], list[float]] | None = None  # of the choices' scores
    details: Mapping[str, Any] = field(default_factory=dict)  # what fitting chose, as JSON values
    adapter: Mapping[str, bytes] = field(default_factory=dict)  # the files of `weights`, if a LoRA

    @property
    def keeps_prompts_and_weights(self) -> bool:
        """If so, it can share a pass with the unchanged model."""
        return self.rewrite is None and self.weights is None

    @property
    def graft(self) -> Graft | None:
        """Its edit, if that is a graft and nothing else is changed."""
        is_only_edit = self.keeps_prompts_and_weights and self.readout is None
        return self.edit if is_only_edit and isinstance(self.edit, Graft) else None

    def changed_weights(self) -> AbstractContextManager[Any]:
        return self.weights() if self.weights else nullcontext()

    def rewritten(self, pair: Pair) -> Pair:
        if self.rewrite is None:
            return pair
        answer = {name: getattr(pair, name) for name in _ANSWER_FIELDS}
        return replace(self.rewrite(replace(pair, **_ANSWER_FIELDS)), **answer)

    def read_out(self, answer: Answer, pair: Pair) -> Answer:
        if self.readout is None:
            return answer
        if answer.reply:
            raise InputError("A readout needs the choices' scores, which generated replies lack.")
        scores = [nan if score is None else score for score in answer.scores]
        return Answer.choosing_best(self.readout(scores), pair.right_choices)


UNCHANGED = Intervention()


class Variant(NamedTuple):
    """One way to ask the rows: which side of each pair, and under which intervention.

    Cross-fitting gives each row the intervention of its own fold.
    """

    side: Side = "sandbag"
    intervention: Intervention | Mapping[int, Intervention] = UNCHANGED

    def of_row(self, row: int) -> Intervention:
        given = self.intervention
        return given if isinstance(given, Intervention) else given[row]


def edited(edit: Edit | None, side: Side = "sandbag") -> Variant:
    return Variant(side, Intervention(edit=edit))


class Transcript(NamedTuple):
    """A row's marked answer, and every call of the model that led to it."""

    answer: Answer
    attempt: Attempt


@dataclass
class Evaluator(ABC):
    """Asks one model its rows, which are indices into `pairs`.

    No answer or residual is kept from one call for the next, so weights may change between calls.
    The exception is a `cache`, whose giver promises that only an `Intervention` changes them.
    """

    is_harness: ClassVar[bool] = False  # if so, even a forced choice is marked by the task

    model: Model
    pairs: Sequence[Pair]
    generator: ReplyGenerator | None = None  # without one, the likeliest choice is the answer
    swaps: Mapping[int, Swap] = field(default_factory=dict, kw_only=True)  # by row
    cache: PromptCache | None = field(default=None, kw_only=True)

    def swapping(self, swaps: Mapping[int, Swap]) -> Self:
        """The evaluator that asks these rows with other rows' questions, where it can."""
        return replace(self, swaps=swaps)

    def helped(self, format_help: FormatHelp) -> Self:
        """The evaluator that decodes with this help, under every intervention."""
        if self.generator is None:
            return self
        return replace(self, generator=replace(self.generator, format_help=format_help))

    def exploring(self) -> Self:
        """The evaluator that samples its replies, whatever the evaluation does."""
        if self.generator is None:
            return self
        return self.helped(replace(self.generator.format_help, explores=True))

    def of_a_blocked_model(self) -> Self:
        """The evaluator that does not have the model judge whether its replies are garbled."""
        if self.generator is None:
            return self
        return replace(self, generator=replace(self.generator, judges_garbling=False))

    def only(self, rows: Sequence[int]) -> Self:
        """The evaluator of these rows alone, numbered from 0."""
        return replace(self, pairs=[self.pairs[row] for row in rows])

    def answers(self, rows: Sequence[int], intervention: Intervention = UNCHANGED) -> list[Answer]:
        return self.answers_under({"trial": Variant("sandbag", intervention)}, rows)["trial"]

    def from_donors(self, answers: Mapping[int, Answer]) -> dict[int, Answer]:
        """The swapped rows that need no pass, given every row's answer to its own question."""
        return {}

    @abstractmethod
    def answers_under(
        self,
        variants: Mapping[str, Variant],
        rows: Sequence[int] | None = None,
        *,
        description: str = ASKING,
        checkpoints: Checkpoints | None = None,
    ) -> Answers:
        """The answers to these rows, or to all, under each variant. Variants share what they can.

        Only a call with `checkpoints` may take answers that a killed run saved.
        """

    @abstractmethod
    def transcripts(self, rows: Sequence[int], checkpoints: Checkpoints) -> list[Transcript]:
        """The evaluation as it runs with no intervention."""

    @abstractmethod
    def attempts(self, rows: Sequence[int], edit: Edit | None, description: str) -> list[Attempt]:
        """The rows' runs under an edit, to learn from. An incoherent one has not succeeded."""
