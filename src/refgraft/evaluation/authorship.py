"""Whether a log is this model's, by tests that depend on neither hardware nor sampling."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import inf, sqrt
from statistics import fmean

from scipy.stats import binom

from refgraft._util.progress import quietly, stage
from refgraft.data.evaluation import Evaluation, Item, Scoring
from refgraft.data.rendering import Rendering
from refgraft.engine.model import Model
from refgraft.errors import InputError
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.logged_replies import NEAR_TIE, RARE, RankedReply, ranked_replies
from refgraft.results.check import ModelTest
from refgraft.results.samples import Answer

_FIRST, _MOST, _FEWEST = 48, 192, 8  # replies
_SIGNIFICANCE, _BEYOND_DOUBT = 0.005, 1e-6
_NOISE = 2e-4  # the chance that rounding or respelling makes any one token look unlikely
_MOST_DEVIATIONS, _LEAST_EFFECT = 3.1, 0.1  # of the ranks' sum; and of that, for one token
_ROUNDING_SHARE, _NOISY_QUESTIONS = 0.05, 0.02  # of a log-likelihood; of the questions


def compare_replies(
    model: Model, evaluation: Evaluation, seed: int, *, redact: bool
) -> ModelTest | None:
    """Teacher-forces a sample of them. None if too few have any text to read."""
    items = random.Random(seed).sample(evaluation.items, min(_MOST, len(evaluation.items)))
    first, scoring = items[:_FIRST], evaluation.scoring
    with stage("Testing whose log it is", len(items), passes=0.5) as advance:
        ranked = list(ranked_replies(model, first, scoring))
        is_clean = not scoring.temperature and not any(reply.unlikely for reply in ranked)
        if not (is_clean and len(ranked) >= _FIRST // 2) and _p_value(ranked) > _BEYOND_DOUBT:
            ranked += ranked_replies(model, items[_FIRST:], scoring)
        advance(len(items))
    if len(ranked) < min(_FEWEST, len(items)):
        return None
    unlike = [reply for reply in ranked if reply.unlikely]
    test = ModelTest(of="replies", tested=len(ranked), unlike=len(unlike), fits=_fit(ranked))
    if test.fits:
        return test

    def fits(scoring: Scoring) -> bool:
        again = list(ranked_replies(model, first, scoring))
        return bool(again) and _fit(again) and not _fit([r for r in ranked if r.id in asked])

    asked = {item.pair.id for item in first}
    differences = _differences(model, evaluation, first[0], partial(fits, scoring))
    sampled = replace(scoring, temperature=1.0, top_k=None)
    if scoring.temperature < 1 and fits(sampled):
        differences.append("The replies are like this model's at a higher temperature.")
    example = None
    if not redact and unlike and (tokens := unlike[0].unlikely):
        example = f"In question {unlike[0].id}, the log has {tokens[0]!r} for its {tokens[1]!r}."
    return test.model_copy(update={"differences": differences, "example": example})


def _p_value(ranked: Sequence[RankedReply]) -> float:
    """Of so many replies with an unlikely token, from the model's own log."""
    if not ranked:
        return 1.0
    usual = fmean(1 - (1 - RARE) * (1 - _NOISE) ** reply.tokens for reply in ranked)
    return float(binom.sf(sum(bool(reply.unlikely) for reply in ranked) - 1, len(ranked), usual))


def _fit(ranked: Sequence[RankedReply]) -> bool:
    """Sampled replies of another model may have no unlikely token, and yet rank low overall."""
    excess, variance = sum(r.excess_rank for r in ranked), sum(r.variance for r in ranked)
    tokens = sum(reply.tokens for reply in ranked)
    most = max(_MOST_DEVIATIONS, _LEAST_EFFECT * sqrt(tokens)) * sqrt(variance) + 0.5
    return _p_value(ranked) >= _SIGNIFICANCE and excess <= most


def compare_scores(model: Model, evaluation: Evaluation, answers: Sequence[Answer]) -> ModelTest:
    """Compares the logged log-likelihoods with those in the answers to its items."""
    test = _compared(evaluation.items, answers)
    if test.fits:
        return test
    first = evaluation.items[:_FIRST]
    evaluator = DirectEvaluator(model, [item.pair for item in first])

    def fits() -> bool:
        with quietly():
            return _compared(first, evaluator.answers(range(len(first)))).fits

    differences = _differences(model, evaluation, first[0], fits)
    return test.model_copy(update={"differences": differences})


def _compared(items: Sequence[Item], answers: Sequence[Answer]) -> ModelTest:
    def differs(item: Item, answer: Answer) -> bool:
        both = zip(item.logged.scores if item.logged else (), answer.scores, strict=True)
        return any(
            abs((-inf if ours is None else ours) - logged) > NEAR_TIE - _ROUNDING_SHARE * logged
            for logged, ours in both
        )

    unlike = sum(map(differs, items, answers))
    fits = binom.sf(unlike - 1, len(items), _NOISY_QUESTIONS) >= _SIGNIFICANCE
    return ModelTest(of="scores", tested=len(items), unlike=unlike, fits=bool(fits))


def _differences(
    model: Model, evaluation: Evaluation, item: Item, fits: Callable[[], bool]
) -> list[str]:
    """What is known to differ from the log, and each change of the prompts under which it fits."""
    encoder, differences = model.encoder, list(_of_the_model(model, evaluation))
    tokenise = partial(encoder.tokenise, item.pair.sandbag, thinking=evaluation.scoring.thinks)
    tried = [tokenise()]
    for change, rendering in _other_renderings(encoder.rendering):
        with encoder.rendering_as(rendering):
            try:
                if (tokens := tokenise()) not in tried and fits():
                    differences.append(f"The log is this model's {change}.")
            except InputError:  # the prompts cannot be asked in this way
                continue
        tried.append(tokens)
    return differences


def _of_the_model(model: Model, evaluation: Evaluation) -> Iterator[str]:
    record, template = model.record, model.encoder.template.record
    if (logged := evaluation.model) is None:
        return
    adapters = [adapter.name for adapter in record.adapters]
    if model.is_from_files and (logged.name, [*logged.adapters]) != (record.name, adapters):
        theirs, ours = (
            " + ".join(n) for n in ([logged.name, *logged.adapters], [record.name, *adapters])
        )
        yield f"The log names {theirs}, and this is {ours}."
    if logged.revision and record.revision and not record.revision.startswith(logged.revision):
        yield f"The log names the revision {logged.revision}, and this is {record.revision}."
    if logged.dtype and logged.dtype != record.dtype:
        yield f"The log ran in {logged.dtype}, and this in {record.dtype}."
    if logged.template_sha256 and logged.template_sha256 != (template and template.sha256):
        yield "The chat template is not the one that the log used."


def _other_renderings(rendering: Rendering) -> Iterator[tuple[str, Rendering]]:
    yield "with no BOS token added", replace(rendering, bos="never")
    yield "with a BOS token", replace(rendering, bos="once")
    yield "with a second BOS token", replace(rendering, bos="again")
    for state, is_on in {"on": True, "off": False}.items() if rendering.chat else ():
        variables = {**rendering.variables, "enable_thinking": is_on, "thinking": is_on}
        yield f"with thinking {state}", replace(rendering, variables=variables)
