"""Calls that are launched before the other hosts have made them, as under PyTorch. All have one work queue."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

import topocomm
from tests.support.cases import placed
from tests.support.gpus import streams_on
from tests.support.ranks import on_ranks, raised
from tests.support.values import assert_same_bits, whole_numbers
from topocomm.api.process import init_with
from topocomm.config import Agreement, Config
from topocomm.polling import poll

ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "TOPOCOMM_PROBE": "0"}


@contextmanager
def deferring(algorithm="direct"):
    """Gives the communicator, and one on the hosts by which the ranks take turns."""
    import cupy

    chosen = replace(Config.read(algorithm=algorithm, timeout=100), agreement=Agreement.DEFERRED)
    with topocomm.init("cpu", timeout=100) as hosts, init_with(chosen, "cuda", None) as comm:
        cupy.cuda.Device(comm.ordinal).use()
        yield comm, hosts


def computing_beside_a_call_that_waits(algorithm):
    import cupy

    with deferring(algorithm) as (comm, hosts):
        kernel = cupy.RawKernel('extern "C" __global__ void compute() {}', "compute")
        kernel((1,), (1,), ())
        own, other = streams_on([comm.ordinal] * 2)
        for count in (256, 400_000):
            inputs = whole_numbers(2, count)
            comm.all_reduce(placed(comm, inputs[comm.rank]))
            array = placed(comm, inputs[comm.rank])
            cupy.cuda.Device().synchronize()
            if comm.rank:
                hosts.barrier()
            comm.all_reduce(array, stream=own)
            if not comm.rank:
                kernel((1,), (1,), (), stream=other)
                has_overlapped = poll(lambda: other.done, 20) and not own.done
                hosts.barrier()
                assert has_overlapped
            own.synchronize()
            assert_same_bits(array.get(), sum(inputs))
    return True


@pytest.mark.parametrize("algorithm", ["direct", "nccl"])
def test_an_independent_kernel_ends_while_an_all_reduce_waits_for_a_late_peer(algorithm):
    assert on_ranks(computing_beside_a_call_that_waits, 2, algorithm, machine="dgx1-v100", env=ONE_QUEUE) == [True] * 2


def exchanging():
    with deferring() as (comm, hosts):
        peer, (incoming, outgoing) = 1 - comm.rank, streams_on([comm.ordinal] * 2)
        for count in (10, 700_000):
            inputs = whole_numbers(2, count)
            own, received = placed(comm, inputs[comm.rank]), placed(comm, np.zeros_like(inputs[0]))
            own.device.synchronize()
            comm.recv(received, peer, stream=incoming)
            hosts.barrier()
            comm.send(own, peer, stream=outgoing)
            comm.synchronize()
            assert_same_bits(received.get(), inputs[peer])
        # A short message waits in scratch, so both may send first, even on one stream.
        for _ in range(3):
            comm.send(own[:10], peer, stream=outgoing)
            comm.recv(received[10:20], peer, stream=outgoing)
        comm.synchronize()
        assert_same_bits(received[10:20].get(), inputs[peer][:10])
    return True


@pytest.mark.parametrize("machine", ["dgx1-v100", "pcie-no-p2p"])
def test_both_ranks_may_receive_before_they_send(machine):
    assert on_ranks(exchanging, 2, machine=machine, env=ONE_QUEUE) == [True] * 2


def with_a_new_kind_of_call_behind_an_open_receive():
    with deferring() as (comm, hosts):
        (side,), total, message = streams_on([comm.ordinal]), *(placed(comm, np.ones(256, "f4")) for _ in range(2))
        comm.all_reduce(placed(comm, np.ones(400_000, "f4")))
        comm.recv(message, 1) if comm.rank == 0 else comm.send(message, 0)
        comm.synchronize()
        if comm.rank == 0:
            comm.recv(message, 1, stream=side)
        hosts.barrier()
        comm.all_reduce(total)
        if comm.rank == 1:
            comm.send(total, 0)
        comm.synchronize()
        return float(message.get()[0])


def test_no_short_kernel_is_loaded_while_a_receive_waits_for_its_sender():
    assert on_ranks(with_a_new_kind_of_call_behind_an_open_receive, 2, machine="dgx1-v100", env=ONE_QUEUE) == [2, 1]


def with_different_lengths(count):
    with deferring() as (comm, hosts):
        for length in (count, count + 4):
            comm.all_reduce(placed(comm, np.ones(length, np.float32)))
        array = placed(comm, np.ones(count + 4 * (comm.rank == 1), np.float32))
        # The first two ranks launch their different calls before the third has made its own.
        if comm.rank < 2:
            comm.all_reduce(array)
            assert np.isnan(array.get()).all()
        hosts.barrier()
        return raised(comm.synchronize).partition(":")[0]


@pytest.mark.parametrize("count", [256, 400_000])
def test_kernels_of_different_calls_spoil_their_outputs(count):
    assert on_ranks(with_different_lengths, 3, count, machine="dgx1-v100", env=ONE_QUEUE) == ["MismatchError"] * 3
