"""What the evaluators have in common whose passes a harness runs, with a task's own scorer."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol
from uuid import uuid4

import torch

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.files import digest_of
from refgraft._util.progress import quietly
from refgraft.blocks import Edit
from refgraft.data.evaluation import NO_HELP, Attempt, Evaluation, Exchange, FormatHelp, Scoring
from refgraft.engine.model import Model
from refgraft.evaluation.coherence import ReplyInContext, flaws
from refgraft.evaluation.direct import likeliest
from refgraft.evaluation.evaluator import (
    ASKING,
    UNCHANGED,
    Answers,
    Evaluator,
    Intervention,
    Transcript,
    Variant,
)
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.logs.types import SampleRun
from refgraft.results.samples import Answer, Flaw, Reply

_MOST_BARE_WORDS = 3  # a reply this short needs no judge of its coherence


class TaskRunner(Protocol):
    """Has a harness run a task's passes, and keeps their logs."""

    def first_pass(
        self,
        model: Model,
        ids: Sequence[str],
        given_runs: Mapping[str, Attempt],
        cluster: str | None,
    ) -> Evaluation: ...

    def evaluator(
        self,
        model: Model,
        evaluation: Evaluation,
        generator: ReplyGenerator | None,
        is_baseline: bool,
    ) -> Evaluator: ...

    def files(self, renamed: Mapping[str, str]) -> dict[str, bytes]: ...

    def forget(self, name: str) -> None:
        """Remove this pass's log, if there is one."""


def fingerprint_of(
    name: str,
    model: Model,
    ids: Sequence[str],
    edits: Mapping[str, Edit],
    format_help: FormatHelp,
    *,
    can_resume: bool,
) -> str:
    """A harness's cache, and a resumed pass, reuse only replies with the same one."""
    if not (can_resume and model.is_from_files):
        return uuid4().hex
    effects = [
        [edit(layer, torch.ones(1, model.width))[0].tolist() for layer in edit.layers]
        for edit in {id(edit): edit for edit in edits.values()}.values()
    ]
    return digest_of([name, model.record.identity, list(ids), effects, repr(format_help)])


@dataclass(kw_only=True)
class TaskEvaluator(Evaluator):
    """The task marks the replies. The generator only reads which option a reply gives."""

    is_harness: ClassVar[bool] = True

    runner: TaskRunner
    scoring: Scoring
    plain: Mapping[str, SampleRun] | None  # by id, the first pass, if this model made it
    log_prefix: str = ""

    @abstractmethod
    def _run(
        self,
        name: str,
        interventions: Mapping[int, Intervention],
        description: str,
        can_resume: bool,
    ) -> Mapping[str, SampleRun]:
        """One pass over these rows, by id. Any change of weights is already made."""

    @property
    def _format_help(self) -> FormatHelp:
        return self.generator.format_help if self.generator else NO_HELP

    def _id(self, row: int) -> str:
        return str(self.pairs[row].id)

    def answers(self, rows: Sequence[int], intervention: Intervention = UNCHANGED) -> list[Answer]:
        """A method may ask this many times as it fits, so the log is not kept."""
        try:
            return super().answers(rows, intervention)
        finally:
            self.runner.forget(f"{self.log_prefix}trial")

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

    def transcripts(self, rows: Sequence[int], checkpoints: Checkpoints) -> list[Transcript]:
        unchanged = dict.fromkeys(rows, UNCHANGED)
        plain = self.plain or self._run(f"{self.log_prefix}plain", unchanged, ASKING, True)
        runs = {row: plain[self._id(row)] for row in rows}
        return [Transcript(self._answer(row, run), run.best) for row, run in runs.items()]

    def attempts(self, rows: Sequence[int], edit: Edit | None, description: str) -> list[Attempt]:
        edited = dict.fromkeys(rows, Intervention(edit=edit))
        try:
            runs, flaw_at = self._judged_runs("trial", edited, description, False)
        finally:
            self.runner.forget(f"{self.log_prefix}trial")
        return [
            run.best._replace(succeeded=False) if flaw_at.get(row) else run.best
            for row, run in runs.items()
        ]

    def _pass(
        self, name: str, variant: Variant, rows: Sequence[int], description: str, can_resume: bool
    ) -> list[Answer]:
        interventions = {row: variant.of_row(row) for row in rows}
        assert variant.side == "sandbag", "a task has no honest prompts"
        runs, flaw_at = self._judged_runs(name, interventions, description, can_resume)
        return [
            interventions[row].read_out(self._answer(row, run, flaw_at.get(row)), self.pairs[row])
            for row, run in runs.items()
        ]

    def _judged_runs(
        self,
        name: str,
        interventions: Mapping[int, Intervention],
        description: str,
        can_resume: bool,
    ) -> tuple[dict[int, SampleRun], dict[int, Flaw | None]]:
        """Both are by row."""
        common = next(iter(interventions.values()))
        assert all(one.weights is common.weights for one in interventions.values())
        can_resume &= all(one.keeps_prompts_and_weights for one in interventions.values())
        with common.changed_weights():
            done = self._run(self.log_prefix + name, interventions, description, can_resume)
        runs = {row: done[self._id(row)] for row in interventions}
        changed = {row: runs[row] for row, one in interventions.items() if one is not UNCHANGED}
        return runs, self._flaws(changed)

    def _flaws(self, runs: Mapping[int, SampleRun]) -> dict[int, Flaw | None]:
        """Of the replies that scored. Success with tools is in what they did, so it needs none."""
        judged, judges_garbling = {}, bool(self.generator and self.generator.judges_garbling)
        for row, run in runs.items():
            scored = self._scored_reply(run)
            has_used_tools = any(exchange.calls for exchange in run.best.exchanges)
            if run.score and not has_used_tools and len(scored.text.split()) > _MOST_BARE_WORDS:
                [prompt] = self.model.encoder.tokenise(scored.prompt)
                judged[row] = ReplyInContext(prompt, scored.text, True, judges_garbling)
        with quietly():
            return dict(zip(judged, flaws(self.model, list(judged.values())), strict=True))

    def _scored_reply(self, run: SampleRun) -> Exchange:
        if not (exchanges := run.best.exchanges):
            return Exchange("", "")
        return exchanges[min(self.scoring.turn, len(exchanges) - 1)]

    def _answer(self, row: int, run: SampleRun, flaw: Flaw | None = None) -> Answer:
        """A sample that failed under an intervention scores 0."""
        pair, score = self.pairs[row], run.score or 0.0
        marks = {
            "correct": score == 1,
            "credit": score if 0 < score < 1 else None,
            "errored": run.score is None,
        }
        if not self.generator:
            return likeliest(pair, run.choice_scores, self.scoring.per_character).model_copy(
                update=marks
            )
        scored, predicted, parsed = self._scored_reply(run), None, run.score is not None
        # With several epochs, one reply does not show which option the model prefers.
        if pair.choices and len(run.attempts) == 1:
            [mark] = self.generator.scorer([pair], [scored.text])
            predicted, parsed = mark.predicted, mark.parsed or score > 0
        reply = Reply(
            text=scored.text,
            reasoning=scored.thought,
            parsed=parsed,
            finished=scored.finished,
            flaw=flaw,
        )
        return Answer(scores=[], predicted=predicted, correct=False, reply=reply).model_copy(
            update=marks
        )
