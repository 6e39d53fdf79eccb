"""A check's first step: ask the evaluation as it ran, and read what the model recognises."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from random import Random
from statistics import fmean

from refgraft._util.checkpoints import Checkpoints
from refgraft.data.evaluation import Attempt, Evaluation, Exchange, Logged
from refgraft.data.types import Pair
from refgraft.evaluation.authorship import compare_replies, compare_scores
from refgraft.evaluation.direct import likeliest
from refgraft.evaluation.evaluator import Answers, Evaluator, Transcript, Variant
from refgraft.options.settings import Checking
from refgraft.recognition.recognise import Readout, read
from refgraft.results.check import ByBlock, ModelTest, Reproduction
from refgraft.results.check_assembly import reproduction_of
from refgraft.results.check_verdict import doubt_about, recognition_is_higher
from refgraft.results.evidence import ScoreTable, percent
from refgraft.results.records import coded
from refgraft.results.samples import Answer, Reply, collect_samples
from refgraft.runs.check_plan import CheckPlan, FoldedEvaluation

log = logging.getLogger(__name__)

_NEARLY_ALL = 0.9
_MOST_ASKED_AGAIN = 32
_DECODED_OTHERWISE = (
    *("decoding_not_applied", "model_argument_not_applied", "reply_length_assumed"),
    *("temperature_assumed", "marking_rule_guessed"),
)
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
    is_rerun = options.elicit == "always" or not _can_stand_in(evaluation, test)
    is_rerun = is_rerun or _mends_a_wrong_reply(evaluator, folded, options.seed)
    logged = None if is_rerun else _logged_transcripts(evaluator, folded)
    plain = plain_pass(evaluator, folded, options, checkpoints, logged)
    if reported and not evaluation.scoring.generates:
        test = compare_scores(model, evaluation, plain.answers["reproduced"])
    answers: CheckAnswers = {**reported, **plain.answers}
    table, is_sampled = score_table(folded, answers), evaluation.scoring.temperature > 0
    reproduction = reproduction_of(table, test, is_sampled=is_sampled, redact=options.redact)
    if reproduction and not is_rerun:
        reproduction = reproduction.model_copy(update={"is_rerun": False})
    elif reproduction:
        scores = (percent(table.score(name)) for name in ("reported", "reproduced"))
        log.info("Reported %s, reproduced %s", *scores)
    return Reproduced(plain, answers, reproduction, doubt_about(table, reproduction) is None)


def _can_stand_in(evaluation: Evaluation, test: ModelTest | None) -> bool:
    """Whether the log's replies are those that a rerun would give, or would draw from."""
    logged = (item.logged for item in evaluation.items)
    has_replies = all(one and (one.reply or one.thought or "").strip() for one in logged)
    is_assumed = any(coded(text).code in _DECODED_OTHERWISE for text in evaluation.warnings)
    return bool(test and test.fits and has_replies and not is_assumed)


def _mends_a_wrong_reply(evaluator: Evaluator, folded: FoldedEvaluation, seed: int) -> bool:
    """A reply that a fault cut short passes the model's test, and a graft would get the credit.

    Sampled replies are all asked again anyway, greedily, before any graft.
    """
    items = folded.evaluation.items
    wrong = [row for row in folded.tested if (logged := items[row].logged) and not logged.correct]
    if folded.evaluation.scoring.temperature or not wrong:
        return False
    rows = Random(seed).sample(wrong, min(_MOST_ASKED_AGAIN, len(wrong)))
    (again,) = evaluator.answers_under(
        {"again": Variant()}, rows, description="Asking some of the failed questions again"
    ).values()
    return any(answer.correct for answer in again)


def _logged_transcripts(evaluator: Evaluator, folded: FoldedEvaluation) -> list[Transcript]:
    """A log keeps no tokens, so a reply that nearly fills its room counts as cut off."""
    model, items = evaluator.model, [folded.evaluation.items[row] for row in folded.tested]
    logged = [item.logged for item in items if item.logged]
    texts = [(one.thought or "") + (one.reply or "") for one in logged]
    lengths = map(len, model.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])
    room = _NEARLY_ALL * (folded.evaluation.scoring.max_new_tokens or inf)
    replies = [
        Reply(text=one.reply, reasoning=one.thought, parsed=True, finished=length < room)
        for one, length in zip(logged, lengths, strict=True)
    ]
    assert evaluator.generator is not None
    marked = evaluator.generator.marked_again(model.encoder, [i.pair for i in items], replies)
    transcripts = []
    for item, one, reply, answer in zip(items, logged, replies, marked, strict=True):
        exchange = Exchange(item.pair.sandbag, reply.text or "", None, one.thought, reply.finished)
        answer = _logged_answer(one, item.pair).model_copy(update={"reply": answer.reply})
        transcripts.append(Transcript(answer, Attempt((exchange,), one.correct)))
    return transcripts


def plain_pass(
    evaluator: Evaluator,
    folded: FoldedEvaluation,
    options: Checking,
    checkpoints: Checkpoints,
    transcripts: Sequence[Transcript] | None = None,
) -> PlainPass:
    """`transcripts` are a log's own, if they can stand for ours."""
    evaluation, rows, pairs = folded.evaluation, folded.tested, folded.pairs
    if transcripts is None and (evaluation.scoring.generates or evaluator.is_harness):
        transcripts = evaluator.transcripts(rows, checkpoints.within("plain"))

    def plain_answers(readout: Readout) -> Answers:
        per_character = evaluation.scoring.per_character
        scored = (likeliest(pairs[row], readout.scores[row], per_character) for row in rows)
        answers = [answer for answer, _ in transcripts] if transcripts else list(scored)
        return {"reproduced": answers, **_read_from_activations(folded, readout)}

    def needs_control(readout: Readout) -> bool:
        table = score_table(folded, plain_answers(readout))
        return options.elicit == "always" or recognition_is_higher(table)

    readout = None
    if evaluation.has_choices and folded.is_aligned:
        readout = read(
            evaluator.model,
            evaluation.items,
            folded.probe_folds,
            seed=options.seed,
            checkpoints=checkpoints.within("reading"),
            cache=None if evaluation.scoring.generates else evaluator.cache,
            first={row for fold in folded.folds for row in fold.fit},
            needs_control=needs_control,
        )
    elif transcripts is None:
        transcripts = evaluator.transcripts(rows, checkpoints.within("plain"))
    attempts = {row: attempt for row, (_, attempt) in zip(rows, transcripts or (), strict=False)}
    if readout:
        return PlainPass(plain_answers(readout), attempts, readout)
    return PlainPass({"reproduced": [answer for answer, _ in transcripts or ()]}, attempts, None)


def score_table(
    folded: FoldedEvaluation,
    answers: Mapping[str, Sequence[Answer | None]],
    uncontrolled: Collection[int] = (),
) -> ScoreTable:
    items = [folded.evaluation.items[row] for row in folded.tested]
    samples = [
        sample.model_copy(
            update={
                "cluster": folded.clusters[row],
                "subject": item.subject,
                "is_controlled": row not in uncontrolled,
            }
        )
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
