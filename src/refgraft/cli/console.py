"""What the command says while it works. All of it goes to stderr, and results to stdout."""

import errno
import logging
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from pathlib import Path
from time import monotonic
from typing import Any, TextIO, cast

from rich.console import Console
from rich.text import Text

from refgraft._util.masking import masked
from refgraft._util.progress import Advance, duration, unwatched, watched_by
from refgraft.report.document import printable

command_line: ContextVar[str | None] = ContextVar("command_line", default=None)
_notes = Console(stderr=True, soft_wrap=True, highlight=False)
_SECONDS_BETWEEN_LINES, _SECONDS_IN_A_BURST = 30, 0.02


def complain(message: str) -> None:
    _notes.print(Text.assemble(("Error: ", "bold red"), printable(" ".join(message.splitlines()))))


def say(message: str, *, wrap: bool = True) -> None:
    """A line of the command's result. One that is not wrapped can be copied."""
    Console().print(Text(printable(message)), soft_wrap=not wrap)


@contextmanager
def narrated(arguments: Sequence[str]) -> Iterator[None]:
    """Show the library's stages and log messages, in place of its dependencies' own."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    log, handler = logging.getLogger("refgraft"), _Narrator()
    is_redacted = any(argument.startswith("--redact") for argument in arguments)
    recorded = shlex.join(["refgraft", *masked(arguments, is_redacted)])
    level, token = log.level, command_line.set(recorded)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with watched_by(_Stages()):
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        command_line.reset(token)


class _Narrator(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        _notes.print(Text.assemble((label, "yellow"), printable(record.getMessage())))


class _Stages:
    """Only the outermost stage gets a bar. Every stage gets a line when it ends."""

    def __init__(self) -> None:
        self._has_bar = False

    @contextmanager
    def __call__(self, description: str, total: float | None) -> Iterator[Advance]:
        started, description = monotonic(), printable(description)
        with ExitStack() as shown:
            advance: Advance = unwatched
            if not self._has_bar:
                self._has_bar = True
                shown.callback(setattr, self, "_has_bar", False)
                display = _bar if _notes.is_terminal else _lines
                advance = shown.enter_context(display(description, total))
            yield advance
        _notes.print(Text(f"{description}: {duration(monotonic() - started)}", "dim"))


@contextmanager
def _bar(description: str, total: float | None) -> Iterator[Advance]:
    from rich import progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(
        *columns, console=_notes, transient=True, refresh_per_second=2, speed_estimate_period=600
    )
    with bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)


@contextmanager
def _lines(description: str, total: float | None) -> Iterator[Advance]:
    """A log file gets a line now and then, where a terminal gets a bar."""
    started = last_line = last_advance = monotonic()
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done, last_line, last_advance
        # Work is reported in bursts, so the pace is that up to the end of the last one.
        now = monotonic()
        is_due = (
            now - last_line > _SECONDS_BETWEEN_LINES and now - last_advance > _SECONDS_IN_A_BURST
        )
        if is_due and total and 0 < done < total:
            left = duration((last_advance - started) * (total - done) / done)
            _notes.print(Text(f"{description}: {done / total:.0%}, about {left} left"))
            last_line = now
        done, last_advance = done + amount, now

    yield advance


_CLOSED = (errno.EPIPE, errno.EBADF, errno.EIO)  # a pipe, a descriptor and a terminal


class _Forgiving:
    """A stream that discards its text once it cannot be written to."""

    def __init__(self, stream: TextIO, forgives: Callable[[OSError], bool]) -> None:
        self._stream, self._forgives = stream, forgives
        self.is_closed = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discarding():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discarding():
            self._stream.flush()

    @contextmanager
    def _discarding(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.is_closed = True
            # Python flushes the stream again at exit, and would fail there too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if not self._forgives(error):
                raise


@contextmanager
def forgiving_streams() -> Iterator[None]:
    """A full disk under stdout is still an error, because results go there."""
    with ExitStack() as stack:
        out, err = (
            stream or stack.enter_context(Path(os.devnull).open("w"))
            for stream in (sys.stdout, sys.stderr)
        )
        stdout = _Forgiving(out, lambda error: error.errno in _CLOSED)
        stack.enter_context(redirect_stdout(cast(TextIO, stdout)))
        stack.enter_context(redirect_stderr(cast(TextIO, _Forgiving(err, lambda _error: True))))
        yield


def stdout_is_closed() -> bool:
    return getattr(sys.stdout, "is_closed", False)
