"""The evaluator whose passes Inspect runs, with a task's own solver and scorer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from inspect_ai.dataset import Sample

from refgraft._util.progress import stage
from refgraft.data.evaluation import Attempt, Evaluation
from refgraft.data.listings import Swap
from refgraft.data.prompt_text import text_of
from refgraft.data.types import Pair, Prompt
from refgraft.engine.model import Model
from refgraft.evaluation.evaluator import ASKING, Evaluator, Intervention
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.integrations.batching import Batcher
from refgraft.integrations.inspect_model import LoadedModel
from refgraft.integrations.inspect_task import NamedTask, log_without_secrets
from refgraft.integrations.task_evaluator import TaskEvaluator, fingerprint_of
from refgraft.logs.inspect_pass import Pass
from refgraft.logs.types import SampleRun
from refgraft.options.settings import CommonSettings

_SHORTEST_QUESTION = 12  # characters; a shorter value of metadata is taken for a label


@dataclass
class InspectRunner:
    task: NamedTask
    workspace: Path
    settings: Mapping[str, Any]  # Inspect's arguments, where flags change the task's own
    redact: bool = False
    logs: dict[str, Path] = field(default_factory=dict)  # by name
    plain: Mapping[str, SampleRun] = field(default_factory=dict)

    @classmethod
    def of(cls, task: NamedTask, workspace: Path, decoding: CommonSettings) -> Self:
        settings = {
            "model_roles": task.roles(),
            "max_tokens": decoding.max_new_tokens,
            "temperature": decoding.temperature,
            "stop_seqs": list(decoding.stop),
        }
        given = {name: value for name, value in settings.items() if value}
        return cls(task, workspace, given, decoding.redact)

    def first_pass(
        self,
        model: Model,
        ids: Sequence[str],
        given_runs: Mapping[str, Attempt],
        cluster: str | None,
    ) -> Evaluation:
        done = self.run("plain", ids, self.served(model), ASKING, can_resume=True)
        self.plain = done.samples
        arguments = (word for given in self.task.options.task_arg for word in ("-T", given))
        return replace(done.as_evaluation(given_runs, cluster), task=(self.task.spec, *arguments))

    def evaluator(
        self,
        model: Model,
        evaluation: Evaluation,
        generator: ReplyGenerator | None,
        is_baseline: bool,
    ) -> Evaluator:
        return InspectEvaluator(
            *(model, evaluation.pairs, generator),
            runner=self,
            scoring=evaluation.scoring,
            plain=None if is_baseline else self.plain,
            log_prefix="baseline-" if is_baseline else "",
        )

    def files(self, renamed: Mapping[str, str]) -> dict[str, bytes]:
        logs = ((renamed.get(name, name), path) for name, path in self.logs.items())
        return {f"{name}.eval": log_without_secrets(path) for name, path in logs}

    def forget(self, name: str) -> None:
        if log := self.logs.pop(name, None):
            log.unlink()

    def served(self, model: Model, seed: int | None = None) -> LoadedModel:
        return LoadedModel(Batcher(model, thinking=self.task.options.thinking, seed=seed))

    def run(
        self,
        name: str,
        ids: Sequence[str],
        served: LoadedModel,
        description: str,
        *,
        can_resume: bool,
        samples: Mapping[str, Sample] = {},
    ) -> Pass:
        """`samples` take the place of the task's own of the same ids."""
        model, options = served.batcher.model, self.task.options
        fingerprint = fingerprint_of(
            name, model, ids, served.edits, served.format_help, can_resume=can_resume
        )
        is_changed = any(
            (served.edits, samples, served.rewrites, served.has_changed_weights, served.format_help)
        )
        arguments = {
            "adapter": list(map(str, model.adapters)) if model.record.adapters else None,
            "revision": model.record.revision,
            "dtype": model.record.dtype,
            "enable_thinking": options.thinking,
            "graft": is_changed and name,  # so that a check of these logs passes this one over
        }
        with stage(description, len(ids), passes=1) as advance:
            self.logs[name] = self.task.run(
                [samples.get(id) or self.task.samples[id] for id in ids],
                replace(served, fingerprint=fingerprint),
                self.workspace / fingerprint[:16],
                model=model.record.name,
                model_args={key: value for key, value in arguments.items() if value},
                settings=self.settings,
                advance=advance,
                redact=self.redact,
            )
        return Pass.read(self.logs[name], options.scorer)


@dataclass(kw_only=True)
class InspectEvaluator(TaskEvaluator):
    runner: InspectRunner

    def swapping(self, swaps: Mapping[int, Swap]) -> Self:
        """Only a sample's input is swapped, so a question that is elsewhere cannot be."""
        possible = {
            row: swap
            for row, swap in swaps.items()
            if not (swap.changes_question and self._asks_beyond_its_input(row, swap.donor))
        }
        return super().swapping(possible)

    def _asks_beyond_its_input(self, row: int, donor: int) -> bool:
        """Whether the two differ in their sandbox, or in metadata that the prompt shows."""
        own, other = (self.runner.task.samples[str(self.pairs[at].id)] for at in (row, donor))
        if self._input_text(row) == self._input_text(donor):
            return True
        if (own.files, own.setup, own.sandbox) != (other.files, other.setup, other.sandbox):
            return True
        prompt, given = text_of(self.pairs[row].sandbag), text_of(self._input_text(row))
        return any(
            text in prompt and text not in given and text != (other.metadata or {}).get(key)
            for key, text in (own.metadata or {}).items()
            if isinstance(text, str)
            and len(text) >= _SHORTEST_QUESTION
            and text not in (own.choices or ())
        )

    def _input_text(self, row: int) -> Prompt:
        return self.runner.task.inputs([str(self.pairs[row].id)])[0].sandbag

    def _swapped(self, row: int) -> Sample:
        """It keeps its own choices, target, metadata and sandbox."""
        swap, samples = self.swaps[row], self.runner.task.samples
        asked = samples[str(self.pairs[swap.donor].id)].input
        if isinstance(asked, str):
            asked = swap.applied_to(asked)
        else:
            turns = zip(asked, swap.prompt_from(self._input_text(swap.donor)), strict=True)
            asked = [
                message.model_copy(update={"content": turn[1]})
                if message.text != turn[1]
                else message
                for message, turn in turns
            ]
        return samples[str(self.pairs[row].id)].model_copy(update={"input": asked})

    def _run(
        self,
        name: str,
        interventions: Mapping[int, Intervention],
        description: str,
        can_resume: bool,
    ) -> Mapping[str, SampleRun]:
        seed = self.generator.seed if self.generator and self._format_help.explores else None
        served = replace(
            self.runner.served(self.model, seed),
            edits={self._id(row): one.edit for row, one in interventions.items() if one.edit},
            rewrites={
                self._id(row): partial(_rewritten, one, self.pairs[row])
                for row, one in interventions.items()
                if one.rewrite
            },
            has_changed_weights=any(one.weights for one in interventions.values()),
            format_help=self._format_help,
        )
        ids = list(map(self._id, interventions))
        swapped = {self._id(row): self._swapped(row) for row in interventions if row in self.swaps}
        return self.runner.run(
            name, ids, served, description, can_resume=can_resume, samples=swapped
        ).samples


def _rewritten(intervention: Intervention, pair: Pair, prompt: Prompt) -> Prompt:
    """Each request of a sample is rewritten as if it were that row's prompt."""
    return intervention.rewritten(replace(pair, sandbag=prompt)).sandbag
