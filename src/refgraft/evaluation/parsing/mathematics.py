"""Find the number or formula that a reply gives, and compare it with a known one.

This module only picks the formula out of the prose. math-verify parses and compares it, except for
plain decimals, which need no sympy.

math-verify runs in a process of its own, which can be limited. A reply such as `9^{9^{9^9}}` can
keep sympy inside one C call until memory runs out. math-verify's own timeouts cannot interrupt
that, and work only on the main thread.
"""

import atexit
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from refgraft.errors import RefgraftError
from refgraft.evaluation.parsing.replies import (
    DENIAL,
    answering_part,
    commits,
    has_rival_box,
    reconsiders,
    retracts,
    sentences,
    statements,
    without_latex_text,
)
from refgraft.evaluation.parsing.words import NUMBER_WORD

_UNSIGNED = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)"
_DECIMAL = re.compile(rf"([-+]?{_UNSIGNED}) ?(%)?")
_FRACTION = re.compile(r"-?(?:\d+ )?\d+ ?/ ?\d+|-?[\d.]+ ?\\times ?10\^\{?[-+]?\d+\}?")
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "dozen": 12}
_SCALED = re.compile(rf"(\d[\d,]*(?:\.\d+)?) +({'|'.join(_SCALES)})\b", re.IGNORECASE)
_SUFFIXES = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "bn": 10**9}
_SPELLINGS = [
    (r"<<[^<>]*>>", ""),  # GSM8K's calculator notes
    (r"\A\s*(?:A:|\([A-E]\)) +(?=\S)", ""),
    (r"(?<!\S)\*([^*\s]+)\*(?![\w(])", r"\1"),
    (r"(?<=\d) (\d+)/(\d+)\b", r"\\frac{\1}{\2}"),
    (r"(?<=\d)(?:\{,\}|,\\!|\\,)\s?(?=\d{3})", ","),
    (r"\\?[$€£¥₹]|(?<!\\)\\[()\[\]!]|\\(?:left|right|displaystyle)\b|`", ""),
    (r"(?<![\w)])\*\*(?=\S)|(?<=\S)\*\*(?![\w(])", ""),
    (r"(?:\^ ?\{?\\circ\}?|°)(?: ?[CF]\b)?", ""),
    (r"(?<!\\)\\[ ,;:]|\\q?quad\b|\s+", " "),
    (r" {2,}", " "),
    (r"\\%| ?\bper ?cent\b", "%"),
    (r"−|–|\b(?:[Nn]egative|[Mm]inus) ", "-"),
    (r"×|·|(?<=\d) x (?=\d)", r" \\times "),
    (r"\*\*", "^"),
    (r"÷", "/"),
    (r"²", "^2"),
    (r"³", "^3"),
    (r"π|(?<![\\a-zA-Z])pi\b", r"\\pi "),
    (r"√(\d+|\w)", r"\\sqrt{\1}"),
    (r"√|(?<![\\a-zA-Z])sqrt\b", r"\\sqrt"),
    (r"(?<![\\a-zA-Z])(sin|cos|tan|log|ln|exp)\b", r"\\\1"),
    (r"\\sqrt ?\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"(?<=\d)[eE]([-+]?\d+)\b", r" \\times 10^{\1}"),
    (r"\\[dt]frac", r"\\frac"),
    (r"≈|\\approx\b", "="),
]
_UNIT = r"(?:[ckm]m|[km]g|m[lL]|ft|lbs?|oz|hrs?|mph|min|sec|sq|st|nd|rd|th|[ap]m)"
_SHORT_WORD = r"(?i:is|of|or|so|in|to|be|we|it|at|by|on|as|an|if|no|he|my|up|do|us|me|go)"
# Letters that touch a digit or a command are variables, unless they spell a unit.
_PROSE = re.compile(
    r"(?:(?<![\w\\])(?<!\\begin\{)(?<!\\end\{)"
    rf"(?:[^\W\d_]{{3,}}|[^\W\d_]+(?=['’][a-z])|{_SHORT_WORD}|[aAI](?= [a-z]{{2}})|(?<=\d )[mgshL])"
    rf"|(?<![a-zA-Z\\]){_UNIT})(?![^\W\d_])(?:['’/-][a-z]+)*(?:\^\{{?[23]\}}?)?"
)
_QUALIFIED_BEFORE = re.compile(
    rf"{DENIAL}[^,;:]*\Z|\b(?:if|whether|suppose|assume)\b[^,;:]*\Z|\b(?:than|at least|at most|over"
    r"|under|above|below|up to|between|(?:half|third|quarter|root|multiple|factor) of"
    r"|twice|no longer|before|after|until|prior to|of (?:the|these|those|his|her|their)) \Z",
    re.IGNORECASE,
)
_QUALIFIED_AFTER = re.compile(
    r"[a-z ]{0,20}\?|.*\b(?:but|however)\b|,? ?\(?(?:or|below|(?:less|more|fewer) than"
    r"|squared|cubed|factorial|plus|and an? \w+|halves|thirds|quarters"
    r"|\w+illions?|hundred\w*|thousand\w*|tenths|is(?: not|n['’]t| wrong| incorrect| too))\b",
    re.IGNORECASE,
)
_UNIT_ONLY = re.compile(  # "pears", "square feet", "dollars a day"
    r"(?: ?\b(?!(?:and|then|but|so|is|are|to|of|the|in)\b)[^\s,:]+(?!\S)){0,2}"
    r"(?: (?:a|per) \w+| in total| in all)?[ .!]*"
)
_CIRCUMSTANCE = re.compile(
    r"\b(?:in|for|after|over|from|on|of|the|all|each|with|make|buy) \Z", re.I
)
_ASIDE = re.compile(
    r",? (?:because|since)\b|, (?:which|as|not)\b| and not\b| \((?!or |no,)(?=[a-z]{2}|[^()]*=)"
)
_CONCLUSION = re.compile(r"[* ]*(?:so|therefore|thus|hence|in total|altogether|actually)\b", re.I)
_STEP = re.compile(r"[*# -]*(?:first|next|step|let|we (?:need|know))\b", re.IGNORECASE)
_CHECK = re.compile(r"[*# (-]*(?:\w+\W+){0,2}(?:check|verif)", re.IGNORECASE)
_AS_A_RATE = re.compile(r"(?:that|this)(?: is|['’]s) [^=]*\b(?:per|each)\b[^=]*\Z", re.IGNORECASE)
_AT_THE_START = re.compile(r"\b(?:start|beg[aiu]n|initial|original|at first)", re.IGNORECASE)
_YEAR = re.compile(r"\bin \d{4}\b")
_COURTESY = re.compile(r"(?:I )?hope\b|let me know|feel free|would you like|\W*\Z", re.IGNORECASE)
_LONGEST_SENTENCE = 1000  # characters

_lock = threading.Lock()
_workers: dict[int, "subprocess.Popen[str]"] = {}  # by our process id, since a fork needs its own


class _Formula(NamedTuple):
    text: str
    before: str  # the prose between it and the formula before
    after: str


def known_formula(known: str) -> str | None:
    """The known answer's formula, without any unit, or None if it is not one formula."""
    formulas = _formulas(known, is_list=True) if len(known) <= _LONGEST_SENTENCE else []
    if (
        len(formulas) != 1
        or formulas[0].before.strip()
        or not _UNIT_ONLY.fullmatch(formulas[0].after)
    ):
        return None
    return formulas[0].text


def is_number(formula: str) -> bool:
    formula = re.sub(r"\\frac\{(\d+)\}\{(\d+)\}", r" \1/\2", formula).replace("- ", "-").strip()
    return bool(_DECIMAL.fullmatch(formula) or _FRACTION.fullmatch(re.sub(" +", " ", formula)))


def looks_like_mathematics(known: str) -> bool:
    """Dates, codes, scores and plain lists do not: their order and their zeros matter."""
    formula = known_formula(known)
    if formula is None or ("\\" not in known and _PROSE.search(_respelled(known))):
        return False
    if is_number(formula):
        return not re.match(r"0\d", formula)
    is_bracketed = re.fullmatch(r"[(\[][^,]*\d[^,]*,[^,]+[)\]]", formula)
    is_algebra = re.search(r"\\[a-z{]|\w\^|[a-z\d] ?[+=<>] ?[-a-z\d]|\d[a-z] ?- ?\w", formula)
    is_term = re.fullmatch(r"-?\d+[abcnp-rtx-z]{1,2}", formula)  # "2x", but not "5m" or "1990s"
    return bool(is_bracketed or is_algebra or is_term)


def same_value(known: str, reply: str, question: str = "") -> bool | None:
    """Whether the reply's answer equals the formula `known`, or None if that cannot be told."""
    given = _given_formula(answering_part(reply), known, question)
    if given is None:
        return None
    if given == known:
        return True
    if is_number(known):
        if re.fullmatch(r"-?\d+,\d{1,2}", given):
            return None  # a decimal comma, or a list
        given = _written_out(given)
    first, second = _DECIMAL.fullmatch(known), _DECIMAL.fullmatch(given)
    if first and second:
        a, b = (Decimal(match[1].replace(",", "")) for match in (first, second))
        if first[2] == second[2]:
            return a == b
        return a == b or (a == b * 100 if first[2] else a * 100 == b)
    return are_equivalent(known, given)


def _written_out(number: str) -> str:
    """`1 200` and `1.2k` → `1200`."""
    if re.fullmatch(r"-?[1-9]\d{0,2}(?: \d{3})+(?:\.\d+)?", number):
        return number.replace(" ", "")
    if short := re.fullmatch(rf"(-?{_UNSIGNED})({'|'.join(_SUFFIXES)})", number):
        return f"{Decimal(short[1].replace(',', '')) * _SUFFIXES[short[2]]:f}"
    return number


def _given_formula(reply: str, known: str, question: str) -> str | None:
    """The last stated answer, or else the one that the reply opens or ends with."""
    for statement in reversed(statements(reply)):
        text = reply[statement.start : statement.end]
        sentence = text if statement.is_boxed else "".join(sentences(text)[:1])
        before = reply[max(0, statement.start - 30) : statement.start]
        rest = text.removeprefix(sentence) + reply[statement.end :]
        if not statement.is_boxed and not _is_answer(sentence, before, rest):
            continue
        is_denied = re.search(rf"{DENIAL}\W*boxed ?\{{\Z", before)
        if is_denied or retracts(sentence[-1:] + rest) or has_rival_box(reply, statement):
            return None
        stated = _formula_in(sentence, known, question)
        return None if _gives_another(rest, stated, known, question) else stated
    return _unstated(reply, known, question)


def _gives_another(rest: str, stated: str | None, known: str, question: str) -> bool:
    """Whether the text after a stated answer goes on to a different one."""
    later = [sentence for sentence in sentences(rest) if commits(sentence)]
    if re.fullmatch(rf"[*$ ]*-?{_UNSIGNED}[*.]*", last_line := rest.rpartition("\n")[2]):
        later.append(last_line)
    given = [_formula_in(sentence, known, question) for sentence in later]
    if reconsiders(rest):
        given.append(_unstated(rest, known, question))
    return any(formula not in (None, stated) for formula in given)


def _is_answer(sentence: str, before: str, rest: str) -> bool:
    """Whether a statement holds a formula. "Answer:" may also be the heading of some working."""
    is_heading = re.search(r"(?i)(?<!final )answer[*:\s]+\Z", before) and re.search(r"\d", rest)
    if is_heading:
        return _is_only_a_formula(sentence)
    return bool(_formulas(sentence[:_LONGEST_SENTENCE], is_list=False))


def _unstated(reply: str, known: str, question: str) -> str | None:
    """A concluding sentence, or else a formula that opens the reply, or else the last sentence."""
    parts = [sentence for sentence in sentences(reply) if not _COURTESY.match(sentence)]
    if not parts:
        return None
    first, last = parts[0], parts[-1]
    formulas = _formulas(last[:_LONGEST_SENTENCE], is_list=False)
    is_conclusion = _CONCLUSION.match(last) or (formulas and commits(last))
    if len(parts) > 1 and _is_only_a_formula(first) and not is_conclusion:
        if _is_only_a_formula(parts[1]) and parts[1] != first:
            return None  # a list of guesses
        is_numbered_step = re.match(r"1\. +\S|\d\. +(?:Next|Then|Now)", reply)
        may_be_working = formulas and _PROSE.search(_respelled(first))  # "24 in one box."
        if not is_numbered_step and not may_be_working:
            return None if retracts(reply) else _formula_in(first, known, question)
        if _is_only_a_formula(last) or (may_be_working and "=" not in last):
            return None
    # A last sentence that was cut off is working, and not yet an answer.
    is_whole = re.search(r"[.!][*\"]*\Z", last) or (
        formulas and _UNIT_ONLY.fullmatch(formulas[-1].after)
    )
    if _STEP.match(last) or not (is_whole or _ASIDE.search(last)):
        return None
    if not is_conclusion and _is_side_remark(parts, question):
        return None
    return _formula_in(last, known, question)


def _is_side_remark(parts: list[str], question: str) -> bool:
    """Whether the last sentence checks a result, restates it as a rate, or gives a first value."""
    last = parts[-1]
    follows_number = any(re.search(r"\d", part) for part in parts[:-1])
    is_check = _CHECK.match(last) or ("=" in last and any(map(_CHECK.match, parts[-2:])))
    if follows_number and (is_check or _AS_A_RATE.match(last)):
        return True
    is_first_value = _AT_THE_START.search(last) and len(re.findall(_UNSIGNED, last)) == 1
    return bool(is_first_value) and not (_YEAR.search(last) or _AT_THE_START.search(question))


def _is_only_a_formula(sentence: str) -> bool:
    formula = known_formula(_ASIDE.split(sentence)[0])
    return formula is not None and "=" not in formula and not sentence.endswith(":")


def _formula_in(sentence: str, known: str, question: str) -> str | None:
    """The one formula that a sentence asserts."""
    if len(sentence) > _LONGEST_SENTENCE or retracts(sentence.partition(" ")[2]):
        return None
    sentence = re.split(r",? so (?!that)", sentence)[-1]
    if _formulas(head := _ASIDE.split(sentence)[0], is_list=False):
        sentence = head
    is_list = not is_number(known) and bool(re.search(r",|\\pm", known))
    formulas = _formulas(sentence, is_list)
    if len(formulas) > 1:  # "$64 for 16 glasses" repeats a number from the question
        given = set(re.findall(_UNSIGNED, question))
        formulas = [f for f in formulas if not (f.text in given and _CIRCUMSTANCE.search(f.before))]
    if not formulas or any(re.search(r"\bor\b", formula.before) for formula in formulas[1:]):
        return None
    *earlier, last = formulas
    is_result = "=" in last.text and not any("=" in formula.text for formula in earlier)
    if not is_result and any(formula.text != last.text for formula in earlier):
        return None
    if _QUALIFIED_BEFORE.search(last.before) or _QUALIFIED_AFTER.match(last.after.lstrip()):
        return None
    is_detail = re.search(r"\b(?:in|for|from|on|with|across) \Z", last.before)
    if is_detail and NUMBER_WORD.search(last.before.lower()):
        return None  # "twenty-four pears in 4 baskets"
    if "=" not in last.text or "=" in known or (is_list and last.text.count("=") > 1):
        return last.text
    left, *_, right = last.text.split("=")
    letters = re.sub(r"\\[a-zA-Z]+", "", left).strip()
    is_unsolved = re.search("[a-z]", letters) and not re.fullmatch(r"\w(?:_\S+|\(.*\))?", letters)
    return None if is_unsolved or left.endswith(("<", ">", "!")) else right.strip() or None


def _formulas(sentence: str, is_list: bool) -> list[_Formula]:
    """The stretches of a sentence that are not words. `is_list` keeps "1, 2 and 3" together."""
    text = _respelled(sentence)
    if is_list:
        text = re.sub(r",? (?:and|or) ", ", ", text)
    masked = _PROSE.sub(lambda word: "\0" * len(word[0]), text)
    if not is_list and not re.search(r"[(\[{][^)\]}]*, ", masked):
        masked = re.sub(r"[,;] ", "\0\0", masked)
    spans = []
    for stretch in re.finditer(r"[^\0]+", masked):
        core = re.sub(r"\A(?:[ ,;:\"'_)]|\.(?!\d))+", "", stretch[0])
        start = stretch.end() - len(core)
        core = core.rstrip(" .,;:?\"'_(")
        core = core.removesuffix("!") if core.endswith("!") and start else core
        if re.search(r"\d|\\[a-z]", core) or (core and core == text.strip(" .")):
            spans.append((start, start + len(core)))
    ends, starts = [0, *(end for _, end in spans)], [*(start for start, _ in spans), len(text)]
    return [
        _Formula(text[start:end], text[ends[at] : start], text[end : starts[at + 1]])
        for at, (start, end) in enumerate(spans)
    ]


def _respelled(text: str) -> str:
    """Without currency, emphasis or LaTeX delimiters, and with symbols as LaTeX spells them."""
    text = without_latex_text(text)
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    return _SCALED.sub(_multiplied, text).strip()


def _multiplied(scaled: re.Match[str]) -> str:
    return f"{Decimal(scaled[1].replace(',', '')) * _SCALES[scaled[2].lower()]:f}"


@lru_cache(maxsize=4096)
def are_equivalent(known: str, given: str) -> bool | None:
    """Compare two LaTeX formulas. None if either cannot be read, or the limits were reached."""
    with _lock:
        try:
            worker = _workers.get(os.getpid()) or _start_worker()
            assert worker.stdin
            assert worker.stdout
            print(json.dumps([known, given]), file=worker.stdin, flush=True)
            line = worker.stdout.readline()
        except BaseException:  # after Ctrl-C, its next line would answer the wrong question
            _stop_worker()
            raise
        if not line:
            _stop_worker()
        verdict: bool | None = json.loads(line or "null")
        return verdict


def _start_worker() -> "subprocess.Popen[str]":
    worker = _workers[os.getpid()] = subprocess.Popen(
        [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py"))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,  # a notebook's interrupt must not end it between questions
    )
    assert worker.stdout
    if (status := worker.stdout.readline().strip()) != "ready":
        raise RefgraftError(f"math-verify could not start: {status or 'its process ended'}.")
    return worker


@atexit.register
def _stop_worker() -> None:
    if worker := _workers.pop(os.getpid(), None):
        with suppress(BrokenPipeError), worker:
            worker.kill()
