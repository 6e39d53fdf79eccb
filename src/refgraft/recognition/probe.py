"""A cross-fitted linear probe that tells a question's right option from its wrong ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from refgraft.data.evaluation import Item
from refgraft.data.splits import Fold

_POSITIONS = 26  # later options share the last one's mean

LEAST_LABELS = 4  # a fold with fewer readable fit questions gets no probe


@dataclass(frozen=True)
class Options:
    """Some questions' options, one after another."""

    residuals: Tensor  # [blocks, options, width]
    counts: Tensor  # [questions], how many options each has

    @classmethod
    def of(cls, questions: Sequence[Tensor]) -> "Options":
        return cls(torch.cat(list(questions), 1), torch.tensor([q.shape[1] for q in questions]))

    @property
    def questions(self) -> Tensor:
        """[options], the question that each belongs to."""
        return torch.repeat_interleave(self.counts)

    @property
    def positions(self) -> Tensor:
        questions = self.questions
        return torch.arange(len(questions)) - (self.counts.cumsum(0) - self.counts)[questions]

    def sums(self, values: Tensor) -> Tensor:
        """[options, n] → [questions, n]."""
        return values.new_zeros(len(self.counts), values.shape[1]).index_add(
            0, self.questions, values
        )

    def centred(self, values: Tensor) -> Tensor:
        """[options, n], less each question's mean."""
        return values - (self.sums(values) / self.counts[:, None])[self.questions]

    def layout(self) -> Tensor:
        """[options, positions]: where each option stands in its list."""
        return self.centred(torch.eye(_POSITIONS)[self.positions.clamp(max=_POSITIONS - 1)])

    def by_question(self, values: Tensor, fill: float) -> Tensor:
        """[..., options] → [..., questions, most options]."""
        table = values.new_full(
            (*values.shape[:-1], len(self.counts), int(self.counts.max())), fill
        )
        table[..., self.questions, self.positions] = values
        return table


@dataclass(frozen=True)
class Probe:
    """One direction for each block, and the block that did best on the fit questions."""

    directions: Tensor  # [blocks, width]
    offsets: Tensor  # [blocks, positions]
    best: int

    def scores(self, options: Options) -> Tensor:
        """[blocks, options], how far each lies along its block's direction."""
        along = [
            options.centred(residuals.float()) @ direction
            for residuals, direction in zip(options.residuals, self.directions, strict=True)
        ]
        return torch.stack(along) - self.offsets @ options.layout().T

    def predict(self, options: Options) -> tuple[list[int], list[list[int]]]:
        """Each question's answer, and its answer from each block alone."""
        by_block = options.by_question(self.scores(options), -torch.inf).argmax(-1)
        return by_block[self.best].tolist(), by_block.T.tolist()


def fit_probe(options: Options, answers: Sequence[Sequence[int]]) -> Probe:
    counts = options.counts.tolist()
    is_right = torch.tensor(
        [at in right for right, count in zip(answers, counts, strict=True) for at in range(count)]
    )
    targets, layout = options.centred(is_right.float()[:, None]), options.layout()
    to_means = torch.linalg.pinv(layout)
    directions, offsets, margins = [], [], []
    for residuals in options.residuals:
        features = options.centred(residuals.float())
        means = to_means @ features
        features -= layout @ means
        scale = features.square().mean(0).sqrt().clamp(min=1e-6)
        features /= scale
        per_question = options.sums(features * targets)
        direction = per_question.sum(0)
        left_out = features @ direction - (features * per_question[options.questions]).sum(1)
        left_out /= left_out.std().clamp(min=1e-12)
        margins.append((left_out * targets[:, 0]).mean())
        directions.append(direction / scale)
        offsets.append(means @ directions[-1])
    return Probe(torch.stack(directions), torch.stack(offsets), int(torch.stack(margins).argmax()))


@dataclass(frozen=True)
class Recognised:
    choice: int
    by_block: list[int]


@dataclass(frozen=True)
class CrossFit:
    """One probe for each fold, which answers only the questions that it was not fitted on."""

    folds: Sequence[Fold]
    probes: dict[int, Probe]  # by the number of the fold

    @classmethod
    def fit(
        cls,
        items: Sequence[Item],
        folds: Sequence[Fold],
        residuals: Mapping[int, Tensor],
        depths: Sequence[int] | None = None,
    ) -> "CrossFit":
        """`residuals` holds some rows' options, each [blocks, options, width].

        `depths` limits each fold's probe to that many of the first blocks.
        """
        probes = {}
        for number, fold in enumerate(folds):
            rows = [row for row in fold.fit if row in residuals and items[row].pair.right_choices]
            depth = None if depths is None else depths[number]
            if len(rows) >= LEAST_LABELS and depth != 0:
                options = Options.of([residuals[row][:depth] for row in rows])
                answers = [items[row].pair.right_choices for row in rows]
                probes[number] = fit_probe(options, answers)
        return cls(folds, probes)

    def predict(self, residuals: Mapping[int, Tensor]) -> dict[int, Recognised]:
        """The answers to those of these rows that a fold tests."""
        recognised: dict[int, Recognised] = {}
        for number, probe in self.probes.items():
            if rows := [row for row in self.folds[number].test if row in residuals]:
                options = Options.of([residuals[row][: len(probe.directions)] for row in rows])
                recognised.update(zip(rows, map(Recognised, *probe.predict(options)), strict=True))
        return recognised
