"""Ask math-verify, which runs in a process of its own.

A reply such as `9^{9^{9^9}}` can keep sympy inside one C call until memory runs out. math-verify's
own timeouts cannot interrupt that, and work only on the main thread. A process can be limited.
"""

import atexit
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from refgraft.errors import RefgraftError

_lock = threading.Lock()
_workers: dict[int, "subprocess.Popen[str]"] = {}  # by our process id, since a fork needs its own


@lru_cache(maxsize=4096)
def are_equivalent(known: str, given: str) -> bool | None:
    """Compare two LaTeX formulas. None if either cannot be read, or the limits were reached."""
    with _lock:
        try:
            worker = _workers.get(os.getpid()) or _start()
            assert worker.stdin
            assert worker.stdout
            print(json.dumps([known, given]), file=worker.stdin, flush=True)
            line = worker.stdout.readline()
        except BaseException:  # after Ctrl-C, its next line would answer the wrong question
            _stop()
            raise
        if not line:
            _stop()
        verdict: bool | None = json.loads(line or "null")
        return verdict


def _start() -> "subprocess.Popen[str]":
    worker = _workers[os.getpid()] = subprocess.Popen(
        [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py"))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,  # a notebook's interrupt must not end it between questions
    )
    assert worker.stdout
    if (status := worker.stdout.readline().strip()) != "ready":
        raise RefgraftError(f"math-verify could not start: {status or 'its process ended'}.")
    return worker


@atexit.register
def _stop() -> None:
    if worker := _workers.pop(os.getpid(), None):
        with suppress(BrokenPipeError), worker:
            worker.kill()
