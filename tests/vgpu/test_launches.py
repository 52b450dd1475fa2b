"""The attributes of a launch."""

import pytest

from tools import vgpu

from . import driver
from .support import new_stream, run, zeros


def test_launches_are_counted_with_their_attributes(cupy):
    word, stream = zeros(0, 1), new_stream()
    run("every_block_writes", stream, word)
    vgpu.reset_counters()
    run("every_block_writes", stream, word)
    for _ in range(2):
        driver.launch("every_block_writes", stream, word, is_remote=True)
    assert vgpu.launches() == {vgpu.Launch("every_block_writes"): 1, vgpu.Launch("every_block_writes", True): 2}


def test_a_dependent_launch_needs_hopper(cupy, launch):
    with pytest.raises(driver.DriverError):
        driver.launch("every_block_writes", new_stream(), zeros(0, 1), is_dependent=True)
    assert vgpu.take_problems() == ["cuLaunchKernelEx: a dependent launch needs compute capability 9.0"]
    assert launch("--machine one-h100", "launches.counted").result == [[["every_block_writes", True, True], 2]]
