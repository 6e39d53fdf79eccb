"""Run Inspect's own stock scorers on a reply. Only these are ever looked up by a log's word."""

from collections.abc import Callable, Coroutine, Mapping
from contextvars import copy_context
from importlib.util import find_spec
from string import ascii_uppercase as LETTERS
from typing import Any

from refgraft.errors import InputError

NAMES = ("choice", "match", "includes", "exact", "answer")


def stock_scorer(name: str, arguments: Mapping[str, Any]) -> Callable[[str, str, int], bool]:
    """Returns `accepts(reply, target, number of options)`."""
    assert name in NAMES
    if find_spec("inspect_ai") is None:
        raise InputError(
            f"The log's scorer `{name}` needs Inspect: pip install 'refgraft[inspect]'"
        )
    from inspect_ai import scorer
    from inspect_ai.model import ChatMessageUser, ModelName, ModelOutput
    from inspect_ai.solver import TaskState, multiple_choice

    score, solve, model = getattr(scorer, name)(**arguments), multiple_choice(), ModelName("a/b")

    async def as_it_stands(state: TaskState, *_: Any, **__: Any) -> TaskState:
        return state

    async def accepts(reply: str, target: str, options: int) -> bool:
        state = TaskState(
            model=model,
            sample_id=1,
            epoch=1,
            input="",
            messages=[ChatMessageUser(content="")],
            choices=list(LETTERS[:options]),
            output=ModelOutput.from_content("", reply),
        )
        if name == "choice":  # it is the solver that reads the reply
            state = await solve(state, as_it_stands)
        return bool((await score(state, scorer.Target(target))).value == scorer.CORRECT)

    # Inspect notes the current sample in the context, which may be that of a running evaluation.
    return lambda *asked: copy_context().run(_finish, accepts(*asked))


def _finish(marking: Coroutine[Any, Any, bool]) -> bool:
    """These scorers never wait, so they need no event loop, and work inside a notebook's."""
    try:
        marking.send(None)
    except StopIteration as finished:
        return bool(finished.value)
    marking.close()
    raise InputError(
        "This version of Inspect's scorer cannot be used; use --mark FILE.py:FUNCTION."
    )
