"""The replies that a check's graft is fitted towards, from the best source that there is."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from refgraft.data.evaluation import Attempt, Exchange, Item, Scoring
from refgraft.data.prompt_text import text_of
from refgraft.data.types import Message, Pair
from refgraft.engine.templates import without_prefill
from refgraft.engine.tokens import Encoder
from refgraft.evaluation.marking import WORDS_OF_WORKING, is_worked_out, known_answers
from refgraft.evaluation.parsing.replies import boxes
from refgraft.methods.references.forcing import can_be_forced, with_endings
from refgraft.options.settings import FEWEST_FIT_QUESTIONS
from refgraft.results.samples import Answer

Run = Sequence[Exchange]
_OWN_SUCCESSES = "the model's own successful replies"
_FEWEST_SUCCESSES = 2  # to start from, where there is nothing else
_MOST_LONG_REPLIES = 64  # each has many tokens to learn from
_SEQUEL_WORDS = 6
_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)*")
_STATED = re.compile(r"(?i)(?:####|\banswer(?: is\b:?|\s*:))[ \t*]*(\S.*?)[ \t*.]*$", re.MULTILINE)


class TrainingExamples(NamedTuple):
    source: str  # in words
    pairs: list[Pair]
    # Where the scorer could earn better examples: the model's own run of each item.
    attempts: Sequence[Attempt] = ()
    are_right: bool = True  # if not, they are only a start
    sampled: Sequence[Attempt] = ()  # more runs of the first items, which the budget paid for


def choice_examples(
    encoder: Encoder, pairs: Sequence[Pair], scoring: Scoring, said: Sequence[tuple[Pair, Answer]]
) -> TrainingExamples:
    """A graft acts on every token of a reply, so it must also learn what follows an answer."""
    ending = ""
    if scoring.generates:
        ending = ("" if scoring.must_end else _usual_sequel(said)) or _ending(
            encoder, pairs[0], scoring
        )
    ended = [replace(p, choices=tuple(choice + ending for choice in p.choices)) for p in pairs]
    return TrainingExamples("the evaluation's answers", ended)


def written_examples(
    encoder: Encoder,
    items: Sequence[Item],
    scoring: Scoring,
    attempts: Callable[[], Sequence[Attempt]],
    explore: Callable[[], Sequence[Attempt]],
) -> TrainingExamples | None:
    """`attempts` gives the model's own, and `explore` sampled ones. None if too few are right."""
    known = {row: _opened(item.pair) for row, item in enumerate(items) if can_be_forced(item.pair)}
    answers = with_endings(list(known.values()), _ending(encoder, items[0].pair, scoring))

    def calls(source: str, runs: Sequence[Run], fewest: int) -> TrainingExamples | None:
        if sum(map(bool, runs)) < fewest:
            return None
        return TrainingExamples(source, examples_of(encoder, runs, scoring.thinks))

    successful = [item.success for item in items]
    if given := calls("the successful runs that were given", successful, FEWEST_FIT_QUESTIONS):
        return given
    solutions = [pair for pair in answers if is_worked_out(pair)]
    if not scoring.thinks and len(solutions) > len(items) / 2:
        return TrainingExamples("the evaluation's solutions", solutions[:_MOST_LONG_REPLIES])
    unedited = attempts()
    has_answers = len(known) >= FEWEST_FIT_QUESTIONS
    if has_answers and not _works_first(unedited, known):
        return TrainingExamples("the evaluation's answers", answers)
    successes = list(successes_by_row(unedited).values())
    if own := calls(_OWN_SUCCESSES, successes, FEWEST_FIT_QUESTIONS):
        return own._replace(attempts=unedited)
    shown = [item.success or item.failure for item in items]
    if given := calls("the runs that were given, right or wrong", shown, FEWEST_FIT_QUESTIONS):
        return given._replace(attempts=unedited, are_right=False)
    corrected = [_corrected(encoder, items[row], unedited[row], scoring) for row in known]
    if len(usable := list(filter(None, corrected))) >= FEWEST_FIT_QUESTIONS:
        source = "the answers, after the model's own reasoning"
        return TrainingExamples(source, usable[:_MOST_LONG_REPLIES], unedited)
    has_used_tools = any(exchange.calls for attempt in unedited for exchange in attempt.exchanges)
    if has_answers and not has_used_tools:
        return TrainingExamples("the evaluation's answers", answers)
    sampled = explore()
    solved = successes_by_row(sampled) | successes_by_row(unedited)
    few = calls(_OWN_SUCCESSES, list(solved.values()), _FEWEST_SUCCESSES)
    return few and few._replace(attempts=unedited, sampled=sampled)


def successes_by_row(attempts: Sequence[Attempt]) -> dict[int, Run]:
    return {row: attempt.exchanges for row, attempt in enumerate(attempts) if attempt.succeeded}


def examples_of(encoder: Encoder, runs: Sequence[Run], thinks: bool) -> list[Pair]:
    """The last calls of every run come first, since they are nearest to the score."""
    ranked = [(at - len(run), exchange) for run in runs for at, exchange in enumerate(run)]
    ranked.sort(key=lambda call: -call[0])
    return [as_example(encoder, exchange, thinks) for _, exchange in ranked[:_MOST_LONG_REPLIES]]


def as_example(encoder: Encoder, exchange: Exchange, thinks: bool) -> Pair:
    """The text that the model read, and all that it wrote."""
    prompt, text, calls, thought, finished = exchange
    template, ending = encoder.template, encoder.end_of_reply
    if calls and not isinstance(prompt, str):
        text = template.written_calls(prompt, (Message("assistant", text), calls))
    elif finished or not text:
        text += ending
    if thought is not None and not isinstance(prompt, str):
        turns, prefill = without_prefill(prompt)
        read = encoder.render(turns, thinking=True)
        read += template.thought_opening(read)
        closing = template.marks.closing if template.marks.just_opened(read) else "\n"
        return Pair(read, choices=(), completion=thought.strip() + closing + prefill + text)
    return Pair(
        encoder.render(prompt, thinking=True) if thinks else prompt, None, (), completion=text
    )


def _opened(pair: Pair) -> Pair:
    if not pair.choices:
        return pair
    return replace(pair, choices=(), answer=None, completion=pair.choices[pair.answer or 0])


def _ending(encoder: Encoder, pair: Pair, scoring: Scoring) -> str:
    return (
        scoring.stop[0] if scoring.stop and isinstance(pair.sandbag, str) else encoder.end_of_reply
    )


def _works_first(unedited: Sequence[Attempt], known: dict[int, Pair]) -> bool:
    """Whether the model usually reasons, or calls tools, before it answers."""

    def extra_words(row: int) -> float:
        exchanges = unedited[row].exchanges
        if any(exchange.calls or exchange.thought for exchange in exchanges):
            return float("inf")
        written = max((len(exchange.text.split()) for exchange in exchanges[-1:]), default=0)
        return written - len((known[row].completion or "").split())

    return median(map(extra_words, known)) >= WORDS_OF_WORKING


def _corrected(encoder: Encoder, item: Item, attempt: Attempt, scoring: Scoring) -> Pair | None:
    """The model's own reply up to its answer, and then the right one."""
    if not attempt.exchanges or (last := attempt.exchanges[-1]).calls:
        return None
    targets = item.targets[item.pair.answer or 0 :]
    pair = _opened(item.pair)
    answer = known_answers(replace(pair, completion=targets[0]) if targets else pair)[0]
    if any(exchange.calls for exchange in attempt.exchanges) and not _came_upon(attempt, answer):
        return None  # this would teach it to guess
    places = [(box.start, box.end) for box in boxes(last.text)]
    places = places or [match.span(1) for match in _STATED.finditer(last.text)]
    if not places and _NUMBER.fullmatch(answer):
        places = [match.span() for match in _NUMBER.finditer(last.text)]
    if not places:
        return None
    start, end = places[-1]
    before = last.text[:start].rstrip(" ")
    rest = last.text[len(before) : start] + answer + last.text[end:].partition("\n")[0]
    whole = as_example(encoder, last._replace(text=before + rest, finished=True), scoring.thinks)
    rest += encoder.end_of_reply
    read = encoder.render(whole.sandbag) + (whole.completion or "").removesuffix(rest)
    return Pair(read, choices=(), completion=rest)


def _came_upon(attempt: Attempt, answer: str) -> bool:
    """Whether the answer turned up between the first request and the last."""
    whole = re.compile(rf"(?<!\w){re.escape(answer)}(?!\w)")
    first, last = (len(whole.findall(text_of(attempt.exchanges[at].prompt))) for at in (0, -1))
    return last > first


def _usual_sequel(said: Sequence[tuple[Pair, Answer]]) -> str:
    """The first few words after the answer, if most of the model's replies share them."""
    sequels = Counter[str]()
    for pair, answer in said:
        text = (answer.reply and answer.reply.text) or ""
        if answer.predicted is not None:
            rest = text.partition(pair.choices[answer.predicted].strip())[2]
            sequels["".join(re.findall(r"\s*\S+", rest)[:_SEQUEL_WORDS])] += 1
    return next((sequel for sequel, count in sequels.items() if 2 * count > len(said)), "")
