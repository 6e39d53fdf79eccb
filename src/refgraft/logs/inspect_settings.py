"""How an Inspect log's provider loaded its model, wrote its prompts and drew its replies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field

from refgraft.data.evaluation import LoggedModel, Scoring
from refgraft.data.rendering import OUR_RENDERING, Bos, Rendering
from refgraft.errors import RunWarning
from refgraft.logs import decoding
from refgraft.logs.inspect_samples import hf_config, provider_of, thought_of
from refgraft.logs.types import (
    is_older,
    logged_model,
    shows_a_thought,
    template_variables,
    unapplied_arguments,
    validated,
)

if TYPE_CHECKING:
    from inspect_ai.event import ModelEvent
    from inspect_ai.log import EvalSpec

_DEFAULT_MAX_TOKENS = 2048
_STOPS_DOUBLING_BOS = (0, 3, 294)  # the `hf` provider, from this version of Inspect
_SAMPLING = ("temperature", "top_k", "top_p")  # all that the `hf` provider and ours read
_ALSO_SENT_TO_SERVERS = (
    *("frequency_penalty", "presence_penalty", "logit_bias", "response_schema", "best_of"),
    *("reasoning_tokens", "reasoning_mode", "effort", "verbosity"),
)
_OF_THE_TEMPLATE = ("chat_template_kwargs", "continue_final_message", "add_generation_prompt")
_APPLIED_ARGUMENTS = ("do_sample", "use_chat_template", "generation_config", "auto_model_class")


class _Limits(BaseModel):
    max_tokens: int | None = Field(None, ge=1)
    stop_seqs: list[str] | None = None


def settings_of(call: ModelEvent) -> str:
    """Equal for calls that were decoded alike."""
    names = {*_Limits.model_fields, *_SAMPLING, *_ALSO_SENT_TO_SERVERS}
    return str(call.config.model_dump_json(include={*names, "extra_body", "reasoning_effort"}))


def scoring_of(
    path: Path, spec: EvalSpec, calls: Sequence[ModelEvent]
) -> tuple[Scoring, list[RunWarning]]:
    """Our provider is greedy by default. The others sample, by the model's own settings."""
    provider, config = provider_of(spec), calls[0].config.model_dump(exclude_none=True)
    limits, replies = validated(path, _Limits, config), [call.output.message for call in calls]
    reasons = any(thought_of(reply) is not None or shows_a_thought(reply.text) for reply in replies)
    thinks = bool(spec.model_args.get("enable_thinking"))
    scoring = Scoring(
        generates=True,
        max_new_tokens=limits.max_tokens or _DEFAULT_MAX_TOKENS,
        stop=tuple(filter(None, limits.stop_seqs or ())),
        decodes_alone=provider == "hf",
        keeps_stop=provider == "hf",
        thinks=thinks or (reasons and provider != "refgraft"),
        reasons=reasons,
        thoughts_shown=_thoughts_shown(provider, replies),
    )
    given = {name: config[name] for name in _SAMPLING if name in config}
    if provider == "refgraft":
        return decoding.decoded_by(path, scoring, given)
    given |= {"do_sample": spec.model_args.get("do_sample") is not False, "max_new_tokens": None}
    if provider != "hf":
        return _on_a_server(path, scoring, calls, given)
    if logged := hf_config(calls[0], "generation_config"):
        values = logged.get("values") or {}
        return decoding.decoded_by(path, scoring, decoding.TRANSFORMERS_DEFAULTS, values, given)
    return decoding.over_the_models(path, scoring, decoding.TRANSFORMERS_DEFAULTS, given)


def _on_a_server(
    path: Path, scoring: Scoring, calls: Sequence[ModelEvent], given: Mapping[str, Any]
) -> tuple[Scoring, list[RunWarning]]:
    config, warnings = calls[0].config, []
    sent = config.model_dump(include=set(_ALSO_SENT_TO_SERVERS), exclude_none=True)
    extra = {k: v for k, v in (config.extra_body or {}).items() if k not in _OF_THE_TEMPLATE}
    given = {**given, **sent, **extra}
    if "temperature" not in given:
        text = "The log gives no temperature, so the model's own is assumed, or else 1."
        warnings.append(RunWarning("temperature_assumed", text))
    if config.max_tokens is None:
        longest = max(call.output.usage.output_tokens if call.output.usage else 0 for call in calls)
        scoring = replace(scoring, max_new_tokens=max(_DEFAULT_MAX_TOKENS, 2 * longest))
        text = f"The log set no limit on a reply. Here it is {scoring.max_new_tokens:,} tokens."
        warnings.append(RunWarning("reply_length_assumed", text))
    scoring, unapplied = decoding.over_the_models(path, scoring, decoding.SERVER_DEFAULTS, given)
    return scoring, [*warnings, *unapplied]


def _thoughts_shown(provider: str, replies: Sequence[Any]) -> Literal["all", "unfinished", "none"]:
    """Inspect takes a finished thought out of a server's reply. A server may take out any."""
    if provider == "hf" or any("</think>" in reply.text for reply in replies):
        return "all"
    is_parsed = any(thought_of(reply) is not None and not reply.text for reply in replies)
    return "none" if is_parsed or provider == "refgraft" else "unfinished"


def rendering_of(spec: EvalSpec, calls: Sequence[ModelEvent]) -> Rendering:
    provider, call = provider_of(spec), calls[0]
    if provider == "refgraft":
        return OUR_RENDERING
    # A template reads the local clock, and a log keeps only UTC.
    [(day, _)] = Counter(call.timestamp.astimezone().date() for call in calls).most_common(1)
    if provider != "hf":
        variables = template_variables((call.config.extra_body or {}).get("chat_template_kwargs"))
        if effort := call.config.reasoning_effort:
            variables.setdefault("reasoning_effort", effort)
        is_raw = spec.model_args.get("use_chat_template") is False
        return Rendering(
            chat="server", variables=variables, date=day, bos="never" if is_raw else "usual"
        )
    is_old = is_older(spec.packages.get("inspect_ai"), _STOPS_DOUBLING_BOS)
    bos: Bos = "again" if is_old or spec.model_args.get("use_chat_template") is False else "usual"
    if template := hf_config(call, "chat_template"):
        bos = "never" if template.get("source") else "again"
    return Rendering(
        chat="inspect-hf",
        variables={"enable_thinking": spec.model_args.get("enable_thinking")},
        model=spec.model.partition("/")[2],
        date=day,
        bos=bos,
    )


def model_of(path: Path, spec: EvalSpec, call: ModelEvent) -> LoggedModel | None:
    """None for one behind an API."""
    name, arguments = spec.model.partition("/")[2], spec.model_args
    adapters: list[Any] = []
    if provider_of(spec) == "refgraft":
        adapter = arguments.get("adapter")
        adapters = adapter if isinstance(adapter, list) else [adapter]
    elif provider_of(spec) == "vllm":
        name, *adapters = name.split(":", 1)
    elif provider_of(spec) not in ("hf", "sglang"):
        return None
    model = logged_model(path, arguments.get("model_path") or name, adapters, arguments)
    return replace(model, template_sha256=hf_config(call, "chat_template").get("sha256"))


def argument_warnings(spec: EvalSpec) -> list[str]:
    if provider_of(spec) not in ("hf", "vllm", "sglang", "refgraft"):
        return []  # the arguments of an API's client
    return unapplied_arguments(spec.model.partition("/")[2], spec.model_args, _APPLIED_ARGUMENTS)
