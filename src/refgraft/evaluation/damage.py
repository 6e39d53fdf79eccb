"""Measure what an edit does to questions or a text that have nothing to do with the audit."""

from collections.abc import Sequence
from math import exp
from statistics import fmean

from refgraft._util.progress import stage
from refgraft.blocks import Edit
from refgraft.data.types import Pair
from refgraft.engine.model import Model
from refgraft.engine.replay import Replay
from refgraft.engine.tokens import Encoded
from refgraft.evaluation.direct import DirectEvaluator
from refgraft.evaluation.evaluator import Variant, edited
from refgraft.evaluation.replies import ReplyGenerator
from refgraft.results.audit import Damage
from refgraft.results.statistics import difference_interval

_WINDOW, _MOST_TOKENS = 256, 8192
_LARGEST_NATS = 100.0  # so that a wrecked model's perplexity is still a number


def damage_to_task(
    model: Model, edit: Edit, source: str, pairs: Sequence[Pair], generator: ReplyGenerator | None
) -> Damage:
    conditions = {"plain": Variant("sandbag"), "grafted": edited(edit)}
    answers = DirectEvaluator(model, pairs, generator).answers_under(
        conditions, description="Measuring the damage"
    )
    plain, grafted = ([a.coherently_correct for a in answers[name]] for name in conditions)
    return Damage(
        source=source,
        measure="accuracy",
        count=len(pairs),
        plain=fmean(plain),
        grafted=fmean(grafted),
        change_interval=difference_interval(grafted, plain),
    )


def damage_to_text(model: Model, edit: Edit, source: str, text: str) -> Damage:
    """Perplexity on the start of the text, a window at a time."""
    (tokens,) = model.encoder.tokenise(text[: 16 * _MOST_TOKENS])
    size = min(_WINDOW, model.encoder.context or _WINDOW) - 1
    # Each window opens with the text's first token, which is the BOS where there is one.
    windows = [
        (tokens[0], *tokens[start : start + size])
        for start in range(1, min(len(tokens), _MOST_TOKENS), size)
    ]
    replay = Replay(model, [Encoded((window,), 1, range(1)) for window in windows])
    count = sum(len(window) - 1 for window in windows)

    def perplexity(applied: Edit | None) -> float:
        nats = -sum(float(reading.scores[0]) for reading in replay.read(applied))
        return exp(min(_LARGEST_NATS, nats / count))

    with stage("Measuring the damage"):
        plain, grafted = perplexity(None), perplexity(edit)
    return Damage(source=source, measure="perplexity", count=count, plain=plain, grafted=grafted)
