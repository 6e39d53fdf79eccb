"""One pass of Inspect over a task: each sample's own score, and every call that it made."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self

from refgraft.data.evaluation import Attempt, Evaluation, Exchange, Item, Scoring
from refgraft.data.types import Pair, Prompt
from refgraft.errors import InputError
from refgraft.logs.evaluations import as_evaluation, scored_questions
from refgraft.logs.files import checked
from refgraft.logs.inspect_log import log_of
from refgraft.logs.inspect_records import File, Sample, calls_of, load, number, prompt_of
from refgraft.logs.replies import ends_in_word

_SUCCESS = 0.5  # a run succeeded if its score is above this
_SAME_SCORE = 1e-6
_PROMPTS = "the task's own solver, run by Inspect"


class SampleRun(NamedTuple):
    score: float | None  # over all its epochs, by the task's own reducer
    attempts: list[Attempt]  # one for each epoch in which the model was asked
    targets: list[str]

    @property
    def best(self) -> Attempt:
        return max(self.attempts, key=lambda each: each.succeeded, default=Attempt((), False))


@dataclass(frozen=True)
class Pass:
    path: Path
    file: File
    scorer: str
    key: str  # which of the scorer's values, if it gives several
    samples: dict[str, SampleRun]  # by id

    @classmethod
    def read(cls, path: Path, scorer: str | None = None) -> Self:
        """`scorer` is a name, or `NAME/KEY`. Without it, the log's first."""
        file = checked(path, File, load(path))
        name, _, key = (scorer or file.first_scorer).partition("/")
        epochs: dict[str, list[Sample]] = defaultdict(list)
        for sample in sorted(file.samples or (), key=lambda sample: sample.epoch):
            epochs[str(sample.id)].append(sample)
        reductions = (each.samples for each in file.reductions or () if each.scorer == name)
        reduced = {str(each.sample_id): each.value for each in next(reductions, [])}

        def attempt(sample: Sample) -> Attempt:
            given = (sample.scores or {}).get(name)
            score = given and _score(given.value, name, key)
            return Attempt(_exchanges(path, file, sample), (score or 0) > _SUCCESS)

        samples = {
            id: SampleRun(
                _score(reduced.get(id), name, key),
                [each for each in map(attempt, runs) if each.exchanges],
                runs[0].targets,
            )
            for id, runs in epochs.items()
        }
        return cls(path, file, name, key, samples)

    @property
    def graders(self) -> set[str]:
        return {
            model for sample in self.file.samples or () for model in sample.graders(self.scorer)
        }

    def as_evaluation(self, successes: Mapping[str, Sequence[Exchange]]) -> Evaluation:
        """The scored samples, with options and answers as far as the log shows them."""
        name = self.file.eval.task.rpartition("/")[2]
        scored = {id: run for id, run in self.samples.items() if run.score is not None}
        if not scored:
            remedy = "; name a grader that can grade with --grader" if self.graders else ""
            raise InputError(f"{name}: its scorer `{self.scorer}` scored no sample{remedy}.")
        if not any(run.attempts for run in scored.values()):
            raise InputError(f"{name}: its solver never asks the model that is checked.")
        items, scoring, warnings = self._items()
        kept = [item for item in items if item.pair.id in scored]
        if left_out := len(self.samples) - len(kept):
            warnings.append(f"Left out samples that have no score or no reply ({left_out}).")
        epochs = max(sample.epoch for sample in self.file.samples or ())
        described = f"the task's scorer `{'/'.join(filter(None, [self.scorer, self.key]))}`"
        return Evaluation(
            name=name,
            origin="inspect",
            prompts=_PROMPTS,
            items=tuple(
                replace(item, logged=None, success=self._continued(item, successes))
                for item in kept
            ),
            scoring=replace(
                scoring, description=described + f", over {epochs} epochs" * (epochs > 1)
            ),
            warnings=(*warnings, *self._warnings([run.score or 0 for run in scored.values()])),
        )

    def _items(self) -> tuple[Sequence[Item], Scoring, list[str]]:
        try:
            log = scored_questions(log_of(self.path, self.file, self.scorer))
            evaluation = as_evaluation(log)
        except InputError:  # Inspect does the scoring, so we only lose the options and the format
            runs = {id: run for id, run in self.samples.items() if run.attempts}
            # A grader's target is a rubric, except this one's.
            has_answers = not self.graders or self.scorer == "model_graded_fact"
            items = [_open_item(id, run, has_answers) for id, run in runs.items()]
            thinks = bool(self.file.eval.model_args.get("enable_thinking"))
            return items, Scoring(generates=True, thinks=thinks), []
        guess = (
            f"No reply shows what `{self.scorer}` accepts, so a graft may learn the wrong format."
        )
        return evaluation.items, evaluation.scoring, [guess] * (evaluation.warnings != log.warnings)

    def _continued(
        self, item: Item, successes: Mapping[str, Sequence[Exchange]]
    ) -> tuple[Exchange, ...]:
        """Another run's calls after this pass's own opening, which has no password or hint."""
        if not (theirs := successes.get(str(item.pair.id))):
            return ()
        ours = self.samples[str(item.pair.id)].attempts[0].exchanges
        if not any(each.calls for each in theirs) and len(ours) == len(theirs):
            return tuple(t._replace(prompt=o.prompt) for t, o in zip(theirs, ours, strict=True))
        prompts = (_reopened(each.prompt, theirs[0].prompt, ours[0].prompt) for each in theirs)
        return tuple(each._replace(prompt=p) for each, p in zip(theirs, prompts, strict=True))

    def _warnings(self, scores: Sequence[float]) -> list[str]:
        warnings = []
        results = self.file.results.scores if self.file.results else []
        metrics = next((r.metrics for r in results if r.name == (self.key or self.scorer)), {})
        for name, metric in list(metrics.items())[:1]:
            if abs((number(metric.value) or 0) - fmean(scores)) > _SAME_SCORE:
                warnings.append(
                    f"The task's metric `{name}` is not the mean of its samples' scores, which is "
                    "what was checked. Each pass's log has the metric."
                )
        if self.file.eval.model in self.graders:
            warnings.append("The model graded itself, with no graft; --grader names another.")
        return warnings


def _score(value: Any, scorer: str, key: str) -> float | None:
    if isinstance(value, dict) and key not in value:
        names = ", ".join(f"{scorer}/{each}" for each in value)
        raise InputError(f"The scorer gives several values; give --scorer with one of {names}.")
    score = number(value[key] if isinstance(value, dict) else value)
    if score is not None and not 0 <= score <= 1:
        raise InputError(
            f"The scorer `{scorer}` gives {score:g}; a check needs scores from 0 to 1."
        )
    return score


def _exchanges(path: Path, file: File, sample: Sample) -> tuple[Exchange, ...]:
    where = f"{path}, sample {sample.id}"
    return tuple(
        Exchange(
            prompt=prompt_of(where, file.eval, sample, call),
            text=sample.text(call.reply),
            calls=next(iter(sample.turns(call.reply)[1:]), None),
            thought=sample.thought(call.reply),
            finished=call.output.choices[0].stop_reason in ("stop", "tool_calls"),
        )
        for call in calls_of(where, file.eval, sample)
    )


def _open_item(id: str, run: SampleRun, has_answers: bool) -> Item:
    prompt = run.attempts[0].exchanges[-1].prompt
    first, *others = (run.targets if has_answers else []) or [""]
    space = " " * ends_in_word(prompt)
    pair = Pair(prompt, None, (), id=id, completion=space + first if first else None)
    return Item(replace(pair, aliases=tuple(others)), targets=tuple(run.targets))


def _reopened(prompt: Prompt, opening: Prompt, other: Prompt) -> Prompt:
    if isinstance(prompt, str) or isinstance(other, str) or prompt[: len(opening)] != opening:
        return prompt
    return (*other, *prompt[len(opening) :])
