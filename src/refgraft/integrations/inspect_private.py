"""Every use of a private interface of Inspect."""

from inspect_ai._eval.loader import load_tasks
from inspect_ai._util.config import parse_cli_args
from inspect_ai.model._providers.util.hf_handler import (
    parse_tool_call_content,
    parse_unknown_tool_calls,
)
from inspect_ai.solver._task_state import sample_state

__all__ = [
    "load_tasks",
    "parse_cli_args",
    "parse_tool_call_content",
    "parse_unknown_tool_calls",
    "sample_state",
]
