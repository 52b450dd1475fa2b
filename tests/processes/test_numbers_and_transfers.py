"""Numbers, `sendrecv`, groups and structured arrays under `init`."""

import numpy as np
import pytest

import topocomm
from tests.processes import number_cases, transfer_cases
from tests.support.cases import placed
from tests.support.gpus import ONE_QUEUE, hold_stream, watch_uncached_calls
from tests.support.ranks import on_machines, on_ranks, raised
from tests.support.values import assert_same_bits, whole_numbers

TIMEOUT = 60
# More than the scratch of a pair, so that a send cannot end before its receive has started.
LONG = 300_000


def everything(device, count):
    with topocomm.init(device, timeout=TIMEOUT) as comm:
        number_cases.numbers_keep_their_kind(comm)
        number_cases.bad_numbers_are_refused_by_all(comm)
        transfer_cases.shifts_round_a_ring(comm, count)
        transfer_cases.a_group_in_any_order(comm, count)
        transfer_cases.a_group_beside_plain_calls(comm)
        transfer_cases.sends_to_oneself(comm)
        transfer_cases.records_are_moved(comm)
        return comm.ordinal


def test_on_the_host():
    assert on_ranks(everything, 3, "cpu", LONG) == [None] * 3


@pytest.mark.full
def test_on_gpus(one_engine):
    assert on_ranks(everything, 3, "cuda", 100, machine="dgx1-v100") == [0, 1, 2]


def test_across_machines():
    assert on_machines(everything, "aab", "cpu", 1000) == [None] * 3


@pytest.mark.full
def test_on_gpus_with_default_settings():
    assert on_ranks(everything, 3, "cuda", LONG, machine="bridged-pairs") == [0, 1, 2]


@pytest.mark.full
def test_on_gpus_across_machines(one_engine):
    assert None not in on_machines(everything, "aab", "cuda", 1000, machine="dgx1-v100", **ONE_QUEUE)


def groups_on_gpus(rounds):
    import cupy

    with topocomm.init(timeout=TIMEOUT) as comm:
        transfer_cases.a_group_in_any_order(comm, 150_000, rounds)
        error = raised(comm.all_reduce, cupy.empty(4))
        cupy.cuda.Device(comm.ordinal).use()
        after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        inputs, stream = whole_numbers(comm.size, 150_000), cupy.cuda.Stream(non_blocking=True)
        own, received = placed(comm, inputs[comm.rank]), placed(comm, np.zeros_like(inputs[0]))
        cupy.cuda.Device().synchronize()
        with stream:
            stream.begin_capture()
            comm.sendrecv(own, after, received, before)
            comm.sendrecv(received, comm.rank, own, comm.rank)
            graph = stream.end_capture()
            for _ in range(3):
                graph.launch(stream)
        stream.synchronize()
        assert_same_bits(own.get(), inputs[(comm.rank - 3) % comm.size])
    return error


@pytest.mark.parametrize(("ranks", "rounds"), [(2, 1), pytest.param(4, 6, marks=pytest.mark.full)])
def test_groups_with_one_work_queue_and_in_a_graph_and_a_gpu_that_is_not_selected(one_engine, ranks, rounds):
    for error in on_ranks(groups_on_gpus, ranks, rounds, machine="pcie-no-p2p", **ONE_QUEUE):
        assert "is on cuda:0, but the rank is on cuda:" in error
        assert "cupy.cuda.Device(comm.ordinal).use()" in error


def test_a_call_in_a_group_keeps_the_stream_that_was_current(cupy, one_engine):
    with topocomm.init(0) as comm, cupy.cuda.Device(0):
        (values,), stream = whole_numbers(1, 50), cupy.cuda.Stream(non_blocking=True)
        late, own, received = (placed(comm, each) for each in (values, 0 * values, 0 * values))
        cupy.cuda.Device().synchronize()
        with comm.group():
            with stream:
                flag = hold_stream()
                own[...] = late
                comm.send(own, 0)
            comm.recv(received, 0)
        # A number never waits for the GPU.
        total, flag[0] = comm.all_reduce(2), 1
        assert total == 2
        assert_same_bits(received.get(), values)


def bad_calls_in_groups():
    with topocomm.init("cpu", timeout=TIMEOUT) as comm:
        other, inputs = 1 - comm.rank, whole_numbers(2, 5)
        own, received, works = inputs[comm.rank], np.zeros(5, np.float32), []

        def both_send_a_list():
            with comm.group():
                comm.send([1, 2], other), comm.send(own, other)
                comm.recv(received, other), comm.recv(received, other)

        def interrupted():
            with comm.group():
                works.append(comm.send(own, other, async_op=True))
                raise KeyError

        errors = [raised(both_send_a_list)]
        assert_same_bits(received, inputs[other])
        errors += [raised(interrupted), raised(works[0].wait)]
        errors.append(raised(comm.sendrecv, own, other, received[:4], other))
        assert_same_bits(comm.sendrecv(2 * own, other, received, other), 2 * inputs[other])
        return errors


def test_a_bad_call_in_a_group_stops_no_other_and_leaves_the_ranks_in_step():
    for refused, interrupted, dropped, mismatch in on_ranks(bad_calls_in_groups, 2):
        assert "numpy.asarray(x)" in refused
        assert interrupted.startswith("KeyError")
        assert "never started" in dropped
        assert mismatch.startswith("MismatchError")


def asynchronous_numbers():
    with topocomm.init("cpu", timeout=TIMEOUT) as comm:
        token = np.zeros(1)
        if comm.rank:
            comm.recv(token, 0)
        work = comm.all_reduce(comm.rank + 0.5, async_op=True)
        if not comm.rank:
            assert not work.is_completed()
            assert "still running after 0.01 s" in raised(work.wait, 0.01)
            comm.send(token, 1)
        total = work.wait()
        comm.all_reduce(token, async_op=True).wait()
        seen = watch_uncached_calls(comm)
        with comm.group():
            comm.all_reduce(1)
        comm.all_reduce(token, async_op=True).wait()
        return total, len(seen)


def test_an_asynchronous_number_does_not_wait_and_arrays_stay_cached():
    assert on_ranks(asynchronous_numbers, 2) == [[2.0, 1]] * 2
