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


CHAINS = {
    "plain trigger add, dependent wait add": 2,
    "plain trigger add, plain add": 2,
    "plain add, dependent add wait": "race",
    "plain add trigger, dependent add": "race",
    "plain add, record, dependent add": "race",
    "plain add, copy, dependent add": 2,
    "plain add, dependent wait trigger, dependent add": 2,
    "plain add, dependent trigger wait, dependent add": "race",
    "plain trigger add, dependent, plain add": 2,
    # The first kernel can end only if the second starts beside it.
    "plain trigger poll add, dependent post wait add": 2,
    "plain trigger poll, dependent wait post": "deadlock",
    "plain trigger poll, plain post": "deadlock",
    "plain skip trigger poll, dependent post": "deadlock",
}


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_dependent_kernel_starts_early_and_is_ordered_only_by_its_wait(launch, is_captured):
    chains = CHAINS if is_captured else CHAINS | {"plain, elsewhere add, dependent add": 2}
    found = launch("--machine one-h100 --patience 0.05", "launches.chains", list(chains), is_captured).result
    assert dict(zip(chains, found, strict=True)) == chains
