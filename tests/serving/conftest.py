import os
from importlib.util import find_spec

import pytest

from refgraft.serving.launching import environment
from tests import tiny
from tests.serving.running import SHAPE


def pytest_itemcollected(item):
    if "vllm" in item.fixturenames:
        item.add_marker("vllm")


@pytest.fixture
def vllm(tmp_path_factory):
    """The test needs vLLM. Whatever that sets in the environment is undone afterwards."""
    if find_spec("vllm") is None:
        pytest.skip("needs vLLM, which `make test-vllm` installs")
    before = dict(os.environ)
    cache = str(tmp_path_factory.getbasetemp() / "vllm")
    os.environ |= environment() | {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_CACHE_ROOT": cache}
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), tiny.module(**SHAPE))
