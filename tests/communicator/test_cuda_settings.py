"""Ways in which CUDA differs from one machine or job to the next."""

import os
import time

import numpy as np
import pytest

import topocomm
from tests.support.cases import every_collective, placed
from tests.support.gpus import streams_on, to_gpus, to_host
from tests.support.ranks import alone, on_ranks, raised
from tests.support.values import assert_same_bits, whole_numbers
from tools import vgpu
from topocomm.api.base import world_of


def test_a_new_stream_with_an_old_handle_waits_for_the_call_before(virtual, cupy, one_engine):
    inputs = [whole_numbers(2, 256, seed=seed) for seed in range(3)]
    warm, first, second = (to_gpus(each, [0, 1]) for each in inputs)
    with topocomm.Communicator([0, 1]) as comm:
        comm.all_reduce(warm)
        to_host(warm + first + second)
        streams = streams_on([0, 1])
        streams[0].launch_host_func(lambda _: time.sleep(0.3), None)
        comm.all_reduce(first, stream=streams)
        handle, streams[0] = streams[0].ptr, None
        streams[0] = cupy.cuda.Stream(non_blocking=True)
        assert streams[0].ptr == handle
        comm.all_reduce(second, stream=streams)
    assert_same_bits(to_host(first + second), [sum(inputs[1])] * 2 + [sum(inputs[2])] * 2)


def without_ipc():
    with topocomm.init("cuda", timeout=100) as comm:
        vgpu.reset_counters()
        for rows in (3, 40_000):
            every_collective(comm, rows)
        shared = comm.empty(40_000)
        shared.set(np.full(40_000, comm.rank + 1, np.float32))
        assert (comm.all_reduce(shared).get() == 3).all()
        sent = placed(comm, np.full(10, comm.rank, np.float32))
        assert (comm.sendrecv(sent, 1 - comm.rank, sent, 1 - comm.rank).get() == 1 - comm.rank).all()
        return "the link" if vgpu.link_bytes().get(("gpu0", "gpu1")) else "host memory"


@pytest.mark.full
def test_without_ipc_processes_work_through_host_memory():
    settings = {"flags": ["--fault", "no-ipc"], "env": {"TOPOCOMM_ENGINE": "fused"}}
    assert on_ranks(without_ipc, 2, machine="dgx1-v100", **settings) == ["host memory"] * 2


BLOCKING = {"machine": "dgx1-v100", "env": {"CUDA_LAUNCH_BLOCKING": "1"}}


def one_process_with_blocking_launches():
    with topocomm.Communicator([0, 0], timeout=100) as comm:
        assert_same_bits(to_host(comm.all_reduce(to_gpus(inputs := whole_numbers(2, 10), [0, 0]))), [sum(inputs)] * 2)
    return raised(topocomm.Communicator, [0, 1], timeout=1)


def test_blocking_launches_are_refused_by_name_where_they_would_hang(one_engine):
    assert alone(one_process_with_blocking_launches, **BLOCKING).startswith("DeviceError: With CUDA_LAUNCH_BLOCKING=1")


def processes_with_blocking_launches():
    for engine in ("fused", "copy"):
        with topocomm.init("cuda", engine=engine, timeout=100) as comm:
            every_collective(comm, 300)
            sent = placed(comm, np.full(600_000, comm.rank, np.float32))
            assert (comm.sendrecv(sent, 1 - comm.rank, sent, 1 - comm.rank).get() == 1 - comm.rank).all()
    return True


def test_blocking_launches_work_with_a_process_for_each_gpu(one_engine):
    assert on_ranks(processes_with_blocking_launches, 2, **BLOCKING) == [True] * 2


def engines_with_one_queue_on_one_rank():
    if os.environ["RANK"] == "1":
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    with topocomm.init("cuda") as comm:
        return world_of(comm).group.selector.paths.engines, "MAX_CONNECTIONS=1" in str(comm.explain(25 << 20))


def test_with_one_work_queue_auto_leaves_the_copy_engine_out():
    outcome = on_ranks(engines_with_one_queue_on_one_rank, 2, machine="pcie-no-p2p", env={"TOPOCOMM_PROBE": "0"})
    assert outcome == [[["fused"], True]] * 2


def launches_of_two_calls():
    with topocomm.Communicator([0, 1]) as comm:
        for count in (256, 400_000):
            comm.all_reduce(to_gpus(whole_numbers(2, count), [0, 1]))
        return sorted(each for each in vgpu.launches() if each.kernel.startswith("run"))


@pytest.mark.parametrize(("machine", "has_both"), [("hgx-h100", True), ("bridged-pairs", False)])
def test_from_hopper_on_collectives_take_the_remote_domain_and_dependent_launch(one_engine, machine, has_both):
    assert alone(launches_of_two_calls, machine=machine) == [
        [name, has_both, has_both] for name in ("run", "run_short")
    ]
