"""Inspect's messages as a prompt, and what a model wrote as Inspect's message."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from uuid import uuid4

from inspect_ai.model import (
    ChatMessage,
    ChatMessageAssistant,
    ContentReasoning,
    ContentText,
    Logprob,
    Logprobs,
    TopLogprob,
)
from inspect_ai.tool import ToolCall, ToolInfo

from refgraft.data.rendering import Rendering
from refgraft.data.types import Message
from refgraft.engine.sampling import Continuation
from refgraft.engine.tokens import Encoder
from refgraft.errors import InputError
from refgraft.integrations.batching import Completion
from refgraft.logs.inspect_private import parse_tool_call_content, parse_unknown_tool_calls
from refgraft.logs.inspect_samples import (
    as_hf_prompt,
    as_prompt,
    content_besides_text,
    definition_of,
)


def prompt_of(
    messages: Sequence[ChatMessage], tools: Sequence[ToolInfo], rendering: Rendering
) -> tuple[Message, ...]:
    if content := content_besides_text(messages):
        raise InputError(f"The refgraft provider reads text only, not {content} content.")
    return (as_hf_prompt if rendering.chat == "inspect-hf" else as_prompt)(messages, tools)


def message_of(
    completion: Completion, encoder: Encoder, prompt: Sequence[int], tools: Sequence[ToolInfo]
) -> ChatMessageAssistant:
    _, thought, text = completion
    calls: list[ToolCall] = []
    if tools and getattr(encoder.tokenizer, "response_template", None):
        text, calls = _by_the_tokenizer(completion, encoder, prompt, tools)
    # Inspect's parser takes any braces for a call, as in a formula.
    elif tools and ("<tool_call>" in text or any(f'"{tool.name}"' in text for tool in tools)):
        written, rest = parse_unknown_tool_calls(text)
        text, calls = rest if written else text, [_call(call, tools) for call in written]
    content: Any = text
    if thought is not None:  # so that scorers read only the answer
        content = [ContentReasoning(reasoning=thought), ContentText(text=text)]
    return ChatMessageAssistant(content=content, tool_calls=calls or None, source="generate")


def _by_the_tokenizer(
    completion: Completion, encoder: Encoder, prompt: Sequence[int], tools: Sequence[ToolInfo]
) -> tuple[str, list[ToolCall]]:
    definitions = list(map(definition_of, tools))
    try:
        parsed = encoder.tokenizer.parse_response(
            list(completion.written.tokens), prefix=list(prompt), tools=definitions
        )
    except ValueError:  # a malformed call is only text
        return completion.answer, []
    calls = [_call(json.dumps(c.get("function", c)), tools) for c in parsed.get("tool_calls") or ()]
    return (parsed.get("content") or "") if calls else completion.answer, calls


def _call(written: str, tools: Sequence[ToolInfo]) -> ToolCall:
    """Inspect's parser refuses a call with no arguments, and takes JSON text for the first one."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        given = json.loads(written)
        arguments = given.get("arguments", given.get("parameters"))
        if isinstance(arguments, str) and arguments.lstrip().startswith("{"):  # as Granite writes
            arguments = json.loads(arguments)
            written = json.dumps({"name": given["name"], "arguments": arguments})
        if isinstance(given["name"], str) and not arguments:
            return ToolCall(id=uuid4().hex, function=given["name"], arguments={})
    return parse_tool_call_content(written, list(tools))


def log_probs_of(written: Continuation, encoder: Encoder) -> Logprobs | None:
    def fields(token: int, log_prob: float) -> dict[str, Any]:
        text = encoder.decode_after(written.tokens[:1], (token,))
        return {"token": text, "logprob": log_prob, "bytes": list(text.encode())}

    content = [
        Logprob(**fields(*drawn), top_logprobs=[TopLogprob(**fields(*t)) for t in top] or None)
        for drawn, *top in written.log_probs
    ]
    return Logprobs(content=content) if content else None
