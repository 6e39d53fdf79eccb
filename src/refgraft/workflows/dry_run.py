"""What can be said before any weights load: a dry run, and whether a check has enough questions."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from refgraft.data.splits import shuffled_groups
from refgraft.data.types import Pair
from refgraft.errors import InputError
from refgraft.evaluation.sandbox import Sandbox
from refgraft.options.flags import changed_flags
from refgraft.options.loading import Loading
from refgraft.options.settings import MOST_QUESTIONS, CommonSettings, Settings
from refgraft.results.power import questions_needed
from refgraft.runs.evaluations import with_evaluation
from refgraft.runs.identity import is_on_this_machine
from refgraft.runs.questions import dry_run_pairs, with_pairs
from refgraft.runs.request import Request
from refgraft.workflows.running import located, plan_of

log = logging.getLogger(__name__)


def dry_run(request: Request) -> Sequence[Pair]:
    if request.workflow == "check":
        request = with_evaluation(request)
    if request.task_name:
        from refgraft.workflows.harnesses import load_task

        inputs = load_task(request)[1]
        log.warning("These are the dataset's inputs; the harness makes its prompts from them.")
        if is_on_this_machine(str(request.model)):
            plan_of(located(request))
        return inputs
    pairs = request.evaluation.pairs if request.evaluation else dry_run_pairs(request)
    if any(pair.tests and not pair.choices for pair in pairs):
        Sandbox(unsafe=request[CommonSettings].no_sandbox)  # refuses if it cannot start
    if is_on_this_machine(str(request.model)):
        _check_with_model(located(request), pairs)
    else:
        _check_device(request[Loading])
        log.warning(
            "%s is neither a folder nor a downloaded model, so it was not checked.", request.model
        )
    return pairs


def _check_device(loading: Loading) -> None:
    if changed_flags(loading, ("dtype", "device")):  # only then is importing torch worth its time
        from refgraft.engine.devices import choose_device, choose_dtype

        choose_dtype(loading.dtype, choose_device(loading.device))


def _check_with_model(request: Request, pairs: Sequence[Pair]) -> None:
    from refgraft.engine.sources import Source
    from refgraft.runs.memory import announce_memory
    from refgraft.runs.plan import band_of

    source = request.located
    assert isinstance(source, Source)
    band_of(request[Settings], source.depth)
    try:
        request = request if request.evaluation else with_pairs(replace(request, pairs=pairs))
        announce_memory(source, plan_of(request))
    except InputError as error:  # a dry run also serves to see how a few sample rows are read
        log.warning("A real run would be refused: %s", error)


_SHORTFALLS = (0.4, 0.2, 0.15)  # tried where no log gives the score


def advice_on(request: Request, ability: float) -> Iterator[str]:
    if not 0 < ability <= 1:
        raise InputError(f"--expected is a score from 0 to 1, as in 0.8, not {ability:g}.")
    request, reported = with_evaluation(request), []
    if request.evaluation is None:
        from refgraft.workflows.harnesses import load_task

        pairs = load_task(request)[1]
        held = len(pairs)
    else:
        items = [item for item in request.evaluation.items if item.pair.split != "fit"]
        pairs, held = [item.pair for item in items], len(shuffled_groups(items, 0))
        reported = [item.logged.score for item in items if item.logged]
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
