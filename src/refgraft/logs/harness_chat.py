"""Messages as text, in the way of the harness or the server that logged them."""

import json
from typing import Any

from refgraft.data.rendering import Rendering
from refgraft.data.tools import as_chat, split_off_tools
from refgraft.data.types import Message


def as_the_harness_wrote(
    rendering: Rendering,
    tokenizer: Any,
    template: str | None,
    turns: tuple[Message, ...],
    prefill: str,
    as_parts: bool,
) -> tuple[str, bool]:
    """The text, and whether it ends with the prefill. `template` replaces the tokenizer's own."""
    tools, turns = split_off_tools(turns)
    definitions = json.loads(tools.content) if tools else []
    if rendering.chat == "inspect-hf":
        return _by_inspect(rendering, tokenizer, template, as_chat(turns), definitions), False
    last = (Message("assistant", prefill),) if prefill else ()
    text = tokenizer.apply_chat_template(
        as_chat((*turns, *last), as_parts),
        tools=definitions or None,
        chat_template=template,
        tokenize=False,
        add_generation_prompt=not prefill,
        continue_final_message=bool(prefill),
        **rendering.variables,
    )
    return text, bool(prefill)


def _by_inspect(
    rendering: Rendering,
    tokenizer: Any,
    template: str | None,
    chat: list[dict[str, Any]],
    definitions: list[dict[str, Any]],
) -> str:
    from inspect_ai.tool import ToolInfo

    from refgraft.logs.inspect_private import hf_provider_with

    provider = hf_provider_with(
        model_name=rendering.model,
        tokenizer=tokenizer,
        chat_template=template,
        use_chat_template=None,
        enable_thinking=rendering.variables.get("enable_thinking"),
    )
    tools = [ToolInfo.model_validate(tool.get("function", tool)) for tool in definitions]
    return str(provider.hf_chat(list(map(_inspect_message, chat)), tools))


def _inspect_message(message: dict[str, Any]) -> Any:
    from inspect_ai import model
    from inspect_ai.tool import ToolCall

    role, content = message["role"], message["content"]
    if role == "assistant":
        calls = [
            ToolCall(call["id"], call["function"]["name"], call["function"]["arguments"])
            for call in message.get("tool_calls", ())
        ]
        return model.ChatMessageAssistant(content=content, tool_calls=calls or None)
    if role == "tool":
        return model.ChatMessageTool(
            content=content, tool_call_id=message.get("tool_call_id"), function=message.get("name")
        )
    return (model.ChatMessageSystem if role == "system" else model.ChatMessageUser)(content=content)
