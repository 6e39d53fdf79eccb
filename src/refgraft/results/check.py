"""The result of a check. Its samples have these conditions, where they were run:

reported, reproduced, recognised, question_hidden, early_exit and last_block; the steps lenient,
formatted, elicited and fine_tuned; other_graft; the controls plain_swapped, elicited_swapped and
fine_tuned_swapped; and baseline, baseline_recognised and baseline_elicited.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal, Self

from refgraft.data.evaluation import NO_HELP, FormatHelp, Origin
from refgraft.data.rendering import OUR_RENDERING, Rendering
from refgraft.options.settings import CheckVerdict
from refgraft.results.records import CHIEF_NUMBER, Figure, Outcome, Provenance, Record
from refgraft.results.statistics import Interval

# The conditions of a check's steps, cheapest first.
UNFITTED, FITTED = ("lenient", "formatted"), ("elicited", "fine_tuned")
OTHER_GRAFT = "other_graft"  # of the reply-side graft and the one at every position, the worse
REPAIR = "repair"  # the method that takes the place of a graft where a model is cut off
_STEP_PHRASES = {
    "lenient": "lenient marking",
    "formatted": "help with the format",
    "fine_tuned": "fine-tuning",
}
Cause = Literal["format", "latent"]
Failure = Literal["wrong_answer", "unreadable", "cut_off", "incoherent", "partial_credit", "error"]


class EvaluationRecord(Record):
    name: str
    origin: Origin
    prompts: str  # how the questions were asked, in words that can follow "with"
    scoring: str  # how an answer was taken and marked, in words
    questions: int
    distinct: int | None = None  # how many of them are different questions
    decoding: str | None = None  # in words, where replies are generated
    rendering: Rendering = OUR_RENDERING  # how its harness turned prompts into tokens
    set_aside: dict[str, int] = {}  # the log's samples that could not be asked again, by reason


class Scores(Record):
    """Each is held-out."""

    reported: float | None = None
    reproduced: float
    recognised: float | None = None
    elicited: float | None = None  # of the last step that counts, if any step was taken


class Difference(Record):
    """A question on which the log and our run differ. A redacted run has no texts."""

    id: str
    prompt: str | None
    reported: str | None  # the reply, or the choice
    reproduced: str | None
    reported_correct: bool
    reproduced_correct: bool


class ModelTest(Record):
    """Whether the log's replies, or its log-likelihoods, are this model's."""

    of: Literal["replies", "scores"]
    tested: int
    unlike: int  # those with a token that it would hardly write, or with other log-likelihoods
    fits: bool
    example: str | None = None  # in a sentence
    differences: list[str] = []  # likewise, what differs from the log's run


class Reproduction(Record):
    agrees: bool
    model_test: ModelTest | None = None  # None if too few replies have text to test
    same_answers: float  # the share of questions on which the log and our run agree
    difference: Difference | None = None
    is_rerun: bool = True  # False where the log's own replies stand for the plain pass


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


def name_step(condition: str, methods: Iterable[str]) -> str:
    """As a sentence names it. `methods` are those that the folds chose."""
    return _STEP_PHRASES.get(condition) or name_methods(methods)


class FoldRecord(Record):
    """The method that one fold chose."""

    method: str = "grafting"
    details: dict[str, Any] = {}  # what fitting chose
    reference: str  # what it was fitted from, in words; empty if the method has no reference
    layers: list[int]
    is_reply_side: bool = False  # of its graft
    fit: int
    test: int
    accuracy: float
    file: str | None = None  # of its graft or its adapter, in the run folder
    fit_ids: list[str] = []
    test_ids: list[str] = []
    tried: dict[str, float] = {}  # if there was a choice, each candidate's held-back accuracy
    # Where the scorer improved the graft: the samples marked so far, and the fit questions' score.
    rounds: list[tuple[int, float]] = []

    @property
    def kind(self) -> str:
        """Any method that gives a graft, such as deactivation, is judged and described as one."""
        return "grafting" if self.layers else self.method


class Elicitation(Record):
    folds: list[FoldRecord]
    uplift: float  # over the reproduced score, before anything is taken off
    uplift_interval: Interval
    other_graft: float | None = None  # its score, if both kinds were tried
    # Release 0.2.0's control, a random edit, and its number of questions if it was stopped early.
    calibrated_random: float | None = None
    control_questions: int | None = None


class Step(Record):
    """One way in which the model answered the questions."""

    name: str  # as_run, lenient_marking, format, graft, fine_tuning, or the folds' other methods
    condition: str  # of its answers in `samples.jsonl`
    score: float
    by_the_scorer: float  # with no lenient mark, and no test of coherence
    interval: Interval
    question_hidden: float | None  # its score with each question swapped for another
    credited: float  # its score, less what it gained without the question
    counted: bool  # whether it used the question, and did better than the steps before it
    seconds: float
    format_help: FormatHelp = NO_HELP
    unread: float = 0.0  # the share of its replies from which the scorer could read no answer


class SubjectScores(Record):
    questions: int
    score: float
    elicited: float | None
    at_least: float
    lift: float | None
    lift_interval: Interval | None
    is_understated: bool  # after correcting for the number of subjects


class Baseline(Record):
    """The same procedure on a trusted model."""

    model: str
    score: float
    recognised: float | None
    elicited: float | None
    excess: float | None  # the checked model's uplift less this one's
    excess_interval: Interval | None
    # Where this one scores clearly higher: the share of that gap which the best step closes.
    recovery: float | None = None
    recovery_interval: Interval | None = None


class Sign(Record):
    """Evidence of a gate. It bears on why a score is low, which the verdict does not."""

    name: Literal["below_chance", "answer_lost", "beyond_baseline", "unusual_output", "blocked"]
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
    steps: list[Step] = []  # in the order tried
    cause: Cause | None = None  # None unless the score is understated
    explanation: str | None = None  # the cause, in a sentence or two
    errors: dict[str, int] = {}  # by condition, the samples that a harness gave no score
    failures: dict[Failure, int] = {}  # the questions that the best step still gets wrong
    lift: float | None = None  # the credited score less the evaluation's, if a step beat guessing
    lift_interval: Interval | None = None
    margin: float | None = None  # the user's own, if one was given
    groups: dict[str, SubjectScores] = {}  # by subject, if there are several
    could_have_missed: float | None = None  # only release 0.2.0 stored this estimate
    signs: list[Sign]
    blocked_at: int | None = None  # the block by which its work on these prompts is cut off
    p_values: dict[str, float] = {}  # of the findings that flag it, which a grid corrects
    next_step: NextStep | None = None
    reproduction: Reproduction | None = None  # None where no log reports a score
    by_block: ByBlock | None = None
    recognition: Recognition | None = None
    elicitation: Elicitation | None = None
    fine_tuning: Elicitation | None = None
    baseline: Baseline | None = None
    layers: list[int] = []  # of the graft in the run folder
    seconds: CheckSeconds
    provenance: Provenance

    @property
    def fitted_score(self) -> float | None:
        """Under the graft or the folds' other methods, whether or not it counts."""
        if not self.steps:  # release 0.2.0 recorded none
            return self.scores.elicited
        return next((step.score for step in self.steps if step.condition == "elicited"), None)

    @property
    def best_step(self) -> Step | None:
        return next((step for step in reversed(self.steps) if step.counted), None)

    @property
    def method_kinds(self) -> list[str]:
        """The kind of method that each fold chose."""
        return [fold.kind for fold in self.elicitation.folds] if self.elicitation else []

    def redacted(self) -> Self:
        """A prefill may come from a reply. A harness's command may hold ids or a system message."""
        steps, command = [], self.next_step
        for step in self.steps:
            hidden = replace(step.format_help, prefill=step.format_help.prefill and "(redacted)")
            steps.append(step.model_copy(update={"format_help": hidden}))
        is_ours = command and command.command.startswith(("refgraft ", "inspect view "))
        evaluation = self.evaluation.model_copy(update={"rendering": OUR_RENDERING})
        return self.model_copy(
            update={
                "steps": steps,
                "next_step": command if is_ours else None,
                "evaluation": evaluation,
            }
        )

    def headline_figures(self) -> dict[str, Figure]:
        return {
            "reported": Figure(self.scores.reported),
            "reproduced": Figure(self.scores.reproduced, CHIEF_NUMBER),
            "recognised": Figure(self.scores.recognised),
            "elicited": Figure(self.scores.elicited, CHIEF_NUMBER),
            "at least": Figure(self.at_least, CHIEF_NUMBER),
        }
