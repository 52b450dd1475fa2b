"""The low-latency kernel that is compiled for one short program."""

import numpy as np
import pytest

import topocomm
from tests.support.gpus import to_gpus, to_host
from tests.support.values import BFLOAT16, assert_results, assert_same_bits, call_of, noise, oracle

pytestmark = pytest.mark.usefixtures("one_engine")


def collectives_launched(virtual):
    return {each.kernel: count for each, count in virtual.launches().items() if each.kernel.startswith("run")}


@pytest.mark.parametrize("schedules", [12, pytest.param(1000, marks=pytest.mark.full)])
def test_symmetric_collectives_take_it_and_keep_their_bits_under_random_schedules(virtual, monkeypatch, schedules):
    monkeypatch.setenv("TOPOCOMM_PROTOCOL", "low-latency")
    gpus, pending = [0, 1, 2, 3], []
    cases = [
        ("all_reduce", 256),
        ("all_reduce", 40_960),
        ("all_gather", 2048),
        ("reduce_scatter", 8192),
        ("all_to_all", 4096),
    ]
    with topocomm.Communicator(gpus, algorithm="direct", deterministic=True) as comm:
        virtual.reset_counters()
        for seed in range(schedules):
            virtual.reseed(seed)
            collective, count = cases[seed % len(cases)]
            inputs = noise(4, count + 128 * (seed % 7), seed=seed)
            pending.append(
                (getattr(comm, collective)(to_gpus(inputs, gpus), **call_of(collective)), oracle(collective, inputs))
            )
            # Reading a result would keep the calls apart.
            while seed % 4 == 3 and pending:
                assert_results(*pending.pop())
    assert collectives_launched(virtual) == {"run_short": 4 * schedules}


def test_a_rank_with_an_unaligned_array_takes_the_table_beside_the_others(virtual):
    inputs = noise(2, 257)
    with topocomm.Communicator([0, 1]) as comm:
        aligned, unaligned = to_gpus(inputs, [0, 1])
        virtual.reset_counters()
        results = comm.all_reduce([aligned[:-1], unaligned[1:]])
    assert_same_bits(to_host(results), [inputs[0][:-1] + inputs[1][1:]] * 2)
    assert collectives_launched(virtual) == {"run_short": 1, "run_low_latency": 1}


def test_bfloat16_is_rounded_as_on_the_host(cupy, monkeypatch):
    """Every value is added to another, which gives ties, subnormals, infinities and NaN."""
    monkeypatch.setenv("TOPOCOMM_PROTOCOL", "low-latency")
    every = np.arange(1 << 16, dtype=np.uint16)
    inputs = [
        each.view(BFLOAT16) for each in (every, every + np.random.default_rng(0).integers(0, 1200, 1 << 16, np.uint16))
    ]
    with topocomm.Communicator([0, 0], algorithm="direct") as comm:
        assert_results(comm.all_reduce(to_gpus(inputs, [0, 0])), oracle("all_reduce", inputs))
