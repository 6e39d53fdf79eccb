"""Open an Inspect log with Inspect's own reader, and take prompts and replies from its samples.

Inspect is slow to import, so it is imported only when a log is opened.
"""

from __future__ import annotations

import io
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from refgraft.data.metadata import Metadata, keyed
from refgraft.data.readers.files import format_of, open_bytes, read_text
from refgraft.data.readers.limits import check_archive_size
from refgraft.data.tools import CALLS, TEMPLATE_TOOLS, calls_message, tools_message
from refgraft.data.types import Message, Prompt
from refgraft.errors import InputError, first_fault, first_line
from refgraft.logs.types import OddSample, PromptsUnknown, validated_lines

if TYPE_CHECKING:
    from inspect_ai.event import Event, ModelEvent
    from inspect_ai.log import EvalLog, EvalSample, EvalSpec
    from inspect_ai.model import ChatMessage
    from inspect_ai.tool import ToolInfo

_LOG_FORMATS = (".eval", ".json")
# Inspect counts any other text as 0, although the task's own metric may give it a value.
_SCORE_TEXT = re.compile(r"[CIPN]|(?i:yes|no|true|false)|[-+]?[\d.]+([eE][-+]?\d+)?")
_SPREAD = re.compile(r"std|^var$")


def require_inspect(path: Path) -> None:
    if find_spec("inspect_ai") is None:
        raise InputError(f"{path}: an Inspect log needs Inspect: pip install 'refgraft[inspect]'")


def load(path: Path, *, header_only: bool = False) -> EvalLog:
    """Inspect is given the open file, since it could take a path for a URL."""
    if format_of(path) not in _LOG_FORMATS:
        raise PromptsUnknown(f"{path}: holds Inspect's samples without the rest of their log")
    require_inspect(path)
    from inspect_ai.log import read_eval_log

    is_archive = format_of(path) == ".eval"
    with open_bytes(path) if is_archive else io.BytesIO(read_text(path).encode()) as file:
        try:
            if is_archive:
                check_archive_size(path, file)
            return read_eval_log(
                file, header_only, resolve_attachments=True, format="eval" if is_archive else "json"
            )
        except InputError:
            raise
        except Exception as error:  # a damaged log fails in zip, zstd, JSON or pydantic
            cause = first_fault(error) if isinstance(error, ValidationError) else first_line(error)
            raise InputError(f"{path}: not a readable Inspect log ({cause}).") from error


def samples_of(path: Path, file: EvalLog) -> list[EvalSample]:
    """Every sample of the first epoch, then of the second, and so on."""
    if not file.samples:
        raise InputError(f"{path}: this Inspect log holds no samples; was it --no-log-samples?")
    return sorted(file.samples, key=lambda sample: sample.epoch)


def load_samples(path: Path) -> list[EvalSample]:
    """The samples of a log, or of a JSON Lines file that holds only samples."""
    if format_of(path) in _LOG_FORMATS:
        return samples_of(path, load(path))
    require_inspect(path)
    from inspect_ai.log import EvalSample

    return list(validated_lines(path, EvalSample))


def metadata_by_id(samples: Iterable[EvalSample]) -> dict[str, Metadata]:
    return {str(sample.id): keyed(sample.metadata) for sample in samples}


def provider_of(spec: EvalSpec) -> str:
    return str(spec.model).partition("/")[0]


def first_scorer(file: EvalLog) -> str:
    return next((name for sample in file.samples or () for name in sample.scores or ()), "")


def scores_over_epochs(file: EvalLog, scorer: str) -> dict[str, Any]:
    """By id, each sample's value from the task's first reducer. With none, its epochs' mean."""
    reductions = (entry.samples for entry in file.reductions or () if entry.scorer == scorer)
    if reduced := next(reductions, None):
        return {str(score.sample_id): score.value for score in reduced}
    values = defaultdict(list)
    for sample in file.samples or ():
        if score := (sample.scores or {}).get(scorer):
            values[str(sample.id)].append(score.value)
    return {id: _mean_of(epochs) for id, epochs in values.items()}


def _mean_of(values: Sequence[Any]) -> Any:
    if all(isinstance(value, dict) for value in values):
        return {key: _mean_of([value.get(key) for value in values]) for key in values[0]}
    numbers = [number for number in map(as_number, values) if number is not None]
    return fmean(numbers) if numbers else None


def printed_metric(file: EvalLog, name: str) -> tuple[str, float] | None:
    """A scorer's first metric that is a share, and not the spread of one."""
    scores = (
        score for score in (file.results.scores if file.results else ()) if score.name == name
    )
    for score in list(scores)[:1]:
        for metric, given in score.metrics.items():
            value = as_number(given.value)
            if value is not None and 0 <= value <= 1 and not _SPREAD.search(metric):
                return metric, value
    return None


def targets_of(sample: EvalSample) -> list[str]:
    given = [sample.target] if isinstance(sample.target, str) else sample.target
    return [target.strip() for target in given if target.strip()]


def as_number(value: Any) -> float | None:
    """A score as Inspect's metrics count it. None if it is not one number."""
    from inspect_ai.scorer import value_to_float

    if isinstance(value, int | float) or (isinstance(value, str) and _SCORE_TEXT.fullmatch(value)):
        number = float(value_to_float()(value))
        return None if math.isnan(number) else number  # NaN marks a sample as unscored
    return None


def _solver_and_scorer_events(sample: EvalSample) -> tuple[list[Event], list[Event]]:
    """Older logs have steps in place of spans. A step has no id, so it is never closed here."""
    solving: list[Event] = []
    scoring: list[Event] = []
    open_spans = set()
    for event in sample.events:
        if event.event in ("span_begin", "step") and event.type in ("scorers", "scorer"):
            open_spans.add(getattr(event, "id", None))
        (scoring if open_spans else solving).append(event)
        if event.event == "span_end":
            open_spans.discard(event.id)
    return solving, scoring


def calls_of(spec: EvalSpec, sample: EvalSample) -> list[ModelEvent]:
    """The solver's answered requests to the model that is evaluated."""
    return [
        event
        for event in _solver_and_scorer_events(sample)[0]
        if event.event == "model" and event.model == spec.model and not event.role
        if event.output.choices and not event.error and not event.output.error
    ]


def graders_of(sample: EvalSample, scorer: str) -> list[str]:
    """The models that this scorer called."""
    called: list[str] = []
    for event in _solver_and_scorer_events(sample)[1]:
        if event.event == "model":
            called.append(event.model)
        elif event.event == "score":
            if (event.scorer or scorer) == scorer:
                break
            called.clear()
    return called


def hf_config(call: ModelEvent, *keys: str) -> Mapping[str, Any]:
    """A part of what Inspect's `hf` provider notes about the model."""
    part: Any = call.output.metadata
    for key in ("hf_model_config", *keys):
        part = part.get(key) if isinstance(part, Mapping) else None
    return part if isinstance(part, Mapping) else {}


def logged_prompt(spec: EvalSpec, call: ModelEvent) -> Prompt:
    """The messages as the provider gave them to the model."""
    if content_besides_text(call.input):
        raise OddSample("the prompt holds content that is not text")
    if all(message.role != "user" for message in call.input):
        raise OddSample("the prompt has no user message")
    provider, tools = provider_of(spec), [] if call.tool_choice == "none" else call.tools
    is_raw = hf_config(call, "chat_template").get("source", "") is None
    if is_raw or spec.model_args.get("use_chat_template") is False:
        turns = turns_of(call.input, shows_errors=provider != "hf")
        return "".join(f"{role}: {content}\n" for role, content in turns if role != CALLS)
    if provider == "hf":
        return as_hf_prompt(call.input, tools)
    prompt = as_prompt(call.input, tools)
    is_closed = (call.config.extra_body or {}).get("continue_final_message") is False
    return _with_reply_closed(prompt) if is_closed and provider != "refgraft" else prompt


def as_prompt(messages: Sequence[ChatMessage], tools: Sequence[ToolInfo]) -> tuple[Message, ...]:
    turns = _with_prefills_joined(turns_of(messages))
    return (tools_message(list(map(definition_of, tools))), *turns) if tools else turns


def as_hf_prompt(messages: Sequence[ChatMessage], tools: Sequence[ToolInfo]) -> tuple[Message, ...]:
    """Inspect's `hf` provider leaves a tool's error out, and never continues a reply."""
    turns = _with_reply_closed(turns_of(messages, shows_errors=False))
    functions = [definition_of(tool)["function"] for tool in tools]
    return (tools_message(functions, TEMPLATE_TOOLS), *turns) if tools else turns


def _with_reply_closed(turns: tuple[Message, ...]) -> tuple[Message, ...]:
    return (*turns, Message("assistant", "")) if turns[-1].role == "assistant" else turns


def _parts(message: ChatMessage) -> Sequence[Any]:
    return () if isinstance(message.content, str) else list(message.content)


def content_besides_text(messages: Iterable[ChatMessage]) -> str | None:
    """The first type of content that a text model cannot read, such as "image"."""
    types = (part.type for message in messages for part in _parts(message))
    return next((name for name in types if name not in ("text", "reasoning")), None)


def thought_of(message: ChatMessage) -> str | None:
    thoughts = [part.reasoning for part in _parts(message) if part.type == "reasoning"]
    return "\n".join(thoughts) if thoughts else None


def tool_calls_of(message: ChatMessage) -> Message | None:
    calls = getattr(message, "tool_calls", None)
    return calls_message((call.function, call.arguments) for call in calls) if calls else None


def turns_of(messages: Iterable[ChatMessage], *, shows_errors: bool = True) -> tuple[Message, ...]:
    """Earlier reasoning stays, in the tags that Inspect writes. A template may then drop it."""
    from refgraft.logs.inspect_private import emulate_reasoning_history

    turns = []
    for message in emulate_reasoning_history(list(messages)):
        error = getattr(message, "error", None) if shows_errors else None  # a tool's
        turns.append(Message(message.role, f"Error: {error.message}" if error else message.text))
        if calls := tool_calls_of(message):
            turns.append(calls)
    return tuple(turns)


def _with_prefills_joined(turns: Iterable[Message]) -> tuple[Message, ...]:
    """Our provider reads several replies in a row as one: a prefill and its continuation."""
    joined: list[Message] = []
    for turn in turns:
        if joined and joined[-1].role == turn.role == "assistant":
            joined[-1] = Message("assistant", joined[-1].content + turn.content)
        else:
            joined.append(turn)
    return tuple(joined)


def definition_of(tool: ToolInfo) -> dict[str, Any]:
    """One of Inspect's tools, in the layout that chat templates take."""
    fields = {"name", "description", "parameters"}
    function = tool.model_dump(mode="json", include=fields, exclude_none=True)
    return {"type": "function", "function": function}
