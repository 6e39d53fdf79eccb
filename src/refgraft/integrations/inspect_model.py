"""A model provider for Inspect: `inspect eval TASK --model refgraft/MODEL -M graft=FILE`."""

import logging
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import anyio
from inspect_ai.log import transcript
from inspect_ai.model import (
    ChatCompletionChoice,
    ChatMessage,
    GenerateConfig,
    ModelAPI,
    ModelInfo,
    ModelOutput,
    ModelUsage,
    set_model_info,
)
from inspect_ai.tool import ToolChoice, ToolInfo

from refgraft.blocks import Edit
from refgraft.data.evaluation import NO_HELP, FormatHelp, with_prefill
from refgraft.data.types import Prompt
from refgraft.engine.sampling import Sampling
from refgraft.errors import InputError
from refgraft.integrations.batching import Batcher, Completion, PendingPrompt, TooLong
from refgraft.integrations.inspect_messages import log_probs_of, message_of, prompt_of
from refgraft.integrations.subject import FitQuestions, load_subject
from refgraft.logs.inspect_private import sample_state

log = logging.getLogger(__name__)

_HONOURED = {
    *("max_tokens", "stop_seqs", "temperature", "top_k", "top_p", "seed", "num_choices"),
    *("logprobs", "top_logprobs"),
}
_APPLIED_BY_INSPECT = {
    *("system_message", "reasoning_history", "max_tool_output", "fail_on_refusal", "cache"),
    *("max_connections", "adaptive_connections", "max_retries", "timeout", "attempt_timeout"),
}


@dataclass(frozen=True)
class LoadedModel:
    """A model that a check has already loaded, for one pass over a task."""

    batcher: Batcher
    fingerprint: str = ""
    # By sample id:
    edits: Mapping[str, Edit] = field(default_factory=dict)
    rewrites: Mapping[str, Callable[[Prompt], Prompt]] = field(default_factory=dict)
    has_changed_weights: bool = False
    format_help: FormatHelp = NO_HELP


# For the next provider that is made. Inspect passes a provider only what a log can record.
loaded_model: ContextVar[LoadedModel | None] = ContextVar("loaded_model", default=None)


class GraftedAPI(ModelAPI):
    def __init__(
        self,
        model_name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        config: GenerateConfig | None = None,
        **arguments: Any,
    ) -> None:
        self._graft, self._held_out = None, None
        if (served := loaded_model.get()) is None:
            subject = load_subject(model_name, arguments, others=["enable_thinking"])
            if subject.held_out:  # as the provider of the log that was checked wrote its prompts
                subject.model.encoder.rendering = subject.held_out.rendering
            batcher = Batcher(subject.model, thinking=bool(arguments.get("enable_thinking")))
            served = LoadedModel(batcher, subject.fingerprint, format_help=subject.format_help)
            self._graft, self._held_out = subject.graft, subject.held_out
        self._batcher, self._fingerprint = served.batcher, served.fingerprint
        self._served = served
        # Inspect's cache is keyed by this address, and otherwise knows only the graft's file name.
        super().__init__(model_name, base_url=f"refgraft:{self._fingerprint}")
        # Inspect would otherwise look this up by loading a second copy of the model.
        context = self._batcher.model.encoder.context
        set_model_info(f"refgraft/{model_name}", ModelInfo(context_length=context))
        self._vocabulary = len(self._batcher.model.tokenizer)
        self._fit_questions = FitQuestions(self._graft)
        self._warned_of: set[str] = set()

    def max_tokens(self) -> int:
        return 2048

    def max_connections(self) -> int:
        return 32

    def connection_key(self) -> str:
        return self._fingerprint

    def collapse_system_messages(self) -> bool:
        return True

    async def generate(
        self,
        input: list[ChatMessage],
        tools: list[ToolInfo],
        tool_choice: ToolChoice,
        config: GenerateConfig,
    ) -> ModelOutput:
        self._warn_of_unused(config, tool_choice if tools else "auto")
        tools = [] if tool_choice == "none" else tools
        rendering = self._batcher.model.encoder.rendering
        prompt, edit, format_help = self._intervened(prompt_of(input, tools, rendering))
        prompt = with_prefill(prompt, format_help.prefill)
        sampling = self._sampling(config, format_help)
        request = PendingPrompt(prompt, sampling, edit, config.seed, config.num_choices or 1)
        self._fit_questions.check_one(request.prompt)
        self._batcher.submit(request)
        try:
            # A limiter of its own, since the shared one would cap the size of a batch.
            replies = await anyio.to_thread.run_sync(
                request.replies.result, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
            )
        except TooLong as error:
            return ModelOutput.from_content(self.model_name, "", "model_length", error=str(error))
        finally:
            request.replies.cancel()
        replies = [reply._replace(answer=format_help.prefill + reply.answer) for reply in replies]
        read, written = len(request.tokens), sum(len(reply.written.tokens) for reply in replies)
        return ModelOutput(
            model=self.model_name,
            choices=[self._choice(reply, request, tools) for reply in replies],
            usage=ModelUsage(input_tokens=read, output_tokens=written, total_tokens=read + written),
        )

    def _intervened(self, prompt: Prompt) -> tuple[Prompt, Edit | None, FormatHelp]:
        """The prompt to answer, and how to answer it. A grader gets no intervention."""
        if (state := sample_state()) is None:
            return prompt, self._graft, NO_HELP
        if _is_scoring():
            if self._served.has_changed_weights:
                raise InputError("Changed weights must not grade themselves; name a --grader.")
            return prompt, None, NO_HELP
        sample = str(state.sample_id)
        if rewrite := self._served.rewrites.get(sample):
            prompt = rewrite(prompt)
        graft = self._held_out.graft_for(sample) if self._held_out else self._graft
        return prompt, self._served.edits.get(sample, graft), self._served.format_help

    def _sampling(self, config: GenerateConfig, format_help: FormatHelp) -> Sampling:
        for name in ("max_tokens", "num_choices", "top_p"):
            if (value := getattr(config, name)) is not None and value <= 0:
                raise InputError(f"{name} must be above 0, not {value}.")
        if (config.temperature or 0) < 0:
            raise InputError(f"temperature must be 0 or more, not {config.temperature}.")
        return Sampling(
            most_tokens=(config.max_tokens or self.max_tokens()) * format_help.room,
            stop=tuple(filter(None, config.stop_seqs or ())),
            temperature=format_help.temperature(config.temperature or 0.0),
            top_k=config.top_k if 0 < (config.top_k or 0) < self._vocabulary else None,
            top_p=config.top_p,
            top_log_probs=max(0, config.top_logprobs or 0) if config.logprobs else None,
        )

    def _warn_of_unused(self, config: GenerateConfig, tool_choice: ToolChoice) -> None:
        given = {name for name, value in config if value}
        unused = dict.fromkeys(given - _HONOURED - _APPLIED_BY_INSPECT, "it is not supported")
        if config.temperature is None:
            unused |= dict.fromkeys(given & {"top_k", "top_p"}, "no temperature is set")
        if tool_choice not in ("auto", "none"):
            unused["tool_choice"] = "a call cannot be forced"
        for name in sorted(unused.keys() - self._warned_of):
            log.warning("The refgraft provider ignores %s: %s.", name, unused[name])
            self._warned_of.add(name)

    def _choice(
        self, completion: Completion, request: PendingPrompt, tools: list[ToolInfo]
    ) -> ChatCompletionChoice:
        reply, encoder = completion.written, self._batcher.model.encoder
        message = message_of(completion, encoder, request.tokens, tools)
        message.model = self.model_name
        cut = "max_tokens" if len(reply.tokens) >= request.sampling.most_tokens else "model_length"
        return ChatCompletionChoice(
            message=message,
            stop_reason="tool_calls" if message.tool_calls else "stop" if reply.finished else cut,
            logprobs=log_probs_of(reply, encoder),
        )


def _is_scoring() -> bool:
    events = list(transcript().events)
    begun = {e.id for e in events if e.event == "span_begin" and e.type == "scorer"}
    return not begun <= {event.id for event in events if event.event == "span_end"}
