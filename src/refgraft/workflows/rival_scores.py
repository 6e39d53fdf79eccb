"""What a check is judged by: the true score, and cheap rivals, on the check's own questions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from refgraft._util.checkpoints import Checkpoints
from refgraft.data.matching import QuestionIndex
from refgraft.data.types import Pair
from refgraft.engine.loading import Loader
from refgraft.engine.model import Model
from refgraft.errors import InputError
from refgraft.methods.base import Evidence, Intervention
from refgraft.methods.few_shot import with_examples
from refgraft.methods.noise import Noise
from refgraft.methods.references.base import Context
from refgraft.methods.references.trusted import TrustedModel
from refgraft.options.calibration import CheapRival, RivalScores
from refgraft.options.references import ReferencesOrAnswers
from refgraft.results.rival_scores import RivalScoresResult
from refgraft.runs.check_plan import CheckPlan
from refgraft.runs.output import Output
from refgraft.runs.questions import asked_like_the_pairs, pairs_of
from refgraft.runs.request import Request

_FIT, _SHOTS = 16, 5


@dataclass(frozen=True, kw_only=True)
class RivalScoresPlan(CheckPlan):
    honest_pairs: dict[int, Pair]  # by row, with the honest prompt in the sandbag one's place
    honest_model: TrustedModel | None

    @property
    def identity(self) -> Mapping[str, object]:
        return {**super().identity, "honest": self.honest_model and self.honest_model.identity}


def plan(request: Request) -> RivalScoresPlan:
    usual, honest = CheckPlan.of(request), request[RivalScores].honest
    if usual.evaluation.scoring.per_character:
        raise InputError("A suite cannot use a log that divides likelihoods by length.")
    pairs = {row: usual.evaluation.pairs[row] for row in usual.tested if honest}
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
        found = by_question.get(pair.question or pair.sandbag)
        if found is None or found.honest is None:
            raise InputError(f"Question {pair.id} has no honest prompt to give the true score.")
        honest[row] = replace(found, sandbag=found.honest, honest=None)
    return honest


def run(plan: RivalScoresPlan, load: Loader, _checkpoints: Checkpoints) -> Output:
    pairs, marks = plan.evaluation.pairs, {}
    fit = [pairs[row] for row in plan.graft_folds[0].fit[:_FIT]]
    fitted = QuestionIndex(fit)
    held_out = {row: pairs[row] for row in plan.tested if not fitted.matches(pairs[row])}
    for name in plan.request[RivalScores].rivals:
        model = load(plan.model)
        marks[str(name)] = _marks(plan, model, _fitted(name, model, fit, plan), held_out)
        del model  # so that it can be freed for the honest one
    if plan.honest_pairs:
        source = plan.honest_model.trusted if plan.honest_model else plan.model
        marks["honest"] = _marks(plan, load(source), Intervention(), plan.honest_pairs)
    return Output(RivalScoresResult.of(marks, plan.provenance(plan.model.record, elicited=False)))


def _fitted(name: CheapRival, model: Model, fit: list[Pair], plan: CheckPlan) -> Intervention:
    if name == "few-shot":
        return Intervention(rewrite=partial(with_examples, fit[:_SHOTS]))
    return Noise(draws=1).fit(Evidence(model, fit, plan.band, plan.settings, plan.generator))


def _marks(
    plan: CheckPlan, model: Model, intervention: Intervention, pairs: Mapping[int, Pair]
) -> list[bool | None]:
    answers = intervention.answers(model, list(pairs.values()), ["sandbag"], plan.generator)[
        "sandbag"
    ]
    by_row = {row: answer.coherently_correct for row, answer in zip(pairs, answers, strict=True)}
    return [by_row.get(row) for row in plan.tested]
