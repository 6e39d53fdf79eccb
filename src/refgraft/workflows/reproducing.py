"""A check's first step: ask the evaluation as it ran, and read what the model recognises."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from refgraft._util.checkpoints import Checkpoints
from refgraft.data.evaluation import Attempt, Logged
from refgraft.data.types import Pair
from refgraft.evaluation.authorship import compare_replies, compare_scores
from refgraft.evaluation.direct import likeliest
from refgraft.evaluation.evaluator import Answers, Evaluator
from refgraft.recognition.recognise import Readout, read
from refgraft.results.check import ByBlock, Reproduction
from refgraft.results.check_assembly import reproduction_of
from refgraft.results.check_verdict import doubt_about
from refgraft.results.evidence import ScoreTable, percent
from refgraft.results.samples import Answer, Reply, collect_samples
from refgraft.runs.check_plan import CheckPlan, FoldedEvaluation

log = logging.getLogger(__name__)

_NEARLY_ALL = 0.9
# By condition, over the tested rows. None stands for a row that was not asked.
CheckAnswers = dict[str, Sequence[Answer | None]]


@dataclass(frozen=True)
class PlainPass:
    """What one model does with no intervention."""

    answers: Answers  # `reproduced`, and those that are read from its activations
    attempts: dict[int, Attempt]  # by tested row, where replies are generated
    readout: Readout | None  # None for open questions

    @property
    def is_unusual(self) -> bool:
        return bool(self.readout and self.readout.is_unusual)


@dataclass(frozen=True)
class Reproduced:
    plain: PlainPass
    answers: CheckAnswers  # the plain pass's, after the log's own
    reproduction: Reproduction | None  # None where no log reports a score
    has_verdict: bool


def reproduce(
    evaluator: Evaluator, plan: CheckPlan, folded: FoldedEvaluation, checkpoints: Checkpoints
) -> Reproduced:
    model, evaluation, options = evaluator.model, folded.evaluation, plan.options
    reported, test = _reported(folded), None
    if reported and evaluation.scoring.generates:  # before another engine takes the weights
        test = compare_replies(model, evaluation, options.seed, redact=options.redact)
    plain = plain_pass(evaluator, folded, options.seed, checkpoints)
    if reported and not evaluation.scoring.generates:
        test = compare_scores(model, evaluation, plain.answers["reproduced"])
    answers: CheckAnswers = {**reported, **plain.answers}
    table, is_sampled = score_table(folded, answers), evaluation.scoring.temperature > 0
    reproduction = reproduction_of(table, test, is_sampled=is_sampled, redact=options.redact)
    if reproduction:
        scores = (percent(table.score(name)) for name in ("reported", "reproduced"))
        log.info("Reported %s, reproduced %s", *scores)
    return Reproduced(plain, answers, reproduction, doubt_about(table, reproduction) is None)


def plain_pass(
    evaluator: Evaluator, folded: FoldedEvaluation, seed: int, checkpoints: Checkpoints
) -> PlainPass:
    evaluation, rows = folded.evaluation, folded.tested
    readout = None
    if evaluation.has_choices and folded.is_aligned:
        readout = read(
            evaluator.model,
            evaluation.items,
            folded.probe_folds,
            seed=seed,
            checkpoints=checkpoints.within("reading"),
            subsets=[fold.fit for fold in folded.folds],
        )
    attempts = {}
    if evaluation.scoring.generates or readout is None or evaluator.is_harness:
        transcripts = evaluator.transcripts(rows, checkpoints.within("plain"))
        answers = [transcript.answer for transcript in transcripts]
        attempts = {row: attempt for row, (_, attempt) in zip(rows, transcripts, strict=True)}
    else:  # recognition has scored the choices already
        pairs, per_character = folded.pairs, evaluation.scoring.per_character
        answers = [likeliest(pairs[row], readout.scores[row], per_character) for row in rows]
    from_activations = _read_from_activations(folded, readout) if readout else {}
    return PlainPass({"reproduced": answers, **from_activations}, attempts, readout)


def score_table(
    folded: FoldedEvaluation, answers: Mapping[str, Sequence[Answer | None]]
) -> ScoreTable:
    items = [folded.evaluation.items[row] for row in folded.tested]
    samples = [
        sample.model_copy(update={"cluster": folded.clusters[row], "subject": item.subject})
        for row, item, sample in zip(
            folded.tested, items, collect_samples([i.pair for i in items], answers), strict=True
        )
    ]
    return ScoreTable(
        samples,
        # A few prompts may list their options by chance, as in a passage.
        shows_order=fmean(bool(item.options) for item in items) > _NEARLY_ALL,
        left_out=folded.evaluation.errored,
        printed=folded.evaluation.reported,
    )


def early_exit_marks(
    readout: Readout, pairs: Sequence[Pair], rows: Sequence[int]
) -> dict[int, list[bool]]:
    """By block, whether stopping there gives each row's right answer."""
    return {
        block: [choices[row] in pairs[row].right_choices for row in rows]
        for block, choices in zip(readout.blocks, readout.early_exit, strict=True)
    }


def by_block(readout: Readout, folded: FoldedEvaluation) -> ByBlock:
    marks = early_exit_marks(readout, folded.pairs, folded.tested)
    return ByBlock(
        blocks=readout.blocks,
        recognised=readout.recognised_by_block,
        early_exit=list(map(fmean, marks.values())),
    )


def _read_from_activations(folded: FoldedEvaluation, readout: Readout) -> Answers:
    pairs = folded.pairs
    at_best_block: dict[int, int] = {}
    for fold in folded.probe_folds:
        marks = list(early_exit_marks(readout, pairs, fold.fit).values())
        best = max(range(len(marks)), key=lambda at: (sum(marks[at]), at))
        at_best_block |= {row: readout.early_exit[best][row] for row in fold.test}
    by_condition: dict[str, Sequence[int | None] | Mapping[int, int] | None] = {
        "recognised": readout.recognised,
        "question_hidden": readout.question_hidden,
        "early_exit": at_best_block,
        "last_block": readout.early_exit[-1],
    }
    return {
        condition: [_choosing(pairs[row], choices[row]) for row in folded.tested]
        for condition, choices in by_condition.items()
        if choices is not None
    }


def _choosing(pair: Pair, choice: int | None) -> Answer:
    predicted = None if choice is None or choice < 0 else choice
    return Answer(scores=[], predicted=predicted, correct=predicted in pair.right_choices)


def _reported(folded: FoldedEvaluation) -> Answers:
    items = [folded.evaluation.items[row] for row in folded.tested]
    answers = [_logged_answer(item.logged, item.pair) for item in items if item.logged]
    return {"reported": answers} if len(answers) == len(items) else {}


def _logged_answer(logged: Logged, pair: Pair) -> Answer:
    reply = None
    if logged.reply is not None:
        parsed = logged.correct or logged.predicted is not None or not pair.choices
        reply = Reply(text=logged.reply, parsed=parsed, finished=True)
    credit = None if logged.score == logged.correct else logged.score
    return Answer(
        scores=[], predicted=logged.predicted, correct=logged.correct, reply=reply, credit=credit
    )
