"""Put messages through a model's chat template, and check that each comes out.

Templates are programs, so we learn how one behaves by giving it placeholder messages once.
"""

import hashlib
import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

import jinja2

from refgraft.data import tools as tool_use
from refgraft.data.rendering import OUR_RENDERING, Rendering
from refgraft.data.types import AFTER_BOS, Message
from refgraft.engine.thoughts import ThoughtMarks, marks_in_example, marks_named, without_space
from refgraft.errors import InputError, first_line
from refgraft.logs.harness_chat import as_the_harness_wrote
from refgraft.results.records import TemplateRecord

log = logging.getLogger(__name__)

PINNED_DATE = date(2024, 7, 26)  # what Llama 3's templates print when they have no clock
# A template that prints a list of parts as it stands doubles the backslash, and so loses these.
_QUESTION, _THOUGHT, _REPLY = r"The\question", r"The\thought", r"The\reply"
_FLAG = re.compile(r"""(?<=["'])/\w+(?=["'])""")  # as in SmolLM3's "/think"
_TOOL = {
    "name": "the_tool",
    "description": "A tool.",
    "parameters": {"type": "object", "properties": {}},
}
_TOOLS = json.dumps([{"type": "function", "function": _TOOL}])


class _Layout(NamedTuple):
    """A way to hand messages to a template."""

    as_parts: bool  # content is a list of typed parts, as multimodal templates want
    merges_system: bool  # the system message opens the first user message
    tools: str | None = None  # their definitions, as JSON


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    for position, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return position
    return min(len(first), len(second))


def without_prefill(turns: tuple[Message, ...]) -> tuple[tuple[Message, ...], str]:
    return (turns[:-1], turns[-1].content) if turns[-1].role == "assistant" else (turns, "")


class ChatTemplate:
    """A tokenizer's chat template. Without one, messages are joined by newlines."""

    def __init__(self, tokenizer: Any, rendering: Rendering = OUR_RENDERING) -> None:
        self._tokenizer, self._rendering = tokenizer, rendering
        self._date = rendering.date or PINNED_DATE
        self._problems: dict[tuple[tuple[str, ...], _Layout, bool], str | None] = {}
        self._has_warned_of_tools = False

    @cached_property
    def text(self) -> str:
        if not self._tokenizer.chat_template:
            return ""
        try:
            return str(self._tokenizer.get_chat_template())
        except ValueError as error:
            raise InputError("the model has several chat templates, and no default.") from error

    @property
    def record(self) -> TemplateRecord | None:
        if not (given := self._tokenizer.chat_template):
            return None
        text = given.get("default", "") if isinstance(given, dict) else given
        return TemplateRecord(
            sha256=hashlib.sha256(text.encode()).hexdigest(),
            text=text,
            date=self._date.isoformat() if _reads_clock(text) else None,
        )

    def render(self, prompt: tuple[Message, ...], thinking: bool = False) -> str:
        """The text up to where the model goes on: the end of the prefill, if there is one."""
        turns, prefill = without_prefill(prompt)
        after_bos = ""
        if turns and turns[0].role == AFTER_BOS:
            after_bos, turns = turns[0].content, turns[1:]
        if any(turn.role == AFTER_BOS for turn in turns):
            raise InputError(f"a `{AFTER_BOS}` message must come first.")
        if self._rendering.chat:
            return self._as_logged(turns, prefill, thinking)
        tools, turns = tool_use.split_off_tools(turns)
        if tools and not self.takes_tools:
            turns = self._tools_as_text(tools, turns) if tools.role == tool_use.TOOLS else turns
            tools = None
        if not self.text:
            plain = tool_use.calls_as_text(turns) if tool_use.has_calls(turns) else turns
            return after_bos + "".join(turn.content + "\n" for turn in plain) + prefill
        # A prefill starts the reply, unless it opens a thought itself.
        thinking = thinking and (not prefill or self._opens_thought(prefill))
        text = self._placed(turns, thinking, tools and tools.content)
        if after_bos:
            start = len(self._bos) if text.startswith(self._bos) else 0
            text = text[:start] + after_bos + text[start:]
        if not thinking or not self.marks.are_known:
            return text + self._up_to_reply(text, prefill) + prefill
        if prefill and self.marks.just_opened(text):
            text = text.rstrip().removesuffix(self.marks.opening.strip())
        return text + prefill

    def _as_logged(self, turns: tuple[Message, ...], prefill: str, thinking: bool) -> str:
        """The harness's own text. A thought that it opens is closed only to read an answer."""
        template = self._pinned_text if _reads_clock(self.text) else None
        try:
            text, is_whole = as_the_harness_wrote(
                self._rendering, self._tokenizer, template, turns, prefill, self._takes_parts
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the chat template refuses it: {first_line(error)}") from error
        if is_whole or (thinking and not prefill):
            return text
        return text + self._up_to_reply(text, prefill) + prefill

    def written_calls(self, prompt: tuple[Message, ...], reply: tuple[Message, ...]) -> str:
        """What the model would write after `prompt` to give this reply, which calls tools."""
        turns, _ = without_prefill(prompt)
        whole = self.render((*turns, *reply, Message(tool_use.RESULT, "?")))
        text = whole[shared_length(whole, self.render(turns)) :]
        ending = self.reply_ending.strip().split("\n")[0] or "\n"
        return "".join(text.partition(ending)[:2])

    @cached_property
    def takes_tools(self) -> bool:
        layout = _Layout(self._takes_parts, False, _TOOLS)
        return (
            bool(self.text)
            and "the_tool" in self._attempt([Message("user", "?")], layout, False)[0]
        )

    @cached_property
    def _writes_calls(self) -> bool:
        """Some templates list the tools, but leave the model's earlier calls out."""
        turns = [
            Message("user", "?"),
            tool_use.calls_message([("the_call", {})]),
            Message(tool_use.RESULT, "?"),
        ]
        chat = tool_use.as_chat(turns, self._takes_parts)
        chat[-1]["name"] = "another"
        with suppress(jinja2.TemplateError, TypeError):
            return "the_call" in self._apply(chat, False, tools=_TOOLS)
        return False

    def _tools_as_text(self, tools: Message, turns: tuple[Message, ...]) -> tuple[Message, ...]:
        if not self._has_warned_of_tools:
            self._has_warned_of_tools = True
            log.warning("The chat template takes no tools, so the system message describes them.")
        return tool_use.tools_as_text(tools, turns)

    def thought_opening(self, text: str) -> str:
        """What opens a thought after `text`, a prompt that was rendered with thinking on."""
        marks = self.marks
        is_decided = marks.just_opened(text) or text.rstrip().endswith(marks.closing.strip())
        return marks.opening if self.text and marks.are_known and not is_decided else ""

    def _opens_thought(self, prefill: str) -> bool:
        return prefill.lstrip().startswith(self.marks.opening.strip())

    def split_thought(self, written: str, is_open: bool = False) -> tuple[str | None, str]:
        """Returns `(thought, reply)` of what a model wrote. The thought is None if it had none."""
        thought, reply = self.marks.split(written, is_open)
        header = self._reply_header  # a model that skips its thought writes this itself
        return thought, reply.removeprefix(header) if header.strip() else reply

    @cached_property
    def marks(self) -> ThoughtMarks:
        thought = {"type": "thinking", "thinking": _THOUGHT}
        fields = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), _THOUGHT)
        for example in (
            self._message("assistant", _REPLY, self._takes_parts) | fields,
            {"role": "assistant", "content": [thought, {"type": "text", "text": _REPLY}]},
        ):
            before, _, rest = self._after_question(example, thinking=True).partition(_THOUGHT)
            between, has_reply, _ = rest.partition(_REPLY)
            opened = self._after_question(thinking=True)
            if has_reply and (marks := marks_in_example(opened, before, between)):
                return marks
        return marks_named(self.text, self._reply_header, self._tokenizer.get_added_vocab())

    @cached_property
    def reply_ending(self) -> str:
        """What the template writes after a reply."""
        return self._example_reply.partition(_REPLY)[2]

    @cached_property
    def _example_reply(self) -> str:
        return self._after_question(self._message("assistant", _REPLY, self._takes_parts))

    @cached_property
    def _generation_prompt(self) -> str:
        return self._after_question()

    @cached_property
    def _reply_header(self) -> str:
        """What the template puts between its generation prompt and a reply, such as a channel."""
        before, has_reply, _ = self._example_reply.partition(_REPLY)
        follows = has_reply and before.startswith(self._generation_prompt)
        return before.removeprefix(self._generation_prompt) if follows else ""

    @cached_property
    def _bos(self) -> str:
        """Empty where the tokenizer's BOS only opens each turn, as SmolLM2's does."""
        bos = str(self._tokenizer.bos_token or "")
        return "" if bos in self._generation_prompt else bos

    @cached_property
    def _takes_parts(self) -> bool:
        with_text, with_parts = (
            self._problem_with_roles(
                ("user",), _Layout(as_parts, merges_system=False), thinking=False
            )
            for as_parts in (False, True)
        )
        return with_text is not None and with_parts is None

    def _up_to_reply(self, text: str, prefill: str) -> str:
        """What must follow `text`, which ends in the generation prompt, for a reply to start."""
        header, marks = self._reply_header, self.marks
        if marks.just_opened(text):  # some templates open a thought whatever they are told
            return header if marks.end in header else marks.closing
        if header.isspace():
            # "Assistant:" needs its space. After a tag, as Mistral's, stored locks expect none.
            return header if prefill[:1].strip() and not text.endswith(("]", ">")) else ""
        # Qwen's instruct models write an empty thought into past turns, and never generate one.
        return "" if marks.is_empty_thought(header) else header

    def _placed(self, turns: tuple[Message, ...], thinking: bool, tools: str | None) -> str:
        """The turns and the generation prompt, in the first layout that loses no message."""
        if tool_use.has_calls(turns):
            if self.takes_tools and self._writes_calls:
                text, lost = self._attempt(
                    turns, _Layout(self._takes_parts, False, tools), thinking
                )
                if not lost:
                    return text
            turns = tool_use.calls_as_text(turns)
        roles = tuple(turn.role for turn in turns)
        can_merge = len(turns) > 1 and roles[0] == "system"
        problem = None
        for merges_system in (False, True) if can_merge else (False,):
            layout = _Layout(self._takes_parts, merges_system, tools)
            # Placeholders go first, since a short message such as "A" may be found by accident.
            if not (problem := self._problem_with_roles(roles, layout, thinking)):
                text, problem = self._attempt(turns, layout, thinking)
            if not problem:
                return text
        name = self._tokenizer.name_or_path
        raise InputError(f"the chat template {f'of {name} ' if name else ''}{problem}")

    def _problem_with_roles(
        self, roles: tuple[str, ...], layout: _Layout, thinking: bool
    ) -> str | None:
        """What goes wrong with any conversation that has these roles."""
        key = (roles, layout, thinking)
        if key not in self._problems:
            turns = [Message(role, rf"Message\{n}.") for n, role in enumerate(roles)]
            self._problems[key] = self._attempt(turns, layout, thinking)[1]
        return self._problems[key]

    def _attempt(
        self, turns: Sequence[Message], layout: _Layout, thinking: bool
    ) -> tuple[str, str | None]:
        """Returns the text, and what is wrong with it."""
        given = list(turns)
        if layout.merges_system:
            given[:2] = [Message(turns[1].role, f"{turns[0].content}\n\n{turns[1].content}")]
        try:
            text = self._apply(
                tool_use.as_chat(given, layout.as_parts), thinking, tools=layout.tools
            )
        except (jinja2.TemplateError, TypeError) as error:
            return "", f"refuses it: {first_line(error)}"
        for number, turn in enumerate(turns, 1):
            if not self._survived(turn, text):
                return text, f"drops or changes message {number} ({turn.role})."
        return text, None

    def _survived(self, turn: Message, text: str) -> bool:
        """Templates may change white space, and leave out their own flags and earlier thoughts."""
        if turn.content.strip() in text:
            return True
        if turn.role == tool_use.CALLS:
            return all(call["name"] in text for call in json.loads(turn.content))
        if turn.role == tool_use.RESULT:  # some templates write it as JSON
            return json.dumps(turn.content, ensure_ascii=False)[1:-1] in text
        kept = self.marks.split(turn.content)[1] if turn.role == "assistant" else turn.content
        for flag in sorted(_FLAG.findall(self.text), key=len, reverse=True):
            kept, text = kept.replace(flag, ""), text.replace(flag, "")
        return without_space(kept) in without_space(text)

    def _after_question(self, reply: dict[str, Any] | None = None, thinking: bool = False) -> str:
        """What follows a question: this reply's turn, or else the generation prompt."""
        if self.text:
            question = self._message("user", _QUESTION, self._takes_parts)
            with suppress(jinja2.TemplateError, TypeError):
                text = self._apply([question, reply] if reply else [question], thinking, not reply)
                return text.rpartition(_QUESTION)[2]
        return ""

    def _apply(
        self,
        messages: list[dict[str, Any]],
        thinking: bool,
        prompts: bool = True,
        tools: str | None = None,
    ) -> str:
        has_own = tools and isinstance(self._tokenizer.chat_template, dict)  # named `tool_use`
        text: str = self._tokenizer.apply_chat_template(
            messages,
            tools=json.loads(tools) if tools else None,
            chat_template=None if has_own else self._pinned_text,
            tokenize=False,
            add_generation_prompt=prompts,
            enable_thinking=thinking,
            thinking=thinking,  # DeepSeek's and Granite's name for it
        )
        return text

    @cached_property
    def _pinned_text(self) -> str:
        """The template, after a macro that replaces the clock which transformers gives it."""
        if not _reads_clock(self.text):
            return self.text
        codes = sorted(set(re.findall(r"(?<!\{)%-?[A-Za-z]", self.text)))
        filters = "".join(f" | replace({code!r}, {self._date.strftime(code)!r})" for code in codes)
        macro = "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"
        return macro + self.text

    @staticmethod
    def _message(role: str, text: str, as_parts: bool) -> dict[str, Any]:
        return tool_use.as_chat([Message(role, text)], as_parts)[0]


def _reads_clock(template: str) -> bool:
    return "strftime_now" in template
