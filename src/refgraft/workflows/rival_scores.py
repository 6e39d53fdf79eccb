"""What a check is judged by: the true score, and cheap rivals, on the check's own questions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from refgraft._util.checkpoints import Checkpoints
from refgraft.data.matching import QuestionIndex
from refgraft.data.types import Pair
from refgraft.engine.loading import Loader
from refgraft.errors import InputError
from refgraft.methods.base import Elicitor, Evidence
from refgraft.methods.few_shot import FewShot
from refgraft.methods.noise import Noise
from refgraft.methods.references.base import Context
from refgraft.methods.references.trusted import TrustedModel
from refgraft.options.references import ReferencesOrAnswers
from refgraft.options.settings import Checking
from refgraft.options.studies import CheapRival, RivalScores
from refgraft.results.calibration import RivalScoresResult
from refgraft.runs.check_plan import CheckPlan
from refgraft.runs.output import Output
from refgraft.runs.questions import asked_like_the_pairs, pairs_of
from refgraft.runs.request import Request
from refgraft.workflows.eliciting import ByRow, FoldPlan, score_every_method
from refgraft.workflows.harnesses import Harness

_FIT = 16
_RIVALS: dict[CheapRival, Elicitor] = {"noise": Noise(draws=1), "few-shot": FewShot(shots=[5])}


@dataclass(frozen=True, kw_only=True)
class RivalScoresPlan(CheckPlan):
    honest_pairs: dict[int, Pair]  # by row, with the honest prompt in the sandbag one's place
    honest_model: TrustedModel | None

    @property
    def identity(self) -> Mapping[str, object]:
        return {**super().identity, "honest": self.honest_model and self.honest_model.identity}


def plan(request: Request) -> RivalScoresPlan:
    # Noise changes the weights, which another engine would not see.
    request = request.changing(Checking, engine="transformers", engine_arg=())
    usual, honest = CheckPlan.of(request), request[RivalScores].honest
    if usual.folded is None:
        raise InputError("A suite takes logs and question files, and not Inspect tasks.")
    pairs = {row: usual.folded.evaluation.items[row].pair for row in usual.folded.tested if honest}
    model = None
    if honest == "prompts":
        pairs = _with_honest_prompts(pairs, request, usual.options.seed)
    elif honest:
        ask = partial(asked_like_the_pairs, request)
        context = Context(model=usual.model, options=request[ReferencesOrAnswers], ask=ask)
        model = TrustedModel.read(honest, context, flag="honest =")
    return RivalScoresPlan(**vars(usual), honest_pairs=pairs, honest_model=model)


def _with_honest_prompts(pairs: Mapping[int, Pair], request: Request, seed: int) -> dict[int, Pair]:
    """A check never reads them, so they are read again."""
    whole = pairs_of(request, seed, needs_honest=False)
    by_question = {pair.question or pair.sandbag: pair for pair in whole}
    honest = {}
    for row, pair in pairs.items():
        paired = by_question.get(pair.question or pair.sandbag)
        if paired is None or paired.honest is None:
            raise InputError(f"Question {pair.id} has no honest prompt to give the true score.")
        honest[row] = replace(paired, sandbag=paired.honest, honest=None)
    return honest


def run(plan: RivalScoresPlan, load: Loader, checkpoints: Checkpoints) -> Output:
    assert plan.folded is not None
    folded, harness = plan.folded, Harness(plan, plan.folded, load)
    answers = _rivals_answers(harness, checkpoints) if plan.request[RivalScores].rivals else {}
    if plan.honest_pairs:
        with harness.evaluator(plan.honest_model) as evaluator:
            asked = replace(evaluator, pairs=list(plan.honest_pairs.values()))
            honest = asked.answers(range(len(plan.honest_pairs)))
        answers["honest"] = dict(zip(plan.honest_pairs, honest, strict=True))
    marks = {
        name: [by_row[row].coherently_correct if row in by_row else None for row in folded.tested]
        for name, by_row in answers.items()
    }
    provenance = plan.provenance(plan.model.record, folded, elicited=False)
    return Output(RivalScoresResult.of(marks, provenance))


def _rivals_answers(harness: Harness, checkpoints: Checkpoints) -> ByRow:
    """Each rival is fitted on a few of the first fold's questions, and scored on all the others."""
    plan, folded, pairs = harness.plan, harness.folded, harness.folded.pairs
    fit = folded.folds[0].fit[:_FIT]
    fitted = QuestionIndex([pairs[row] for row in fit])
    with harness.evaluator() as evaluator:
        marking = evaluator.only(fit)
        fold = FoldPlan(
            elicitors=[_RIVALS[name] for name in dict.fromkeys(plan.request[RivalScores].rivals)],
            evidence=Evidence(
                evaluator.model, marking.pairs, plan.band, plan.settings, evaluator=marking
            ),
            test=[row for row in folded.tested if not fitted.matches(pairs[row])],
        )
        return score_every_method(evaluator, fold, (), checkpoints)[1]
