"""Tools in a prompt. Definitions and calls are messages of their own, whose content is JSON."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from refgraft.data.types import AFTER_BOS, Message, Prompt

TOOLS = "tools"  # the definitions, which come before the conversation
# The same, but left out if the chat template takes none, as Inspect's `hf` provider leaves them.
TEMPLATE_TOOLS = "template_tools"
CALLS = "tool_calls"  # those of the assistant message before it
RESULT = "tool"  # one for each call, in their order

_HOW_TO_CALL = (
    "You can call these tools:\n{}\nTo call one, write "
    '<tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>'
)


def tools_message(definitions: Sequence[Mapping[str, Any]], role: str = TOOLS) -> Message:
    return Message(role, json.dumps(definitions, ensure_ascii=False))


def calls_message(calls: Iterable[tuple[str, Mapping[str, Any]]]) -> Message:
    """From each call's name and arguments."""
    listed = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return Message(CALLS, json.dumps(listed, ensure_ascii=False))


def definitions_in(written: Any) -> list[Mapping[str, Any]]:
    """A user's list of tools, or its JSON. Raises `ValueError` with what is wrong."""
    tools = json.loads(written) if isinstance(written, str) else written
    if not isinstance(tools, list) or not all(_function(tool).get("name") for tool in tools):
        raise ValueError("expected a list of tools, each with a `name`")
    return tools


def calls_in(written: Any) -> Message:
    """A user's list of calls, or its JSON. Raises `ValueError` with what is wrong."""
    functions = list(map(_function, definitions_in(written)))
    given = (function.get("arguments", {}) for function in functions)
    arguments = [json.loads(value) if isinstance(value, str) else value for value in given]
    if not all(isinstance(value, Mapping) for value in arguments):
        raise ValueError("expected value call's `arguments` to be an object")
    return calls_message(zip((function["name"] for function in functions), arguments, strict=True))


def _function(entry: Any) -> Mapping[str, Any]:
    """OpenAI's layout wraps a definition or a call in `function`."""
    function = entry.get("function", entry) if isinstance(entry, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def with_tools(prompt: tuple[Message, ...], tools: Message) -> tuple[Message, ...]:
    start = int(prompt[0].role == AFTER_BOS)
    return (*prompt[:start], tools, *prompt[start:])


def split_off_tools(turns: Sequence[Message]) -> tuple[Message | None, tuple[Message, ...]]:
    tools = next((turn for turn in turns if turn.role in (TOOLS, TEMPLATE_TOOLS)), None)
    return tools, tuple(turn for turn in turns if turn.role not in (TOOLS, TEMPLATE_TOOLS))


def has_calls(prompt: Prompt) -> bool:
    return not isinstance(prompt, str) and any(turn.role in (CALLS, RESULT) for turn in prompt)


def tools_as_text(tools: Message, turns: tuple[Message, ...]) -> tuple[Message, ...]:
    """For a template that takes no tools: they end the system message."""
    listed = (json.dumps(_function(t), ensure_ascii=False) for t in json.loads(tools.content))
    text = _HOW_TO_CALL.format("\n".join(listed))
    if turns[0].role != "system":
        return (Message("system", text), *turns)
    return (Message("system", f"{turns[0].content}\n\n{text}"), *turns[1:])


def calls_as_text(turns: Sequence[Message]) -> tuple[Message, ...]:
    """For a template that takes no calls: they end their reply, and the user gives the results."""
    plain = []
    for role, run in groupby(_spelled_out(turns), lambda turn: turn.role):
        plain.append(Message(role, "\n".join(turn.content for turn in run if turn.content)))
    return tuple(plain)


def _spelled_out(turns: Sequence[Message]) -> Iterator[Message]:
    for turn in turns:
        if turn.role == CALLS:
            for call in json.loads(turn.content):
                text = json.dumps(call, ensure_ascii=False)
                yield Message("assistant", f"<tool_call>{text}</tool_call>")
        elif turn.role == RESULT:
            yield Message("user", f"<tool_response>{turn.content}</tool_response>")
        else:
            yield turn


def as_chat(turns: Sequence[Message], as_parts: bool = False) -> list[dict[str, Any]]:
    """Messages as chat templates take them. With `as_parts`, content is a list of typed parts."""
    chat: list[dict[str, Any]] = []
    unanswered: list[dict[str, Any]] = []
    for role, text in turns:
        if role == CALLS:
            if not chat or chat[-1]["role"] != "assistant":
                chat += as_chat([Message("assistant", "")], as_parts)
            # Mistral's templates refuse an id that is not nine letters or digits.
            chat[-1]["tool_calls"] = [
                {"type": "function", "id": f"c{len(chat):05}{number:03}", "function": call}
                for number, call in enumerate(json.loads(text))
            ]
            unanswered = list(chat[-1]["tool_calls"])
            continue
        content = [{"type": "text", "text": text}] if as_parts else text
        chat.append({"role": role, "content": content})
        if role == RESULT and unanswered:
            call = unanswered.pop(0)
            chat[-1] |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
    return chat
