"""Gather requests that arrive one by one into batches, on one model's own thread."""

import random
import time
from collections import deque
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from refgraft.blocks import Edit
from refgraft.data.types import Prompt
from refgraft.engine.generation import decoder_for
from refgraft.engine.model import Model
from refgraft.engine.sampling import AnyDecoder, Continuation, Sampling
from refgraft.engine.tokens import Tokens
from refgraft.errors import InputError

_SECONDS_TO_GATHER = 0.05


class TooLong(InputError):
    """A prompt does not fit the model's context."""


class Completion(NamedTuple):
    written: Continuation
    thought: str | None
    answer: str  # what was written, without the thought


@dataclass(eq=False)
class PendingPrompt:
    prompt: Prompt
    sampling: Sampling  # its own seed is unused
    edit: Edit | None = None
    seed: int | None = None
    count: int = 1
    tokens: Tokens = ()  # the prompt's, once it has been tokenised
    written: list[Completion] = field(default_factory=list)
    replies: Future[list[Completion]] = field(default_factory=Future)


class _SharedDecoder(NamedTuple):
    """Requests that are decoded together."""

    decoder: AnyDecoder
    requests: dict[int, PendingPrompt]  # by the numbers of their unfinished replies


class Batcher:
    """Hooks and tokenizers are not thread-safe, so only this thread touches the model."""

    def __init__(self, model: Model, *, thinking: bool, seed: int | None = None) -> None:
        self.model, self._thinking = model, thinking
        self._waiting: deque[PendingPrompt] = deque()
        self._decoders: dict[object, _SharedDecoder] = {}
        self._thread = ThreadPoolExecutor(1, "refgraft")
        self._seeds = random.Random(seed)

    def submit(self, request: PendingPrompt) -> None:
        self._waiting.append(request)
        self._thread.submit(self._serve_all)

    def close(self) -> None:
        """Drop what nobody waits for any more, and leave the model free."""
        self._thread.shutdown(cancel_futures=True)

    def _serve_all(self) -> None:
        arrived = 0
        while arrived < len(self._waiting):
            arrived = len(self._waiting)
            time.sleep(_SECONDS_TO_GATHER)
        while self._waiting or self._decoders:
            while self._waiting:
                self._enqueue(self._waiting.popleft())
            for key, shared in list(self._decoders.items())[:1]:  # one cache is in memory at a time
                if not self._step(shared):
                    del self._decoders[key]

    def _enqueue(self, request: PendingPrompt) -> None:
        try:
            request.tokens = self._tokenise(request.prompt)
            decoder, requests = self._decoder_for(request)
            for _ in range(request.count):
                requests[decoder.add(request.tokens, request.edit)] = request
        except Exception as error:  # one bad prompt must not fail its neighbours
            _finish(request, error)

    def _decoder_for(self, request: PendingPrompt) -> _SharedDecoder:
        # A batch shares one stream of draws, so a seed repeats a reply only if it runs alone.
        is_alone = request.sampling.temperature and request.seed is not None
        if (key := request if is_alone else request.sampling) not in self._decoders:
            # With the prompt in the seed, questions do not all get the same draws.
            seeds = random.Random(f"{request.seed}{request.tokens}") if is_alone else self._seeds
            sampling = replace(request.sampling, seed=seeds.getrandbits(63))
            self._decoders[key] = _SharedDecoder(decoder_for(self.model, sampling), {})
        return self._decoders[key]

    def _tokenise(self, prompt: Prompt) -> Tokens:
        encoder = self.model.encoder
        [tokens] = encoder.tokenise(prompt, thinking=self._thinking)
        if encoder.context and len(tokens) > encoder.context:
            raise TooLong(f"{len(tokens):,} tokens, but the context holds {encoder.context:,}.")
        return tokens

    def _step(self, shared: _SharedDecoder) -> bool:
        """Returns whether there is more to do."""
        decoder, requests = shared
        if all(request.replies.done() for request in requests.values()):  # all were cancelled
            return False
        try:
            for number, written in decoder.step().items():
                request = requests[number]
                request.written.append(self._split(request.prompt, written))
                del requests[number]
                if len(request.written) == request.count:
                    _finish(request)
        except Exception as error:  # raised where each request is awaited
            for request in requests.values():
                _finish(request, error)
            return False
        return bool(requests)

    def _split(self, prompt: Prompt, written: Continuation) -> Completion:
        encoder = self.model.encoder
        if not self._thinking and not encoder.template.marks.are_known:
            return Completion(written, None, written.text)  # a task may ask for such tags itself
        is_open = encoder.ends_in_thought(prompt, thinking=self._thinking)
        return Completion(written, *encoder.template.split_thought(written.text, is_open))


def _finish(request: PendingPrompt, error: Exception | None = None) -> None:
    with suppress(InvalidStateError):  # it was cancelled
        if error:
            request.replies.set_exception(error)
        else:
            request.replies.set_result(request.written)
