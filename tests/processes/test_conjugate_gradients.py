import sys

import pytest

from tests.support.commands import run, succeeded


@pytest.mark.parametrize(("machine", "size"), [(None, 20), pytest.param("bridged-pairs", 7, marks=pytest.mark.full)])
def test_the_example_agrees_with_a_serial_solution(machine, size):
    launch, flags = (sys.executable, "-m", "topocomm", "launch", "-n", "3", "--"), [] if machine else ["--cpu"]
    process = run("examples/conjugate_gradients.py", "--size", size, *flags, prefix=launch, machine=machine)
    assert "on 3 ranks" in succeeded(process)
    assert float(process.stdout.split()[-1]) < 1e-8
