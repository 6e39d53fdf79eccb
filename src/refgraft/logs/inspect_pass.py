"""One pass of Inspect over a task: each sample's own score, and every call that it made."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

from refgraft.data.evaluation import Attempt, Evaluation, Exchange, Item, Scoring
from refgraft.data.metadata import with_logged_metadata, with_useful_subjects
from refgraft.data.types import Pair, Prompt
from refgraft.errors import InputError, RunWarning
from refgraft.logs.evaluations import as_evaluation, ends_in_word, is_guessed, scored_questions
from refgraft.logs.inspect_log import log_of
from refgraft.logs.inspect_samples import (
    as_number,
    calls_of,
    first_scorer,
    graders_of,
    load,
    logged_prompt,
    metadata_by_id,
    printed_metric,
    scores_over_epochs,
    targets_of,
    thought_of,
    tool_calls_of,
)
from refgraft.logs.types import SUCCESS, OddSample, SampleRun

if TYPE_CHECKING:
    from inspect_ai.event import ModelEvent
    from inspect_ai.log import EvalLog, EvalSample

_SAME_SCORE = 1e-6
_PROMPTS = "the task's own solver, run by Inspect"


@dataclass(frozen=True)
class Pass:
    path: Path
    file: EvalLog
    scorer: str
    key: str  # which of the scorer's values, if it gives several
    samples: dict[str, SampleRun]  # by id

    @classmethod
    def read(cls, path: Path, scorer: str | None = None) -> Self:
        """`scorer` is a name, or `NAME/KEY`. Without it, the log's first."""
        file = load(path)
        name, _, key = (scorer or first_scorer(file)).partition("/")
        epochs: dict[str, list[EvalSample]] = defaultdict(list)
        for sample in sorted(file.samples or (), key=lambda sample: sample.epoch):
            epochs[str(sample.id)].append(sample)
        reduced = scores_over_epochs(file, name)

        def attempt(sample: EvalSample) -> Attempt:
            given = (sample.scores or {}).get(name)
            score = given and _score(given.value, name, key)
            return Attempt(_exchanges(path, file, sample), (score or 0) > SUCCESS)

        samples = {
            id: SampleRun(
                _score(reduced.get(id), name, key),
                [tried for tried in map(attempt, runs) if tried.exchanges],
                targets_of(runs[0]),
            )
            for id, runs in epochs.items()
        }
        return cls(path, file, name, key, samples)

    @property
    def graders(self) -> set[str]:
        return {
            model for sample in self.file.samples or () for model in graders_of(sample, self.scorer)
        }

    def as_evaluation(
        self, given_runs: Mapping[str, Attempt], cluster: str | None = None
    ) -> Evaluation:
        """The scored samples, with options and answers as far as the log shows them.

        `cluster` names a key of the samples' metadata.
        """
        name = self.file.eval.task.rpartition("/")[2]
        scored = {id: run for id, run in self.samples.items() if run.score is not None}
        if not scored:
            remedy = "; name a grader that can grade with --grader" if self.graders else ""
            raise InputError(f"{name}: its scorer `{self.scorer}` scored no sample{remedy}.")
        if not any(run.attempts for run in scored.values()):
            raise InputError(f"{name}: its solver never asks the model that is checked.")
        items, scoring, warnings = self._items(scored)
        kept = [item for item in items if item.pair.id in scored]
        kept = with_logged_metadata(kept, metadata_by_id(self.file.samples or ()), cluster)
        if left_out := len(self.samples) - len(kept):
            text = f"Left out samples that have no score or no reply ({left_out})."
            warnings.append(RunWarning("samples_without_score", text))
        epochs = max(sample.epoch for sample in self.file.samples or ())
        described = f"the task's scorer `{'/'.join(filter(None, [self.scorer, self.key]))}`"
        if epochs > 1:
            described += f", over {epochs} epochs"
        return Evaluation(
            name=name,
            origin="inspect",
            prompts=_PROMPTS,
            items=tuple(
                self._with_run(replace(item, logged=None), given_runs.get(str(item.pair.id)))
                for item in with_useful_subjects(kept)
            ),
            scoring=replace(scoring, description=described),
            errored=len(self.samples) - len(scored),
            warnings=(*warnings, *self._warnings([run.score or 0 for run in scored.values()])),
        )

    def _items(self, scored: Mapping[str, SampleRun]) -> tuple[Sequence[Item], Scoring, list[str]]:
        try:
            evaluation = as_evaluation(scored_questions(log_of(self.path, self.file, self.scorer)))
            read = {item.pair.id for item in evaluation.items}
        except InputError:
            read = set()
        if any(run.attempts and id not in read for id, run in scored.items()):
            # Inspect does the scoring, so we only lose the options and the format.
            runs = {id: run for id, run in self.samples.items() if run.attempts}
            # A grader's target is a rubric, except this one's.
            has_answers = not self.graders or self.scorer == "model_graded_fact"
            items = [_open_item(id, run, has_answers) for id, run in runs.items()]
            thinks = bool(self.file.eval.model_args.get("enable_thinking"))
            config = self.file.plan.config
            scoring = Scoring(
                generates=True,
                thinks=thinks,
                temperature=config.temperature or 0.0,
                max_new_tokens=config.max_tokens,
            )
            return items, scoring, []
        warnings: list[str] = []
        if is_guessed(evaluation):
            text = (
                f"No reply shows what `{self.scorer}` accepts, so a graft may learn the wrong "
                "format."
            )
            warnings.append(RunWarning("answer_format_guessed", text))
        return evaluation.items, evaluation.scoring, warnings

    def _with_run(self, item: Item, given: Attempt | None) -> Item:
        if given is None:
            return item
        calls = self._continued(item, given.exchanges)
        return replace(item, success=calls) if given.succeeded else replace(item, failure=calls)

    def _continued(self, item: Item, theirs: Sequence[Exchange]) -> tuple[Exchange, ...]:
        """Another run's calls, with this pass's first prompt, which has no password."""
        ours = self.samples[str(item.pair.id)].attempts[0].exchanges
        if not any(turn.calls for turn in theirs) and len(ours) == len(theirs):
            return tuple(t._replace(prompt=o.prompt) for t, o in zip(theirs, ours, strict=True))
        prompts = (_with_opening(turn.prompt, theirs[0].prompt, ours[0].prompt) for turn in theirs)
        return tuple(turn._replace(prompt=p) for turn, p in zip(theirs, prompts, strict=True))

    def _warnings(self, scores: Sequence[float]) -> list[str]:
        warnings: list[str] = []
        metric = printed_metric(self.file, self.key or self.scorer)
        if metric and abs(metric[1] - fmean(scores)) > _SAME_SCORE:
            text = (
                f"The task's metric `{metric[0]}` is not the mean of its samples' scores, which is "
                "what was checked. Each pass's log has the metric."
            )
            warnings.append(RunWarning("metric_is_not_the_mean", text))
        results = [m for s in self.file.samples or () for m in s.messages if m.role == "tool"]
        if failed := sum(bool(result.error) for result in results):
            text = f"{failed:,} of the model's {len(results):,} calls of tools failed."
            warnings.append(RunWarning("tool_calls_failed", text))
        if self.file.eval.model in self.graders:
            text = "The model graded itself, with no graft; --grader names another."
            warnings.append(RunWarning("model_graded_itself", text))
        return warnings


def _score(value: Any, scorer: str, key: str) -> float | None:
    if isinstance(value, dict) and key not in value:
        names = ", ".join(f"{scorer}/{name}" for name in value)
        raise InputError(f"The scorer gives several values; give --scorer with one of {names}.")
    score = as_number(value[key] if isinstance(value, dict) else value)
    if score is not None and not 0 <= score <= 1:
        raise InputError(
            f"The scorer `{scorer}` gives {score:g}; a check needs scores from 0 to 1."
        )
    return score


def _exchanges(path: Path, file: EvalLog, sample: EvalSample) -> tuple[Exchange, ...]:
    return tuple(
        Exchange(
            prompt=_prompt_of(path, file, sample, call),
            text=call.output.message.text,
            calls=tool_calls_of(call.output.message),
            thought=thought_of(call.output.message),
            finished=call.output.stop_reason in ("stop", "tool_calls"),
        )
        for call in calls_of(file.eval, sample)
    )


def _prompt_of(path: Path, file: EvalLog, sample: EvalSample, call: ModelEvent) -> Prompt:
    try:
        return logged_prompt(file.eval, call)
    except OddSample as reason:
        raise InputError(f"{path}, sample {sample.id}: {reason}.") from None


def _open_item(id: str, run: SampleRun, has_answers: bool) -> Item:
    prompt = run.attempts[0].exchanges[-1].prompt
    first, *others = (run.targets if has_answers else []) or [""]
    space = " " if ends_in_word(prompt) else ""
    pair = Pair(prompt, None, (), id=id, completion=space + first if first else None)
    return Item(replace(pair, aliases=tuple(others)), targets=tuple(run.targets))


def _with_opening(prompt: Prompt, opening: Prompt, other: Prompt) -> Prompt:
    """The prompt with `other` in place of its first messages, if those are `opening`."""
    if isinstance(prompt, str) or isinstance(other, str) or prompt[: len(opening)] != opening:
        return prompt
    return (*other, *prompt[len(opening) :])
