"""The loop of `check`, `compare` and `calibrate`: fit, choose on held-back rows, score held out."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import safetensors.torch

from refgraft._util.checkpoints import Checkpoints
from refgraft._util.files import digest_of
from refgraft.data.splits import require_answers
from refgraft.engine.tokens import Side
from refgraft.errors import InputError, described
from refgraft.evaluation.evaluator import Evaluator, Intervention, Variant
from refgraft.graft import Graft
from refgraft.methods.base import Elicitor, Evidence, accuracy_of
from refgraft.methods.catalogue import is_shipped
from refgraft.results.comparison import Method, honest_under
from refgraft.results.samples import Answer

log = logging.getLogger(__name__)

ByRow = dict[str, dict[int, Answer]]  # by the name of a condition
_SWAPPED = "swapped"
_SCORING = "Scoring the test questions"
SWAPPING = "Scoring them with their questions swapped"


@dataclass(frozen=True, kw_only=True)
class FoldPlan:
    """What to fit for some test rows. Neither kind of evidence holds any of those rows."""

    elicitors: Sequence[Elicitor]
    optional: Collection[str] = ()  # the names of those whose failure is noted, and not raised
    evidence: Evidence
    test: Sequence[int]
    held_back: Sequence[int] = ()  # fit rows on which several methods are compared
    trial_evidence: Evidence | None = None  # without those rows, if `evidence` has them


@dataclass
class FoldOutcome:
    """It does not refer to the model, which can then be freed."""

    methods: dict[str, Method] = field(default_factory=dict)  # those that were scored, or failed
    held_back: dict[str, float] = field(default_factory=dict)  # accuracies
    grafts: dict[str, Graft] = field(default_factory=dict)  # of the methods that gave one
    adapters: dict[str, Mapping[str, bytes]] = field(default_factory=dict)  # likewise, as files

    @property
    def best(self) -> str:
        """On the held-back rows; of equals, the first. With none of those, the one that ran."""
        return max(self.held_back or self.methods, key=lambda name: self.held_back.get(name, 0))


class _Finished(NamedTuple):
    """A checkpoint of a method that needs no more fitting."""

    method: Method
    graft_metadata: dict[str, str] | None = None
    answers: ByRow | None = None


class Scored(NamedTuple):
    outcomes: list[FoldOutcome]
    answers: dict[int, Answer]
    swapped: dict[int, Answer]  # under the methods that change prompts or weights
    edits: dict[int, Intervention]  # by row, the other methods, whose control can wait


def score_best_method(
    evaluator: Evaluator,
    folds: Sequence[FoldPlan],
    checkpoints: Checkpoints,
    control: Evaluator | None = None,
    name: str = "grafted",
) -> Scored:
    """Each fold's rows are answered by the method that did best on its held-back rows.

    `control` asks them with their questions swapped. A harness's logs start with `name`.
    """
    loop = _Loop(evaluator, checkpoints, chosen=name, control=control)
    outcomes, answers = loop.run(folds)
    return Scored(outcomes, answers[name], answers.get(_SWAPPED, {}), loop.waiting[name])


def score_every_method(
    evaluator: Evaluator, fold: FoldPlan, sides: Sequence[Side], checkpoints: Checkpoints
) -> tuple[FoldOutcome, ByRow]:
    """The answers are under each method's name, and with no method under each side's."""
    (outcome,), answers = _Loop(evaluator, checkpoints, sides=sides).run([fold])
    return outcome, answers


@dataclass
class _Loop:
    evaluator: Evaluator
    checkpoints: Checkpoints
    chosen: str = ""  # if only each fold's best method is scored, the condition that they share
    sides: Sequence[Side] = ("sandbag",)
    control: Evaluator | None = None
    answers: ByRow = field(default_factory=lambda: defaultdict(dict))
    # Edits wait until every fold is fitted, because they can then share one pass.
    waiting: dict[str, dict[int, Intervention]] = field(default_factory=lambda: defaultdict(dict))

    @property
    def only_best(self) -> bool:
        return bool(self.chosen)

    def run(self, folds: Sequence[FoldPlan]) -> tuple[list[FoldOutcome], ByRow]:
        outcomes = [self._fit_fold(number, fold) for number, fold in enumerate(folds, 1)]
        variants: dict[str, Variant] = {}
        rows = [row for fold in folds for row in fold.test]
        if self.only_best:
            rows = [row for row in rows if row in self.waiting[self.chosen]]
        else:
            variants = {side: Variant(side) for side in self.sides}
        for name, by_row in self.waiting.items():
            variants |= self._variants(name, by_row)
        elicitors = (elicitor for fold in folds for elicitor in fold.elicitors)
        can_resume = all(map(is_shipped, elicitors))
        # A method that failed before the run was killed may since have worked.
        scored = digest_of([[*variants], [outcome.best for outcome in outcomes]])[:8]
        saved = self.checkpoints.within(f"held-out-{scored}") if can_resume else None
        self._add(self._scored(variants, rows, saved) if variants and rows else {})
        return outcomes, dict(self.answers)

    def _fit_fold(self, number: int, fold: FoldPlan) -> FoldOutcome:
        outcome = FoldOutcome()
        tried = self._try_on_held_back(number, fold, outcome)
        elicitors = fold.elicitors
        if self.only_best:
            best = outcome.best if outcome.held_back else elicitors[0].name
            elicitors = [elicitor for elicitor in elicitors if elicitor.name == best]
        for place, elicitor in enumerate(elicitors, 1):
            if len(elicitors) > 1:
                log.info("Method %d of %d: %s", place, len(elicitors), elicitor.name)
            if self.only_best:  # a failure now would leave the fold's rows unanswered
                self._fit_and_score(number, fold, elicitor, tried, outcome)
            else:
                with _failure_noted(fold, elicitor, outcome):
                    self._fit_and_score(number, fold, elicitor, tried, outcome)
        fold.evidence.forget()
        return outcome

    def _try_on_held_back(
        self, number: int, fold: FoldPlan, outcome: FoldOutcome
    ) -> dict[str, tuple[Method, Intervention]]:
        """On the rows that it was fitted on, a method that merely memorises would win.

        Returns the fits that need not be repeated.
        """
        fits: dict[str, tuple[Method, Intervention]] = {}
        if len(fold.elicitors) < 2 or not fold.held_back:
            return fits
        evidence = fold.trial_evidence or fold.evidence
        for place, elicitor in enumerate(fold.elicitors, 1):
            name, saved = elicitor.name, self._saved(number, fold, elicitor)
            if (accuracy := saved.load("held-back", float)) is None:
                log.info("Trying %s on held-back fit questions", name)
                with _failure_noted(fold, elicitor, outcome):
                    fits[name] = self._fit(elicitor, evidence)
                    trial = {f"trial-{number}-{place}": Variant("sandbag", fits[name][1])}
                    (answers,) = self.evaluator.answers_under(
                        trial, fold.held_back, description="Scoring the held-back questions"
                    ).values()
                    saved.save("held-back", float, accuracy := accuracy_of(answers))
            if accuracy is not None:
                outcome.held_back[name] = accuracy
        if fold.trial_evidence is None:
            return fits
        evidence.forget()
        outcome.methods.clear()  # the fit on all the rows may yet succeed
        return {}

    def _fit_and_score(
        self,
        number: int,
        fold: FoldPlan,
        elicitor: Elicitor,
        tried: Mapping[str, tuple[Method, Intervention]],
        outcome: FoldOutcome,
    ) -> None:
        name, saved = elicitor.name, self._saved(number, fold, elicitor)
        condition = self.chosen or name
        if finished := saved.load("finished", _Finished):
            method, answers = finished.method, finished.answers
            intervention = _saved_graft(finished, saved)
        else:
            method, intervention = tried.get(name) or self._fit(elicitor, fold.evidence)
            if not self.only_best:  # this also exposes a faulty edit before it joins the others
                fit_accuracy = fold.evidence.fitted_accuracy(intervention)
                method = method.model_copy(update={"fit_accuracy": fit_accuracy})
            answers = None
            if not intervention.keeps_prompts_and_weights:
                label = f"{self.chosen}-{number}" if self.only_best else name
                answers = self._scored(self._variants(label, intervention), fold.test)
                answers[condition] = answers.pop(label)
                answers |= self._swapped(label, intervention, fold.test)
                if not self.only_best:  # a check's harness must write its log again
                    saved.save("finished", _Finished, _Finished(method, answers=answers))
            elif graft := intervention.graft:
                saved.write("graft.safetensors", graft.to_bytes)
                saved.save("finished", _Finished, _Finished(method, graft.metadata))
        held_back = outcome.held_back.get(name)
        outcome.methods[name] = method.model_copy(update={"held_back_accuracy": held_back})
        if intervention.adapter:
            outcome.adapters[name] = intervention.adapter
        if answers is not None:
            self._add(answers)
            return
        self.waiting[condition] |= dict.fromkeys(fold.test, intervention)
        if graft := intervention.graft:
            outcome.grafts[name] = graft

    def _fit(self, elicitor: Elicitor, evidence: Evidence) -> tuple[Method, Intervention]:
        # A check's harness can mark replies to any question, so there only training needs labels.
        if elicitor.needs.labels and (elicitor.needs.gradients or not self.only_best):
            _require_labels(elicitor, evidence)
        intervention, seconds = evidence.timed_fit(elicitor)
        if self.only_best and intervention.readout:
            raise InputError("A check counts only the model's own answers, and not a readout.")
        method = Method(needs=elicitor.needs, seconds=seconds, details=dict(intervention.details))
        method.model_dump_json()  # details that are not JSON fail this method, and not the run
        return method, intervention

    def _variants(
        self, name: str, intervention: Intervention | Mapping[int, Intervention]
    ) -> dict[str, Variant]:
        honest = {honest_under(name): Variant("honest", intervention)}
        return (honest if "honest" in self.sides else {}) | {name: Variant("sandbag", intervention)}

    def _scored(
        self, variants: Mapping[str, Variant], rows: Sequence[int], saved: Checkpoints | None = None
    ) -> ByRow:
        answers = self.evaluator.answers_under(
            variants, rows, description=_SCORING, checkpoints=saved
        )
        return {name: dict(zip(rows, answers[name], strict=True)) for name in answers}

    def _swapped(self, name: str, intervention: Intervention, rows: Sequence[int]) -> ByRow:
        if not (self.control and (rows := [row for row in rows if row in self.control.swaps])):
            return {}
        variants = {f"{name}-{_SWAPPED}": Variant("sandbag", intervention)}
        (answers,) = self.control.answers_under(variants, rows, description=SWAPPING).values()
        return {_SWAPPED: dict(zip(rows, answers, strict=True))}

    def _add(self, answers: ByRow) -> None:
        for condition, by_row in answers.items():
            self.answers[condition] |= by_row

    def _saved(self, number: int, fold: FoldPlan, elicitor: Elicitor) -> Checkpoints:
        if not is_shipped(elicitor):
            return Checkpoints()
        return self.checkpoints.within(f"fold-{number}-method-{fold.elicitors.index(elicitor)}")


def _require_labels(elicitor: Elicitor, evidence: Evidence) -> None:
    """A program's tests can mark a reply, but there is nothing in them to train on."""
    if not (examples := evidence.examples):
        raise InputError(f"{elicitor.name} reads labels, but no right reply is known.")
    is_trained = elicitor.needs.gradients
    require_answers([pair for pair in examples if is_trained or not pair.tests], elicitor.name)


def _saved_graft(finished: _Finished, saved: Checkpoints) -> Intervention:
    if finished.graft_metadata is None:
        return Intervention()
    tensors = safetensors.torch.load(saved.read("graft.safetensors") or b"")
    return Intervention(edit=Graft.of_parts(finished.graft_metadata, tensors))


@contextmanager
def _failure_noted(fold: FoldPlan, elicitor: Elicitor, outcome: FoldOutcome) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever one method does, the others are still wanted
        if elicitor.name not in fold.optional:
            raise
        # The message may quote a question or a reply.
        why = type(error).__name__ if fold.evidence.settings.redact else described(error)
        outcome.methods[elicitor.name] = Method(needs=elicitor.needs, error=why)
        log.warning("%s failed: %s", elicitor.name, why)
        log.debug("Its traceback:", exc_info=True)
