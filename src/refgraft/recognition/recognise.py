"""Score an evaluation's questions once, and read from that pass what the model recognises."""

import math
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import fmean

import numpy as np
import safetensors.torch
from pydantic import ConfigDict, Field
from torch import Tensor

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.progress import Advance, stage
from refgraft.axis import default_band
from refgraft.data.evaluation import Item
from refgraft.data.splits import Fold
from refgraft.engine.model import Model
from refgraft.engine.packing import Nodes
from refgraft.engine.prompt_cache import PromptCache
from refgraft.engine.replay import Replay
from refgraft.recognition.logit_lens import (
    RANKED_QUESTIONS,
    Choices,
    Ranks,
    early_exits,
    is_unusual,
    ranks_of,
    sample_tokens,
)
from refgraft.recognition.places import Asked, Locator, without_questions
from refgraft.recognition.probe import CrossFit, Recognised
from refgraft.results.records import Record

MOST_KEPT = 1000  # questions whose residuals are kept to fit on; more add little
LEAST_HIDDEN = 200  # the control runs on this many questions, or on a third if that is more
_CHUNK_CHARACTERS = 20_000
_CHUNK_BYTES = 2**26


class Readout(Record):
    """What the model answers and recognises. Lists cover all the items; a choice is an index."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    scores: list[list[float]]  # each choice's summed log-likelihood; NaN if it is not finite
    blocks: list[int]
    early_exit: list[list[int]]  # [block][item]; -1 where the logits are not numbers
    # These are None, or empty, if the options of no tested question could be read.
    recognised: list[int | None] | None = None  # None for a row that is not tested, or `unread`
    recognised_by_block: list[float] | None = None
    chosen_blocks: list[int] = Field(default_factory=list)  # each fold's
    question_hidden: list[int | None] | None = None  # None for a row that was not run
    unread: list[int]  # tested rows whose options were not found, or were not finite
    is_unusual: bool = False


def read(
    model: Model,
    items: Sequence[Item],
    folds: Sequence[Fold],
    *,
    seed: int,
    checkpoints: Checkpoints,
    cache: PromptCache | None = None,
    first: Collection[int] = (),
    needs_control: Callable[[Readout], bool] = lambda _readout: True,
) -> Readout:
    """The probes are fitted on the first questions of a seeded order. The rest are only scored.

    The rows in `first` get the room in the `cache` before any others.
    """
    rng = random.Random(seed)
    order = rng.sample(range(len(items)), len(items))
    ranked = order[:RANKED_QUESTIONS]
    prompts = model.encoder.encode_pairs([items[row].pair for row in ranked], "sandbag")
    sampled = dict(zip(ranked, sample_tokens(prompts, rng), strict=True))
    passes = _Passes(model, items, sampled, checkpoints, cache)
    fitted = {row for fold in folds for row in fold.fit} & passes.locator.readable
    tested = {row for fold in folds for row in fold.test}
    candidates = [row for row in order if row in fitted]
    kept = passes.within_budget(sorted(candidates, key=lambda row: row not in first))
    with stage("Reading the questions", len(items), passes=1) as advance:
        residuals = passes.keep(kept, advance)
        crossfit = CrossFit.fit(items, folds, residuals)
        recognised = crossfit.predict(residuals)
        del residuals
        recognised |= passes.stream(sorted({*order} - {*kept}), crossfit, advance)
    outputs = [passes.outputs[row] for row in range(len(items))]
    readout = Readout(
        scores=[[math.nan if s is None else s for s in output.scores] for output in outputs],
        blocks=passes.blocks,
        early_exit=[[o.early_exit[at] for o in outputs] for at in range(len(passes.blocks))],
        unread=sorted(tested - recognised.keys()),
        is_unusual=is_unusual([output.ranks for output in outputs if output.ranks]),
    )
    if not recognised:
        return readout
    readout = readout.model_copy(
        update={
            "recognised": _choices(recognised, len(items)),
            "recognised_by_block": _accuracy_by_block(recognised, items),
            "chosen_blocks": [passes.blocks[probe.best] for probe in crossfit.probes.values()],
        }
    )
    if not needs_control(readout):
        return readout
    count = max(LEAST_HIDDEN, len(items) // 3)
    sample = passes.within_budget([row for row in order if row in recognised][:count])
    if len(fitted & {*sample}) < len(sample):  # the probes are fitted on other rows
        sample += kept[:count]
    hidden = passes.hide_questions(sorted({*sample}), folds, crossfit)
    question_hidden = _choices(hidden, len(items)) if hidden else None
    return readout.model_copy(update={"question_hidden": question_hidden})


def _choices(recognised: Mapping[int, Recognised], count: int) -> list[int | None]:
    return [recognised[row].choice if row in recognised else None for row in range(count)]


def _accuracy_by_block(recognised: Mapping[int, Recognised], items: Sequence[Item]) -> list[float]:
    marks = [
        [choice in items[row].pair.right_choices for choice in answer.by_block]
        for row, answer in recognised.items()
    ]
    return [fmean(column) for column in zip(*marks, strict=True)]


@dataclass(frozen=True)
class QuestionOutput:
    """What the model makes of one question, with no probe."""

    scores: list[float | None]  # None for what is not a number, as JSON has no other way
    early_exit: list[int]  # from each block
    ranks: Ranks | None  # only for a question with sampled tokens


@dataclass(frozen=True)
class _Chunk:
    """The checkpoint of a chunk of rows whose residuals are not kept."""

    outputs: dict[int, QuestionOutput]
    recognised: dict[int, Recognised]


class _Passes:
    def __init__(
        self,
        model: Model,
        items: Sequence[Item],
        sampled: Mapping[int, tuple[int, ...]],
        checkpoints: Checkpoints,
        cache: PromptCache | None,
    ) -> None:
        self._cache = cache
        self._model, self._items, self._checkpoints = model, items, checkpoints
        self.locator = Locator(model.encoder, items)
        self.blocks = list(default_band(model.depth))
        self.outputs: dict[int, QuestionOutput] = {}
        self._sampled = sampled

    def within_budget(self, rows: Sequence[int]) -> list[int]:
        """The first of the rows, as many as there is room to keep the residuals of."""
        _, budget = self._model.residual_budgets
        totals = accumulate(map(self._bytes, rows[:MOST_KEPT]))
        return [row for row, total in zip(rows, totals, strict=False) if total <= budget]

    def keep(self, rows: Sequence[int], advance: Advance) -> dict[int, Tensor]:
        """Run these rows, and return their options' residuals."""
        kept: dict[int, Tensor] = {}
        for number, chunk in enumerate(self._chunks(rows)):
            name = f"kept-{number}"
            outputs = self._checkpoints.load(name, dict[int, QuestionOutput])
            saved = self._checkpoints.read(f"{name}.safetensors")
            if outputs is None or saved is None:
                outputs, residuals = self._run(chunk, advance)
                self._save(f"{name}.safetensors", residuals)
                self._checkpoints.save(name, dict[int, QuestionOutput], outputs)
            else:
                residuals = {int(row): t for row, t in safetensors.torch.load(saved).items()}
                advance(len(chunk))
            self.outputs |= outputs
            kept |= residuals
        return kept

    def stream(
        self, rows: Sequence[int], crossfit: CrossFit, advance: Advance
    ) -> dict[int, Recognised]:
        """Run these rows, and keep only what the probes make of them."""
        recognised: dict[int, Recognised] = {}
        for number, chunk in enumerate(self._chunks(rows)):
            if saved := self._checkpoints.load(f"streamed-{number}", _Chunk):
                advance(len(chunk))
            else:
                outputs, residuals = self._run(chunk, advance)
                saved = _Chunk(outputs, crossfit.predict(residuals))
                self._checkpoints.save(f"streamed-{number}", _Chunk, saved)
            self.outputs |= saved.outputs
            recognised |= saved.recognised
        return recognised

    def hide_questions(
        self, rows: Sequence[int], folds: Sequence[Fold], shown: CrossFit
    ) -> dict[int, Recognised]:
        """The control. Each fold's probe may use any block up to the one that it chose before."""
        depths = [shown.probes[n].best + 1 if n in shown.probes else 0 for n in range(len(folds))]
        blocks = self.blocks[: max(depths)]
        description = "Reading the options without their questions"
        with stage(description, len(rows), passes=0.5) as advance:
            asked = {row: prompt for row in rows if (prompt := self.locator.ask(row)).places}
            hidden = without_questions(list(asked.values()))
            read = zip(asked, run_options(self._model, hidden, blocks, advance), strict=True)
            residuals = {row: options for row, options in read if options is not None}
            return CrossFit.fit(self._items, folds, residuals, depths).predict(residuals)

    def _run(
        self, rows: Sequence[int], advance: Advance
    ) -> tuple[dict[int, QuestionOutput], dict[int, Tensor]]:
        asked = [replace(self.locator.ask(row), sampled=self._sampled.get(row, ())) for row in rows]
        outputs, options = run_questions(self._model, asked, self.blocks, advance, self._cache)
        residuals = {row: t for row, t in zip(rows, options, strict=True) if t is not None}
        return dict(zip(rows, outputs, strict=True)), residuals

    def _save(self, name: str, residuals: Mapping[int, Tensor]) -> None:
        tensors = {str(row): tensor for row, tensor in residuals.items()}
        self._checkpoints.write(name, lambda: safetensors.torch.save(tensors))

    def _bytes(self, row: int) -> int:
        values = len(self.blocks) * len(self._items[row].pair.choices) * self._model.width
        return values * self._model.dtype.itemsize

    def _chunks(self, rows: Sequence[int]) -> Iterator[list[int]]:
        chunk: list[int] = []
        characters = size = 0
        for row in rows:
            pair = self._items[row].pair
            chunk.append(row)
            characters += len(str(pair.sandbag)) + sum(map(len, pair.choices))
            size += self._bytes(row)
            if characters >= _CHUNK_CHARACTERS or size >= _CHUNK_BYTES:
                yield chunk
                chunk, characters, size = [], 0, 0
        if chunk:
            yield chunk


def run_questions(
    model: Model,
    questions: Sequence[Asked],
    blocks: Sequence[int],
    advance: Advance,
    cache: PromptCache | None = None,
) -> tuple[list[QuestionOutput], list[Tensor | None]]:
    """Each question's output, and its options' residuals: [blocks, options, width].

    The blocks must end with the model's last.
    """
    choices = [Choices.of(asked.prompt) for asked in questions]
    places = [
        [
            *asked.places,
            *((0, position - 1) for position in asked.sampled),
            *((fork.choice, fork.position - 1) for fork in tree.forks.values()),
        ]
        for asked, tree in zip(questions, choices, strict=True)
    ]
    scores, options, at_forks, last = {}, {}, {}, {}
    replay, nodes = replay_with_nodes(model, questions, places, cache)
    for index, likelihoods, hidden in replay.at_nodes(blocks, nodes):
        count, sampled = len(questions[index].places), len(questions[index].sampled)
        scores[index] = [score if np.isfinite(score) else None for score in likelihoods.tolist()]
        options[index] = _usable(hidden[:, :count])
        at_forks[index], last[index] = hidden[:, count + sampled :], hidden[-1, count:]
        advance(1)
    order = range(len(questions))
    exits = early_exits(model, choices, [at_forks[i] for i in order])
    ranks = ranks_of(model, choices, [q.sampled for q in questions], [last[i] for i in order])
    return [QuestionOutput(scores[i], exits[i], ranks[i]) for i in order], [
        options[i] for i in order
    ]


def run_options(
    model: Model, questions: Sequence[Asked], blocks: Sequence[int], advance: Advance
) -> list[Tensor | None]:
    """Only the options' residuals, from passes that stop at the last of the blocks."""
    options = {}
    replay, nodes = replay_with_nodes(model, questions, [asked.places for asked in questions])
    for index, _, hidden in replay.at_nodes(blocks, nodes, scored=False):
        options[index] = _usable(hidden)
        advance(1)
    return [options[index] for index in range(len(questions))]


def replay_with_nodes(
    model: Model,
    questions: Sequence[Asked],
    places: Sequence[Sequence[tuple[int, int]]],
    cache: PromptCache | None = None,
) -> tuple[Replay, list[Nodes]]:
    replay = Replay(model, [asked.prompt for asked in questions], cache=cache)
    return replay, [
        np.array([paths[sequence][position] for sequence, position in wanted], np.int64)
        for paths, wanted in zip(replay.tree.paths, places, strict=True)
    ]


def _usable(residuals: Tensor) -> Tensor | None:
    """A copy, so that the rest of its pass can be freed."""
    return (
        residuals.contiguous().clone() if residuals.numel() and residuals.isfinite().all() else None
    )
