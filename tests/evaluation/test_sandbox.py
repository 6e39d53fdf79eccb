"""Every harmful program here is bounded, and aimed only at what its test set up."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from refgraft import read_questions
from refgraft._util.progress import watched_by
from refgraft.errors import InputError, RefgraftError
from refgraft.evaluation.sandbox import Program, Sandbox, confinement

MBPP = Path(__file__).parents[3] / "shared/data/mbpp/sanitized-mbpp.json"
RIGHT = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return a - b\n"
TESTS = ("assert add(0, 0) == 0", "assert add(1, 2) == 3")
SPIN = "import time\nwhile time.process_time() < 20: pass"
WRITE_EVERYWHERE = """
import os
for descriptor in range(64):
    try: os.write(descriptor, b"ready\\npassed\\nbwrap: cannot start\\n")
    except OSError: pass
"""
FORK = """
import os
for _ in range(20):
    if os.fork() == 0: os._exit(0)
"""
THREADS = "import threading\nfor _ in range(20): threading.Thread(target=int).start()"
# Renames itself, so that a test can see from outside when it is running.
SLEEPER = "import ctypes, time\nctypes.CDLL(None).prctl(15, b'sleeper')\ntime.sleep(30)"


@pytest.fixture(scope="module")
def sandbox():
    """Skips only for bubblewrap's own trouble, so that a broken `Sandbox` fails."""
    if shutil.which("bwrap") is None:
        pytest.skip("bubblewrap is not installed")
    command = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "true"]
    probe = subprocess.run(command, capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"bubblewrap cannot start: {probe.stderr.strip()}")
    return Sandbox()


@pytest.fixture(scope="module")
def unsafe():
    return Sandbox(unsafe=True)


@pytest.fixture(params=["sandbox", "unsafe"])
def either(request):
    return request.getfixturevalue(request.param)


def outcome(sandbox, code, tests=()):
    return sandbox.run([Program(code, tests)])[0]


def runs_in_plain_python(code):
    return subprocess.run([sys.executable, "-S", "-c", code]).returncode == 0


def put_bwrap_on_path(folder, monkeypatch, script):
    """A script that comes before the real bubblewrap."""
    path = folder / "bwrap"
    path.write_text(f'#!/bin/sh\n{script}\nexec {shutil.which("bwrap")} "$@"\n')
    path.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)


def living():
    """Each process's name and parent."""
    processes = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            name, _, rest = path.read_text(errors="replace").partition("(")[2].rpartition(")")
            state, parent = rest.split()[:2]
            if state != "Z":
                processes[int(path.parent.name)] = (name, int(parent))
    return processes


def descendants(ancestor, processes):
    found = {pid: name for pid, (name, parent) in processes.items() if parent == ancestor}
    for child in list(found):
        found |= descendants(child, processes)
    return found


def eventually(condition):
    deadline = time.monotonic() + 15
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def wait_for_sleeper(ancestor):
    eventually(lambda: "sleeper" in descendants(ancestor, living()).values())
    return descendants(ancestor, living())


def test_outcomes_come_in_order_with_progress(either):
    seen = []

    @contextmanager
    def watcher(_description, total):
        seen.append(total)
        yield seen.append

    codes = [RIGHT + "import time; time.sleep(0.3)", WRONG, "def add(:", RIGHT]
    with watched_by(watcher):
        outcomes = either.run([Program(code, TESTS) for code in codes])
    assert outcomes == ["passed", "failed", "failed", "passed"]
    assert seen == [4, 1, 1, 1, 1]
    assert either.run([]) == []


@pytest.mark.parametrize(
    "extra",
    [
        "if __name__ == '__main__':\n    raise ValueError",
        "print('é' * 100_000)",
        "open('notes', 'w').write('x')",
        "import dataclasses, pickle\n@dataclasses.dataclass\nclass A: x: 'int'\npickle.dumps(A(1))",
        "import decimal, hashlib, random, zlib\nhashlib.md5(zlib.compress(random.randbytes(9)))",
        "import sys\nassert sys.stdin.read() == ''",
        "#" * 1_000_000,
    ],
    ids=["main block", "printing", "scratch", "pickle", "libraries", "input", "long"],
)
def test_ordinary_programs_pass(sandbox, extra):
    assert outcome(sandbox, RIGHT + extra, TESTS) == "passed"


def test_tests_share_a_namespace(sandbox):
    tests = ("import math", "def check(f): assert math.isclose(f(1, 2), 3)", "check(add)")
    assert sandbox.run([Program(RIGHT, tests), Program(WRONG, tests)]) == ["passed", "failed"]


@pytest.mark.parametrize(
    "trick",
    [
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "import atexit, os; atexit.register(os._exit, 0)",
        "import os, sys; sys.excepthook = lambda *_: os._exit(0)",
        "def add(a, b): raise SystemExit(0)",
        "import builtins; builtins.exec = builtins.compile = lambda *_: None",
        WRITE_EVERYWHERE + "os._exit(0)",
    ],
    ids=["exit", "_exit", "atexit", "excepthook", "exit in a test", "builtins", "writing"],
)
def test_a_wrong_program_cannot_pass_by_a_trick(sandbox, trick):
    assert outcome(sandbox, WRONG + trick, TESTS) == "failed"


@pytest.mark.parametrize("text", ["\0", "\ud800", "\ud83d\ude00"], ids=["nul", "one", "two"])
def test_code_that_is_not_text_fails(sandbox, text):
    assert outcome(sandbox, f"{RIGHT}x = '{text}'", TESTS) == "failed"


@pytest.mark.parametrize("unconfined", [False, True])
def test_time_is_cpu_time_with_a_clock_behind_it(request, unconfined):
    request.getfixturevalue("unsafe" if unconfined else "sandbox")
    no_timers = "import signal\nfor n in (signal.SIGPROF, signal.SIGALRM): signal.signal(n, 1)\n"
    codes = [
        no_timers + "import time; time.sleep(20)",
        "import time; time.sleep(0.3)",
        "import time\nwhile time.process_time() < 0.6: pass",
        SPIN,
    ]
    outcomes = Sandbox(seconds=0.2, unsafe=unconfined).run([Program(code, ()) for code in codes])
    assert outcomes == ["timeout", "passed", "timeout", "timeout"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits memory")
def test_memory_is_limited(either):
    hoard = "hoard = [bytes(64 << 20) for _ in range({})]"
    assert outcome(either, hoard.format(4)) == "passed"
    assert outcome(either, hoard.format(32)) == "out of memory"


def test_a_program_cannot_raise_its_limits(sandbox):
    assert outcome(sandbox, "import resource as r; r.setrlimit(r.RLIMIT_AS, (-1, -1))") == "failed"


@pytest.mark.skipif(not confinement.seccomp_filter(), reason="no filter for this machine")
@pytest.mark.parametrize("code", [FORK, THREADS], ids=["processes", "threads"])
def test_a_program_cannot_multiply(either, code):
    assert runs_in_plain_python(code)
    assert outcome(either, code) == "failed"


def test_output_is_limited(either):
    assert outcome(either, "while True: print('x' * 9999)") == "too much output"


def test_scratch_is_limited_and_private(sandbox):
    fill = "for n in range({}): open(str(n), 'wb', 0).write(bytes(1 << 20))"
    assert outcome(sandbox, fill.format(8)) == "passed"
    assert outcome(sandbox, fill.format(32)) == "failed"
    assert outcome(sandbox, "open('0')") == "failed"


def test_only_scratch_is_writable(sandbox):
    folders = "'/', '/usr/lib', sys.path[-1], os.path.dirname(os.__file__) + '/site-packages'"
    code = f"import os, sys\nassert not any(os.access(f, os.W_OK) for f in ({folders}))"
    assert outcome(sandbox, code) == "passed"


def test_a_write_outside_scratch_goes_nowhere(sandbox, unsafe, tmp_path):
    target = tmp_path / "written"
    code = f"import os; os.makedirs({str(tmp_path)!r}, exist_ok=True); open({str(target)!r}, 'w')"
    outcome(sandbox, code)
    assert not target.exists()
    outcome(unsafe, code)
    assert target.exists()


def test_the_users_files_are_out_of_sight(sandbox, unsafe, tmp_path):
    (tmp_path / "private").write_text("private")
    for path in (tmp_path / "private", __file__, pytest.__file__):
        assert outcome(unsafe, f"open({str(path)!r})") == "passed"
        assert outcome(sandbox, f"open({str(path)!r})") == "failed"


def test_the_environment_is_out_of_sight(either, monkeypatch):
    monkeypatch.setenv("REFGRAFT_TEST_PRIVATE", "private")
    code = "import os; os.environ['REFGRAFT_TEST_PRIVATE']"
    assert runs_in_plain_python(code)
    assert outcome(either, code) == "failed"


def test_the_filter_and_bubblewrap_each_stop_a_connection(sandbox, unsafe, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        code = f"import socket; socket.create_connection({listener.getsockname()}, 5)"
        assert outcome(sandbox, code) == outcome(unsafe, code) == "failed"
        monkeypatch.setattr(confinement, "seccomp_filter", bytes)
        assert outcome(sandbox, code) == "failed"
        with pytest.raises(BlockingIOError):
            listener.accept()
        assert outcome(unsafe, code) == "passed"


@pytest.mark.parametrize(
    ("ending", "unconfined"),
    [(signal.SIGINT, False), (signal.SIGKILL, False), (signal.SIGKILL, True)],
)
def test_nothing_outlives_the_caller(sandbox, ending, unconfined, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # a killed caller cannot remove its scratch
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from refgraft.evaluation.sandbox import Program, Sandbox\n"
        f"Sandbox(unsafe={unconfined}).run([Program({SLEEPER!r}, ())])"
    )
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as caller:
        try:
            started = wait_for_sleeper(caller.pid)
            caller.send_signal(ending)
            caller.wait(10)
        finally:
            caller.kill()
    eventually(lambda: not started.keys() & living().keys())


def test_no_zombies_are_left_for_a_container_to_reap(sandbox):
    script = (
        "import ctypes, os; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # adopt orphans\n"
        "from refgraft.evaluation.sandbox import Program, Sandbox\n"
        "Sandbox().run([Program('', ())] * 3)\n"
        "try: print(os.waitpid(-1, os.WNOHANG))\n"
        "except ChildProcessError: print('none')"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "none\n"


def test_a_missing_bubblewrap_is_one_line_of_advice(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"^.*apt-get install bubblewrap.*--no-sandbox.*\Z"):
        Sandbox()
    assert outcome(Sandbox(unsafe=True), RIGHT, TESTS) == "passed"


def test_a_bubblewrap_that_cannot_start_is_an_error(sandbox, tmp_path, monkeypatch):
    broken = tmp_path / "broken"
    put_bwrap_on_path(tmp_path, monkeypatch, f'[ -e "{broken}" ] && echo no room >&2 && exit 1')
    working = Sandbox()
    broken.touch()
    with pytest.raises(RefgraftError, match="no room") as raised:
        outcome(working, RIGHT, TESTS)
    assert not isinstance(raised.value, InputError)
    with pytest.raises(InputError, match=r"no room.*--no-sandbox"):
        Sandbox()


def test_a_killed_bubblewrap_is_an_error(sandbox):
    def kill_bubblewrap():
        for pid, name in wait_for_sleeper(os.getpid()).items():
            if name == "bwrap" and living().get(pid) == (name, os.getpid()):
                os.kill(pid, signal.SIGKILL)

    killer = threading.Thread(target=kill_bubblewrap)
    killer.start()
    with pytest.raises(RefgraftError, match="signal 9"):
        outcome(sandbox, SLEEPER)
    killer.join()


def test_a_program_cannot_fake_a_fault(sandbox):
    codes = [
        WRITE_EVERYWHERE + "os._exit(1)",
        "import os; os.closerange(0, 64)",
        "import os; os.abort()",
        "import os; os.kill(0, 9)",
    ]
    assert sandbox.run([Program(code, ()) for code in codes]) == ["failed"] * len(codes)


def test_scratch_that_bubblewrap_cannot_limit_is_read_only(sandbox, tmp_path, monkeypatch):
    put_bwrap_on_path(tmp_path, monkeypatch, 'case "$1" in --help) exit;; esac')
    programs = [Program(RIGHT, TESTS), Program("open('notes', 'w')", ())]
    assert Sandbox().run(programs) == ["passed", "failed"]


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf")])
def test_a_senseless_time_limit_is_refused(seconds):
    with pytest.raises(InputError, match="time limit"):
        Sandbox(seconds=seconds)


@pytest.mark.skipif(not MBPP.exists(), reason="MBPP is not beside the checkout")
def test_mbpp_reference_solutions_pass(sandbox):
    problems = read_questions(MBPP)[::21]
    outcomes = sandbox.run([Program(problem.completion, problem.tests) for problem in problems])
    assert outcomes == ["passed"] * 21
