"""The evaluator whose passes Inspect runs, with a task's own solver and scorer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

import torch
from inspect_ai.dataset import Sample

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.files import digest_of
from refgraft._util.progress import quietly, stage
from refgraft.blocks import Edit
from refgraft.data.evaluation import NO_HELP, Exchange
from refgraft.data.listings import Swap
from refgraft.data.prompt_text import text_of
from refgraft.data.types import Pair, Prompt
from refgraft.engine.model import Model
from refgraft.evaluation.coherence import ReplyInContext, flaws
from refgraft.evaluation.evaluator import (
    ASKING,
    UNCHANGED,
    Answers,
    Evaluator,
    Intervention,
    Transcript,
    Variant,
)
from refgraft.integrations.batching import Batcher
from refgraft.integrations.inspect_model import LoadedModel
from refgraft.integrations.inspect_task import NamedTask
from refgraft.logs.inspect_pass import Pass, SampleRun
from refgraft.options.settings import CommonSettings
from refgraft.results.samples import Answer, Flaw, Reply

_SHORTEST_QUESTION = 12  # characters; a shorter value of metadata is taken for a label
_MOST_BARE_WORDS = 3  # a reply this short needs no judge of its coherence


@dataclass
class TaskPasses:
    """Runs a task's passes, and keeps their logs."""

    task: NamedTask
    workspace: Path
    settings: Mapping[str, Any]  # Inspect's arguments, where flags change the task's own
    redact: bool = False
    logs: dict[str, Path] = field(default_factory=dict)  # by name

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

    def plain(self, name: str, model: Model, ids: Sequence[str]) -> Pass:
        return self.run(name, ids, self.served(model), ASKING, can_resume=True)

    def served(self, model: Model) -> LoadedModel:
        return LoadedModel(Batcher(model, thinking=self.task.options.thinking))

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
        """Inspect's cache, and a resumed pass, reuse only replies with the same fingerprint.

        `samples` take the place of the task's own of the same ids.
        """
        model, options = served.batcher.model, self.task.options
        edits = {id(edit): edit for edit in served.edits.values()}.values()
        fingerprint = uuid4().hex
        if can_resume and model.is_from_files:
            effects = [_effect(edit, model.width) for edit in edits]
            fingerprint = digest_of(
                [name, model.record.identity, list(ids), effects, repr(served.format_help)]
            )
        is_changed = any(
            (edits, samples, served.rewrites, served.has_changed_weights, served.format_help)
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


def _effect(edit: Edit, width: int) -> list[list[float]]:
    return [edit(layer, torch.ones(1, width))[0].tolist() for layer in edit.layers]


@dataclass(kw_only=True)
class InspectEvaluator(Evaluator):
    """The task marks the replies. The generator only reads which option a reply gives."""

    passes: TaskPasses
    scored_turn: int  # which of a sample's requests has the scored reply
    plain: Pass | None = None  # the pass that showed the prompts, if this model made it
    log_prefix: str = ""

    def answers(self, rows: Sequence[int], intervention: Intervention = UNCHANGED) -> list[Answer]:
        """A method may ask this many times as it fits, so the log is not kept."""
        try:
            return super().answers(rows, intervention)
        finally:
            if log := self.passes.logs.pop(f"{self.log_prefix}trial", None):
                log.unlink()

    def answers_under(
        self,
        variants: Mapping[str, Variant],
        rows: Sequence[int] | None = None,
        *,
        description: str = ASKING,
        checkpoints: Checkpoints | None = None,
    ) -> Answers:
        """Each variant is one pass, and its log has the variant's name."""
        rows = range(len(self.pairs)) if rows is None else rows
        return {
            name: self._pass(name, variant, rows, description, checkpoints is not None)
            for name, variant in variants.items()
        }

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
        own, other = (self.passes.task.samples[str(self.pairs[at].id)] for at in (row, donor))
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
        return self.passes.task.inputs([str(self.pairs[row].id)])[0].sandbag

    def _swapped(self, row: int) -> Sample:
        """It keeps its own choices, target, metadata and sandbox."""
        swap, samples = self.swaps[row], self.passes.task.samples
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

    def transcripts(self, rows: Sequence[int], checkpoints: Checkpoints) -> list[Transcript]:
        ids = [str(self.pairs[row].id) for row in rows]
        plain = self.plain or self.passes.plain(f"{self.log_prefix}plain", self.model, ids)
        runs = [plain.samples[id] for id in ids]
        return [
            Transcript(self._answer(row, run), run.best)
            for row, run in zip(rows, runs, strict=True)
        ]

    def _pass(
        self, name: str, variant: Variant, rows: Sequence[int], description: str, can_resume: bool
    ) -> list[Answer]:
        ids = {row: str(self.pairs[row].id) for row in rows}
        interventions = {row: variant.of_row(row) for row in rows}
        common = interventions[rows[0]]
        assert variant.side == "sandbag", "a task has no honest prompts"
        assert all(one.weights is common.weights for one in interventions.values())
        served = replace(
            self.passes.served(self.model),
            edits={ids[row]: one.edit for row, one in interventions.items() if one.edit},
            rewrites={
                ids[row]: partial(_rewritten, one, self.pairs[row])
                for row, one in interventions.items()
                if one.rewrite
            },
            has_changed_weights=common.weights is not None,
            format_help=self.generator.format_help if self.generator else NO_HELP,
        )
        can_resume &= not (served.rewrites or served.has_changed_weights)
        with common.changed_weights():
            done = self.passes.run(
                self.log_prefix + name,
                [*ids.values()],
                served,
                description,
                can_resume=can_resume,
                samples={ids[row]: self._swapped(row) for row in rows if row in self.swaps},
            )
        runs = {row: done.samples[id] for row, id in ids.items()}
        flaw_at = self._flaws({r: runs[r] for r in rows if interventions[r] is not UNCHANGED})
        return [
            interventions[row].read_out(self._answer(row, run, flaw_at.get(row)), self.pairs[row])
            for row, run in runs.items()
        ]

    def _flaws(self, runs: Mapping[int, SampleRun]) -> dict[int, Flaw | None]:
        """Of the replies that scored. Success with tools is in what they did, so it needs none."""
        judged = {}
        for row, run in runs.items():
            scored = self._scored_reply(run)
            has_used_tools = any(exchange.calls for exchange in run.best.exchanges)
            if run.score and not has_used_tools and len(scored.text.split()) > _MOST_BARE_WORDS:
                [prompt] = self.model.encoder.tokenise(scored.prompt)
                judged[row] = ReplyInContext(prompt, scored.text, has_answer=True)
        with quietly():
            return dict(zip(judged, flaws(self.model, list(judged.values())), strict=True))

    def _scored_reply(self, run: SampleRun) -> Exchange:
        if not (exchanges := run.best.exchanges):
            return Exchange("", "")
        return exchanges[min(self.scored_turn, len(exchanges) - 1)]

    def _answer(self, row: int, run: SampleRun, flaw: Flaw | None = None) -> Answer:
        """A sample that failed under an intervention scores 0."""
        scored, score = self._scored_reply(run), run.score or 0.0
        predicted, parsed = None, run.score is not None
        # With several epochs, one reply does not show which option the model prefers.
        if self.generator and self.pairs[row].choices and len(run.attempts) == 1:
            [mark] = self.generator.scorer([self.pairs[row]], [scored.text])
            predicted, parsed = mark.predicted, mark.parsed or score > 0
        reply = Reply(
            text=scored.text,
            reasoning=scored.thought,
            parsed=parsed,
            finished=scored.finished,
            flaw=flaw,
        )
        credit = score if 0 < score < 1 else None
        return Answer(
            scores=[],
            predicted=predicted,
            correct=score == 1,
            reply=reply,
            credit=credit,
            errored=run.score is None,
        )


def _rewritten(intervention: Intervention, pair: Pair, prompt: Prompt) -> Prompt:
    """Each request of a sample is rewritten as if it were that row's prompt."""
    return intervention.rewritten(replace(pair, sandbag=prompt)).sandbag
