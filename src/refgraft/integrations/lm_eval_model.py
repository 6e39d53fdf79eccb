"""The model `refgraft` of lm-evaluation-harness: its own `hf` model, with a graft on."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs

from refgraft.errors import InputError
from refgraft.graft import Graft
from refgraft.integrations.subject import FitQuestions, load_subject

# The arguments of `hf` that still act on weights that are already loaded. It ignores the rest.
_PASSED_ON = (
    *("batch_size", "max_batch_size", "max_length", "truncation", "logits_cache"),
    *("add_bos_token", "prefix_token_id", "softmax_dtype", "mixed_precision_dtype"),
    *("enable_thinking", "think_end_token", "chat_template_args"),
)
_CACHE_OWNER = "refgraft"


class GraftedLM(HFLM):
    def __init__(self, pretrained: str, **arguments: Any) -> None:
        if arguments.get("device") == "cuda:0" and not torch.cuda.is_available():
            del arguments["device"]  # the harness's default on any machine
        subject = load_subject(str(pretrained), arguments, others=_PASSED_ON)
        self._graft, self._fingerprint = subject.graft, subject.fingerprint
        self._held_out, self._format_help = subject.held_out, subject.format_help
        self._record = subject.model.record
        self._fit_questions = FitQuestions(subject.graft)
        super().__init__(
            subject.model.module,
            backend="causal",
            tokenizer=self._record.name,
            revision=self._record.revision or "main",
            trust_remote_code=arguments.get("trust_remote_code", False),
            **{name: arguments[name] for name in _PASSED_ON if name in arguments},
        )

    def loglikelihood(self, requests: list[Any], *args: Any, **kwargs: Any) -> Any:
        choices: dict[str, list[str]] = defaultdict(list)
        for context, continuation, *_ in (request.args for request in requests):
            if context:  # an empty one scores a choice with no question, as a baseline
                choices[context].append(continuation)
        self._fit_questions.check_all(choices)
        score = super().loglikelihood
        return self._by_fold(requests, lambda part: score(part, *args, **kwargs))

    def generate_until(self, requests: list[Any], *args: Any, **kwargs: Any) -> Any:
        self._fit_questions.check_all({request.args[0]: () for request in requests})
        generate, helped = super().generate_until, list(map(self._helped, requests))
        replies = self._by_fold(helped, lambda part: generate(part, *args, **kwargs))
        return [self._format_help.prefill + reply for reply in replies]

    def _helped(self, request: Any) -> Any:
        if not (format_help := self._format_help):
            return request
        context, given = request.args
        settings: dict[str, Any] = dict(normalize_gen_kwargs(given, self.max_gen_toks))
        settings["max_gen_toks"] *= format_help.room
        if format_help.greedy:
            settings |= {"do_sample": False, "temperature": 0.0}
        helped = copy(request)
        helped.arguments = (context + format_help.prefill, settings)
        return helped

    def _by_fold(self, requests: list[Any], answer: Callable[[list[Any]], Any]) -> Any:
        if not self._held_out:
            return answer(requests)
        places: dict[Graft | None, list[int]] = defaultdict(list)
        for place, request in enumerate(requests):
            places[self._held_out.graft_for(str(request.doc_id))].append(place)
        answers: dict[int, Any] = {}
        for graft, fold in places.items():
            self._graft = graft
            answers.update(zip(fold, answer([requests[place] for place in fold]), strict=True))
        return [answers[place] for place in range(len(requests))]

    def _grafted(self) -> AbstractContextManager[None]:
        return self._graft.apply(self.model) if self._graft else nullcontext()

    def _model_call(self, *args: Any, **kwargs: Any) -> Any:
        with self._grafted():
            return super()._model_call(*args, **kwargs)

    def _model_generate(self, *args: Any, **kwargs: Any) -> Any:
        with self._grafted():
            return super()._model_generate(*args, **kwargs)

    def set_cache_hook(self, cache_hook: Any) -> None:
        """`--use_cache` is keyed by the request alone, so a cache must serve one model."""
        if (cache := cache_hook.dbdict) is not None:
            if len(cache) and cache.get(_CACHE_OWNER) != self._fingerprint:
                raise InputError(
                    f"{cache.filename} holds the outputs of another model, graft or version; "
                    "give --use_cache another path."
                )
            cache[_CACHE_OWNER] = self._fingerprint
        super().set_cache_hook(cache_hook)

    def get_model_info(self) -> dict[str, Any]:
        """What the results file says of the model."""
        return {
            "model_num_parameters": self.model.num_parameters(),
            "model_dtype": self._record.dtype,
            "model_sha": self._record.revision or "",
            "graft_layers": list(self._graft.layers) if self._graft else None,
            "graft_fit_prompts_asked": self._fit_questions.count_asked if self._graft else None,
            "refgraft_fingerprint": self._fingerprint,
        }
