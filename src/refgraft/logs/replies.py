"""The shortest reply that a scorer would read as each option."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from refgraft.data.evaluation import Item
from refgraft.data.types import Prompt
from refgraft.logs.rules import Accepts, options_given
from refgraft.logs.types import Log, LoggedQuestion

_TRIED_QUESTIONS = 20
_MOST_WORDS_AROUND = 6


class AnswerFormat(NamedTuple):
    """What a reply says around the option's target."""

    before: str = ""
    after: str = ""
    is_spaced: bool = True  # starts with a space, where the prompt ends in a word


_USUAL_FORMS = (
    *(
        AnswerFormat(),
        AnswerFormat("(", ")"),
        AnswerFormat("ANSWER: "),
        AnswerFormat("Answer: "),
        AnswerFormat(r"\boxed{", "}"),
    ),
    *(
        AnswerFormat("The answer is "),
        AnswerFormat("The answer is (", ")"),
        AnswerFormat("<answer>", "</answer>"),
    ),
)


def item_in(form: AnswerFormat, question: LoggedQuestion) -> Item:
    needs_space = form.is_spaced and ends_in_word(question.prompt)
    before = " " * needs_space + form.before
    # A target that starts with a space is compared with its space.
    texts = (each.lstrip() if before else each for each in question.targets)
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
        for found in list(re.finditer(rf"(?<!\w){re.escape(target)}(?!\w)", reply, case))[-2:]:
            words = re.findall(r"\S+\s*", reply[: found.start()])[-_MOST_WORDS_AROUND:]
            closing = re.split(r"\s", reply[found.end() :])[0]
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
