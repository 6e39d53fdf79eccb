"""The script inside the sandbox. It can import only the standard library.

Its standard input is a socket, which brings the job and carries two answers back. READY goes out
before the program is touched, so the program cannot pose as a sandbox that did not start. The
job's random token goes out after the last test, so no way of stopping early looks like a pass.
"""

import ctypes
import marshal
import os
import resource
import signal
import struct
import sys
from types import ModuleType

READY = b"ready\n"
OUT_OF_MEMORY_STATUS = 12

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 4, 22, 38
_SECCOMP_MODE_FILTER = 2


def main() -> None:
    if os.getpid() == 1:
        _leave_an_init_behind()
    channel = os.dup(0)
    with os.fdopen(channel, "rb", closefd=False) as stream:
        job = marshal.load(stream)
    _empty_standard_input()
    for name, amount in job["rlimits"].items():
        _lower_limit(name, amount, required=job["confined"])
    if job["filter"]:
        _restrict_on_linux(job["filter"], required=job["confined"])
    # Held here, because the program can rebind what is in `os` and `builtins`.
    write, leave, execute, no_memory = os.write, os._exit, exec, MemoryError
    # Not `__main__`, so that a main block does not run. Dataclasses and pickle look the name up.
    module = sys.modules["solution"] = ModuleType("solution")
    namespace = vars(module)

    write(channel, READY)
    signal.setitimer(signal.ITIMER_PROF, job["cpu_seconds"])
    signal.setitimer(signal.ITIMER_REAL, job["wall_seconds"])  # ends an orphan on macOS too
    try:
        for step in [compile(source, "<program>", "exec") for source in job["sources"]]:
            execute(step, namespace)
        write(channel, job["token"])
    except no_memory:
        leave(OUT_OF_MEMORY_STATUS)
    finally:
        leave(0)  # with no exit handlers or finalisers


def _leave_an_init_behind() -> None:
    """Process 1 ignores the timers' signals, so its child carries on.

    Bubblewrap has an init of its own but never reaps it, and in a container the zombies pile up.
    """
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(status if status >= 0 else 128 - status)


def _empty_standard_input() -> None:
    read_end, write_end = os.pipe()
    os.dup2(read_end, 0)
    os.close(read_end)
    os.close(write_end)


def _lower_limit(name: str, amount: int, *, required: bool) -> None:
    kind = getattr(resource, name)
    _, ceiling = resource.getrlimit(kind)
    if ceiling != resource.RLIM_INFINITY:
        amount = min(amount, ceiling)
    try:
        resource.setrlimit(kind, (amount, amount))
    except (OSError, ValueError):  # macOS refuses a limit on memory
        if required:
            raise


def _restrict_on_linux(instructions: bytes, *, required: bool) -> None:
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    body = ctypes.create_string_buffer(instructions)
    header = ctypes.create_string_buffer(
        struct.pack("HP", len(instructions) // 8, ctypes.addressof(body))
    )
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)  # where bubblewrap is not there to do it
    prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # RLIMIT_CORE does not stop a dump to a crash reporter
    prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(header), 0, 0) and required:
        raise OSError(f"seccomp: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    main()
