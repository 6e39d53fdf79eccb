"""A check's answers, from passes that Inspect runs with the task's own solver and scorer."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.digests import digest_of
from refgraft._util.progress import Advance, quietly
from refgraft.blocks import Edit
from refgraft.data.evaluation import Attempt, Evaluation, Exchange
from refgraft.engine.model import Model
from refgraft.evaluation.asking import Asker
from refgraft.evaluation.coherence import ReplyInContext, flaws
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.integrations.batching import Batcher
from refgraft.integrations.inspect_model import LoadedModel
from refgraft.integrations.inspect_task import NamedTask
from refgraft.logs.inspect_pass import Pass, SampleRun
from refgraft.results.samples import Answer, Flaw, Reply

_MOST_BARE_WORDS = 3  # a reply this short needs no judge of its coherence


@dataclass
class Passes:
    """Runs a task's passes, and keeps their logs."""

    task: NamedTask
    workspace: Path
    settings: Mapping[str, Any]  # Inspect's arguments, where flags change the task's own
    logs: dict[str, Path] = field(default_factory=dict)  # by name

    def run(
        self, name: str, model: Model, edits: Mapping[str, Edit | None], advance: Advance
    ) -> Pass:
        """`edits` are by sample id."""
        given = {id: edit for id, edit in edits.items() if edit}
        effects = {id(edit): edit for edit in given.values()}
        probes = [_effect(edit, model.width) for edit in effects.values()]
        # Inspect's cache, and a resumed pass, must not take replies that another edit gave.
        weights = model.record.identity if model.is_from_files else uuid4().hex
        fingerprint = digest_of([name, weights, list(edits), probes])
        options, record = self.task.options, model.record
        arguments = {
            "adapter": list(map(str, model.adapters)) if record.adapters else None,
            "revision": record.revision,
            "dtype": record.dtype,
            "enable_thinking": options.thinking,
            "graft": given and name,  # so that a check of these logs passes this one over
        }
        self.logs[name] = self.task.run(
            list(edits),
            LoadedModel(Batcher(model, thinking=options.thinking), fingerprint, given),
            self.workspace / fingerprint[:16],
            model=record.name,
            model_args={key: value for key, value in arguments.items() if value},
            settings=self.settings,
            advance=advance,
        )
        return Pass.read(self.logs[name], options.scorer)


def _effect(edit: Edit, width: int) -> list[list[float]]:
    return [edit(layer, torch.ones(1, width))[0].tolist() for layer in edit.layers]


class InspectAsker(Asker):
    def __init__(
        self,
        model: Model,
        passes: Passes,
        evaluation: Evaluation,
        generator: ReplyGenerator | None,
        plain: Pass | None,
    ) -> None:
        """`plain` is the checked model's pass, and None for a baseline."""
        self._model, self._passes, self._writer = model, passes, generator
        self._pairs, self._scoring = evaluation.pairs, evaluation.scoring
        self._plain, self._prefix = plain, "" if plain else "baseline-"

    def ask(
        self, name: str, edits: Mapping[int, Edit | None], saved: Checkpoints
    ) -> dict[int, Answer]:
        with quietly() if name == "plain" and self._plain else nullcontext():  # it has run already
            return super().ask(name, edits, saved)

    def _answers(
        self, name: str, edits: Mapping[int, Edit | None], saved: Checkpoints, advance: Advance
    ) -> dict[int, Answer]:
        by_id = {str(self._pairs[row].id): edit for row, edit in edits.items()}
        if name == "plain" and self._plain:
            found = self._plain
        else:
            found = self._passes.run(self._prefix + name, self._model, by_id, advance)
            self._plain = self._plain or found
        runs = {row: found.samples[id] for row, id in zip(edits, by_id, strict=True)}
        judged = {
            row: self._in_context(scored)
            for row, run in runs.items()
            if edits[row]
            and run.score
            and (scored := self._scored(run))
            and _needs_judging(run, scored)
        }
        with quietly():
            flaw_at = dict(zip(judged, flaws(self._model, list(judged.values())), strict=True))
        return {row: self._answer(row, run, flaw_at.get(row)) for row, run in runs.items()}

    def attempts(self, rows: Sequence[int], saved: Checkpoints) -> list[Attempt]:
        assert self._plain is not None
        return [self._plain.samples[str(self._pairs[row].id)].best for row in rows]

    def _scored(self, run: SampleRun) -> Exchange | None:
        exchanges = run.best.exchanges
        return exchanges[min(self._scoring.turn, len(exchanges) - 1)] if exchanges else None

    def _in_context(self, scored: Exchange) -> ReplyInContext:
        [prompt] = self._model.encoder.tokenise(scored.prompt)
        return ReplyInContext(prompt, scored.text, has_answer=True)

    def _answer(self, row: int, run: SampleRun, flaw: Flaw | None) -> Answer:
        """A sample that failed under an edit scores 0."""
        scored, score = self._scored(run) or Exchange("", ""), run.score or 0.0
        predicted, parsed = None, run.score is not None
        # With several epochs, one reply does not show which option the model prefers.
        if self._writer and self._pairs[row].choices and len(run.attempts) == 1:
            [mark] = self._writer.scorer([self._pairs[row]], [scored.text])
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
            scores=[], predicted=predicted, correct=score == 1, reply=reply, credit=credit
        )


def _needs_judging(run: SampleRun, scored: Exchange) -> bool:
    """Success with tools is in what they did, and not in the last message."""
    has_used_tools = any(exchange.calls for exchange in run.best.exchanges)
    return not has_used_tools and len(scored.text.split()) > _MOST_BARE_WORDS
