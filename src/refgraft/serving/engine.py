"""`--engine vllm`: vLLM writes the replies, and takes turns with transformers at the weights."""

import json
import os
import random
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import chain, count
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch

from refgraft._util.progress import stage
from refgraft.blocks import Edit
from refgraft.engine import loading
from refgraft.engine.model import Model
from refgraft.engine.sampling import Continuation, Ranked, Sampling, ended, require_room
from refgraft.engine.sources import Source
from refgraft.engine.tokens import Tokens
from refgraft.errors import InputError, RefgraftError, first_line
from refgraft.graft import circuits_of
from refgraft.options.settings import Settings
from refgraft.serving.launching import engine_arguments, environment, graft_arguments, require_vllm
from refgraft.serving.plugin import SET_BY_CALLS

_SECONDS_TO_EXIT = 60
_OF_FREE_MEMORY = 0.92
_QUIET = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}


def check_engine(source: Source | Model, settings: Settings, *, generates: bool) -> None:
    """Refuse settings that vLLM cannot run with, before any weights load."""
    if settings.engine != "vllm":
        return
    if not generates:
        raise InputError("--engine vllm writes replies, and this run has none; add --decode.")
    if not isinstance(source, Source):
        raise InputError("--engine vllm loads the model itself, so give its name or folder.")
    _arguments(source, settings)


def check_adapters(model: Model, settings: Settings) -> None:
    """Refuse adapters that could not be merged, which is only known after loading."""
    if settings.engine == "vllm" and (unmerged := model.record.unmerged_adapters):
        raise InputError(f"--engine vllm needs {unmerged[0]} merged, but that changes its logits.")


@contextmanager
def chosen_engine(model: Model, source: Source | Model, settings: Settings) -> Iterator[None]:
    """Inside it, the engine that `settings` names writes the model's replies."""
    if settings.engine != "vllm" or model.engine:
        yield
        return
    assert isinstance(source, Source)
    check_adapters(model, settings)
    with _merged_copy(model) as copy:
        model.engine = engine = Vllm(model, source, _arguments(source, settings) | copy)
        try:
            yield
        finally:
            model.engine = None
            engine.stop()


@contextmanager
def _merged_copy(model: Model) -> Iterator[dict[str, str | None]]:
    """vLLM's arguments for a merged copy. On a CPU its own LoRA is slow and scores no prompt."""
    if not model.adapters:
        yield {}
        return
    with TemporaryDirectory(prefix="refgraft-merged-") as folder:
        with stage("Saving the merged model for vLLM"), model.borrowed() as module:
            module.save_pretrained(folder)
            model.tokenizer.save_pretrained(folder)
        del module  # or else the weights could not be set aside
        yield {"model": folder, "revision": None, "tokenizer_revision": None}


def _arguments(source: Source, settings: Settings) -> dict[str, Any]:
    ours = engine_arguments(source) | graft_arguments(SET_BY_CALLS)
    require_vllm()
    os.environ.update(_QUIET | environment() | dict(os.environ))
    from vllm import EngineArgs

    given: dict[str, Any] = {}
    for argument in settings.engine_arg:
        name, _, value = argument.partition("=")
        name = name.strip().lstrip("-").replace("-", "_")
        if name in ours or name not in {declared.name for declared in fields(EngineArgs)}:
            why = "refgraft sets it" if name in ours else "vLLM has no such option"
            raise InputError(f"--engine-arg {name}: {why}.")
        given[name] = _parsed(value)
    # Without the model's own penalties, and with as much of its context as memory holds.
    usual = {"generation_config": "vllm", "max_model_len": -1, "disable_log_stats": True}
    return usual | given | ours


def _parsed(value: str) -> Any:
    try:
        return json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except ValueError:
        return value


class Vllm:
    """It starts when a reply is wanted, and stops when transformers needs the weights."""

    def __init__(self, model: Model, source: Source, arguments: dict[str, Any]) -> None:
        self.model, self._source, self._arguments = model, source, arguments
        self._engine: Any = None
        self._edit: Edit | None = None
        self._edits_made, self._ids = 0, count()

    @property
    def is_running(self) -> bool:
        return self._engine is not None

    @property
    def context(self) -> int:
        """It is shorter than the model's own where memory holds no more."""
        if self._engine is None:
            self._start()
        return int(self._engine.vllm_config.model_config.max_model_len)

    def decoder(self, sampling: Sampling) -> "VllmDecoder":
        return VllmDecoder(self, sampling)

    def log_probs(self, sequences: Sequence[Tokens]) -> list[list[float]]:
        self.apply(None)
        ids = [self.submit(tokens, max_tokens=1, prompt_logprobs=0) for tokens in sequences]
        by_id: dict[str, Any] = {}
        wanted = set(ids)
        while not by_id.keys() >= wanted:
            by_id |= {output.request_id: output.prompt_logprobs for output in self.finished()}
        return [
            [ranked[token].logprob for token, ranked in zip(tokens[1:], by_id[id][1:], strict=True)]
            for id, tokens in zip(ids, sequences, strict=True)
        ]

    def apply(self, edit: Edit | None) -> None:
        """Use this edit for every later request. No request may be running."""
        if self._engine is None:
            self._start()
        if edit is not self._edit:
            listed = [(n, [part.tolist() for part in c]) for n, c in circuits_of(edit).items()]
            self._engine.collective_rpc("refgraft_set", args=(listed,))
            self._edit, self._edits_made = edit, self._edits_made + 1

    def submit(self, prompt: Tokens, **sampling: Any) -> str:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        id = str(next(self._ids))
        with _explained("vLLM refused a request"):
            self._engine.add_request(
                id,
                # The salt keeps one edit's cached prefixes from another's requests.
                {"prompt_token_ids": list(prompt), "cache_salt": str(self._edits_made)},
                SamplingParams(**sampling, output_kind=RequestOutputKind.FINAL_ONLY),
            )
        return id

    def finished(self) -> list[Any]:
        """Runs one step."""
        with _explained("vLLM failed"):
            return [output for output in self._engine.step() if output.finished]

    def stop(self) -> None:
        if self._engine is not None:
            processes = _engine_processes()
            self._engine.engine_core.shutdown()
            _wait_for_exit(processes)
        self._engine, self._edit = None, None

    def _start(self) -> None:
        from vllm import EngineArgs, LLMEngine

        self.model.set_aside(partial(loading.load_source, self._source))
        with stage("Starting vLLM"), _explained("vLLM did not start"):
            arguments = EngineArgs(**_within_free_memory() | self._arguments)
            self._engine = LLMEngine.from_engine_args(arguments, enable_multiprocessing=True)


def _within_free_memory() -> dict[str, Any]:
    """vLLM asks for most of a whole card, and will not start beside a local grader."""
    cards = map(torch.cuda.mem_get_info, range(torch.cuda.device_count()))
    least = min((free / total for free, total in cards), default=None)
    return {} if least is None else {"gpu_memory_utilization": _OF_FREE_MEMORY * least}


def _engine_processes() -> list[psutil.Process]:
    children = psutil.Process().children(recursive=True)
    return [child for child in children if _is_alive(child) and child.name().startswith("VLLM")]


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def _wait_for_exit(processes: Sequence[psutil.Process]) -> None:
    """They hold the weights until they are gone, and vLLM's shutdown returns before that."""
    deadline = time.monotonic() + _SECONDS_TO_EXIT
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in filter(_is_alive, processes):
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # vLLM raises many kinds, some from other processes
        raise RefgraftError(f"{what}: {first_line(error)}") from error


@dataclass(frozen=True)
class _Pending:
    number: int
    prompt: Tokens
    edit: Edit | None


class VllmDecoder:
    """An edit holds for the whole engine, so requests under another wait for their turn."""

    def __init__(self, engine: Vllm, sampling: Sampling) -> None:
        self._engine, self._model, self._sampling = engine, engine.model, sampling
        self._numbers, self._seeds = count(), random.Random(sampling.seed)
        self._waiting: dict[int, deque[_Pending]] = {}  # by their edit's id
        self._running: dict[str, _Pending] = {}

    def add(self, prompt: Tokens, edit: Edit | None = None) -> int:
        require_room(self._model.encoder, prompt)
        if len(prompt) >= (context := self._engine.context):  # or it would fail its whole group
            raise InputError(
                f"A prompt has {len(prompt):,} tokens, but vLLM has memory for {context:,}; give "
                "it more with --engine-arg tensor_parallel_size=N."
            )
        pending = _Pending(next(self._numbers), prompt, edit)
        self._waiting.setdefault(id(edit), deque()).append(pending)
        return pending.number

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not self._running

    def step(self) -> dict[int, Continuation]:
        edit = next(chain(self._running.values(), *self._waiting.values())).edit
        self._engine.apply(edit)
        for pending in self._waiting.pop(id(edit), ()):
            self._running[self._engine.submit(pending.prompt, **self._options(pending))] = pending
        finished = {}
        for output in self._engine.finished():
            if done := self._running.pop(
                output.request_id, None
            ):  # None if an earlier decoder abandoned it
                finished[done.number] = self._continuation(done.prompt, output.outputs[0])
        return finished

    def _options(self, pending: _Pending) -> dict[str, Any]:
        sampling, most = self._sampling, self._sampling.most_tokens
        if context := self._model.encoder.context:
            most = min(most, context - len(pending.prompt) - sampling.spare_context)
        return {
            "max_tokens": max(1, most),
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or 0,
            "top_p": sampling.top_p or 1.0,
            "min_p": sampling.min_p or 0.0,
            "repetition_penalty": sampling.repetition_penalty,
            "seed": self._seeds.getrandbits(31),
            "stop": list(sampling.stop),
            "stop_token_ids": list(self._model.end_tokens),
            "skip_special_tokens": False,
            "logprobs": sampling.top_log_probs,
        }

    def _continuation(self, prompt: Tokens, output: Any) -> Continuation:
        tokens = tuple(output.token_ids)
        as_full = replace(self._sampling, most_tokens=len(tokens))
        whole = ended(self._model.encoder, self._model.end_tokens, prompt, tokens, as_full)
        assert whole is not None
        steps = zip(tokens, output.logprobs or (), strict=False)
        return replace(whole, log_probs=tuple(self._ranked(*step) for step in steps))

    def _ranked(self, drawn: int, top: dict[int, Any]) -> Ranked:
        likeliest = sorted(top, key=lambda token: -top[token].logprob)
        tokens = [drawn, *likeliest[: self._sampling.top_log_probs]]
        return tuple((token, top[token].logprob) for token in tokens)
