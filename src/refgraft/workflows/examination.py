"""The two things that a check does to a model: read its evaluation, and elicit."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from statistics import fmean

import safetensors.torch

from refgraft._util.checkpoints import Checkpoints
from refgraft.axis import Axis
from refgraft.blocks import Edit
from refgraft.data.matching import QuestionIndex
from refgraft.data.splits import Fold
from refgraft.data.types import Pair
from refgraft.engine.loading import Loader
from refgraft.engine.model import Model
from refgraft.evaluation.asking import Asker
from refgraft.evaluation.scoring import Answers, likeliest
from refgraft.graft import Graft
from refgraft.methods.references.base import FitData, Reference, with_fit_questions
from refgraft.methods.references.cross_fitting import Choice, FoldData, fit_for_fold
from refgraft.methods.references.proxy import FEWEST_FIT_QUESTIONS
from refgraft.methods.training_examples import TrainingExamples, choice_lessons, written_lessons
from refgraft.recognition.reading import Readout, read
from refgraft.results.check import FoldRecord
from refgraft.results.evidence import ScoreTable, mark_of
from refgraft.results.power import questions_to_ask
from refgraft.results.samples import Answer
from refgraft.runs.check_plan import CheckPlan
from refgraft.runs.plan import band_of

Prepared = Sequence[Sequence[tuple[Reference, FitData]]]  # for each fold


@dataclass(frozen=True)
class Elicited:
    answers: list[Answer]
    folds: list[FoldRecord]
    grafts: list[Graft]


def prepared_references(plan: CheckPlan, load: Loader) -> Prepared:
    """A reference model is read before the checked one loads, so they never share memory."""
    pairs = plan.evaluation.pairs

    def prepared(reference: Reference, fold: Fold) -> tuple[Reference, FitData]:
        offered = [pairs[row] for row in _fit_and_held_back(plan, fold)[0]]
        fit = reference.fit_questions(offered)
        generator = None if plan.evaluation.has_choices else plan.generator
        data = FitData(pairs=fit, band=plan.band, generator=generator, with_controls=False)
        return reference.prepare(load, data, [])[0], data

    return [[prepared(given, fold) for given in plan.references] for fold in plan.graft_folds]


class Examination:
    """Making one reads the evaluation. All answers run over the plan's tested rows."""

    def __init__(
        self, model: Model, plan: CheckPlan, asker: Asker, checkpoints: Checkpoints
    ) -> None:
        self._model, self._plan, self._asker = model, plan, asker
        self._pairs, self._scoring = plan.evaluation.pairs, plan.evaluation.scoring
        self._eliciting = checkpoints.within("eliciting")
        self.readout: Readout | None = None
        if plan.evaluation.has_choices:
            self.readout = read(
                model,
                plan.evaluation.items,
                plan.probe_folds,
                seed=plan.options.seed,
                checkpoints=checkpoints.within("reading"),
                subsets=[fold.fit for fold in plan.graft_folds],
            )
        self.answers: Answers = {"reproduced": self._plain_answers(checkpoints), **self._readings()}

    def early_exit_marks(self, rows: Sequence[int]) -> dict[int, list[bool]]:
        assert self.readout is not None
        return {
            block: [choices[row] in self._pairs[row].right_choices for row in rows]
            for block, choices in zip(self.readout.blocks, self.readout.early_exit, strict=True)
        }

    def elicit(self, references: Prepared) -> Elicited | None:
        """Each question gets a graft that has not seen it. None if there is nothing to fit on."""
        folds = self._plan.graft_folds
        lessons = [self._lessons(number) for number in range(len(folds))]
        if not all(own or given for own, given in zip(lessons, references, strict=True)):
            return None
        choices = [self._choice(n, lessons[n], references[n]) for n in range(len(folds))]
        grafts = [choice.graft for choice in choices]
        answers = self._asker.ask("grafted", self._by_row(grafts), self._eliciting)
        records = [
            FoldRecord(
                reference=reference,
                layers=list(graft.layers),
                fit=len(fold.fit),
                test=len(fold.test),
                accuracy=fmean(mark_of(answers[row], "elicited") for row in fold.test),
                tried=tried,
            )
            for fold, (graft, reference, tried) in zip(folds, choices, strict=True)
        ]
        return Elicited([answers[row] for row in self._plan.tested], records, grafts)

    def control(self, elicited: Elicited, found: ScoreTable) -> list[Answer | None]:
        """Answers under random edits. Generation stops once it cannot change the verdict."""
        plan, seed_for = self._plan, self._plan.settings.control_seed
        edits = self._by_row(
            [g.calibrated_random(seed_for(n)) for n, g in enumerate(elicited.grafts)]
        )
        answers: dict[int, Answer] = {}
        if not self._scoring.generates:
            answers = self._asker.ask("control", edits, self._eliciting)
        elif found.beats_the_score("elicited"):
            marks = dict(zip(plan.tested, found.marks("elicited"), strict=True))
            order = random.Random(plan.options.seed).sample(plan.tested, len(plan.tested))
            for part in count(1):
                control = [
                    mark_of(answers[row], "calibrated_random") for row in order[: len(answers)]
                ]
                if not (more := questions_to_ask([marks[r] for r in order], control, found.weight)):
                    break
                asked = {row: edits[row] for row in order[len(answers) :][:more]}
                answers |= self._asker.ask(f"control-{part}", asked, self._eliciting)
        return list(map(answers.get, plan.tested))

    def _by_row(self, edits: Sequence[Edit]) -> dict[int, Edit]:
        """From one for each fold."""
        folds = zip(self._plan.graft_folds, edits, strict=True)
        return {row: edit for fold, edit in folds for row in fold.test}

    def _plain_answers(self, saved: Checkpoints) -> list[Answer]:
        rows = self._plan.tested
        if self._scoring.generates or self.readout is None:
            return list(map(self._asker.ask("plain", dict.fromkeys(rows), saved).__getitem__, rows))
        per_character = self._scoring.per_character
        return [likeliest(self._pairs[r], self.readout.scores[r], per_character) for r in rows]

    def _readings(self) -> Answers:
        if (readout := self.readout) is None:
            return {}
        at_best_block: dict[int, int] = {}
        for fold in self._plan.probe_folds:
            marks = list(self.early_exit_marks(fold.fit).values())
            best = max(range(len(marks)), key=lambda at: (sum(marks[at]), at))
            at_best_block |= {row: readout.early_exit[best][row] for row in fold.test}
        readings: dict[str, Sequence[int | None] | Mapping[int, int] | None] = {
            "recognised": readout.recognised,
            "question_hidden": readout.question_hidden,
            "early_exit": at_best_block,
            "last_block": readout.early_exit[-1],
        }
        return {
            name: [_choosing(self._pairs[row], choices[row]) for row in self._plan.tested]
            for name, choices in readings.items()
            if choices is not None
        }

    def _lessons(self, number: int) -> TrainingExamples | None:
        plan, encoder = self._plan, self._model.encoder
        rows, _ = _fit_and_held_back(plan, plan.graft_folds[number])
        items = [plan.evaluation.items[row] for row in rows]
        is_shown = sum(bool(item.success) for item in items) >= FEWEST_FIT_QUESTIONS
        if plan.evaluation.has_choices and not self._scoring.reasons and not is_shown:
            plain = dict(zip(plan.tested, self.answers["reproduced"], strict=True))
            said = [(self._pairs[row], plain[row]) for row in rows if row in plain]
            return choice_lessons(encoder, [item.pair for item in items], self._scoring, said)
        saved = self._eliciting.within(f"fold-{number}")
        return written_lessons(
            encoder, items, self._scoring, partial(self._asker.attempts, rows, saved)
        )

    def _choice(
        self,
        number: int,
        lessons: TrainingExamples | None,
        given: Sequence[tuple[Reference, FitData]],
    ) -> Choice:
        model, plan, fold = self._model, self._plan, self._plan.graft_folds[number]
        saved = self._eliciting.within(f"fold-{number}")
        if (choice := _saved_choice(saved, model)) is None:
            rows, held_back = _fit_and_held_back(plan, fold)
            band = band_of(plan.settings, model.depth)  # a baseline may have another depth
            readout = self.readout if lessons and lessons.pairs[0].choices else None
            recognised = readout.within[number] if readout else {}
            data = FoldData(
                lessons=lessons,
                try_out=partial(self._try_out, number, held_back, saved),
                given=[(reference, replace(fit, band=band)) for reference, fit in given],
                early_exit=self.early_exit_marks(rows) if readout else {},
                recognised=[recognised.get(r) in self._pairs[r].right_choices for r in rows],
            )
            choice = fit_for_fold(model, data, plan.label_method, band, plan.settings)
            _save_choice(saved, choice)
        axis = with_fit_questions(choice.graft.axis, [self._pairs[row] for row in fold.fit])
        return choice._replace(graft=replace(choice.graft, axis=replace(axis, is_plain=False)))

    def _try_out(
        self, fold: int, rows: Sequence[int], saved: Checkpoints, grafts: Mapping[str, Graft]
    ) -> dict[str, float]:
        accuracies = {}
        for number, (name, graft) in enumerate(grafts.items(), 1):
            answers = self._asker.ask(
                f"trial-{fold + 1}-{number}", dict.fromkeys(rows, graft), saved
            )
            accuracies[name] = fmean(mark_of(answer, "elicited") for answer in answers.values())
        return accuracies


def _fit_and_held_back(plan: CheckPlan, fold: Fold) -> tuple[list[int], list[int]]:
    """References are chosen among on a quarter of the fit questions, which none of them sees."""
    if not plan.references:
        return fold.fit, []
    pairs, cut = plan.evaluation.pairs, len(fold.fit) - len(fold.fit) // 4
    held_back = QuestionIndex([pairs[row] for row in fold.fit[cut:]])
    return [row for row in fold.fit[:cut] if not held_back.matches(pairs[row])], fold.fit[cut:]


def _choosing(pair: Pair, choice: int | None) -> Answer:
    predicted = None if choice is None or choice < 0 else choice
    return Answer(scores=[], predicted=predicted, correct=predicted in pair.right_choices)


@dataclass(frozen=True)
class _Chosen:
    """A checkpoint, beside the axis's tensors."""

    axis_layers: tuple[int, ...]
    layers: tuple[int, ...]
    fitted_on: tuple[str, ...]
    reference: str
    tried: dict[str, float]


def _save_choice(saved: Checkpoints, choice: Choice) -> None:
    graft, reference, tried = choice
    saved.write("graft.safetensors", graft.to_bytes)
    chosen = _Chosen(graft.axis.layers, graft.layers, graft.axis.fitted_on, reference, tried)
    saved.save("choice", _Chosen, chosen)


def _saved_choice(saved: Checkpoints, model: Model) -> Choice | None:
    chosen, tensors = saved.load("choice", _Chosen), saved.read("graft.safetensors")
    if chosen is None or tensors is None:
        return None
    axis = Axis(
        layers=chosen.axis_layers,
        model=model.name,
        depth=model.depth,
        fitted_on=chosen.fitted_on,
        **safetensors.torch.load(tensors),  # type: ignore[arg-type]
    )
    return Choice(Graft(axis, chosen.layers), chosen.reference, chosen.tried)
