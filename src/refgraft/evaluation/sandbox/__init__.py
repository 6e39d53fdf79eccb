"""Run generated programs against their tests, where they can do no harm."""

import marshal
import math
import os
import secrets
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import Literal

from refgraft._util.progress import stage
from refgraft.errors import InputError, RefgraftError, first_line
from refgraft.evaluation.sandbox import confinement, runner
from refgraft.evaluation.sandbox.child import Child, started

Outcome = Literal["passed", "failed", "timeout", "out of memory", "too much output"]
_SELF_TEST_SECONDS = 10

_RUNNER_SOURCE = Path(runner.__file__).read_text(encoding="utf-8")
# From the CPU timer, RLIMIT_CPU and the wall clock. The sandbox's init adds 128 to a signal.
_TIMEOUT_SIGNALS = [s for s in signal.Signals if s.name in ("SIGPROF", "SIGKILL", "SIGALRM")]
_TIMEOUT_STATUSES = {status for number in _TIMEOUT_SIGNALS for status in (-number, 128 + number)}


@dataclass(frozen=True)
class Program:
    code: str
    tests: tuple[str, ...]  # Python sources, run in order after the code and in its namespace


_SELF_TEST = Program("import collections, math, re", ("assert math.sqrt(4) == 2",))


class SandboxFault(Exception):
    """Trouble that is not the program's doing. The message is a clause for a longer one."""


class Sandbox:
    """Gives each program `seconds` of CPU time. `unsafe` does without bubblewrap."""

    def __init__(self, *, seconds: float = 10, unsafe: bool = False) -> None:
        if not (math.isfinite(seconds) and seconds > 0):
            raise InputError(f"A program's time limit must be a positive number, not {seconds}.")
        self._seconds = float(seconds)
        try:
            self._wrapper = [] if unsafe else _find_wrapper()
            if (
                outcome := _attempt(_SELF_TEST, self._wrapper, _SELF_TEST_SECONDS, Event())
            ) != "passed":
                raise SandboxFault(f"a right program's outcome was '{outcome}'")
        except SandboxFault as fault:
            if unsafe:
                raise RefgraftError(f"Python cannot start to run tests ({fault}).") from fault
            raise InputError(
                f"Generated code needs a sandbox, and none can start ({fault}). Install bubblewrap "
                "on Linux (sudo apt-get install bubblewrap) and allow it user namespaces, or pass "
                "--no-sandbox to run the code with access to your files."
            ) from fault

    def run(self, programs: Sequence[Program]) -> list[Outcome]:
        """The outcomes, in order. A fault of the sandbox raises, and is never a failed program."""
        stop = Event()
        with stage("Running tests", len(programs)) as advance:
            pool = ThreadPoolExecutor(_usable_cores())
            try:
                attempts = [
                    pool.submit(_attempt, program, self._wrapper, self._seconds, stop)
                    for program in programs
                ]
                for finished in as_completed(attempts):
                    finished.result()
                    advance(1)
            except SandboxFault as fault:
                raise RefgraftError(f"The sandbox failed while running tests ({fault}).") from fault
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)
        return [finished.result() for finished in attempts]


def _find_wrapper() -> list[str]:
    if (bwrap := shutil.which("bwrap")) is None:
        raise SandboxFault("bubblewrap is not installed")
    if not confinement.seccomp_filter():
        raise SandboxFault("it needs 64-bit Linux on x86 or ARM")
    try:
        return confinement.bubblewrap_command(str(Path(bwrap).absolute()))
    except subprocess.SubprocessError as error:
        raise SandboxFault("bubblewrap or Python did not answer") from error
    except OSError as error:
        raise SandboxFault(first_line(error)) from error


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _attempt(program: Program, wrapper: Sequence[str], seconds: float, stop: Event) -> Outcome:
    """With no `wrapper`, the program runs unconfined."""
    confined = bool(wrapper)
    token = secrets.token_bytes(16)
    command = [*wrapper, *confinement.python_command(_RUNNER_SOURCE)]
    job = _job(program, token, seconds, confined)
    try:
        with ExitStack() as stack:
            folder = "/"
            environment: dict[str, str] = {}
            if not confined:
                folder = stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
                environment = {"HOME": folder, "TMPDIR": folder}
                environment |= confinement.unconfined_environment()
            child = stack.enter_context(started(command, job, environment, folder))
            _wait_until_ready(child, stop)
            status = _wait_for_exit(child, seconds * confinement.WALL_PER_CPU_SECOND, stop)
    except OSError as error:
        raise SandboxFault(first_line(error)) from error
    if confined and status is not None and status < 0:
        # This is bubblewrap's own process, which no program can see.
        raise SandboxFault(f"bubblewrap was ended by signal {-status}")
    if child.bytes_written > confinement.OUTPUT_BYTES:
        return "too much output"
    if token in child.answers:
        return "passed"
    if status is None or status in _TIMEOUT_STATUSES:
        return "timeout"
    return "out of memory" if status == runner.OUT_OF_MEMORY_STATUS else "failed"


def _job(program: Program, token: bytes, seconds: float, confined: bool) -> bytes:
    """Marshalled, since that carries any string unchanged."""
    job = {
        "sources": [str(source) for source in (program.code, *program.tests)],
        "token": token,
        "confined": confined,
        "cpu_seconds": seconds,
        "wall_seconds": seconds * confinement.WALL_PER_CPU_SECOND,
        "filter": confinement.seccomp_filter(),
        "rlimits": {
            "RLIMIT_CPU": math.ceil(seconds) + 1,  # for a program that turns the timer off
            "RLIMIT_AS": confinement.MEMORY_BYTES,
            "RLIMIT_FSIZE": confinement.SCRATCH_BYTES,
            "RLIMIT_NOFILE": confinement.OPEN_FILES,
            "RLIMIT_NPROC": 0,  # for machines with no filter
            "RLIMIT_CORE": 0,
        },
    }
    return marshal.dumps(job)


def _wait_until_ready(child: Child, stop: Event) -> None:
    deadline = time.monotonic() + confinement.STARTUP_SECONDS
    while True:
        late = time.monotonic() > deadline
        _listen(child, stop)
        if child.answers.startswith(runner.READY):
            return
        if child.status is not None:
            lines = child.output.decode(errors="replace").strip().splitlines()
            raise SandboxFault(lines[-1].rstrip(".") if lines else f"exit status {child.status}")
        if late:
            raise SandboxFault(f"no answer in {confinement.STARTUP_SECONDS} seconds")


def _wait_for_exit(child: Child, seconds: float, stop: Event) -> int | None:
    """The exit status, or None if the child has written too much or run out of time."""
    deadline = time.monotonic() + seconds
    while child.status is None:
        if child.bytes_written > confinement.OUTPUT_BYTES or time.monotonic() > deadline:
            return None
        _listen(child, stop)
    return child.status


def _listen(child: Child, stop: Event) -> None:
    if stop.is_set():
        raise CancelledError
    child.listen()
