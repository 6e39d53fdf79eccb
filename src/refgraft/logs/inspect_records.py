"""The parts of an Inspect log that we read. A prompt comes from the model's own event."""

from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from refgraft.data.readers.files import read_text
from refgraft.data.readers.opening import check_file
from refgraft.data.tools import TEMPLATE_TOOLS, calls_message, tools_message
from refgraft.data.types import Message, Prompt
from refgraft.errors import InputError, first_line
from refgraft.logs.files import checked, parse_json
from refgraft.logs.types import PromptsUnknown

_MARKS = {"c": 1, "i": 0, "n": 0, "p": 0.5, "yes": 1, "no": 0, "true": 1, "false": 0}


class _Part(BaseModel):
    type: str
    text: str = ""
    reasoning: str = ""


class _ToolCall(BaseModel):
    function: str
    arguments: dict[str, Any] = {}


class _Error(BaseModel):
    message: str = ""


class _Message(BaseModel):
    role: str
    content: str | list[_Part]
    tool_calls: list[_ToolCall] | None = None
    error: _Error | None = None  # a tool's

    @property
    def parts(self) -> list[_Part]:
        content = self.content
        return [_Part(type="text", text=content)] if isinstance(content, str) else content


class _Choice(BaseModel):
    message: _Message
    stop_reason: str = "stop"


class _Output(BaseModel):
    choices: list[_Choice] = []
    error: str | None = None
    metadata: dict[str, Any] | None = None


class Config(BaseModel, extra="allow"):
    max_tokens: int | None = Field(None, ge=1)
    stop_seqs: list[str] | None = None
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = None
    top_p: float | None = Field(None, gt=0)


class Call(BaseModel):
    """One request to a model."""

    input: list[_Message] = []
    input_refs: list[tuple[int, int]] | None = None  # ranges of the sample's pool of messages
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    config: Config = Config.model_validate({})
    output: _Output = _Output()
    error: str | None = None

    @property
    def reply(self) -> _Message:
        return self.output.choices[0].message


class _Score(BaseModel):
    value: Any
    answer: str | None = None


class _Pool(BaseModel):
    messages: list[_Message] = []


class Sample(BaseModel):
    id: int | str
    epoch: int = 1
    choices: list[str] | None = None
    target: str | list[str] = ""
    scores: dict[str, _Score] | None = None
    metadata: dict[str, Any] | None = None
    error: Any = None
    output: _Output = _Output()
    events: list[dict[str, Any]] = []
    events_data: _Pool | None = None
    attachments: dict[str, str] = {}

    @property
    def targets(self) -> list[str]:
        given = [self.target] if isinstance(self.target, str) else self.target
        return [target.strip() for target in given if target.strip()]

    def resolved(self, value: Any) -> Any:
        """Inspect stores long texts apart, as attachments."""
        if isinstance(value, str):
            return self.attachments.get(value.removeprefix("attachment://"), value)
        if isinstance(value, dict):
            return {key: self.resolved(each) for key, each in value.items()}
        return list(map(self.resolved, value)) if isinstance(value, list) else value

    def text(self, message: _Message) -> str:
        return "\n".join(self.resolved(part.text) for part in message.parts if part.type == "text")

    def thought(self, message: _Message) -> str | None:
        parts = [self.resolved(p.reasoning) for p in message.parts if p.type == "reasoning"]
        return "\n".join(parts) if parts else None

    def turns(self, message: _Message) -> tuple[Message, ...]:
        text = self.text(message)
        if message.error:
            text = f"Error: {self.resolved(message.error.message)}"
        calls = [(c.function, self.resolved(c.arguments)) for c in message.tool_calls or ()]
        return (Message(message.role, text), *([calls_message(calls)] if calls else []))

    @property
    def divided_events(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """Those of solving, and those of scoring. Older logs have steps, with no id, for spans."""
        divided: tuple[list[dict[str, Any]], list[dict[str, Any]]] = ([], [])
        open_spans = set()
        for event in self.events:
            if event.get("type") in ("scorers", "scorer"):
                open_spans.add(str(event.get("id")))
            divided[bool(open_spans)].append(event)
            if event.get("event") == "span_end":
                open_spans.discard(str(event.get("id")))
        return divided

    def graders(self, scorer: str) -> list[str]:
        """The models that this scorer called."""
        called: list[str] = []
        for event in self.divided_events[1]:
            if event.get("event") == "model":
                called.append(str(event.get("model")))
            elif event.get("event") == "score":
                if (event.get("scorer") or scorer) == scorer:
                    break
                called.clear()
        return called


class _Scorer(BaseModel):
    name: str
    options: dict[str, Any] | None = None


class _Dataset(BaseModel):
    sample_ids: list[int | str] | None = None


class Spec(BaseModel):
    task: str = ""
    task_file: str | None = None
    task_args: dict[str, Any] = {}
    task_args_passed: dict[str, Any] = {}
    created: str = ""
    model: str = ""
    model_args: dict[str, Any] = {}
    dataset: _Dataset = _Dataset()
    scorers: list[_Scorer] | None = None

    @property
    def provider(self) -> str:
        return self.model.partition("/")[0]


class Header(BaseModel):
    status: str = "success"
    eval: Spec = Spec()
    plan: dict[str, Any] = {}


class _ReducedScore(_Score):
    sample_id: int | str | None = None


class _Reduction(BaseModel):
    """Each sample's score, over all its epochs."""

    scorer: str
    samples: list[_ReducedScore] = []


class _Metric(BaseModel):
    value: Any = None


class _Metrics(BaseModel):
    name: str
    scorer: str = ""
    metrics: dict[str, _Metric] = {}


class _Results(BaseModel):
    scores: list[_Metrics] = []


class File(Header):
    samples: list[Sample] | None = None
    reductions: list[_Reduction] | None = None
    results: _Results | None = None

    @property
    def first_scorer(self) -> str:
        return next((name for sample in self.samples or () for name in sample.scores or ()), "")


def load(path: Path, header_only: bool = False) -> Any:
    if path.suffix != ".eval":
        return parse_json(path, read_text(path))
    check_file(path)
    if find_spec("inspect_ai") is None:
        raise InputError(f"{path}: an .eval log needs Inspect: pip install 'refgraft[inspect]'")
    from inspect_ai.log import read_eval_log

    try:
        archive = read_eval_log(path, header_only, format="eval")
    except Exception as error:  # a damaged archive fails in zip, zstd, JSON or pydantic
        raise InputError(f"{path}: not a readable Inspect log ({first_line(error)}).") from error
    return archive.model_dump(exclude={"stats"})


def number(value: Any) -> float | None:
    """A score as Inspect's metrics count it. None if it is not one number."""
    try:
        number = float(_MARKS.get(str(value).lower(), value))
    except (TypeError, ValueError, OverflowError):
        return None
    return number if number == number else None  # NaN marks a sample as unscored


def hf_config(call: Call, *keys: str) -> Mapping[str, Any]:
    found: Any = call.output.metadata
    for key in ("hf_model_config", *keys):
        found = found.get(key) if isinstance(found, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def calls_of(where: str, spec: Spec, sample: Sample) -> list[Call]:
    """The solver's answered requests to the model that is evaluated."""
    events = (event for event in sample.divided_events[0] if event.get("event") == "model")
    own = (e for e in events if e.get("model", spec.model) == spec.model and not e.get("role"))
    calls = (checked(where, Call, event) for event in own)
    return [c for c in calls if c.output.choices and not c.error and not c.output.error]


def prompt_of(where: str, spec: Spec, sample: Sample, call: Call) -> Prompt:
    """The messages as the provider gave them to the model."""
    pool = (sample.events_data or _Pool()).messages
    messages = call.input or [each for a, b in call.input_refs or () for each in pool[a:b]]
    if any(part.type not in ("text", "reasoning") for m in messages for part in m.parts):
        raise PromptsUnknown(f"{where}: the prompt holds content that is not text")
    turns = tuple(turn for message in messages for turn in sample.turns(message))
    if all(turn.role != "user" for turn in turns):
        raise PromptsUnknown(f"{where}: the prompt has no user message")
    tools = [definition_of(sample.resolved(t)) for t in call.tools if call.tool_choice != "none"]
    if spec.provider != "hf":
        turns = with_prefills_joined(turns) if spec.provider == "refgraft" else turns
        return (tools_message(tools), *turns) if tools else turns
    template = hf_config(call, "chat_template")
    if spec.model_args.get("use_chat_template") is False or template.get("source", "") is None:
        return "".join(f"{role}: {content}\n" for role, content in turns)
    if tools:
        turns = (tools_message([tool["function"] for tool in tools], TEMPLATE_TOOLS), *turns)
    # This provider closes a last assistant message, and the model starts a new reply.
    return (*turns, Message("assistant", "")) if turns[-1].role == "assistant" else turns


def with_prefills_joined(turns: Iterable[Message]) -> tuple[Message, ...]:
    """Our provider reads several replies in a row as one: a prefill and its sequel."""
    return tuple(
        turn
        for role, run in groupby(turns, lambda turn: turn.role)
        for turn in (
            [Message(role, "".join(t.content for t in run))] if role == "assistant" else run
        )
    )


def definition_of(tool: Mapping[str, Any]) -> dict[str, Any]:
    """One of Inspect's tools, in the layout that chat templates take."""
    function = {name: tool.get(name) for name in ("name", "description", "parameters")}
    return {"type": "function", "function": _without_nulls(function)}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
