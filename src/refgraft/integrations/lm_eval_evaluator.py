"""The evaluator whose passes lm-eval runs, with a task's own filters, metrics and groups."""

import shutil
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from refgraft._util.progress import Advance, stage
from refgraft.blocks import Edit
from refgraft.data.evaluation import NO_HELP, Attempt, Evaluation, FormatHelp
from refgraft.engine.model import Model
from refgraft.engine.tokens import Encoder
from refgraft.errors import InputError, described
from refgraft.evaluation.evaluator import ASKING, Evaluator, Intervention
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.integrations.lm_eval_model import EditedLM
from refgraft.integrations.lm_eval_task import LmEvalTask
from refgraft.integrations.task_evaluator import TaskEvaluator, fingerprint_of
from refgraft.logs.lm_eval_pass import LmEvalPass
from refgraft.logs.types import SampleRun

_BATCH = 16


@dataclass(frozen=True)
class _Changes:
    """What one pass does differently. The mappings are by id."""

    edits: Mapping[str, Edit] = field(default_factory=dict)
    contexts: Mapping[str, Sequence[str]] = field(default_factory=dict)  # one for each request
    format_help: FormatHelp = NO_HELP
    is_plain: bool = True


class _PassLM(EditedLM):
    def __init__(self, module: Any, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        tokenizer = deepcopy(tokenizer)  # lm-eval gives it a padding token
        if arguments.get("add_bos_token") and tokenizer.bos_token:
            tokenizer.add_bos_token = True
        arguments = {"batch_size": _BATCH, **arguments}
        super().__init__(module, backend="causal", tokenizer=tokenizer, **arguments)

    def begin(self, ids: Mapping[str, Sequence[str]], changes: _Changes, advance: Advance) -> None:
        """`ids` are by task, in lm-eval's order."""
        self._ids, self._changes, self._advance = ids, changes, advance
        self.format_help = changes.format_help

    def _id(self, request: Any) -> str:
        return self._ids[request.task_name][int(request.doc_id)]

    def edit_for(self, request: Any) -> Edit | None:
        return self._changes.edits.get(self._id(request))

    def _prepared(self, requests: list[Any]) -> list[Any]:
        """Each request is changed in place, so that the log shows what was asked."""
        for request in requests:
            if contexts := self._changes.contexts.get(self._id(request)):
                request.arguments = (contexts[request.idx], *request.args[1:])
        share = sum(map(len, self._ids.values())) / len(requests)
        self.cache_hook = SimpleNamespace(add_partial=lambda *_: self._advance(share))
        return requests

    def loglikelihood(self, requests: list[Any], *args: Any, **kwargs: Any) -> Any:
        return super().loglikelihood(self._prepared(requests), disable_tqdm=True)

    def generate_until(self, requests: list[Any], *args: Any, **kwargs: Any) -> Any:
        return super().generate_until(self._prepared(requests), disable_tqdm=True)


@dataclass
class LmEvalRunner:
    task: LmEvalTask
    workspace: Path
    logs: dict[str, Path] = field(default_factory=dict)  # by name, each pass's folder
    first: LmEvalPass = field(init=False)
    evaluation: Evaluation = field(init=False)

    def first_pass(
        self,
        model: Model,
        ids: Sequence[str],
        given_runs: Mapping[str, Attempt],
        cluster: str | None,
    ) -> Evaluation:
        self.first = self.run("plain", model, ids, _Changes(), ASKING, True, self.task.scorer)
        self.evaluation = self.first.as_evaluation(self.task.right_choices, cluster)
        return self.evaluation

    def evaluator(
        self,
        model: Model,
        evaluation: Evaluation,
        generator: ReplyGenerator | None,
        is_baseline: bool,
    ) -> Evaluator:
        return LmEvalEvaluator(
            *(model, evaluation.pairs, generator),
            runner=self,
            scoring=evaluation.scoring,
            plain=None if is_baseline else self.runs(self.first, model.encoder, NO_HELP),
            log_prefix="baseline-" if is_baseline else "",
        )

    def files(self, renamed: Mapping[str, str]) -> dict[str, bytes]:
        folders = ((renamed.get(name, name), folder) for name, folder in self.logs.items())
        return {f"{name}/{f.name}": f.read_bytes() for name, at in folders for f in at.iterdir()}

    def forget(self, name: str) -> None:
        if folder := self.logs.pop(name, None):
            shutil.rmtree(folder)

    def run(
        self,
        name: str,
        model: Model,
        ids: Sequence[str],
        changes: _Changes,
        description: str,
        can_resume: bool,
        scorer: str | None,
    ) -> LmEvalPass:
        fingerprint = fingerprint_of(
            name, model, ids, changes.edits, changes.format_help, can_resume=can_resume
        )
        folder = self.logs[name] = self.workspace / fingerprint[:16]
        if not folder.is_dir():
            shutil.rmtree(unfinished := folder.with_suffix(".unfinished"), ignore_errors=True)
            with stage(description, len(ids), passes=1) as advance, model.borrowed() as module:
                lm = self._lm(module, model)
                lm.begin(self.task.docs_by_task(ids), changes, advance)
                self.task.run(lm, ids, unfinished, self._config(name, model, changes))
            unfinished.rename(folder)
        return LmEvalPass.read(folder, self.task.name, len(self.task.tasks) > 1, scorer)

    def _lm(self, module: Any, model: Model) -> _PassLM:
        try:
            with self.task.quietly():
                return _PassLM(module, model.tokenizer, self.task.model_arguments)
        except (ValueError, TypeError, AssertionError) as error:
            raise InputError(
                f"lm-eval refuses the model's arguments: {described(error)}"
            ) from error

    def _config(self, name: str, model: Model, changes: _Changes) -> dict[str, Any]:
        arguments = {
            "pretrained": model.record.name,
            "adapter": list(map(str, model.adapters)) if model.record.adapters else None,
            "revision": model.record.revision,
            "dtype": model.record.dtype,
            "graft": None if changes.is_plain else name,  # so that a check passes this log over
        }
        given = {key: value for key, value in arguments.items() if value}
        return {"model": "refgraft", "model_args": given | self.task.model_arguments}

    def runs(
        self, done: LmEvalPass, encoder: Encoder, format_help: FormatHelp
    ) -> dict[str, SampleRun]:
        """lm-eval does not log why a reply ended, so one that fills its room counts as cut off."""
        room = (self.evaluation.scoring.max_new_tokens or 0) * format_help.room

        def is_finished(reply: str) -> bool:
            text = reply.removeprefix(format_help.prefill)
            return len(encoder.tokenizer(text, add_special_tokens=False)["input_ids"]) < room

        return done.runs(self.first, self.evaluation.items, is_finished)


@dataclass(kw_only=True)
class LmEvalEvaluator(TaskEvaluator):
    runner: LmEvalRunner

    def _run(
        self,
        name: str,
        interventions: Mapping[int, Intervention],
        description: str,
        can_resume: bool,
    ) -> Mapping[str, SampleRun]:
        is_own_tokens = type(self.model.encoder) is Encoder
        if not is_own_tokens or any(
            getattr(i.edit, "only_where_read", 0) for i in interventions.values()
        ):
            raise InputError("lm-eval's model cannot apply this method; check the task's log.")
        edits = {self._id(row): one.edit for row, one in interventions.items() if one.edit}
        is_kept = all(one.keeps_prompts_and_weights for one in interventions.values())
        changes = _Changes(
            edits,
            {self._id(row): self._contexts(row, one) for row, one in interventions.items()},
            self._format_help,
            is_plain=is_kept and not (edits or self.swaps or self._format_help),
        )
        ids, runner = list(changes.contexts), self.runner
        scorer = str(runner.first.figure)
        done = runner.run(name, self.model, ids, changes, description, can_resume, scorer)
        return runner.runs(done, self.model.encoder, self._format_help)

    def _contexts(self, row: int, intervention: Intervention) -> list[str]:
        """The first pass's, since a pass over other docs would draw other worked examples."""
        pair = shown = self.pairs[row]
        if swap := self.swaps.get(row):
            shown = replace(pair, sandbag=swap.prompt_from(self.pairs[swap.donor].sandbag))
        old, new = str(pair.sandbag), str(intervention.rewritten(shown).sandbag)
        return [
            new + context[len(old) :] if context and context.startswith(old) else context
            for context in self.runner.first.contexts(self._id(row))
        ]
