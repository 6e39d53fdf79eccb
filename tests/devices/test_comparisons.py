"""Every rival and acquisition, on pretend devices."""

import pytest

from tests.devices.cases import check_against_the_cpu, named
from tests.devices.machines import PRETEND


@pytest.mark.parametrize(
    "machine",
    ["two GPUs", *(pytest.param(name, marks=pytest.mark.slow) for name in ("offloaded", "MPS"))],
)
@pytest.mark.parametrize("case", named("compare"))
def test_it_gives_the_cpus_results(case, machine, files):
    check_against_the_cpu(case, PRETEND[machine], files)
