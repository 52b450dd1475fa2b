"""All the GPUs get their kernels in one order, whichever threads launch them. With one work queue, they must."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import topocomm
from tests.support.cases import placed
from tests.support.gpus import ONE_QUEUE, to_gpus, to_host
from tests.support.ranks import alone, on_ranks, raised
from tests.support.values import assert_same_bits, whole_numbers
from topocomm.api.base import world_of

pytestmark = pytest.mark.usefixtures("one_engine")
TIMEOUT = 30


def round_a_ring():
    with topocomm.init(timeout=TIMEOUT) as comm:
        after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        # More than the scratch of a pair without peer access, so a send cannot end before its receive has started.
        inputs = whole_numbers(comm.size, 150_000)
        own, received = placed(comm, inputs[comm.rank]), placed(comm, np.zeros_like(inputs[0]))
        for _ in range(25):
            for work in [comm.send(own, after, async_op=True), comm.recv(received, before, async_op=True)]:
                work.wait()
            comm.synchronize()
        assert_same_bits(received.get(), inputs[before])
    return True


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.full)])
def test_asynchronous_sends_round_a_ring(ranks):
    assert on_ranks(round_a_ring, ranks, machine="pcie-no-p2p", **ONE_QUEUE) == [True] * ranks


COLLECTIVES_ON = {
    "the same communicator": lambda comm: comm,
    "a split": lambda comm: comm.split(0, key=-comm.rank),
}


def a_send_beside_collectives(where):
    with topocomm.init(timeout=TIMEOUT) as comm:
        other = COLLECTIVES_ON[where](comm)
        inputs = whole_numbers(2, 150_000)
        own, total = placed(comm, inputs[comm.rank]), placed(comm, inputs[comm.rank][:10])
        for _ in range(25):
            if comm.rank:
                comm.recv(own, 0)
            else:
                comm.send(own, 1, async_op=True)
            other.all_reduce(total, "max", async_op=True).wait()
            comm.synchronize()
        other.close()
        assert_same_bits(own.get(), inputs[0])
        assert_same_bits(total.get(), np.maximum(*inputs)[:10])
    return True


@pytest.mark.parametrize("where", COLLECTIVES_ON)
def test_an_asynchronous_send_beside_collectives(where):
    assert on_ranks(a_send_beside_collectives, 2, where, machine="pcie-no-p2p", **ONE_QUEUE) == [True] * 2


def behind_a_launch_that_never_ends():
    with topocomm.init(timeout=TIMEOUT) as comm:
        array, world = placed(comm, np.ones(10, np.float32)), world_of(comm)
        transfer = comm.recv if comm.rank else comm.send
        transfer(array, 1 - comm.rank)
        comm.synchronize()
        comm.barrier()
        if not comm.rank:
            # As if a thread of rank 1 had stopped in the middle of a launch.
            ctypes.c_uint64.from_address(world.state.native.launch_lock).value = 1 << 1
            world.set_timeout(0.3)
        return raised(transfer, array, 1 - comm.rank)


def test_the_wait_for_another_launch_has_a_deadline():
    for error in on_ranks(behind_a_launch_that_never_ends, 2, machine="dgx1-v100"):
        assert error.startswith("CollectiveTimeoutError")
        assert "rank 1 made this call, but did not go on with it within 0.3 s" in error


def two_threads():
    inputs = whole_numbers(2, 10)

    def repeat(comm, devices):
        arrays = to_gpus(inputs, devices)
        start.wait()
        for _ in range(25):
            comm.all_reduce(arrays, "max")
        comm.close()
        assert_same_bits(to_host(arrays), [np.maximum(*inputs)] * 2)

    start, orders = threading.Barrier(2, timeout=100), ([0, 1], [1, 0])
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(repeat, [topocomm.Communicator(each, timeout=TIMEOUT) for each in orders], orders))
    return True


def test_two_threads_with_a_communicator_each():
    assert alone(two_threads, machine="dgx1-v100", **ONE_QUEUE)
