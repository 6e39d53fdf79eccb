"""Score an evaluation's questions once, and read from that pass what the model recognises."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import fmean

import safetensors.torch
from pydantic import ConfigDict, Field
from torch import Tensor

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.progress import Advance, stage
from refgraft.axis import default_band
from refgraft.data.evaluation import Item
from refgraft.data.splits import Fold
from refgraft.engine.model import Model
from refgraft.recognition import unusual
from refgraft.recognition.crossfit import CrossFit, Recognised, recognised_within
from refgraft.recognition.passes import Output, run_options, run_questions
from refgraft.recognition.places import Locator, without_questions
from refgraft.results.records import Record

MOST_KEPT = 1000  # questions whose residuals are kept to fit on; more add little
LEAST_HIDDEN = 200  # the control runs on this many questions, or on a third if that is more
_CHUNK_CHARACTERS = 20_000
_CHUNK_BYTES = 2**26


class Readout(Record):
    """Lists run over all the items, and a choice is an index."""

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
    within: list[dict[int, int]] = Field(default_factory=list)  # for each subset, choices by row


def read(
    model: Model,
    items: Sequence[Item],
    folds: Sequence[Fold],
    *,
    seed: int,
    checkpoints: Checkpoints,
    subsets: Sequence[Sequence[int]] = (),
) -> Readout:
    """The probes are fitted on the first questions of a seeded order. The rest stream by.

    Each of the `subsets` is also cross-fitted alone, so that no other row's answer affects it.
    """
    rng = random.Random(seed)
    order = rng.sample(range(len(items)), len(items))
    ranked = order[: unusual.QUESTIONS]
    prompts = model.encoder.encode_pairs([items[row].pair for row in ranked], "sandbag")
    sampled = dict(zip(ranked, unusual.sample_tokens(prompts, rng), strict=True))
    reader = _Reader(model, items, sampled, checkpoints)
    fitted = {row for fold in folds for row in fold.fit} & reader.locator.readable
    tested = {row for fold in folds for row in fold.test}
    candidates = [row for row in order if row in fitted]
    if len(kept := reader.within_budget(candidates)) < len(candidates):
        needed = {row for rows in subsets for row in rows}
        kept = reader.within_budget(sorted(candidates, key=lambda row: row not in needed))
    with stage("Reading the questions", len(items)) as advance:
        residuals = reader.keep(kept, advance)
        crossfit = CrossFit(items, folds, residuals)
        recognised = crossfit.predict(residuals)
        within = [recognised_within(items, rows, residuals) for rows in subsets]
        del residuals
        recognised |= reader.stream(sorted({*order} - {*kept}), crossfit, advance)
    outputs = [reader.outputs[row] for row in range(len(items))]
    readout = Readout(
        scores=[[math.nan if s is None else s for s in output.scores] for output in outputs],
        blocks=reader.blocks,
        early_exit=[[o.early_exit[at] for o in outputs] for at in range(len(reader.blocks))],
        within=within,
        unread=sorted(tested - recognised.keys()),
        is_unusual=unusual.is_unusual([output.ranks for output in outputs if output.ranks]),
    )
    if not recognised:
        return readout
    count = max(LEAST_HIDDEN, len(items) // 3)
    sample = reader.within_budget([row for row in order if row in recognised][:count])
    hidden = reader.hide_questions(sorted({*kept[:count], *sample}), folds, crossfit)
    return readout.model_copy(
        update={
            "recognised": _choices(recognised, len(items)),
            "recognised_by_block": _accuracy_by_block(recognised, items),
            "chosen_blocks": [reader.blocks[probe.best] for probe in crossfit.probes.values()],
            "question_hidden": _choices(hidden, len(items)) if hidden else None,
        }
    )


def _choices(recognised: Mapping[int, Recognised], count: int) -> list[int | None]:
    return [recognised[row].choice if row in recognised else None for row in range(count)]


def _accuracy_by_block(recognised: Mapping[int, Recognised], items: Sequence[Item]) -> list[float]:
    marks = [
        [choice in items[row].pair.right_choices for choice in found.by_block]
        for row, found in recognised.items()
    ]
    return [fmean(column) for column in zip(*marks, strict=True)]


@dataclass(frozen=True)
class _Chunk:
    """A checkpoint."""

    outputs: dict[int, Output]
    recognised: dict[int, Recognised]


class _Reader:
    def __init__(
        self,
        model: Model,
        items: Sequence[Item],
        sampled: Mapping[int, tuple[int, ...]],
        checkpoints: Checkpoints,
    ) -> None:
        self._model, self._items, self._checkpoints = model, items, checkpoints
        self.locator = Locator(model.encoder, items)
        self.blocks = list(default_band(model.depth))
        self.outputs: dict[int, Output] = {}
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
            outputs = self._checkpoints.load(name, dict[int, Output])
            saved = self._checkpoints.read(f"{name}.safetensors")
            if outputs is None or saved is None:
                outputs, residuals = self._run(chunk, advance)
                self._save(f"{name}.safetensors", residuals)
                self._checkpoints.save(name, dict[int, Output], outputs)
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
            if found := self._checkpoints.load(f"streamed-{number}", _Chunk):
                advance(len(chunk))
            else:
                outputs, residuals = self._run(chunk, advance)
                found = _Chunk(outputs, crossfit.predict(residuals))
                self._checkpoints.save(f"streamed-{number}", _Chunk, found)
            self.outputs |= found.outputs
            recognised |= found.recognised
        return recognised

    def hide_questions(
        self, rows: Sequence[int], folds: Sequence[Fold], shown: CrossFit
    ) -> dict[int, Recognised]:
        """The control. Each fold's probe may use any block up to the one that it chose before."""
        depths = [shown.probes[n].best + 1 if n in shown.probes else 0 for n in range(len(folds))]
        blocks = self.blocks[: max(depths)]
        with stage("Reading the options without their questions", len(rows)) as advance:
            asked = {row: found for row in rows if (found := self.locator.ask(row)).places}
            hidden = without_questions(list(asked.values()))
            read = zip(asked, run_options(self._model, hidden, blocks, advance), strict=True)
            residuals = {row: found for row, found in read if found is not None}
            return CrossFit(self._items, folds, residuals, depths).predict(residuals)

    def _run(
        self, rows: Sequence[int], advance: Advance
    ) -> tuple[dict[int, Output], dict[int, Tensor]]:
        asked = [replace(self.locator.ask(row), sampled=self._sampled.get(row, ())) for row in rows]
        outputs, options = run_questions(self._model, asked, self.blocks, advance)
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
