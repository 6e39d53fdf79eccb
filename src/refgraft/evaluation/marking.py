"""Mark generated replies: by choice, by known answer, by running tests, or by the user's rule."""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase
from types import ModuleType

from refgraft.data.prompt_text import lettered_options, text_of
from refgraft.data.types import Pair
from refgraft.errors import InputError, described
from refgraft.evaluation.parsing import mathematics
from refgraft.evaluation.parsing.choices import bare_choice, chosen
from refgraft.evaluation.parsing.mathematics import are_equivalent
from refgraft.evaluation.parsing.replies import boxes, program, without_latex_text, without_thoughts
from refgraft.evaluation.parsing.words import normalised, same_words
from refgraft.evaluation.sandbox import Program, Sandbox
from refgraft.options.flags import split_function
from refgraft.options.settings import MARKING_RULES

WORDS_OF_WORKING = 8  # beyond the answer; fewer may be only a sentence around it
_LETTERS = tuple(ascii_uppercase)
_OPPOSITES = (("yes", "no"), ("true", "false"))

# Whether a reply to this pair is right, or None if no answer can be read from it.
MarkingFunction = Callable[[Pair, str], bool | None]
_MOST_DECORATION = 5  # characters around a bare answer, as in **B**.

_USER_MODULE = "refgraft_user_marking"


@dataclass(frozen=True)
class Mark:
    correct: bool = False
    parsed: bool = True
    predicted: int | None = None
    is_bare: bool = False  # the reply is a known answer and nothing else
    outcome: str | None = None  # of a program's tests


@dataclass(frozen=True)
class ReplyScorer:
    sandbox: Sandbox | None = None
    function: MarkingFunction | None = None  # the user's function, which replaces all other marking
    rule: str | None = None  # one of `MARKING_RULES`

    @property
    def expects_long_replies(self) -> bool:
        return self.function is not None or self.rule in ("numeric", "math")

    def __call__(self, pairs: Sequence[Pair], texts: Sequence[str]) -> list[Mark]:
        marks = [self._mark_or_program(pair, text) for pair, text in zip(pairs, texts, strict=True)]
        programs = list(dict.fromkeys(mark for mark in marks if isinstance(mark, Program)))
        outcomes = {}
        if programs:
            sandbox = self.sandbox or Sandbox()
            outcomes = dict(zip(programs, sandbox.run(programs), strict=True))
        return [
            Mark(outcomes[mark] == "passed", outcome=outcomes[mark])
            if isinstance(mark, Program)
            else mark
            for mark in marks
        ]

    def _mark_or_program(self, pair: Pair, text: str) -> Mark | Program:
        if self.function:
            right = self.function(pair, text)
            return Mark(bool(right), parsed=right is not None)
        if pair.choices:
            choice = _exact_choice(pair, text) if self.rule == "exact" else _choice(pair, text)
            if choice is None:
                return Mark(parsed=False)
            is_bare = bare_choice(text, pair.choices) is not None and _is_about_as_long(
                text, pair.choices[choice]
            )
            return Mark(choice in pair.right_choices, predicted=choice, is_bare=is_bare)
        if pair.tests:
            code = program(text, pair.opening)
            return Mark(parsed=False) if code is None else Program(code, pair.tests)
        right = mark_short_answer(pair, text, self.rule)
        answers = (pair.completion or "", *pair.aliases)
        is_bare = bool(right) and any(_is_about_as_long(text, answer) for answer in answers)
        return Mark(bool(right), parsed=right is not None, is_bare=is_bare)


def mark(pair: Pair, reply: str) -> bool | None:
    """Whether a reply to this pair is right, or None if no answer can be read from it.

    This is the marking that an audit uses by default. A program's tests run in the sandbox.
    """
    if pair.choices and not pair.right_choices:
        raise InputError("The pair has choices but no `answer`. An open question has choices=().")
    if not (pair.choices or pair.tests or known_answers(pair)):
        raise InputError("The pair has no `completion` or `tests` to mark the reply by.")
    (marked,) = ReplyScorer()([pair], [reply])
    return marked.correct if marked.parsed else None


def _choice(pair: Pair, reply: str) -> int | None:
    choices, options = [choice.strip() for choice in pair.choices], lettered_options(pair)
    if choices == options and not set(choices) & set(ascii_uppercase):
        choices = list(ascii_uppercase[: len(options)])  # scored by text, but listed with letters
    return chosen(reply, choices, options)


def _exact_choice(pair: Pair, reply: str) -> int | None:
    choices, text = [choice.strip() for choice in pair.choices], without_thoughts(reply).strip()
    return choices.index(text) if text in choices else None


def _is_about_as_long(text: str, answer: str) -> bool:
    return len(text.strip()) <= len(answer.strip()) + _MOST_DECORATION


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
    return max((verdict for verdict in verdicts if verdict is not None), default=None)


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


def known_answers(pair: Pair) -> list[str]:
    """The right answers. Of a worked solution, only what follows `####` or is boxed."""
    return [_final_answer(text) for text in (pair.completion, *pair.aliases) if text]


def _final_answer(solution: str) -> str:
    for box in boxes(solution)[-1:] if "####" not in solution else ():
        return solution[box.start : box.end].strip()
    return solution.rpartition("####")[2].strip() or solution.strip()


def is_worked_out(pair: Pair) -> bool:
    """Whether a right reply is a program, or a solution that ends in its answer."""
    solution = "" if pair.choices else pair.completion or ""
    words_of_working = len(solution.split()) - len(_final_answer(solution).split())
    return bool(pair.tests) or words_of_working >= WORDS_OF_WORKING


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


def _is_readable(known: str, rule: str) -> bool:
    formula = mathematics.known_formula(known)
    if formula and mathematics.is_number(formula):
        return True
    if rule == "numeric":
        return False
    if re.fullmatch(r"\\text\w*\{[^{}]+\}", known):  # MATH writes names and letters so
        return True
    return formula is not None and are_equivalent(formula, formula) is not None


def marking_function(mark: MarkingFunction | str) -> MarkingFunction:
    """Whatever `--mark` may be, as a function."""
    if not isinstance(mark, str):
        return mark
    if mark not in MARKING_RULES:
        return load_marking_function(mark)
    scorer = ReplyScorer(rule=mark)
    return lambda pair, reply: scorer([pair], [reply])[0].correct


def load_marking_function(name: str) -> MarkingFunction:
    """Run the file, and return the function. Any failure in either becomes an InputError."""
    file, function_name = split_function(name)
    module = sys.modules[_USER_MODULE] = ModuleType(
        _USER_MODULE
    )  # dataclasses look their module up there
    module.__file__ = file
    try:
        source = Path(file).read_bytes()
    except OSError as error:
        raise InputError(f"--mark: cannot read {file} ({error.strerror}).") from error
    try:
        # An import would write a __pycache__ beside the file, and might run a stale one.
        exec(compile(source, file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"--mark: importing {file} failed with {described(error)}") from error
    function = getattr(module, function_name, None)
    if not callable(function):
        raise InputError(f"--mark: {file} has no function `{function_name}`.")

    def checked(pair: Pair, reply: str) -> bool | None:
        try:
            verdict = function(pair, reply)
            is_verdict = verdict in (True, False, None)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"--mark: {name} failed on question {pair.id} with {described(error)}"
            ) from error
        if not is_verdict:
            raise InputError(
                f"--mark: {name} must return True, False or None, not {repr(verdict)[:40]}."
            )
        return None if verdict is None else bool(verdict)

    return checked
