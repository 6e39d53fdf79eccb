"""What a program may use and see: its limits, a bare Python in bubblewrap, a seccomp filter."""

import errno
import json
import os
import platform
import struct
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# What one program may use. The manual lists the same figures.
MEMORY_BYTES = 1 << 30
SCRATCH_BYTES = 16 << 20
OUTPUT_BYTES = 16 << 20
OPEN_FILES = 64
# The clock only ends programs that wait, so it leaves room for a busy machine.
WALL_PER_CPU_SECOND = 10
STARTUP_SECONDS = 120

# A fixed order of sets makes outcomes repeatable.
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}

# Loads every compiled module of the standard library, to see what the loader maps for them.
_SURVEY = """
import contextlib, ctypes, json, pathlib, sys
for folder in sys.path:
    for extension in pathlib.Path(folder).glob("*.so"):
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(extension))
with open("/proc/self/maps") as maps:
    mapped = {line.rstrip("\\n").split(maxsplit=5)[-1] for line in maps}
print(json.dumps([sys.path, sorted(path for path in mapped if path.startswith("/"))]))
"""

_SYSTEM_LIBRARIES = [Path(name) for name in ("/usr/lib", "/usr/lib64", "/lib", "/lib64")]
_SCRATCH = "/tmp"

# The seccomp filter.
_AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# Numbers on each of those, in that order.
_REFUSED = {
    # More processes, threads and namespaces.
    "clone": (56, 220),
    "fork": (57, None),
    "vfork": (58, None),
    "execve": (59, 221),
    "execveat": (322, 281),
    "unshare": (272, 97),
    # Other processes, such as the sandbox's init, which has no filter.
    "kill": (62, 129),
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    # Memory that RLIMIT_AS does not count.
    "memfd_create": (319, 279),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    # What namespaces do not cover: some socket families, the user's keyring, the kernel itself.
    "socket": (41, 198),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "syslog": (103, 116),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
}
# Refused from here up: clone3, io_uring, pidfds, x32 and whatever Linux adds next. The C library
# does without them when told that they do not exist.
_FIRST_RECENT = 424

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER_OFFSET, _ARCH_OFFSET = 0, 4
_ALLOW, _NO_SUCH_CALL = 0x7FFF0000, 0x00050000 | errno.ENOSYS


class _PythonFiles(NamedTuple):
    standard_library: list[Path]
    binaries: list[Path]  # the interpreter and its shared libraries


def _executable() -> Path:
    """The interpreter behind any virtual environment, which may lie in the user's project."""
    return Path(getattr(sys, "_base_executable", None) or sys.executable).resolve()


def python_command(script: str) -> list[str]:
    """With no installed packages and no working folder on its path."""
    return [str(_executable()), "-S", "-P", "-B", "-c", script]


def unconfined_environment() -> dict[str, str]:
    loader = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
    return _ENVIRONMENT | {name: os.environ[name] for name in loader if name in os.environ}


def _python_files() -> _PythonFiles:
    """Asks the interpreter, because its prefix may be the home folder or hold other projects."""
    printed = subprocess.run(
        python_command(_SURVEY),
        env=unconfined_environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=True,
        timeout=STARTUP_SECONDS,
    ).stdout
    folders, binaries = json.loads(printed)
    return _PythonFiles(_existing(folders), _existing(binaries))


def _existing(names: list[str]) -> list[Path]:
    return [path for path in map(Path, names) if path.exists()]


def bubblewrap_command(bwrap: str) -> list[str]:
    """What goes before the interpreter's command: an empty machine with a Python in it.

    There is no /proc or /dev: root owns files in both, and needs no capability to change them.
    """
    arguments = [bwrap, "--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--new-session"]
    arguments += ["--as-pid-1", "--hostname", "sandbox"]
    arguments += [*_scratch(bwrap), *_python(_python_files())]
    arguments += _environment(_ENVIRONMENT | {"HOME": _SCRATCH})
    return [*arguments, "--remount-ro", "/", "--chdir", _SCRATCH, "--"]


def _scratch(bwrap: str) -> list[str]:
    usage = subprocess.run([bwrap, "--help"], capture_output=True, timeout=STARTUP_SECONDS).stdout
    if b"--size" in usage:
        return ["--size", str(SCRATCH_BYTES), "--tmpfs", _SCRATCH]
    return ["--dir", _SCRATCH]  # an older bubblewrap cannot limit it, so it stays read-only


def _python(files: _PythonFiles) -> list[str]:
    folders: list[Path] = []
    for folder in [*_SYSTEM_LIBRARIES, *files.standard_library]:
        if not _within(folder, folders):
            folders.append(folder)
    binaries = [path for path in files.binaries if not _within(path, folders)]
    arguments = []
    for path in [*folders, *_with_links(binaries), Path("/etc/ld.so.cache")]:
        arguments += ["--ro-bind-try", str(path), str(path)]
    for folder in files.standard_library:
        if (packages := folder / "site-packages").is_dir() and not packages.is_symlink():
            arguments += ["--tmpfs", str(packages), "--remount-ro", str(packages)]
    # Without /proc the loader cannot find libraries relative to the executable.
    loader = {
        "LD_LIBRARY_PATH": ":".join(dict.fromkeys(str(path.parent) for path in binaries)),
        "LD_ORIGIN_PATH": str(_executable().parent),
    }
    return arguments + _environment(loader)


def _with_links(binaries: list[Path]) -> list[Path]:
    """The loader asks for a library by the name of a link beside it."""
    links = [
        link
        for folder in {path.parent for path in binaries}
        for link in folder.glob("*.so*")
        if link.is_symlink() and link.resolve() in binaries
    ]
    return binaries + sorted(links)


def _within(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _environment(variables: dict[str, str]) -> list[str]:
    return [word for name, value in variables.items() for word in ("--setenv", name, value)]


def seccomp_filter() -> bytes:
    """Classic BPF that keeps a program to one thread of one process. Empty on unknown machines.

    RLIMIT_NPROC does not bind root, and limits on memory and CPU time are per process. With no
    second process they are totals, for every user.
    """
    machine = platform.machine()
    if platform.system() != "Linux" or machine not in _AUDIT_ARCH or sys.maxsize < 2**32:
        return b""
    column = list(_AUDIT_ARCH).index(machine)
    refuse = _instruction(_RETURN, _NO_SUCH_CALL)
    program = [
        _instruction(_LOAD, _ARCH_OFFSET),
        _instruction(_IF_EQUAL, _AUDIT_ARCH[machine], skip_if_true=1) + refuse,
        _instruction(_LOAD, _NUMBER_OFFSET),
        _instruction(_IF_AT_LEAST, _FIRST_RECENT, skip_if_false=1) + refuse,
    ]
    for numbers in _REFUSED.values():
        if (number := numbers[column]) is not None:
            program.append(_instruction(_IF_EQUAL, number, skip_if_false=1) + refuse)
    return b"".join([*program, _instruction(_RETURN, _ALLOW)])


def _instruction(code: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, operand)
