"""What a call asks of CUDA, and sends over each link, counted on virtual GPUs."""

from collections import Counter

import pytest

import topocomm
from tests.support import assert_same_bits, run, succeeded, to_gpus, to_host, whole_numbers

ORDERING = {"cudaEventRecord", "cudaStreamWaitEvent", "cudaEventQuery", "cudaSetDevice", "cudaGetDevice"}


def work_calls(virtual):
    return {name: count for name, count in virtual.calls().items() if name not in ORDERING}


@pytest.mark.parametrize("gpus", [list(range(8)), [0, 1, 2, 4]], ids=str)
@pytest.mark.parametrize("nbytes", [4096, 4 << 20])
def test_each_link_carries_what_the_plan_says(virtual, gpus, nbytes):
    arrays = to_gpus(whole_numbers(len(gpus), nbytes // 4), gpus)
    with topocomm.Communicator(gpus, algorithm="kl") as communicator:
        planned = Counter()
        for tree in topocomm.plan(communicator.topology, "kl", nbytes=nbytes).to_dict()["trees"]:
            for source, target in tree["reduce"] + tree["broadcast"]:
                planned[f"gpu{source}", f"gpu{target}"] += tree["share"] * nbytes
        virtual.reset_counters()
        communicator.all_reduce(arrays)
        communicator.synchronize()
        assert virtual.link_bytes() == pytest.approx(dict(planned), rel=0.005)


def test_a_repeated_call_is_one_graph_launch(virtual, gpus):
    arrays = to_gpus(whole_numbers(4, 1000), gpus)
    with topocomm.Communicator(gpus) as communicator:
        communicator.all_reduce(arrays)
        virtual.reset_counters()
        for _ in range(50):
            communicator.all_reduce(arrays)
        assert work_calls(virtual) == {"cudaGraphLaunch": 50}


def test_fresh_arrays_cause_no_capture_and_no_issuing_of_steps(virtual, gpus):
    values = whole_numbers(4, (1001, 64))
    matrices = to_gpus(values, gpus)
    with topocomm.Communicator(gpus) as communicator:
        communicator.all_reduce([matrix[1000] for matrix in matrices])
        virtual.reset_counters()
        for row in range(1000):
            communicator.all_reduce([matrix[row] for matrix in matrices])
        # One small kernel on each GPU points the graph at the new array.
        assert work_calls(virtual) == {"cudaGraphLaunch": 1000, "cuLaunchKernel": 4000}
        assert_same_bits(to_host(matrices), [sum(values)] * 4)


def test_closing_frees_the_scratch(virtual, gpus):
    before = [virtual.allocated_bytes(device) for device in gpus]
    with topocomm.Communicator(gpus):
        assert virtual.allocated_bytes(gpus[0]) > before[0]
    assert [virtual.allocated_bytes(device) for device in gpus] == before


def test_a_hung_link_ends_in_an_error_and_the_communicator_stays_failed():
    script = """
import os, topocomm
from tests.support import *
communicator = topocomm.Communicator([0, 1], algorithm="kl", timeout=0.5)
arrays = to_gpus(whole_numbers(2, 100), [0, 1])
communicator.all_reduce(arrays)
for call in (communicator.synchronize, lambda: communicator.all_reduce(arrays)):
    try:
        call()
    except topocomm.CollectiveTimeoutError as error:
        print(error, flush=True)
os._exit(0)
"""
    first, second = succeeded(run("-c", script, machine="dgx1-v100", flags=["--fault", "hang:0-1"])).splitlines()
    assert "after 0.5 s" in first
    assert "stays failed" in second
