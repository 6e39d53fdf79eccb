"""Run the command in a process of its own, and break it at a chosen point."""

import errno
import os
import signal
import sys
import tempfile
from itertools import count

import inspect_ai  # noqa: F401 (so that each forked process need not import it)

import refgraft.integrations.inspect_evaluator
import refgraft.report.drawing
import refgraft.workflows.check
from refgraft.cli import main

FAULTS = {
    "error": lambda text: ConnectionError(f"Cannot grade {text}"),
    "full disk": lambda _: OSError(errno.ENOSPC, "No space left on device"),
    "exit": lambda _: SystemExit(0),
}


def run_broken(command, home, place, after, fault, is_lasting):
    """`place` is the scorer, the task or a file. `fault` is one of `FAULTS`, or a signal's name."""
    for name in ("TMPDIR", "XDG_DATA_HOME", "XDG_CACHE_HOME"):
        os.environ[name] = str(home)
    tempfile.tempdir = None
    refgraft.report.drawing.picture = lambda *_: b"<svg/>"
    sys.stdout = sys.stderr = (home / "terminal").open("w")
    events = count(1)

    def watch(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if event != f"quizzes.{place}" and not (place == "file" and is_write):
            return
        if (number := next(events)) == after or (is_lasting and number > after):
            os.mkdir(home / f"broken-{number}")  # noqa: PTH102
            if fault in FAULTS:
                raise FAULTS[fault](arguments[0])
            os.kill(os.getpid(), signal.Signals[fault])

    sys.addaudithook(watch)
    sys.exit(main(command))
