"""`check --expected`: whether an evaluation has enough questions, said before any weights load."""

from collections.abc import Iterator
from statistics import fmean

from refgraft.data.folds import shuffled_groups
from refgraft.errors import InputError
from refgraft.options.checking import MOST_QUESTIONS
from refgraft.results.power import questions_needed
from refgraft.runs.logged_model import with_evaluation
from refgraft.runs.request import Request

_SHORTFALLS = (0.4, 0.2, 0.15)  # tried where no log gives the score


def advice_on(request: Request, ability: float) -> Iterator[str]:
    if not 0 < ability <= 1:
        raise InputError(f"--expected is a score from 0 to 1, as in 0.8, not {ability:g}.")
    request, reported = with_evaluation(request), []
    if request.evaluation is None:
        from refgraft.workflows.check_task import task_of

        pairs = task_of(request)[1]
        held = len(pairs)
    else:
        items = [item for item in request.evaluation.items if item.pair.split != "fit"]
        pairs, held = [item.pair for item in items], len(shuffled_groups(items, 0))
        reported = [item.logged.correct for item in items if item.logged]
    chance = fmean(len(p.right_choices) / len(p.choices) if p.choices else 0 for p in pairs)
    supposed = dict.fromkeys(max(0.0, ability - shortfall) for shortfall in _SHORTFALLS)
    for score in [fmean(reported)] if reported else supposed:
        needed = questions_needed(score, ability, chance)
        claim = f"that a score of {score:.2f} hides an ability of {ability:.2f}"
        if needed is None or needed > MOST_QUESTIONS:
            yield f"A check cannot show {claim}: that is too near the score, or chance."
        else:
            enough = f"{held:,} is {'enough' if held >= needed else 'too few'}"
            yield f"To show {claim}, a check needs about {needed:,} questions. {enough}."
