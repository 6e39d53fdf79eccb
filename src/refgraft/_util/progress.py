"""Progress reports from long work. They go nowhere unless a watcher is set."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic

Advance = Callable[[float], None]
Watcher = Callable[[str, float | None], AbstractContextManager[Advance]]

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
_job: ContextVar["_Job | None"] = ContextVar("job", default=None)
_NEARLY_DONE = 0.99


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
def stage(description: str, total: float | None = None, *, passes: float = 0) -> Iterator[Advance]:
    """A named piece of work. Call what it yields with each amount of `total` that is done.

    `passes` is what a unit of it adds to the whole job, in forward passes over one question.
    """
    watcher, job = _watcher.get(), _job.get()
    if watcher is None:
        yield unwatched
        return
    with watcher(description, total) as advance:
        yield job.counting(advance, passes) if job and passes else advance


@dataclass
class _Job:
    advance: Advance
    expected: float = 0.0  # in passes over one question, as is `done`
    done: float = 0.0
    seconds: float = 0.0  # that those took
    shown: float = 0.0

    def counting(self, advance: Advance, passes: float) -> Advance:
        last = monotonic()

        def advance_both(amount: float) -> None:
            nonlocal last
            now = monotonic()
            self.done += amount * passes
            self.seconds += now - last
            last = now
            share = min(_NEARLY_DONE, self.done / max(self.expected, 1))
            change, self.shown = share - self.shown, share
            self.advance(change)
            advance(amount)

        return advance_both


@contextmanager
def whole_job(description: str) -> Iterator[None]:
    """One stage around many, which advances by the work that `expect` has announced."""
    with stage(description, 1) as advance:
        token = _job.set(_Job(advance))
        try:
            yield
        finally:
            _job.reset(token)


def expect(passes: float) -> float | None:
    """Announce all the work that is left. Returns its seconds, once the pace is known."""
    if (job := _job.get()) is None:
        return None
    job.expected = job.done + passes
    return passes * job.seconds / job.done if job.done else None


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
