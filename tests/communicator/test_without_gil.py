"""Calls finish, and deadlines pass, while the user's thread holds the GIL, as it does in many extensions."""

import ctypes
import re
import time

import numpy as np
import pytest

import topocomm
from tests.support.cases import placed
from tests.support.commands import ANY
from tests.support.gpus import hold_stream, to_gpus, to_host
from tests.support.ranks import alone, die, on_ranks, raised
from tests.support.values import assert_same_bits, whole_numbers


def sleep_with_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def synchronize_with_the_gil():
    with open("/proc/self/maps") as maps:
        runtime = next(line.split()[-1] for line in maps if "libcudart" in line)
    assert ctypes.PyDLL(runtime).cudaDeviceSynchronize() == 0


def reduced_on_the_cpu():
    import cupy

    inputs = whole_numbers(4, 4096)
    with topocomm.Communicator([0] * 4, topology="pcie-no-p2p", algorithm="ps", timeout=20) as comm:
        arrays = comm.all_reduce(to_gpus(inputs, [0] * 4))
        comm.synchronize()
        with cupy.cuda.Device(0):
            flag = hold_stream()
            comm.all_reduce(arrays)
            flag[0] = 1
            synchronize_with_the_gil()
        assert_same_bits(to_host(arrays), [4 * sum(inputs)] * 4)
    return True


@pytest.mark.any_gpu
def test_reducing_on_the_cpu_for_gpus():
    assert alone(reduced_on_the_cpu, machine=ANY)


def late_peer_of_an_asynchronous_call():
    with topocomm.init("cpu") as comm:
        inputs = whole_numbers(2, 300_000)
        array = inputs[comm.rank].copy()
        comm.barrier()
        if comm.rank:
            time.sleep(0.2)
            comm.all_reduce(array, async_op=True).wait()
        else:
            comm.all_reduce(array, async_op=True)
            sleep_with_the_gil(2)
        finished = time.monotonic()
        comm.synchronize()
        assert_same_bits(array, sum(inputs))
    return finished


def test_an_asynchronous_host_call():
    gil_released, peer_finished = on_ranks(late_peer_of_an_asynchronous_call, 2)
    assert peer_finished < gil_released


def peer_dies(algorithm):
    import cupy

    with topocomm.init(algorithm=algorithm, timeout=60) as comm, cupy.cuda.Device(comm.rank):
        array = comm.all_reduce(placed(comm, np.ones(5000, np.float32)))
        comm.synchronize()
        _flag = hold_stream() if comm.rank else None
        comm.all_reduce(array)
        if comm.rank:
            time.sleep(0.3)
            die()
        synchronize_with_the_gil()
        return raised(comm.synchronize)


@pytest.mark.parametrize("algorithm", ["packing", "nccl"])
def test_noticing_a_dead_rank(algorithm):
    error, _ = on_ranks(peer_dies, 2, algorithm, machine="dgx1-v100")
    assert re.match("PeerLostError: .*rank 1 ended", error)


def nccl_hangs():
    import cupy

    with topocomm.Communicator([0, 1], algorithm="nccl", timeout=3) as comm:
        comm.all_reduce(to_gpus(whole_numbers(2, 100), [0, 1]))
        with cupy.cuda.Device(1):
            synchronize_with_the_gil()
        return raised(comm.synchronize)


@pytest.mark.full
def test_the_deadline_of_an_nccl_call():
    error = alone(nccl_hangs, machine="dgx1-v100", flags=["--fault", "hang:0-1"], env={"TOPOCOMM_PROBE": "0"})
    assert error.startswith("CollectiveTimeoutError")
