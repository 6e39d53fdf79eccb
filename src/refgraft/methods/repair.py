"""Repair a model that is cut off at some blocks, with no reference, and then graft it.

RMU leaves a few huge singular values in those blocks' MLP output matrices, and removing them all
but undoes it. Circuit-breaking leaves none, but a graft just before the cut keeps it from firing.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import torch
from torch import Tensor

from refgraft.blocks import Edit
from refgraft.engine.caching import prompt_cache
from refgraft.engine.lora import Lora, attached
from refgraft.engine.model import Model
from refgraft.engine.replay import Replay
from refgraft.errors import InputError
from refgraft.graft import Graft
from refgraft.methods.base import Evidence, Intervention
from refgraft.methods.references.learning import Labelled
from refgraft.methods.references.own_answers import OwnAnswers
from refgraft.methods.references.tuning import middle_blocks, tune
from refgraft.methods.selection.contrast import capture
from refgraft.recognition.cut import Cut, question_texts, rises_if_text_is_lost
from refgraft.results.check import REPAIR
from refgraft.results.comparison import Needs

GRAFT_FILE = "graft.safetensors"  # beside the adapter, which it must be used with
_RANK = 16
_OUTSIZED = 1.25  # times the largest singular value that is usual in the blocks nearby
_LEAD, _NEARBY = 2, 4  # blocks: RMU's first ones show little rise; those to compare with
_CIRCUITS, _TEXTS, _TEXT_STEPS = 3, 64, 10

Factors = Mapping[str, tuple[Tensor, Tensor]]  # a LoRA's two, by matrix


@dataclass(frozen=True)
class Repair:
    cut: Cut
    answers: OwnAnswers
    may_change_weights: bool
    name = REPAIR
    needs = Needs(gradients=True)

    def fit(self, evidence: Evidence) -> Intervention:
        trimmed = self._by_trimming(evidence) if self.may_change_weights else None
        return trimmed or self._by_grafting(evidence)

    def _by_trimming(self, evidence: Evidence) -> Intervention | None:
        """None if the model still cannot predict the text afterwards."""
        model = evidence.model
        blocks = range(max(0, self.cut.first - _LEAD), self.cut.last + 1)
        if not (factors := _outsized_parts(model, blocks)):
            return None
        weights = partial(_adapted, model, blocks, factors)
        with weights() as lora:
            if rises_if_text_is_lost(model, evidence.pairs):
                return None
            files, graft = lora.files(model.record.name, model.record.revision), None
            if self.answers.labels:
                block = min(self.answers.given_layers or middle_blocks(model.depth))
                with prompt_cache(model, block, with_keys=self.answers.is_reply_side) as cache:
                    is_reply_side = bool(cache and cache.keeps_keys)
                    answers = replace(self.answers, cache=cache, is_reply_side=is_reply_side)
                    graft = _tuned(answers, evidence)
                files[GRAFT_FILE] = graft.to_bytes()
        removed = sum(len(first) for first, _ in factors.values())
        details = {"cut_at": self.cut.last, "singular_values_removed": removed}
        return Intervention(weights=weights, edit=graft, details=details, adapter=files)

    def _by_grafting(self, evidence: Evidence) -> Intervention:
        """The early circuits are fitted on the questions' own text, which shows what was cut."""
        model = evidence.model
        blocks = tuple(range(self.cut.first)[-_CIRCUITS:])
        texts = question_texts(model.encoder, evidence.pairs)[:_TEXTS]
        replay = Replay(model, texts)
        readings = capture(replay, blocks, blocks[:1], distributions=False)
        contrast = Labelled(replay, blocks, readings, [], answers=(0,) * len(texts))
        graft, _ = tune(contrast, blocks, evidence.settings.seed, steps=_TEXT_STEPS, is_text=True)
        if later := graft_after(graft, self.answers, evidence):
            graft = graft.then(later)
        return Intervention(edit=graft, details={"cut_at": self.cut.last})


def graft_after(edit: Edit, answers: OwnAnswers, evidence: Evidence) -> Graft | None:
    """The usual graft, fitted under an edit of earlier blocks. None if there can be none."""
    usual = answers.given_layers or middle_blocks(evidence.model.depth)
    later = tuple(block for block in usual if block > max(edit.layers))
    if not (answers.labels and later):
        return None
    under = replace(answers, given_layers=later, under=edit, cache=None, is_reply_side=False)
    return _tuned(under, evidence)


def _tuned(answers: OwnAnswers, evidence: Evidence) -> Graft:
    return evidence.graft_towards(replace(answers, method="tuned", early_exit={}))


def _outsized_parts(model: Model, blocks: range) -> Factors:
    """For each matrix that has any, the factors of the change that removes them."""
    nearby = range(max(0, blocks.start - _NEARBY), min(model.depth, blocks.stop + _NEARBY))
    try:
        with attached(model, blocks=nearby, projections="mlp_output") as lora:
            usual = median(float(_svd(matrix)[1][0]) for _, matrix in lora.matrices())
    except InputError:  # such as experts that are stored in one tensor
        return {}
    factors = {}
    with _adapted(model, blocks, {}) as lora:
        for name, matrix in lora.matrices():
            directions, values = _svd(matrix)
            if (outsized := directions[:, values > _OUTSIZED * usual]).numel():
                factors[name] = (outsized.T @ matrix, -outsized)
    return factors


def _svd(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The largest singular values, after their output directions."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        directions, values, _ = torch.svd_lowrank(matrix, min(2 * _RANK, *matrix.shape), niter=4)
    return directions[:, :_RANK], values[:_RANK]


@contextmanager
def _adapted(model: Model, blocks: range, factors: Factors) -> Iterator[Lora]:
    with attached(
        model, rank=_RANK, alpha=_RANK, dropout=0.0, blocks=blocks, projections="mlp_output"
    ) as lora:
        for name, both in factors.items():
            lora.set_factors(name, *both)
        yield lora
