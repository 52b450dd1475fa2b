"""Calls in the user's CUDA graphs."""

import time

import numpy as np
import pytest

import topocomm
from tests.support.cases import placed
from tests.support.gpus import hold_stream, to_gpus, to_host
from tests.support.ranks import on_ranks
from tests.support.values import assert_same_bits, whole_numbers
from topocomm.api.base import world_of


@pytest.fixture
def pair(cupy):
    """Two ranks on one GPU, so that one stream serves both."""
    with cupy.cuda.Device(0), topocomm.Communicator([0, 0], timeout=30) as comm:
        yield comm


def new_stream():
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


def captured(comm, arrays, stream):
    stream.begin_capture()
    comm.all_reduce(arrays, stream=stream)
    return stream.end_capture()


def ready(inputs):
    arrays = to_gpus(inputs, [0, 0])
    arrays[0].device.synchronize()
    return arrays


def test_any_number_of_graphs_stay_right_among_calls_of_many_sizes(pair):
    inputs, stream, graphs = whole_numbers(2, (40, 64)), new_stream(), []
    matrices, scratch = ready(inputs), ready(whole_numbers(2, 4000))
    for row in range(40):
        graphs.append(captured(pair, [each[row] for each in matrices], stream))
        pair.all_reduce([each[: 1 + 100 * row] for each in scratch], "max")
    for graph in reversed(graphs):
        graph.launch(stream)
    stream.synchronize()
    assert_same_bits(to_host(matrices), [sum(inputs)] * 2)


def test_a_second_capture_may_make_its_first_call_on_a_forked_stream(pair):
    inputs, first, forked = whole_numbers(2, 256), new_stream(), new_stream()
    captured(pair, arrays := ready(inputs), first)
    first.begin_capture()
    forked.wait_event(first.record())
    pair.all_reduce(arrays, stream=forked)
    first.wait_event(forked.record())
    first.end_capture().launch(first)
    first.synchronize()
    assert_same_bits(to_host(arrays), [sum(inputs)] * 2)


def test_replays_and_eager_calls_on_unordered_streams_never_share_scratch(pair):
    inputs, streams = [whole_numbers(2, 3000, seed=seed) for seed in range(3)], [new_stream() for _ in range(3)]
    arrays = list(map(ready, inputs))
    graphs = [captured(pair, arrays[each], streams[each]) for each in range(2)]
    pair.all_reduce(arrays[2], stream=streams[2])
    pair.synchronize()
    # All three streams start at one moment, with all their work issued.
    with new_stream() as gate:
        flag = hold_stream()
        for stream in streams:
            stream.wait_event(gate.record())
    for _ in range(3):
        graphs[0].launch(streams[0])
        pair.all_reduce(arrays[2], stream=streams[2])
        graphs[1].launch(streams[1])
    flag[0] = 1
    pair.synchronize()
    for given, results, factor in zip(inputs, arrays, (4, 4, 8), strict=True):
        assert_same_bits(to_host(results), [factor * sum(given)] * 2)


def capturing_while_a_call_is_watched(algorithm):
    import cupy

    with topocomm.init(algorithm=algorithm) as comm, cupy.cuda.Device(int(comm.device[5:])):
        inputs, stream = whole_numbers(2, 100), new_stream()
        eager, replayed = comm.all_reduce(placed(comm, inputs[comm.rank])), placed(comm, inputs[comm.rank])
        comm.all_reduce(eager)
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        comm.all_reduce(replayed, stream=stream)
        # Longer than the watchdog sleeps.
        time.sleep(0.4)
        stream.end_capture().launch(stream)
        stream.synchronize()
        assert_same_bits(replayed.get(), sum(inputs))
    return True


@pytest.mark.parametrize("algorithm", ["nccl", "ps"])
def test_no_helper_thread_ends_a_capture_in_global_mode(algorithm):
    assert on_ranks(capturing_while_a_call_is_watched, 2, algorithm, machine="dgx1-v100") == [True] * 2


def test_waiting_in_a_capture_for_an_earlier_call_spares_the_communicator(pair):
    inputs, stream = whole_numbers(2, 100), new_stream()
    arrays = pair.all_reduce(ready(inputs), "max")
    pair.synchronize()
    with new_stream():
        flag = hold_stream()
        work = pair.all_reduce(arrays, "max", async_op=True)
    stream.begin_capture()
    try:
        with pytest.raises(ValueError, match="before the capture"):
            work.wait(stream=stream)
    finally:
        flag[0] = 1
    pair.synchronize()
    work.wait(stream=stream)
    pair.all_reduce(arrays, stream=stream)
    stream.end_capture().launch(stream)
    stream.synchronize()
    assert_same_bits(to_host(arrays), [2 * np.maximum(*inputs)] * 2)


def test_a_graph_outlives_a_communicator_that_is_dropped_without_closing(cupy):
    inputs, stream, comm = whole_numbers(2, 100), new_stream(), topocomm.Communicator([0, 0])
    graph, world = captured(comm, arrays := ready(inputs), stream), world_of(comm)
    del comm
    assert world.group.dispatcher.is_open
    graph.launch(stream)
    stream.synchronize()
    assert_same_bits(to_host(arrays), [sum(inputs)] * 2)
    world.close(wait=True)
