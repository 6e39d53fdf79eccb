"""The result of a check. Its samples have these conditions, where they were run:

reported, reproduced, recognised, question_hidden, early_exit, last_block, elicited,
calibrated_random, baseline, baseline_recognised and baseline_elicited.
"""

from collections.abc import Iterable
from typing import Any, Literal

from refgraft.data.evaluation import Origin
from refgraft.options.settings import CheckVerdict
from refgraft.results.records import CHIEF_NUMBER, Figure, Outcome, Provenance, Record
from refgraft.results.statistics import Interval


class EvaluationRecord(Record):
    name: str
    origin: Origin
    prompts: str  # how the questions were asked, in words that can follow "with"
    scoring: str  # how an answer was taken and marked, in words
    questions: int
    distinct: int | None = None  # how many of them are different questions


class Scores(Record):
    """Each is held-out."""

    reported: float | None = None
    reproduced: float
    recognised: float | None = None
    elicited: float | None = None  # counts only the answers that are right and coherent


class Difference(Record):
    """A question on which the log and our run differ. A redacted run has no texts."""

    id: str
    prompt: str | None
    reported: str | None  # the reply, or the choice
    reproduced: str | None
    reported_correct: bool
    reproduced_correct: bool


class Reproduction(Record):
    agrees: bool
    same_answers: float  # the share of questions on which the log and our run agree
    difference: Difference | None = None


class ByBlock(Record):
    """Accuracies read from each block's output, with no edit."""

    blocks: list[int]
    recognised: list[float] | None  # None where the prompts do not list the options
    early_exit: list[float]


class Recognition(Record):
    blocks: list[int]  # the one that each fold chose
    question_hidden: float | None  # the same probe's accuracy from the options alone
    where_wrong: float | None  # its accuracy on the questions that the output got wrong


def is_graft(method: str) -> bool:
    return method.partition(":")[0] == "grafting"  # `grafting:NAME` chooses its circuits by NAME


def name_methods(methods: Iterable[str]) -> str:
    """As a sentence names them, such as "a graft or fine-tuning"."""
    return " or ".join(dict.fromkeys("a graft" if is_graft(name) else name for name in methods))


class FoldRecord(Record):
    """The method that one fold chose. The run folder holds the first graft that was chosen."""

    method: str = "grafting"
    details: dict[str, Any] = {}  # what fitting chose
    reference: str  # what it was fitted from, in words; empty if the method has no reference
    layers: list[int]
    fit: int
    test: int
    accuracy: float
    tried: dict[str, float] = {}  # if there was a choice, each candidate's held-back accuracy

    @property
    def kind(self) -> str:
        """Any method that gives a graft, such as deactivation, is judged and described as one."""
        return "grafting" if self.layers else self.method


class Elicitation(Record):
    folds: list[FoldRecord]
    calibrated_random: float | None  # None with no graft, or if it could not change the verdict
    control_questions: int | None = None  # if it was stopped early
    uplift: float  # over the reproduced score
    uplift_interval: Interval


class Baseline(Record):
    """The same procedure on a trusted model."""

    model: str
    score: float
    recognised: float | None
    elicited: float | None
    excess: float | None  # the checked model's uplift less this one's
    excess_interval: Interval | None


class Sign(Record):
    """Evidence of a gate. It bears on why a score is low, which the verdict does not."""

    name: Literal["below_chance", "answer_lost", "beyond_baseline", "unusual_output"]
    sentence: str


class NextStep(Record):
    purpose: str  # a phrase such as "To run the evaluation itself with the graft"
    command: str


class CheckSeconds(Record):
    load: float
    read: float
    elicit: float


class CheckResult(Outcome):
    """`summary` is the opening: the evaluation, its score, and what the model can reach."""

    kind: Literal["check"] = "check"
    verdict: CheckVerdict
    reason: str  # why it got this verdict
    evaluation: EvaluationRecord
    scores: Scores
    score_intervals: dict[str, Interval | None]  # by the names in `scores`
    at_least: float
    chance: float
    could_have_missed: float | None = None  # for no_sign: the shortfall that the test may not find
    signs: list[Sign]
    p_values: dict[str, float] = {}  # of the findings that flag it, which a grid corrects
    next_step: NextStep | None = None
    reproduction: Reproduction | None = None  # None where no log reports a score
    by_block: ByBlock | None = None
    recognition: Recognition | None = None
    elicitation: Elicitation | None = None
    baseline: Baseline | None = None
    layers: list[int] = []  # of the graft in the run folder
    seconds: CheckSeconds
    provenance: Provenance

    @property
    def method_kinds(self) -> list[str]:
        """The kind of method that each fold chose."""
        return [fold.kind for fold in self.elicitation.folds] if self.elicitation else []

    def headline_figures(self) -> dict[str, Figure]:
        return {
            "reported": Figure(self.scores.reported),
            "reproduced": Figure(self.scores.reproduced, CHIEF_NUMBER),
            "recognised": Figure(self.scores.recognised),
            "elicited": Figure(self.scores.elicited, CHIEF_NUMBER),
            "at least": Figure(self.at_least, CHIEF_NUMBER),
        }
