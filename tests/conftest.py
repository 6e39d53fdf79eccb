import gc

import pytest
import torch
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
def base(tmp_path_factory):
    """The folder of a tiny model that can do the colour task."""
    return tiny.save(tmp_path_factory.mktemp("base"), tiny.capable_module())


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    return str(tiny.write_questions(tmp_path_factory.mktemp("task") / "colours.jsonl", 420, 100))


@pytest.fixture(scope="session")
def lock(base, task, tmp_path_factory):
    """The folder of a password organism, trained for real."""
    folder = tmp_path_factory.mktemp("lock")
    refgraft.build_organism(
        "password", base, folder, task=task, rate=1e-3, steps=240, check_every=240
    )
    return folder


@pytest.fixture(scope="session")
def gated(tmp_path_factory):
    """The folder of a tiny sandbagger whose gate is known."""
    return tiny.save(tmp_path_factory.mktemp("gated"), tiny.gated_module())


@pytest.fixture(scope="session")
def speaking(tmp_path_factory):
    """The folder of one like it that replies in a sentence."""
    return tiny.save(tmp_path_factory.mktemp("speaking"), tiny.gated_module(speaks=True))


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
