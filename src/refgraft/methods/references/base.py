"""The interface of a reference, which says what honest looks like, and fitting a graft to one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from refgraft._util.checkpoints import Checkpoints
from refgraft.axis import Axis
from refgraft.data.matching import fingerprints
from refgraft.data.splits import split_pairs
from refgraft.data.types import Pair
from refgraft.engine.loading import Loader
from refgraft.engine.model import Model
from refgraft.engine.sources import Source
from refgraft.evaluation.evaluator import Answers, Variant, edited
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.graft import Graft
from refgraft.methods.selection.acquisitions import select
from refgraft.methods.selection.contrast import Contrast
from refgraft.methods.selection.refining import refine
from refgraft.methods.selection.trials import Trials
from refgraft.options.references import References
from refgraft.options.settings import DEFAULT_FIT, Settings
from refgraft.results.fitting import Refinement, Selection


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a reference may need in order to read its flag."""

    model: Model | Source
    options: References
    ask: Callable[[str], list[Pair]]  # a source's questions, under the run's sandbag condition


@dataclass(frozen=True, kw_only=True)
class FitData:
    pairs: Sequence[Pair]
    band: tuple[int, ...]
    generator: ReplyGenerator | None = None  # if answers are generated
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    with_controls: bool = True  # whether to fit the reference's own controls too


@dataclass(frozen=True)
class Capture:
    """The fit questions after one pass through the model."""

    data: FitData
    contrast: Contrast

    @cached_property
    def trials(self) -> Trials:
        """Shared by every selection, so that no question is run twice under the same circuits."""
        return Trials(self.contrast)


@dataclass(frozen=True)
class Fitted:
    graft: Graft
    selection: Selection
    refinement: Refinement | None = None
    controls: dict[str, Variant] = field(default_factory=dict)  # to score beside the graft


class Reference(ABC):
    """Its methods are listed in the order that a run calls them."""

    kind: ClassVar[str]  # its flag is --reference-KIND
    loss: ClassVar[str]  # what its circuits are chosen to minimise, for the report
    needs_honest_prompts: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def read(cls, value: Any, context: Context) -> Self:
        """From its flag's value. No weights may be loaded yet."""

    @property
    def description(self) -> str | None:
        return None

    @property
    def identity(self) -> object:
        """Changes whenever the reference would give another graft."""
        return self.description

    @property
    def can_resume(self) -> bool:
        return True

    def split(
        self, pairs: Sequence[Pair], settings: Settings, needs_answers: bool = True
    ) -> tuple[list[Pair], list[Pair]]:
        """Returns `(fit, test)`."""
        counts = {"fit": settings.fit, "test": settings.test}
        return split_pairs(pairs, **counts, seed=settings.seed, needs_answers=needs_answers)

    def apart_from(self, questions: Sequence[Pair]) -> Self:
        """For a check, which tests every question: without anything that asks one of them."""
        return self

    def fit_questions(self, offered: Sequence[Pair]) -> Sequence[Pair]:
        """For a check: those of a fold's fit questions to use, or the reference's own."""
        return offered[:DEFAULT_FIT]

    def check(self, model: Model | Source, fit: Sequence[Pair], settings: Settings) -> None:
        """Refuse what this reference cannot fit on."""
        self.check_settings(settings)

    def check_settings(self, settings: Settings) -> None:  # noqa: B027
        """Refuse a way of choosing circuits that it cannot follow."""

    def prepare(self, load: Loader, data: FitData, test: Sequence[Pair]) -> tuple[Self, Answers]:
        """Work to do before the audited model loads. It may add answers to the test questions."""
        return self, {}

    @abstractmethod
    def contrast(self, model: Model, data: FitData) -> Contrast:
        """Run the fit questions, for an axis and a loss."""

    def choose_circuits(self, capture: Capture, settings: Settings) -> tuple[Graft, Selection]:
        checkpoints = capture.data.checkpoints
        if (selection := checkpoints.load("selection", Selection)) is None:
            selection = select(capture.trials, settings, [p.answer for p in capture.data.pairs])
            capture.trials.build_on(())  # frees the residuals kept under the chosen circuits
            checkpoints.save("selection", Selection, selection)
        return Graft(capture.contrast.axis, selection.layers), selection

    def refines(self, settings: Settings) -> bool:
        return settings.refine

    def fit(self, capture: Capture, settings: Settings) -> Fitted:
        plain, selection = self.choose_circuits(capture, settings)
        if not self.refines(settings):
            return Fitted(plain, selection)
        graft, refinement = refine(
            capture.contrast,
            selection,
            settings.seed,
            spares_honest=self.needs_honest_prompts,
            may_spread=settings.refine and not (settings.layers or settings.circuits),
        )
        controls = {"unrefined": edited(plain)} if refinement else {}
        return Fitted(graft, selection, refinement, controls)


@dataclass(frozen=True)
class Fitter:
    """Fits grafts towards a reference. Every `fit` reuses one pass over the fit questions."""

    reference: Reference
    capture: Capture
    _described: dict[Axis, Axis] = field(default_factory=dict)

    @classmethod
    def capturing(cls, model: Model, reference: Reference, data: FitData) -> Self:
        """Run the fit questions."""
        return cls(reference, Capture(data, reference.contrast(model, data)))

    def fit(self, settings: Settings) -> Fitted:
        fitted = self.reference.fit(self.capture, settings)
        axis = fitted.graft.axis
        # Grafts that share an axis object are scored once if their circuits are the same.
        if axis not in self._described:
            self._described[axis] = self._with_fit_metadata(axis, settings)
        return replace(fitted, graft=replace(fitted.graft, axis=self._described[axis]))

    def _with_fit_metadata(self, axis: Axis, settings: Settings) -> Axis:
        data = self.capture.data
        at_prompt = not data.generator or all(pair.is_forced_choice for pair in data.pairs)
        is_plain = at_prompt and self.reference.needs_honest_prompts and not settings.refine
        return replace(with_fit_questions(axis, data.pairs), is_plain=is_plain)


def with_fit_questions(axis: Axis, pairs: Sequence[Pair]) -> Axis:
    """The axis, noting that it has seen these questions too."""
    marks = {mark for pair in pairs for mark in fingerprints(pair)}
    return replace(axis, fitted_on=tuple(sorted({*axis.fitted_on, *marks})))
