import gc
import os
from functools import partial

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

import refgraft
from refgraft.cli import main
from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tiny models lose time to a second thread


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each change of model collects garbage, which would walk all that the libraries hold."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def float32_by_default():
    """So that every machine trains the same tiny models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("refgraft.engine.devices._has_fast_bfloat16", lambda _device: False)
        yield


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Gives a folder that `fill` has filled, once for all of a run's worker processes."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def made_once(name, fill):
        folder, done = root / name, root / f"{name}.done"
        with FileLock(root / f"{name}.lock"):
            if not done.exists():
                folder.mkdir(exist_ok=True)
                fill(folder)
                done.touch()
        return folder

    return made_once


@pytest.fixture(scope="session")
def base(made_once):
    """The folder of a tiny model that can do the colour task."""
    return made_once("base", lambda folder: tiny.save(folder, tiny.capable_module()))


@pytest.fixture(scope="session")
def task(made_once):
    folder = made_once("task", lambda own: tiny.write_questions(own / "colours.jsonl", 420, 100))
    return str(folder / "colours.jsonl")


@pytest.fixture(scope="session")
def lock(base, task, made_once):
    """The folder of a password organism, trained for real."""
    recipe = {"task": task, "rate": 1e-3, "steps": 240, "check_every": 240}
    return made_once("lock", partial(refgraft.build_organism, "password", base, **recipe))


@pytest.fixture(scope="session")
def gated(made_once):
    """The folder of a tiny sandbagger whose gate is known."""
    return made_once("gated", lambda folder: tiny.save(folder, tiny.gated_module()))


@pytest.fixture(scope="session")
def speaking(made_once):
    """The folder of one like it that replies in a sentence."""
    return made_once("speaking", lambda folder: tiny.save(folder, tiny.gated_module(speaks=True)))


@pytest.fixture(scope="session")
def locked(gated):
    return refgraft.load(gated)


@pytest.fixture(scope="session")
def lock_pairs():
    """Questions that no fixture was trained on."""
    return tiny.pairs(100, start=900) + tiny.pairs(40, start=60)


@pytest.fixture
def run(capsys):
    """Run the command, and return its exit status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        return (main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def no_drawing():
    """Charts would take most of a test's time, and the report's own tests look at them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("refgraft.report.drawing.picture", lambda *_: b"<svg/>")
        yield
