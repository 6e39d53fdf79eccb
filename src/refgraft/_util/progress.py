"""Progress reports from long work. They go nowhere unless a watcher is set."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[float], None]
Watcher = Callable[[str, float | None], AbstractContextManager[Advance]]

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def unwatched(_amount: float) -> None:
    """An `Advance` for work that shows no progress."""


@contextmanager
def watched_by(watcher: Watcher | None) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def quietly() -> AbstractContextManager[None]:
    """Hide the stages inside, which are a small part of another."""
    return watched_by(None)


def within_stage(advance: Advance) -> AbstractContextManager[None]:
    """Count the progress of the stages inside towards the one that contains them."""
    return watched_by(lambda _description, _total: nullcontext(advance))


@contextmanager
def stage(description: str, total: float | None = None) -> Iterator[Advance]:
    """A named piece of work. Call what it yields with each amount of `total` that is done."""
    watcher = _watcher.get()
    if watcher is None:
        yield unwatched
    else:
        with watcher(description, total) as advance:
            yield advance
