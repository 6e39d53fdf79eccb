"""Run a harness's own code on regular expressions from a log, which may never finish."""

import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from refgraft.errors import InputError, first_line

MOST_SECONDS = 2.0
_SECONDS_FOR_EACH = 0.01


@contextmanager
def time_limit(replies: int = 1) -> Iterator[None]:
    """A limit on processor time. Only a Unix process's main thread can have one."""
    seconds = MOST_SECONDS + _SECONDS_FOR_EACH * (replies - 1)

    def give_up(*_: object) -> None:
        raise InputError(
            f"A pattern in the log took over {seconds:g} s; mark replies with "
            "--mark FILE.py:FUNCTION."
        )

    is_timed = (
        hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
    )
    if is_timed:
        usual = signal.signal(signal.SIGVTALRM, give_up)
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"A pattern in the log is not valid ({first_line(error)}).") from error
    finally:
        if is_timed:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, usual)
