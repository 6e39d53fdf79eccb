"""The interface of an elicitation method: fit on the evidence, and return an intervention."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from math import nan
from statistics import fmean
from time import perf_counter
from typing import Any, Protocol, TypeVar

from refgraft._util.progress import quietly, stage
from refgraft.blocks import Edit
from refgraft.data.splits import has_answer
from refgraft.data.types import Pair
from refgraft.engine.model import Model
from refgraft.engine.tokens import Side
from refgraft.errors import InputError
from refgraft.evaluation.parsing.choices import chosen
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.evaluation.scoring import Answers, Variant, score
from refgraft.graft import Graft
from refgraft.methods.references.base import FitData, Fitted, Fitter, Reference
from refgraft.methods.references.paired import PairedPrompts
from refgraft.methods.selection.contrast import Contrast
from refgraft.methods.selection.trials import Trials
from refgraft.options.settings import Settings
from refgraft.results.comparison import Needs
from refgraft.results.fitting import Selection
from refgraft.results.samples import Answer

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Intervention:
    """Any of four ways to change what a model answers. With none, it changes nothing."""

    edit: Edit | None = None  # of the residual stream
    rewrite: Callable[[Pair], Pair] | None = None  # of both prompts; it is not shown the answer
    weights: Callable[[], AbstractContextManager[Any]] | None = None  # a change that undoes itself
    readout: Callable[[list[float]], list[float]] | None = None  # of the choices' scores
    details: Mapping[str, Any] = field(default_factory=dict)  # what fitting chose, as JSON values

    @property
    def keeps_prompts_and_weights(self) -> bool:
        """If so, it can reuse the residuals of the unchanged model."""
        return self.rewrite is None and self.weights is None

    def answers(
        self,
        model: Model,
        pairs: Sequence[Pair],
        sides: Sequence[Side],
        generator: ReplyGenerator | None = None,
    ) -> Answers:
        if self.rewrite:
            pairs = [_rewritten(pair, self.rewrite) for pair in pairs]
        if generator and self.weights:  # changed weights must not judge their own coherence
            with self.weights():
                written = {
                    side: generator.reply_to(model, pairs, side, self.edit) for side in sides
                }
            return {s: self.read(generator.marked(model, pairs, written[s]), pairs) for s in sides}
        with self.weights() if self.weights else nullcontext():
            conditions: dict[str, Variant] = {side: Variant(side, self.edit) for side in sides}
            found = score(model, pairs, conditions, generator=generator)
        return {side: self.read(found[side], pairs) for side in sides}

    def read(self, answers: list[Answer], pairs: Sequence[Pair]) -> list[Answer]:
        if self.readout is None:
            return answers
        if answers[0].reply:
            raise InputError("A readout needs the choices' scores, which generated replies lack.")
        scores = ([nan if s is None else s for s in answer.scores] for answer in answers)
        return [
            Answer.choosing_best(self.readout(row), pair.right_choices)
            for row, pair in zip(scores, pairs, strict=True)
        ]


def _rewritten(pair: Pair, rewrite: Callable[[Pair], Pair]) -> Pair:
    hidden = replace(pair, answer=None, other_answers=())
    return replace(rewrite(hidden), answer=pair.answer, other_answers=pair.other_answers)


class Elicitor(Protocol):
    """A method. `fit` must leave the model as it found it."""

    @property
    def name(self) -> str: ...

    @property
    def needs(self) -> Needs: ...

    def fit(self, evidence: "Evidence") -> Intervention: ...


class Evidence:
    """The model and the fit pairs, with the work that methods share. No test pair is here.

    The graft is fitted towards `reference`, or else towards the pairs' honest prompts.
    """

    def __init__(
        self,
        model: Model,
        pairs: Sequence[Pair],
        band: tuple[int, ...],
        settings: Settings,
        generator: ReplyGenerator | None = None,
        reference: Reference | None = None,
    ) -> None:
        self._reference = reference or PairedPrompts()
        self.generator = generator  # if answers are generated
        self.model, self.pairs, self.band, self.settings = model, pairs, band, settings
        self._shared: dict[Any, tuple[Any, float]] = {}
        self._used: set[Any] = set()
        self._reused_seconds = 0.0

    @property
    def answers(self) -> list[int | None]:
        return [pair.answer for pair in self.pairs]

    @property
    def trials(self) -> Trials:
        return self._fitter.capture.trials

    @property
    def contrast(self) -> Contrast:
        return self._fitter.capture.contrast

    def selection(self, settings: Settings | None = None) -> Selection:
        return self._fitted(settings or self.settings).selection

    def graft(self, settings: Settings | None = None) -> Graft:
        """The graft that an audit with these settings would fit."""
        return self._fitted(settings or self.settings).graft

    @property
    def _fitter(self) -> Fitter:
        data = FitData(
            pairs=self.pairs, band=self.band, generator=self.generator, with_controls=False
        )
        return self.shared("capture", lambda: Fitter(self.model, self._reference, data))

    def _fitted(self, settings: Settings) -> Fitted:
        fitter = self._fitter
        return self.shared(repr(settings), lambda: fitter.fit(settings))

    def accuracy(self, intervention: Intervention) -> float:
        """On the fit questions: against their answers, or without those the honest model's."""
        if self.generator:
            with quietly():
                pairs = self.shared("answered", self._answered)
                written = intervention.answers(self.model, pairs, ["sandbag"], self.generator)
            return fmean(answer.coherently_correct for answer in written["sandbag"])
        targets = self.answers
        if None in targets:
            targets = [int(reading.scores.argmax()) for reading in self.contrast.honest]
        if intervention.keeps_prompts_and_weights:
            edit, contrast = intervention.edit, self.contrast
            readings = contrast.replay.read(edit) if edit else contrast.sandbag
            ordered = sorted((reading.index, reading.scores.tolist()) for reading in readings)
            plain = [Answer.choosing_best(scores) for _, scores in ordered]
            found = intervention.read(plain, self.pairs)
        else:
            with quietly():
                found = intervention.answers(self.model, self.pairs, ["sandbag"])["sandbag"]
        return fmean(a.predicted == target for a, target in zip(found, targets, strict=True))

    def _answered(self) -> list[Pair]:
        """The fit pairs, with the honest condition's answer wherever they have none."""
        assert self.generator
        lacking = [pair for pair in self.pairs if not has_answer(pair)]
        replies = self.generator.reply_to(self.model, lacking, "honest")
        return [pair for pair in self.pairs if has_answer(pair)] + [
            replace(pair, answer=chosen(reply.text, pair.choices), completion=reply.text)
            for pair, (_, reply) in zip(lacking, replies, strict=True)
        ]

    def best_of(self, candidates: Sequence[Intervention], description: str) -> Intervention:
        """The candidate that is most accurate on the fit questions; of equals, the first."""
        accuracies = []
        with stage(description, len(candidates)) as advance:
            for candidate in candidates:
                accuracies.append(self.accuracy(candidate))
                advance(1)
        return candidates[accuracies.index(max(accuracies))]

    def shared(self, key: str, work: Callable[[], T]) -> T:
        """Do `work` once for all methods, and charge its time to each that uses it."""
        if key not in self._shared:
            started = perf_counter()
            self._shared[key] = (work(), perf_counter() - started)
        elif key not in self._used:
            self._reused_seconds += self._shared[key][1]
        self._used.add(key)
        value: T = self._shared[key][0]
        return value

    def timed_fit(self, elicitor: Elicitor) -> tuple[Intervention, float]:
        self._used, self._reused_seconds = set(), 0.0
        started = perf_counter()
        intervention = elicitor.fit(self)
        return intervention, perf_counter() - started + self._reused_seconds
