"""Every use of a private interface of Inspect."""

from typing import Any

from inspect_ai._eval.loader import load_tasks
from inspect_ai._util.config import parse_cli_args
from inspect_ai.model._providers.util.hf_handler import (
    parse_tool_call_content,
    parse_unknown_tool_calls,
)
from inspect_ai.model._reasoning import emulate_reasoning_history
from inspect_ai.solver._task_state import sample_state

__all__ = [
    "emulate_reasoning_history",
    "hf_provider_with",
    "load_tasks",
    "parse_cli_args",
    "parse_tool_call_content",
    "parse_unknown_tool_calls",
    "sample_state",
]


def hf_provider_with(**attributes: Any) -> Any:
    """Inspect's `hf` provider with no weights, which can still write a prompt."""
    from inspect_ai.model._providers.hf import HuggingFaceAPI  # it imports torch

    provider = HuggingFaceAPI.__new__(HuggingFaceAPI)
    vars(provider).update(attributes)
    return provider
