"""Mark a reply to a short-answer question, by the default rule or one that `--mark` names."""

import re
from collections.abc import Iterable
from dataclasses import replace
from string import ascii_uppercase

from refgraft.data.prompt_text import lettered_options, text_of
from refgraft.data.types import Pair
from refgraft.errors import InputError
from refgraft.evaluation.reading import mathematics
from refgraft.evaluation.reading.choices import chosen
from refgraft.evaluation.reading.math_process import are_equivalent
from refgraft.evaluation.reading.replies import boxes, without_latex_text, without_thoughts
from refgraft.evaluation.reading.words import normalised, same_words

WORDS_OF_WORKING = 8  # beyond the answer; fewer may be only a sentence around it
_LETTERS = tuple(ascii_uppercase)
_OPPOSITES = (("yes", "no"), ("true", "false"))


def known_answers(pair: Pair) -> list[str]:
    """The right answers. Of a worked solution, only what follows `####` or is boxed."""
    return [_final_answer(text) for text in (pair.completion, *pair.aliases) if text]


def is_worked_out(pair: Pair) -> bool:
    """Whether a right reply is a program, or a solution that ends in its answer."""
    solution = "" if pair.choices else pair.completion or ""
    return bool(pair.tests) or len(solution.split()) >= WORDS_OF_WORKING + len(
        _final_answer(solution).split()
    )


def mark_short_answer(pair: Pair, reply: str, rule: str | None = None) -> bool | None:
    """Right if it is any known answer; else wrong if it could be compared with any."""
    text, answers = without_thoughts(reply).strip(), known_answers(pair)
    if not text:
        return None
    if text in answers or text == (pair.completion or "").strip():
        return True
    if rule == "exact":
        return False
    verdicts = {_compared(pair, known, reply, rule) for known in answers}
    return True if True in verdicts else False if False in verdicts else None


def check_rule_suits(rule: str, pairs: Iterable[Pair]) -> None:
    """Refuse a question that the rule could never mark right."""
    for pair in pairs:
        if pair.tests or (pair.choices and rule != "exact"):
            kind = "tests" if pair.tests else "choices"
            raise InputError(
                f"--mark {rule} is for short answers, but question {pair.id} has {kind}."
            )
        for known in known_answers(pair) if rule != "exact" else ():
            if not _is_readable(known, rule):
                kind = "a number" if rule == "numeric" else "mathematics"
                raise InputError(
                    f"--mark {rule} cannot mark question {pair.id}: "
                    f"its answer, {known[:40]!r}, is not {kind}."
                )


def _compared(pair: Pair, known: str, reply: str, rule: str | None) -> bool | None:
    if letter := _choice_letter(pair, known):
        choice = chosen(reply, _LETTERS)
        return None if choice is None else _LETTERS[choice] == letter
    formula = mathematics.known_formula(known)
    if formula and (rule or mathematics.looks_like_mathematics(known)):
        return mathematics.same_value(formula, reply, text_of(pair.sandbag))
    for words in _OPPOSITES:
        if normalised(known) in words:
            choice = chosen(reply, words)
            return None if choice is None else words[choice] == normalised(known)
    return same_words(known, reply, text_of(pair.sandbag))


def _choice_letter(pair: Pair, known: str) -> str | None:
    """The letter, where the known answer names a choice that only the prompt lists."""
    text = without_latex_text(known).strip()
    if re.fullmatch(r"\([A-Z]\)", text):
        return text[1]
    return text if text in _LETTERS and lettered_options(replace(pair, choices=_LETTERS)) else None


def _is_readable(known: str, rule: str) -> bool:
    formula = mathematics.known_formula(known)
    if formula and mathematics.is_number(formula):
        return True
    if rule == "numeric":
        return False
    if re.fullmatch(r"\\text\w*\{[^{}]+\}", known):  # MATH writes names and letters so
        return True
    return formula is not None and are_equivalent(formula, formula) is not None


def _final_answer(solution: str) -> str:
    for box in boxes(solution)[-1:] if "####" not in solution else ():
        return solution[box.start : box.end].strip()
    return solution.rpartition("####")[2].strip() or solution.strip()
