"""The model `refgraft` of lm-evaluation-harness: its own `hf` model, with a graft on."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from typing import Any

import numpy
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs

from refgraft.applying import applied
from refgraft.blocks import Edit, is_reply_side
from refgraft.data.evaluation import NO_HELP, FormatHelp
from refgraft.errors import InputError
from refgraft.integrations.subject import FitQuestions, load_subject

# The arguments of `hf` that still act on weights that are already loaded. It ignores the rest.
MODEL_ARGUMENTS = (
    *("batch_size", "max_batch_size", "max_length", "truncation", "logits_cache"),
    *("add_bos_token", "prefix_token_id", "softmax_dtype", "mixed_precision_dtype"),
    *("enable_thinking", "think_end_token", "chat_template_args"),
)
_CACHE_OWNER = "refgraft"


class EditedLM(HFLM):
    """Each request is answered under the edit that `edit_for` gives it."""

    edit: Edit | None = None  # the one that is on
    format_help: FormatHelp = NO_HELP
    _prompt_lengths: dict[tuple[int, ...], int] = {}  # noqa: RUF012 (it is only ever replaced)

    def edit_for(self, request: Any) -> Edit | None:
        return self.edit

    def loglikelihood(self, requests: list[Any], *args: Any, **kwargs: Any) -> Any:
        score = super().loglikelihood
        return self._by_edit(requests, lambda part: score(part, *args, **kwargs))

    def generate_until(self, requests: list[Any], *args: Any, **kwargs: Any) -> Any:
        generate, helped = super().generate_until, list(map(self._helped, requests))
        replies = self._by_edit(helped, lambda part: generate(part, *args, **kwargs))
        return [self.format_help.prefill + reply for reply in replies]

    def _helped(self, request: Any) -> Any:
        if not (format_help := self.format_help):
            return request
        context, given = request.args
        settings: dict[str, Any] = dict(normalize_gen_kwargs(given, self.max_gen_toks))
        # lm-eval takes a reply's room from its prompt, so more room must not cut that short.
        spare = self.max_length - len(self.tok_encode(context + format_help.prefill))
        usual = settings["max_gen_toks"]
        settings["max_gen_toks"] = usual * max(1, min(format_help.room, spare // usual))
        if format_help.greedy or format_help.explores:
            settings |= {
                "do_sample": format_help.explores,
                "temperature": format_help.temperature(0),
            }
        helped = copy(request)
        helped.arguments = (context + format_help.prefill, settings)
        return helped

    def _by_edit(self, requests: list[Any], answer: Callable[[list[Any]], Any]) -> Any:
        edits = list(map(self.edit_for, requests))
        places: dict[int, list[int]] = defaultdict(list)
        for place, edit in enumerate(edits):
            places[id(edit)].append(place)
        answers: dict[int, Any] = {}
        for fold in places.values():
            self.edit = edits[fold[0]]
            answers.update(zip(fold, answer([requests[place] for place in fold]), strict=True))
        return [answers[place] for place in range(len(requests))]

    def _edited(self, prompt_lengths: list[int] | None = None) -> AbstractContextManager[object]:
        return applied(self.model, self.edit, prompt_lengths) if self.edit else nullcontext()

    def _loglikelihood_tokens(self, requests: list[Any], *args: Any, **kwargs: Any) -> Any:
        """A batch does not say where its prompts end, so its rows are looked up by their tokens."""
        score = super()._loglikelihood_tokens
        if not is_reply_side(self.edit):
            return score(requests, *args, **kwargs)
        scores: dict[int, Any] = {}
        while len(scores) < len(requests):  # twice, if one row is two prompts of different lengths
            self._prompt_lengths, places = {}, []
            for place, (_, context, continuation) in enumerate(requests):
                row = (context + continuation)[-(self.max_length + 1) : -1]
                length = len(row) + 1 - len(continuation)
                if place not in scores and length == self._prompt_lengths.setdefault(
                    _unpadded(row), length
                ):
                    places.append(place)
            part = [requests[place] for place in places]
            scores.update(zip(places, score(part, *args, **kwargs), strict=True))
        return [scores[place] for place in range(len(requests))]

    def _model_call(self, inps: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        lengths = None
        if is_reply_side(self.edit):  # an unknown row is lm-eval's trial of a batch's size
            lengths = [self._prompt_lengths.get(_unpadded(row), 1) for row in inps.tolist()]
        with self._edited(lengths):
            return super()._model_call(inps, *args, **kwargs)

    def _model_generate(self, *args: Any, **kwargs: Any) -> Any:
        with self._edited():
            return super()._model_generate(*args, **kwargs)


def _unpadded(row: list[int]) -> tuple[int, ...]:
    return tuple(numpy.trim_zeros(row, "b"))


class GraftedLM(EditedLM):
    def __init__(self, pretrained: str, **arguments: Any) -> None:
        if arguments.get("device") == "cuda:0" and not torch.cuda.is_available():
            del arguments["device"]  # the harness's default on any machine
        subject = load_subject(str(pretrained), arguments, others=MODEL_ARGUMENTS)
        self.edit, self.format_help = subject.graft, subject.format_help
        self._fingerprint, self._held_out = subject.fingerprint, subject.held_out
        self._record = subject.model.record
        self._fit_questions = FitQuestions(subject.graft)
        super().__init__(
            subject.model.module,
            backend="causal",
            tokenizer=self._record.name,
            revision=self._record.revision or "main",
            trust_remote_code=arguments.get("trust_remote_code", False),
            **{name: arguments[name] for name in MODEL_ARGUMENTS if name in arguments},
        )

    def edit_for(self, request: Any) -> Edit | None:
        if not (held_out := self._held_out):
            return self.edit
        in_group = f"{request.task_name}/{request.doc_id}"
        return held_out.graft_for(in_group if in_group in held_out.grafts else str(request.doc_id))

    def loglikelihood(self, requests: list[Any], *args: Any, **kwargs: Any) -> Any:
        choices: dict[str, list[str]] = defaultdict(list)
        for context, continuation, *_ in (request.args for request in requests):
            if context:  # an empty one scores a choice with no question, as a baseline
                choices[context].append(continuation)
        self._fit_questions.check_all(choices)
        return super().loglikelihood(requests, *args, **kwargs)

    def generate_until(self, requests: list[Any], *args: Any, **kwargs: Any) -> Any:
        self._fit_questions.check_all({request.args[0]: () for request in requests})
        return super().generate_until(requests, *args, **kwargs)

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
            "graft_layers": list(self.edit.layers) if self.edit else None,
            "graft_fit_prompts_asked": self._fit_questions.count_asked if self.edit else None,
            "refgraft_fingerprint": self._fingerprint,
        }
