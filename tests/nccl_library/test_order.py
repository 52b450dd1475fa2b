"""NCCL orders a communicator's calls across streams. That holds whichever path makes each of them."""

import time

import pytest

from tests.support import nccl
from tests.support.nccl import Comm, group, hear, join, tell
from tests.support.nccl_jobs import check_sum, job
from tests.support.values import assert_same_bits, whole_numbers

INPUTS = whole_numbers(2, 1000, "int32")


def ours(comm, array):
    comm.all_reduce(array)


def nccls(comm, array):
    comm.all_reduce(array, "avg")


def both(comm, calls, streams, arrays):
    for call, comm.stream, array in zip(calls, streams, arrays, strict=True):
        call(comm, array)
        comm.ready()


def across_streams(blocks):
    """The virtual GPUs report a race wherever an order is missing."""
    import cupy

    comm = join(blocks=blocks).ready()
    first, second = streams = comm.stream, cupy.cuda.Stream(non_blocking=True)
    total, late = 2 * sum(INPUTS), lambda _: time.sleep(0.05)

    def fresh():
        array = comm.array(2 * INPUTS[comm.rank])
        comm.stream.synchronize()
        return array

    both(comm, (ours, nccls), (first, first), (fresh(), fresh()))
    for calls in ((ours, nccls), (nccls, ours)):
        array = fresh()
        first.launch_host_func(late, None)
        both(comm, calls, streams, (array, array))
        assert_same_bits(comm.values(array), total)

        array = fresh()
        first.begin_capture()
        second.wait_event(first.record())
        both(comm, calls, streams, (array, array))
        first.wait_event(second.record())
        first.end_capture().launch(second)
        assert_same_bits(comm.values(array), total)

    # A group waits for all its streams, and holds them all.
    for calls in ((ours, ours), (ours, nccls), (nccls, ours)):
        for comm.stream, other in (streams, streams[::-1]):
            reader, arrays = comm.stream, (fresh(), fresh())
            other.launch_host_func(late, None)
            for each in arrays:
                each.set(4 * INPUTS[comm.rank], other)
            with group():
                for call, comm.stream, array in zip(calls, streams, arrays, strict=True):
                    call(comm, array)
            comm.ready().stream = reader
            assert_same_bits([comm.values(each) for each in arrays], [total * (1 + (call is ours)) for call in calls])


@pytest.mark.parametrize("blocks", [True, False])
def test_calls_on_two_streams_follow_each_other(blocks):
    job(across_streams, 2, blocks)


def replays_across_streams(captures_ours):
    """The graph is captured before the other path has made any call."""
    import cupy

    comm, (captured, eager) = join(), (ours, nccls)[:: 1 if captures_ours else -1]
    first, second, array = comm.stream, cupy.cuda.Stream(non_blocking=True), comm.array(INPUTS[comm.rank])
    first.begin_capture()
    captured(comm, array)
    graph = first.end_capture()
    steps = [lambda: graph.launch(comm.stream), lambda: eager(comm, array)]
    for order in (steps, steps, steps[::-1]):
        array.set(2 * INPUTS[comm.rank], first)
        first.synchronize()
        first.launch_host_func(lambda _: time.sleep(0.05), None)
        for comm.stream, step in zip((first, second), order, strict=True):
            step()
        assert_same_bits(comm.values(array), 2 * sum(INPUTS))


@pytest.mark.parametrize("captures_ours", [True, False])
def test_a_replay_and_a_call_of_the_other_path_follow_each_other(captures_ours):
    job(replays_across_streams, 2, captures_ours)


def listed_differently():
    comms = join("first"), join("second")
    comms[1].stream = comms[0].stream
    for comm in comms:
        check_sum([comm])
    arrays = [comm.array(factor * INPUTS[comm.rank]) for factor, comm in enumerate(comms, 1)]
    with group():
        for comm, array in list(zip(comms, arrays, strict=True))[:: -1 if comms[0].rank else 1]:
            comm.all_reduce(array)
    assert_same_bits([comms[0].values(each) for each in arrays], [sum(INPUTS), 2 * sum(INPUTS)])


def test_ranks_may_list_the_communicators_of_a_group_in_any_order():
    job(listed_differently, 2)


def finalizing(blocks):
    comm = join(blocks=blocks).ready()
    check_sum([comm])
    if comm.rank:
        hear("launched"), time.sleep(0.3)
    array = comm.all_reduce(comm.array(INPUTS[comm.rank]))
    tell("launched")
    nccl.checked(nccl.library().ncclCommFinalize(comm.handle))
    is_done = comm.ready().stream.done
    comm.destroy()
    assert_same_bits(comm.values(array), sum(INPUTS))
    return is_done


@pytest.mark.parametrize("blocks", [True, False])
def test_finalize_waits_for_our_kernels_too(blocks):
    assert job(finalizing, 2, blocks) == [True, True]


def destroyed_in_the_group():
    comms = Comm.for_all([0, 1])
    arrays = [comm.array(each) for comm, each in zip(comms, INPUTS, strict=True)]
    with group():
        for comm, array in zip(comms, arrays, strict=True):
            comm.all_reduce(array)
        for comm in comms:
            comm.destroy()
    assert_same_bits([comm.values(each) for comm, each in zip(comms, arrays, strict=True)], [sum(INPUTS)] * 2)


def test_a_group_makes_its_calls_before_it_destroys_their_communicator():
    job(destroyed_in_the_group, 1)
