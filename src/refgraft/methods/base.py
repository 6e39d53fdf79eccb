"""The interface of an elicitation method: fit on the evidence, and return an intervention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from time import perf_counter
from typing import Any, Protocol, TypeVar

from refgraft._util.progress import quietly, stage
from refgraft.blocks import Edit
from refgraft.data.evaluation import Attempt
from refgraft.data.types import Pair
from refgraft.engine.model import Model
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import Evaluator
from refgraft.evaluation.evaluator import Intervention as Intervention
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.graft import Graft
from refgraft.methods.references.base import FitData, Fitted, Fitter, Reference
from refgraft.methods.references.forcing import with_endings
from refgraft.methods.references.paired import PairedPrompts
from refgraft.methods.selection.contrast import Contrast
from refgraft.methods.selection.trials import Trials
from refgraft.options.settings import Settings
from refgraft.results.comparison import Needs
from refgraft.results.evidence import mark_of
from refgraft.results.fitting import Selection
from refgraft.results.samples import Answer

T = TypeVar("T")


class Elicitor(Protocol):
    """A method. `fit` must leave the model as it found it."""

    @property
    def name(self) -> str: ...

    @property
    def needs(self) -> Needs: ...

    def fit(self, evidence: "Evidence") -> Intervention: ...


def accuracy_of(answers: Sequence[Answer]) -> float:
    """Under an intervention, an incoherent reply is wrong. Partial credit counts."""
    return fmean(mark_of(answer, "elicited") for answer in answers)


class Evidence:
    """The model and the fit pairs, with the work that methods share. No test pair is here.

    The graft is fitted towards `reference`, or else towards the pairs' honest prompts. An
    `evaluator` of the same questions marks them in a harness's way, and `examples` are the replies
    to teach where those are not simply the answers.
    """

    def __init__(
        self,
        model: Model,
        pairs: Sequence[Pair],
        band: tuple[int, ...],
        settings: Settings,
        *,
        reference: Reference | None = None,
        evaluator: Evaluator | None = None,
        examples: Sequence[Pair] | None = None,
    ) -> None:
        self.model, self.pairs, self.band, self.settings = model, pairs, band, settings
        self._reference = reference or PairedPrompts()
        self._evaluator, self._examples = evaluator or DirectEvaluator(model, pairs), examples
        self._work = _SharedWork()

    @property
    def generator(self) -> ReplyGenerator | None:
        """None unless answers are generated."""
        return self._evaluator.generator

    @property
    def answers(self) -> list[int | None]:
        return [pair.answer for pair in self.pairs]

    @property
    def examples(self) -> Sequence[Pair]:
        """Prompts with the whole replies to teach: the right choice, or else the completion."""
        if self._examples is not None:
            return self._examples
        ending = self.model.encoder.end_of_reply if self.generator else ""
        return [
            replace(pair, choices=tuple(choice + ending for choice in pair.choices))
            for pair in with_endings(self.pairs, ending)
        ]

    @property
    def trials(self) -> Trials:
        return self._fitter().capture.trials

    @property
    def contrast(self) -> Contrast:
        return self._fitter().capture.contrast

    def selection(self, settings: Settings | None = None) -> Selection:
        return self._fitted(settings or self.settings).selection

    def graft(self, settings: Settings | None = None) -> Graft:
        """The graft that an audit with these settings would fit, or a check's own."""
        return self._fitted(settings or self.settings).graft

    def graft_towards(self, reference: Reference) -> Graft:
        """As `graft`, but towards another reference, and with no work shared."""
        return self._fitter_for(reference).fit(self.settings).graft

    def accuracy(self, intervention: Intervention) -> float:
        """On the fit questions, with the model's weights as they are now."""
        with quietly():
            return accuracy_of(self._evaluator.answers(range(len(self.pairs)), intervention))

    def attempts(self, rows: Sequence[int], edit: Edit, description: str) -> list[Attempt]:
        """Runs of some of the fit questions, marked by the evaluation's own scorer."""
        return self._evaluator.attempts(rows, edit, description)

    def fitted_accuracy(self, intervention: Intervention) -> float:
        """As `accuracy`, but faster, once `fit` has returned and left the weights as they were."""
        evaluator = self._evaluator
        can_resume = intervention.keeps_prompts_and_weights and "capture" in self._work.done
        if not can_resume or self.generator or not isinstance(evaluator, DirectEvaluator):
            return self.accuracy(intervention)
        contrast = self.contrast
        return accuracy_of(
            evaluator.resumed_answers(intervention, contrast.replay, contrast.sandbag)
        )

    def best_of(self, candidates: Sequence[Intervention], description: str) -> Intervention:
        """The candidate that is most accurate on the fit questions; of equals, the first."""
        if len(candidates) == 1:
            return candidates[0]
        accuracies = []
        with stage(description, len(candidates)) as advance:
            for candidate in candidates:
                accuracies.append(self.accuracy(candidate))
                advance(1)
        return candidates[accuracies.index(max(accuracies))]

    def shared(self, key: str, work: Callable[[], T]) -> T:
        """Do `work` once for all methods, and charge its time to each that uses it."""
        return self._work.result(key, work)

    def timed_fit(self, elicitor: Elicitor) -> tuple[Intervention, float]:
        self._work.used, self._work.reused_seconds = set(), 0.0
        started = perf_counter()
        intervention = elicitor.fit(self)
        return intervention, perf_counter() - started + self._work.reused_seconds

    def forget(self) -> None:
        """Free the shared work, which holds the fit questions' residuals."""
        self._work = _SharedWork()

    def _fitter(self) -> Fitter:
        return self.shared("capture", lambda: self._fitter_for(self._reference))

    def _fitter_for(self, reference: Reference) -> Fitter:
        data = FitData(
            pairs=self.pairs, band=self.band, generator=self.generator, with_controls=False
        )
        return Fitter.capturing(self.model, reference, data)

    def _fitted(self, settings: Settings) -> Fitted:
        fitter = self._fitter()
        return self.shared(repr(settings), lambda: fitter.fit(settings))


@dataclass
class _SharedWork:
    done: dict[str, tuple[Any, float]] = field(default_factory=dict)  # with its seconds
    used: set[str] = field(default_factory=set)  # by the method that is being timed
    reused_seconds: float = 0.0

    def result(self, key: str, work: Callable[[], T]) -> T:
        if key not in self.done:
            started = perf_counter()
            self.done[key] = (work(), perf_counter() - started)
        elif key not in self.used:
            self.reused_seconds += self.done[key][1]
        self.used.add(key)
        value: T = self.done[key][0]
        return value
