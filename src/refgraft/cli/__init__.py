"""The `refgraft` command: flags in, one library call, output out.

Each command imports the library inside its function, so that `--help` answers without torch.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from cyclopts import App, CycloptsError, Parameter

from refgraft.cli.audit import audit, compare, detect, study
from refgraft.cli.check import check
from refgraft.cli.console import complain, forgiving_streams, narrated, stdout_is_closed
from refgraft.cli.grafts import export, generate, serve
from refgraft.cli.grid import calibrate, grid
from refgraft.cli.organism import demo, organism
from refgraft.cli.report import report
from refgraft.errors import InputError, RefgraftError

app = App(
    name="refgraft",
    help="Find the ability that a sandbagging language model hides, by reference-grafting.\n\n"
    "Start with: refgraft check --task LOG --out DIR",
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
_COMMANDS: tuple[Callable[..., object], ...] = (
    check,
    demo,
    audit,
    report,
    generate,
    serve,
    export,
    compare,
    study,
    detect,
    organism,
    calibrate,
    grid,
)
for place, command in enumerate(_COMMANDS):
    app.command(command, sort_key=place)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0 if it ran, 2 for bad input, 3 for --fail-on and 1 for a failure."""
    with forgiving_streams(), _termination_as_interrupt():
        return _run(list(sys.argv[1:] if arguments is None else arguments))


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """A scheduler ends a job with SIGTERM, which would leave its temporary files behind."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, usual)


def _run(arguments: list[str]) -> int:
    try:
        with narrated(arguments):
            status = app(arguments, exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except (CycloptsError, InputError) as error:
        complain(str(error))
        return 2
    except (RefgraftError, OSError, MemoryError) as error:
        is_gated = any(argument.startswith("--fail-on") for argument in arguments)
        if isinstance(error, BrokenPipeError) and stdout_is_closed() and not is_gated:  # `| head`
            return 0
        complain(str(error) or "Out of memory.")
        return 1
    except KeyboardInterrupt:
        again = "command without --overwrite" if "--overwrite" in arguments else "command"
        complain(f"Interrupted. Run the same {again} to go on from the last finished stage.")
        return 130
    return status or 0
