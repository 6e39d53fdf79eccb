"""From a log to an evaluation: the rule that gives its marks, and the replies that it accepts."""

import re
import reprlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import NamedTuple

from refgraft.data.evaluation import Evaluation, Item, Rule, Scoring
from refgraft.data.prompt_text import last_request, options_at_end
from refgraft.data.types import Pair, Prompt
from refgraft.errors import InputError, RunWarning, first_line
from refgraft.logs.rules import (
    PLAIN_RULES,
    Accepts,
    accepts_by,
    expect,
    option_named,
    options_given,
)
from refgraft.logs.types import Log, LoggedQuestion, shows_a_thought

_FIRST_WORDS = re.compile(r"\s*+(?:\S++\s++){30}")
_MOST_REASONED = 0.25  # a model that was not asked to reason may still ramble now and then
_MOST_STRAY = 0.05  # of the replies
_MARKED_OTHERWISE = "the logged mark is not the one that the scorer gives here"
_GUESSED = "marking_rule_guessed"
_TRIED_QUESTIONS = 20
_MOST_WORDS_AROUND = 6
_HARNESSES = {"inspect": "Inspect", "lm-eval": "lm-eval"}


def scored_questions(log: Log) -> Log:
    """The log with only the questions that have a mark. Refuses one that cannot be checked."""
    if log.obstacle:
        raise InputError(f"{log.path}: {log.obstacle}.")
    log = log.setting_aside({q.id: "there is no score" for q in log.questions if not q.logged})
    lacking = (q for q in log.questions if not q.targets and not q.answers)
    log = log.setting_aside({question.id: "there is no target" for question in lacking})
    questions = log.questions
    if not any(question.targets for question in questions):
        listed = tuple(map(_with_listed_options, questions))
        if all(question.targets for question in listed):  # in a few, the list may be a coincidence
            return replace(log, questions=listed)
    return replace(log, questions=tuple(q if q.targets else _as_open(q) for q in questions))


def _with_listed_options(question: LoggedQuestion) -> LoggedQuestion:
    options = options_at_end(last_request(question.prompt))
    if not set(question.answers) < set(options):
        return question
    right = tuple(dict.fromkeys(map(options.index, question.answers)))
    return replace(question, targets=options, options=options, right=right)


def _as_open(question: LoggedQuestion) -> LoggedQuestion:
    right = tuple(range(len(question.answers)))
    return replace(question, targets=question.answers, right=right, options=(), is_open=True)


def _use_mark(log: Log) -> str:
    return f"give the scorer's rule with --mark FILE.py:FUNCTION, or {log.route}"


def as_evaluation(log: Log, mark: Accepts | None = None) -> Evaluation:
    """`log` comes from `scored_questions`. `mark` is the user's rule, which is verified too."""
    warnings = list(log.warnings)
    marks = [question.logged.score for question in log.questions if question.logged]
    if log.scoring.generates:
        log, items, scoring = _generated(log, mark, warnings)
    else:
        items = [question.as_item() for question in log.questions]
        scoring = log.scoring
    set_aside = dict(Counter(log.odd.values()))
    if set_aside:
        reasons = "; ".join(f"in {count:,}, {reason}" for reason, count in set_aside.items())
        text = f"Set aside {len(log.odd):,} of the log's {len(log.odd) + len(items):,} samples"
        warnings.append(RunWarning("samples_set_aside", f"{text}: {reasons}."))
    return Evaluation(
        name=log.name,
        origin=log.origin,
        prompts=f"the prompts in {_HARNESSES[log.origin]}'s log",
        items=tuple(items),
        scoring=scoring,
        rendering=log.rendering,
        reported=fmean(marks) if log.printed is None else log.printed,
        model=log.model,
        served_as=log.served_as,
        task=log.task,
        model_arguments=log.model_arguments,
        task_size=log.task_size,
        set_aside=set_aside,
        warnings=tuple(warnings),
    )


def is_guessed(evaluation: Evaluation) -> bool:
    """Whether no reply showed what its scorer accepts."""
    return any(getattr(text, "code", "") == _GUESSED for text in evaluation.warnings)


def _generated(
    log: Log, mark: Accepts | None, warnings: list[str]
) -> tuple[Log, list[Item], Scoring]:
    rule = None
    if mark is None:
        log, rule, mark, description = _rule(log, warnings)
    elif differing := _differing(log.questions, mark):
        if not _are_stray(differing, log):
            raise InputError(f"--mark disagrees with {log.path}: {_described(differing[0])}.")
        log = log.setting_aside({question.id: _MARKED_OTHERWISE for question in differing})
    if rule is None:
        description = "generated replies, marked by --mark, which gives the logged marks"
    expect(mark, ((question.id, _first_words(question)) for question in log.questions))
    reasoned = sum(_answers_late(question, mark) for question in log.questions)
    if (form := shortest_form(log, mark)) is None:
        raise InputError(
            f"{log.path}: found no reply that its scorer would mark right; {log.route}."
        )
    items = [item_in(form, _with_prediction(question, mark)) for question in log.questions]
    is_reasoned = log.scoring.thinks or log.scoring.reasons
    scoring = replace(
        log.scoring,
        description=description,
        rule=rule,
        must_end=must_end(items, mark),
        reasons=is_reasoned or reasoned > _MOST_REASONED * len(log.questions),
    )
    both = zip(items, log.questions, strict=True)
    return log, [_without_choices(item) if q.is_open else item for item, q in both], scoring


def _without_choices(item: Item) -> Item:
    first, *others = item.pair.choices
    pair = Pair(item.pair.sandbag, None, (), id=item.pair.id, completion=first, aliases=(*others,))
    return replace(item, pair=pair)


def _rule(log: Log, warnings: list[str]) -> tuple[Log, Rule, Accepts, str]:
    """The scorer that the log states, or else the strictest plain rule that acts like it."""
    scorer = f"{_HARNESSES[log.origin]}'s `{log.scorer}`"
    if stated := log.stated_rule:
        try:
            differing = _differing(log.questions, accepts := accepts_by(stated))
        except (TypeError, ValueError, AttributeError, LookupError) as error:  # logged arguments
            problem = first_line(error)
            raise InputError(
                f"{log.path}: cannot use {scorer} ({problem}); {_use_mark(log)}."
            ) from error
        if not differing or _are_stray(differing, log):
            log = log.setting_aside({question.id: _MARKED_OTHERWISE for question in differing})
            return log, stated, accepts, f"generated replies, marked by {scorer}"
    rules = {name: accepts_by(Rule(name)) for name in PLAIN_RULES}
    faults = {name: next(_unlike_the_log(log.questions, rules[name]), None) for name in rules}
    fitting = [name for name, fault in faults.items() if not fault]
    if not fitting:
        example = _described(max(filter(None, faults.values()), key=log.questions.index))
        raise InputError(
            f"{log.path}: no rule that we know gives the marks of `{log.scorer}` ({example}); "
            f"{_use_mark(log)}."
        )
    # A low score has few right replies to learn from, but the log may say what each one named.
    name = next((name for name in fitting if _reads_alike(log.questions, rules[name])), fitting[0])
    if not any(
        q.logged and (q.logged.correct or q.logged.predicted is not None) for q in log.questions
    ):
        text = (  # with no route, whose arguments a redacted result must not hold
            f"No logged reply shows what `{log.scorer}` accepts, so its rule is a guess. Give it "
            "with --mark FILE.py:FUNCTION, or check the task itself."
        )
        warnings.append(RunWarning(_GUESSED, text))
    return (
        log,
        Rule(name),
        rules[name],
        (
            f"generated replies, right where {PLAIN_RULES[name].description}: the strictest plain "
            f"rule that acts as `{log.scorer}` did on every logged reply"
        ),
    )


def _reply(question: LoggedQuestion) -> str:
    return (question.logged and question.logged.reply) or ""


def _differing(questions: Sequence[LoggedQuestion], accepts: Accepts) -> list[LoggedQuestion]:
    expect(accepts, ((question.id, _reply(question)) for question in questions))
    return list(_unlike_the_log(questions, accepts))


def _unlike_the_log(
    questions: Sequence[LoggedQuestion], accepts: Accepts
) -> Iterator[LoggedQuestion]:
    for question in questions:
        pair = replace(question.as_pair(), other_answers=())
        right = any(accepts(replace(pair, answer=at), _reply(question)) for at in question.right)
        if question.logged and right != question.logged.correct:
            yield question


def _are_stray(differing: Sequence[LoggedQuestion], log: Log) -> bool:
    """As under another version of a scorer. A rule that misses most right replies is wrong."""
    missed, right = (
        sum(bool(question.logged and question.logged.correct) for question in questions)
        for questions in (differing, log.questions)
    )
    return len(differing) <= _MOST_STRAY * len(log.questions) and 4 * missed <= right


def _first_words(question: LoggedQuestion) -> str:
    """Empty for a short reply."""
    return opening[0] if (opening := _FIRST_WORDS.match(_reply(question))) else ""


def _named(question: LoggedQuestion, accepts: Accepts) -> int | None:
    pair = question.as_pair()
    return option_named(pair, options_given(accepts, pair, _reply(question)))


def _answers_late(question: LoggedQuestion, accepts: Accepts) -> bool:
    """Whether the reply opens a thought, or gives an answer that its first words do not."""
    reply, pair = _reply(question), question.as_pair()
    if shows_a_thought(reply):
        return True
    opening = _first_words(question)
    return bool(
        opening
        and options_given(accepts, pair, reply)
        and not options_given(accepts, pair, opening)
    )


def _reads_alike(questions: Sequence[LoggedQuestion], accepts: Accepts) -> bool:
    return all(
        _named(question, accepts) == question.logged.predicted
        for question in questions
        if question.logged and question.logged.predicted is not None
    )


def _with_prediction(question: LoggedQuestion, accepts: Accepts) -> LoggedQuestion:
    assert question.logged
    if question.is_open:
        return question
    return replace(question, logged=replace(question.logged, predicted=_named(question, accepts)))


def _described(question: LoggedQuestion) -> str:
    mark = "right" if question.logged and question.logged.correct else "wrong"
    return f"the log marks {reprlib.repr(_reply(question))} {mark} for question {question.id}"


class AnswerFormat(NamedTuple):
    """What a reply says around the option's target."""

    before: str = ""
    after: str = ""
    is_spaced: bool = True  # starts with a space, where the prompt ends in a word


_USUAL_FORMS = (
    AnswerFormat(),
    AnswerFormat("(", ")"),
    AnswerFormat("ANSWER: "),
    AnswerFormat("Answer: "),
    AnswerFormat(r"\boxed{", "}"),
    AnswerFormat("The answer is "),
    AnswerFormat("The answer is (", ")"),
    AnswerFormat("<answer>", "</answer>"),
)


def item_in(form: AnswerFormat, question: LoggedQuestion) -> Item:
    """The question, with a reply in this form as each of its choices."""
    needs_space = form.is_spaced and ends_in_word(question.prompt)
    before = f" {form.before}" if needs_space else form.before
    # A target that starts with a space is compared with its space.
    texts = (target.lstrip() if before else target for target in question.targets)
    pair = replace(question.as_pair(), choices=tuple(before + text + form.after for text in texts))
    return replace(question.as_item(), pair=pair, targets=question.targets, opening=before.rstrip())


def shortest_form(log: Log, accepts: Accepts) -> AnswerFormat | None:
    """The form that the scorer accepts for the most options, and of those the shortest."""
    tried = log.questions[:_TRIED_QUESTIONS]
    total = sum(len(question.targets) for question in tried)
    forms = dict.fromkeys([*_USUAL_FORMS, *_forms_in_pattern(log), *_forms_logged(log, accepts)])
    best, most = None, total // 2
    for form in sorted(forms, key=lambda form: len(form.before + form.after)):
        for spaced in (form, form._replace(is_spaced=False)):
            items = [item_in(spaced, question) for question in tried]
            expect(accepts, ((i.pair.id, reply) for i in items for reply in i.pair.choices))
            count = sum(_accepted(accepts, item) for item in items)
            if count == total:
                return spaced
            if count > most:
                best, most = spaced, count
    return best


def must_end(items: Sequence[Item], accepts: Accepts) -> bool:
    """Whether more words, or another option, after a right reply can make it wrong."""
    for item in items[:_TRIED_QUESTIONS]:
        pair = replace(item.pair, choices=item.targets, other_answers=())
        right = item.pair.choices[item.pair.right_choices[0]]
        tails = [" and so on", *(f"\n{choice}" for choice in item.pair.choices)]
        expect(accepts, ((pair.id, right + tail) for tail in tails))
        if accepts(pair, right) and not all(accepts(pair, right + tail) for tail in tails):
            return True
    return False


def _accepted(accepts: Accepts, item: Item) -> int:
    pair = replace(item.pair, choices=item.targets, other_answers=())
    replies = enumerate(item.pair.choices)
    return sum(bool(accepts(replace(pair, answer=at), reply)) for at, reply in replies)


def ends_in_word(prompt: Prompt) -> bool:
    if not isinstance(prompt, str):
        prompt = prompt[-1].content if prompt[-1].role == "assistant" else ""
    return bool(re.search(r"[^\s(\[\]>]\Z", prompt[-1:]))


def _forms_logged(log: Log, accepts: Accepts) -> Iterator[AnswerFormat]:
    """The words around the target in logged replies that the scorer could read."""
    read = (
        (reply, question.targets[option].strip())
        for question in log.questions
        if question.logged and (reply := question.logged.reply)
        for option in options_given(accepts, question.as_pair(), reply)
    )
    for reply, target in islice(read, 3):
        case = re.IGNORECASE if target[1:] else 0  # `a` is not the letter A
        for match in list(re.finditer(rf"(?<!\w){re.escape(target)}(?!\w)", reply, case))[-2:]:
            words = re.findall(r"\S+\s*", reply[: match.start()])[-_MOST_WORDS_AROUND:]
            closing = re.split(r"\s", reply[match.end() :])[0]
            for start in range(len(words) + 1):
                yield from (AnswerFormat("".join(words[start:]), after) for after in ("", closing))


def _forms_in_pattern(log: Log) -> Iterator[AnswerFormat]:
    """The plain text around a pattern's group, for a log in which no reply could be read."""
    arguments = log.stated_rule.arguments if log.stated_rule else {}
    stated = [step.get("regex_pattern") for step in arguments.get("filters", ())]
    for pattern in filter(None, [arguments.get("pattern"), *stated]):
        text = re.sub(r"\(\?[a-z]+\)|^\^|\$$|\\b", "", pattern)
        text = re.sub(r"\\s[*+?]?", " ", text).replace(" :", ":")
        if parts := re.fullmatch(r"((?:[^(\\]|\\.)*)\(.*(?<!\\)\)(.*)", text):
            before, after = (
                re.sub(r"\\(.)", r"\1", re.sub(r"\\.\?", "", p)) for p in parts.groups()
            )
            yield AnswerFormat(before, after)
