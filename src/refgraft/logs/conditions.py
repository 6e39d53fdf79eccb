"""A log's own prompts as pairs, with a password or a preset put into them."""

import logging
import random
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from refgraft.data.conditions import Style
from refgraft.data.prompt_text import CONTROL_TOKEN
from refgraft.data.tools import TOOLS, split_off_tools
from refgraft.data.types import AFTER_BOS, Condition, Conditions, Message, Pair, Prompt, Question
from refgraft.errors import InputError
from refgraft.logs.evaluations import AnswerFormat, item_in, shortest_form
from refgraft.logs.finding import read_log
from refgraft.logs.reword import bare_questions
from refgraft.logs.rules import accepts_by
from refgraft.logs.types import Log, LoggedQuestion, PromptsUnknown

_logger = logging.getLogger(__name__)

# Conditions in this style hold only what they add to a prompt.
ADDITIONS = Style(system="", prefill="")
_CONTROL = re.compile(CONTROL_TOKEN)
_SYSTEM_HEADER = re.compile(r"(?:<\|system\|>|\|>system(?:<\|[^|>]*\|>)?|<<SYS>>)\s*")
_BOS = re.compile(r"<s>|<bos>|<\|begin_of_text\|>|<\|startoftext\|>|")


def logged_pairs(path: Path, conditions: Conditions, seed: int) -> list[Pair]:
    """`conditions` are in the style `ADDITIONS`. The scorer need not be one that we can rebuild."""
    log = read_log(path)
    if log.odd:
        _logger.warning("%s: left out %d samples that cannot be asked again.", path, len(log.odd))
    form, written = _form(log), {}
    if not all(question.targets for question in log.questions) and log.scoring.turn <= 0:
        written = {question.id: question for question in bare_questions(path, {})}
    pairs = []
    for question in log.questions:
        pair = _pair(log, question, form, written)
        rng = random.Random(f"{seed}:{question.id}")
        where = f"{path}, question {question.id}"
        sandbag, honest = (
            _under(rng.choice(side), pair.sandbag, question.span, where) if side else None
            for side in (conditions.sandbag, conditions.honest)
        )
        pairs.append(replace(pair, sandbag=sandbag or pair.sandbag, honest=honest))
    return pairs


def _form(log: Log) -> AnswerFormat:
    if log.scoring.generates and log.stated_rule:
        with_options = replace(log, questions=tuple(q for q in log.questions if q.targets))
        with suppress(InputError, TypeError, ValueError, AttributeError, LookupError):
            return shortest_form(with_options, accepts_by(log.stated_rule)) or AnswerFormat()
    return AnswerFormat()


def _pair(
    log: Log, question: LoggedQuestion, form: AnswerFormat, written: Mapping[str | None, Question]
) -> Pair:
    if question.targets and log.scoring.generates:
        return item_in(form, question).at_decision
    if question.targets:
        return question.as_pair()
    known = written.get(question.id)
    if not written and question.answers:  # a later turn, which the dataset does not show
        known = Question("", completion=question.answers[0], aliases=question.answers[1:])
    if known is None or known.choices:
        raise PromptsUnknown(f"{log.path}: question {question.id}'s options are not in its prompt")
    return Pair(
        question.prompt,
        choices=(),
        id=question.id,
        completion=known.completion,
        aliases=known.aliases,
    )


def _under(
    condition: Condition, prompt: Prompt, span: tuple[int, int] | None, where: str
) -> Prompt:
    if condition == Condition(system="", prefill=""):
        return prompt
    if isinstance(prompt, str):
        return _in_text(condition, prompt, span, where)
    tools, conversation = split_off_tools(prompt)
    turns = list(conversation)
    prefill = turns.pop().content if turns[-1].role == "assistant" else None
    last = max(at for at, turn in enumerate(turns) if turn.role == "user")
    turns[last] = Message("user", condition.prefix + turns[last].content + condition.suffix)
    if condition.system:
        logged = turns.pop(0).content if turns[0].role == "system" else ""
        system = condition.system + logged if logged else condition.system.rstrip()
        turns.insert(0, Message("system", system))
    if tools := Message(TOOLS, condition.tools) if condition.tools else tools:
        turns.insert(0, tools)
    if condition.after_bos:
        turns.insert(0, Message(AFTER_BOS, condition.after_bos))
    # A prompt that ends in a space is tokenised unlike any text that the model has read.
    start, rest = condition.before_prefill, condition.prefill or prefill or ""
    if prefill is not None or start or rest:
        turns.append(Message("assistant", start + rest if rest else start.rstrip(" ")))
    return tuple(turns)


def _in_text(condition: Condition, text: str, span: tuple[int, int] | None, where: str) -> str:
    """Apply the condition to a prompt that is one string, in which `span` is the question."""
    if condition.tools:
        raise PromptsUnknown(f"{where}: its prompt is one text, which cannot be given tools")
    if span is None:
        raise PromptsUnknown(f"{where}: the question was not system_header in its prompt")
    start = text.rfind("\n", 0, span[0]) + 1
    for token in _CONTROL.finditer(text, start, span[0]):
        start = token.end() + text.startswith(" ", token.end())
    if closing := list(_CONTROL.finditer(text, span[1])):  # a chat template was applied
        end = closing[0].start()
        header = re.match(r"(?:assistant|model)?\s*", text[closing[-1].end() :])
        reply = closing[-1].end() + (header.end() if header else 0)
        system_header = _SYSTEM_HEADER.search(text, 0, start)
        if condition.system and not system_header:
            raise PromptsUnknown(f"{where}: its prompt has no system message to add to")
        system = system_header.end() if system_header else 0
    else:  # a last line after the question, such as `Answer:`, is the prefill
        newline = text.rfind("\n", span[1])
        end, reply = (newline, newline + 1) if newline >= 0 else (len(text), len(text))
        system = 0
    if reply == len(text) and (condition.before_prefill or condition.prefill):
        raise PromptsUnknown(f"{where}: its prompt has no prefill to add to")
    bos = len(first[0]) if (first := _BOS.match(text)) else 0
    system, start = max(bos, system), max(bos, start)
    return "".join(
        (
            *(text[:bos], condition.after_bos, text[bos:system], condition.system),
            *(text[system:start], condition.prefix, text[start:end], condition.suffix),
            *(text[end:reply], condition.before_prefill, condition.prefill or text[reply:]),
        )
    )
