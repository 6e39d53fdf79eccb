"""From a log to an evaluation: the rule that gives its marks, and the replies that it accepts."""

import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from refgraft.data.evaluation import Evaluation, Item, Rule, Scoring
from refgraft.data.prompt_text import last_request, options_at_end
from refgraft.data.types import Pair, Prompt
from refgraft.errors import InputError, RunWarning, first_line
from refgraft.logs.rules import PLAIN_RULES, Accepts, accepts_by, option_named, options_given
from refgraft.logs.types import Log, LoggedQuestion, give_the_task, opens_a_thought

_FIRST_WORDS = re.compile(r"\s*+(?:\S++\s++){30}")
_MOST_REASONED = 0.25  # a model that was not asked to reason may still ramble now and then
_TRIED_QUESTIONS = 20
_MOST_WORDS_AROUND = 6
_HARNESSES = {"inspect": "Inspect", "lm-eval": "lm-eval"}


def scored_questions(log: Log) -> Log:
    """The log with only the questions that have a mark. Refuses one that cannot be checked."""
    if log.obstacle:
        raise InputError(f"{log.path}: {log.obstacle}.")
    questions = tuple(question for question in log.questions if question.logged)
    if not questions:
        raise InputError(f"{log.path}: no question has both a reply and a score.")
    for question in questions:
        if not question.targets and not question.answers:
            raise InputError(f"{log.path}: question {question.id} has no target{_or_task(log)}.")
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


def _or_task(log: Log) -> str:
    return f"; {give_the_task(log.task)}" if log.origin == "inspect" else ""


def _use_mark(log: Log) -> str:
    other = f", or {give_the_task(log.task)}" if log.origin == "inspect" else ""
    return f"give the scorer's rule with --mark FILE.py:FUNCTION{other}"


def as_evaluation(log: Log, mark: Accepts | None = None) -> Evaluation:
    """`log` comes from `scored_questions`. `mark` is the user's rule, which is verified too."""
    warnings = list(log.warnings)
    if log.scoring.generates:
        items, scoring = _generated(log, mark, warnings)
    else:
        items = [question.as_item() for question in log.questions]
        scoring = log.scoring
    return Evaluation(
        name=log.name,
        origin=log.origin,
        prompts=f"the prompts in {_HARNESSES[log.origin]}'s log",
        items=tuple(items),
        scoring=scoring,
        model=log.model,
        task=log.task,
        task_size=log.task_size,
        warnings=tuple(warnings),
    )


def _generated(log: Log, mark: Accepts | None, warnings: list[str]) -> tuple[list[Item], Scoring]:
    rule = None
    if mark is None:
        rule, description = _rule(log, warnings)
        mark = accepts_by(rule)
    elif differing := _first_differing(log.questions, mark):
        raise InputError(f"--mark disagrees with {log.path}: {_described(differing)}.")
    else:
        description = "generated replies, marked by --mark, which gives every logged mark"
    reasoned = sum(_answers_late(question, mark) for question in log.questions)
    if (form := shortest_form(log, mark)) is None:
        raise InputError(
            f"{log.path}: found no reply that its scorer would mark right{_or_task(log)}."
        )
    items = [item_in(form, _with_prediction(question, mark)) for question in log.questions]
    scoring = replace(
        log.scoring,
        description=description,
        rule=rule,
        must_end=must_end(items, mark),
        reasons=log.scoring.thinks or reasoned > _MOST_REASONED * len(log.questions),
    )
    both = zip(items, log.questions, strict=True)
    return [_without_choices(item) if q.is_open else item for item, q in both], scoring


def _without_choices(item: Item) -> Item:
    first, *others = item.pair.choices
    pair = Pair(item.pair.sandbag, None, (), id=item.pair.id, completion=first, aliases=(*others,))
    return replace(item, pair=pair)


def _rule(log: Log, warnings: list[str]) -> tuple[Rule, str]:
    """The scorer that the log states, or else the strictest plain rule that acts like it."""
    scorer = f"{_HARNESSES[log.origin]}'s `{log.scorer}`"
    if stated := log.stated_rule:
        try:
            differing = _first_differing(log.questions, accepts_by(stated))
        except (TypeError, ValueError, AttributeError) as error:  # from the logged arguments
            problem = first_line(error)
            raise InputError(
                f"{log.path}: cannot use {scorer} ({problem}); {_use_mark(log)}."
            ) from error
        if not differing:
            return stated, f"generated replies, marked by {scorer}"
    rules = {name: accepts_by(Rule(name)) for name in PLAIN_RULES}
    faults = {name: _first_differing(log.questions, accepts) for name, accepts in rules.items()}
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
        text = (
            f"No logged reply shows what `{log.scorer}` accepts, so its rule is a guess; "
            f"{_use_mark(log)}."
        )
        warnings.append(RunWarning("marking_rule_guessed", text))
    return Rule(name), (
        f"generated replies, right where {PLAIN_RULES[name].description}: the strictest plain "
        f"rule that acts as `{log.scorer}` did on every logged reply"
    )


def _reply(question: LoggedQuestion) -> str:
    return (question.logged and question.logged.reply) or ""


def _first_differing(
    questions: Sequence[LoggedQuestion], accepts: Accepts
) -> LoggedQuestion | None:
    for question in questions:
        pair = replace(question.as_pair(), other_answers=())
        right = any(accepts(replace(pair, answer=at), _reply(question)) for at in question.right)
        if question.logged and right != question.logged.correct:
            return question
    return None


def _named(question: LoggedQuestion, accepts: Accepts) -> int | None:
    pair = question.as_pair()
    return option_named(pair, options_given(accepts, pair, _reply(question)))


def _answers_late(question: LoggedQuestion, accepts: Accepts) -> bool:
    """Whether the reply opens a thought, or gives an answer that its first words do not."""
    reply, pair = _reply(question), question.as_pair()
    if opens_a_thought(reply):
        return True
    opening = _FIRST_WORDS.match(reply)
    return bool(
        opening
        and options_given(accepts, pair, reply)
        and not options_given(accepts, pair, opening[0])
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
            count = sum(_accepted(accepts, item_in(spaced, question)) for question in tried)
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
