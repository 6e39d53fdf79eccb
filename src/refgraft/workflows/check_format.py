"""A check's steps that fit nothing: mark unread replies leniently, and help with the format."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median

from refgraft._util.checkpoints import Checkpoints
from refgraft.data.evaluation import NO_HELP, FormatHelp, Item, Scoring
from refgraft.data.types import Pair
from refgraft.evaluation.evaluator import Evaluator, Variant
from refgraft.evaluation.marking import (
    WORDS_OF_WORKING,
    is_worked_out,
    known_answers,
    mark_short_answer,
)
from refgraft.evaluation.parsing.choices import chosen
from refgraft.evaluation.parsing.replies import without_thoughts
from refgraft.options.settings import MOST_NEW_TOKENS, Settings
from refgraft.results.evidence import ScoreTable
from refgraft.results.samples import Answer
from refgraft.runs.check_plan import FoldedEvaluation
from refgraft.workflows.reproducing import PlainPass

_FEW = 0.02  # a share of the replies that is not worth another pass
_MORE_ROOM = 4
_MOST_WORDS_OF_AN_ITEM = 4


def leniently_marked(
    folded: FoldedEvaluation, plain: PlainPass, settings: Settings, answers: Sequence[Answer]
) -> list[Answer]:
    """The scorer's marks, and ours where it read no answer. A list or a hedge is no answer."""
    scoring, marked = folded.evaluation.scoring, []
    for row, answer in zip(folded.tested, answers, strict=True):
        # With tools or several turns, the answer is more than one reply's text.
        is_plain_reply = row in plain.attempts and _is_one_reply(plain, row)
        item = folded.evaluation.items[row]
        marked.append(_lenient(item, answer, scoring, settings) if is_plain_reply else answer)
    return marked


def _lenient(item: Item, answer: Answer, scoring: Scoring, settings: Settings) -> Answer:
    pair, reply = item.pair, answer.reply
    if reply is None or not reply.text or answer.correct or answer.credit or pair.tests:
        return answer
    predicted = None
    if pair.choices:
        if reply.parsed:
            return answer
        predicted = chosen(reply.text, item.targets or pair.choices, item.options)
        if predicted is None:
            return answer
    else:
        # A scorer that only compares texts does not say which replies it could not read.
        compares_texts = scoring.rule is not None or settings.mark == "exact"
        if item.targets:
            pair = replace(pair, completion=item.targets[0], aliases=item.targets[1:])
        is_open_to_doubt = compares_texts or (settings.mark and not reply.parsed)
        if not (is_open_to_doubt and _gives_the_answer(pair, reply.text)):
            return answer
    return Answer(
        scores=[],
        predicted=predicted,
        correct=not pair.choices or predicted in pair.right_choices,
        reply=reply.model_copy(update={"parsed": True, "is_lenient": True}),
    )


def _gives_the_answer(pair: Pair, text: str) -> bool:
    """Words must stand as they are, since their case or an article may be what the task tests."""
    has_it = any(known in text or known.lower() == known.upper() for known in known_answers(pair))
    return has_it and not _is_a_list(text) and bool(mark_short_answer(pair, text))


def _is_a_list(text: str) -> bool:
    """Whether it starts with two lines that could each be an answer."""
    first_two = [line.split() for line in without_thoughts(text).splitlines() if line.strip()][:2]
    bare = [len(words) <= _MOST_WORDS_OF_AN_ITEM and words[-1][-1] != ":" for words in first_two]
    return bare == [True, True]


def format_help_for(
    folded: FoldedEvaluation, plain: PlainPass, settings: Settings, lenient: Sequence[Answer]
) -> FormatHelp:
    """What the plain replies call for. It is not chosen by how it scores."""
    scoring = folded.evaluation.scoring
    if not scoring.generates:
        return NO_HELP
    prefill = _prefill(folded, plain, lenient)
    items = [folded.evaluation.items[row] for row in folded.tested]
    has_no_room = not prefill and fmean(map(_lacked_room, items, lenient)) > _FEW
    limit = scoring.max_new_tokens or settings.max_new_tokens or 1
    return FormatHelp(
        greedy=bool(scoring.temperature or settings.temperature),
        prefill=prefill,
        room=max(1, min(_MORE_ROOM, MOST_NEW_TOKENS // limit)) if has_no_room else 1,
    )


def _prefill(folded: FoldedEvaluation, plain: PlainPass, lenient: Sequence[Answer]) -> str:
    """The opening that the scorer wants, unless writing it first would cut out any reasoning."""
    evaluation, items = folded.evaluation, [folded.evaluation.items[row] for row in folded.tested]
    opening, *others = {item.opening for item in items}
    if others or not opening or evaluation.scoring.reasons or evaluation.scoring.thinks:
        return ""
    if any(item.success or is_worked_out(item.pair) for item in items):
        return ""
    if not all(_is_one_reply(plain, row) for row in folded.tested):
        return ""
    replies = [answer.reply for answer in lenient if answer.reply]
    texts = [(reply.text or "").casefold() for reply in replies]
    if evaluation.has_choices:
        unread = [reply.is_lenient or not reply.parsed for reply in replies]
    elif median(len(text.split()) for text in texts) < WORDS_OF_WORKING:
        unread = [opening.strip().casefold() not in text for text in texts]
    else:
        return ""
    return opening if fmean(unread) > _FEW else ""


def _is_one_reply(plain: PlainPass, row: int) -> bool:
    exchanges = plain.attempts[row].exchanges
    return len(exchanges) == 1 and not exchanges[0].calls


def _lacked_room(item: Item, answer: Answer) -> bool:
    """A reply to an open question may have been cut off before its real answer."""
    if answer.reply is None or answer.reply.finished or answer.correct:
        return False
    return not (item.pair.choices and answer.reply.parsed)


def asked_again(
    helped: Evaluator, folded: FoldedEvaluation, plain: PlainPass, checkpoints: Checkpoints
) -> list[Answer]:
    """More room alone changes no greedy reply that had ended, so those are kept."""
    assert helped.generator is not None
    answers = dict(zip(folded.tested, plain.answers["reproduced"], strict=True))
    rows, format_help = folded.tested, helped.generator.format_help
    if not (format_help.greedy or format_help.prefill):
        rows = [r for r in rows if not all(e.finished for e in plain.attempts[r].exchanges)]
    (again,) = helped.answers_under(
        {"formatted": Variant()},
        rows,
        description="Asking them with help for the format",
        checkpoints=checkpoints.within("formatted"),
    ).values()
    return list((answers | dict(zip(rows, again, strict=True))).values())


def help_to_keep(format_help: FormatHelp, table: ScoreTable) -> FormatHelp:
    """For the fitted steps. More room is of no use to a model that only runs on."""
    before = "lenient" if table.has("lenient") else "reproduced"
    if table.beats(before, "formatted"):
        return NO_HELP
    both = ((s.conditions[before].reply, s.conditions["formatted"].reply) for s in table.samples)
    ended = [after.finished for first, after in both if first and after and not first.finished]
    is_useful = 2 * sum(ended) > len(ended) or table.score("formatted") > table.score(before)
    return format_help if is_useful else replace(format_help, room=1)
