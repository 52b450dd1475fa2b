"""What a captured call adds to a graph, and replays that go wrong, which no host sees."""

import logging
import threading

import numpy as np
import pytest

import topocomm
from tests.support.cases import placed
from tests.support.commands import ANY
from tests.support.gpus import streams_on, to_gpus, to_host
from tests.support.ranks import on_ranks, raised
from tests.support.values import assert_same_bits, whole_numbers
from tools import vgpu
from topocomm.api.base import world_of
from topocomm.group import replays
from topocomm.polling import poll

COMPUTE = 'extern "C" __global__ void compute() {}'


def graph_of_steps(cupy, comm, arrays, steps):
    """Each step is a kernel of the user's and an all-reduce, and one more kernel follows."""
    kernel, stream = cupy.RawKernel(COMPUTE, "compute"), cupy.cuda.Stream(non_blocking=True)
    kernel((1,), (1,), ())
    cupy.cuda.Device().synchronize()
    stream.begin_capture()
    for _ in range(steps):
        kernel((1,), (1,), (), stream=stream)
        comm.all_reduce(arrays, stream=stream)
    kernel((1,), (1,), (), stream=stream)
    return stream.end_capture(), stream


@pytest.mark.parametrize("mixing", ["1", "0"])
def test_a_captured_call_puts_only_its_kernel_on_the_stream(virtual, cupy, monkeypatch, mixing):
    monkeypatch.setenv("NCCL_GRAPH_MIXING_SUPPORT", mixing)
    with topocomm.Communicator([0, 0], topology=topocomm.Topology.load("desktop-pair"), algorithm="direct") as comm:
        arrays = to_gpus(inputs := whole_numbers(2, 256), [0, 0])
        graph, stream = graph_of_steps(cupy, comm, arrays, steps=3)
        nodes = virtual.nodes_of(graph)
        graph.launch(stream)
        stream.synchronize()
    assert_same_bits(to_host(arrays), [4 * sum(inputs)] * 2)
    assert [each.name for each in nodes if each.name] == ["compute", "run_short"] * 3 + ["compute"]
    assert [each.kind for each in nodes if not each.name] == ["event wait", "event record"] * (mixing == "1")
    for node in nodes:
        before = {nodes[each].name or nodes[each].kind for each in node.dependencies}
        assert "event record" not in before
        assert node.name != "compute" or before <= {"run_short"}
        assert node.kind != "event wait" or not before


# Each gives the elements and the op of two calls. The first two differ only in which capture they are of.
DIFFERENT_CALLS = [
    [(256, "sum"), (256, "sum")],
    [(256, "sum"), (256, "max")],
    [(200_000, "sum"), (100_000, "sum")],
    [(256, "sum"), (200_000, "sum")],
]


def replaying_in_opposite_orders(engine, cases):
    import cupy

    found = []
    for calls in cases:
        comm = topocomm.init("cuda", engine=engine, timeout=100)
        with cupy.cuda.Device(comm.ordinal), cupy.cuda.Stream(non_blocking=True) as stream:
            graphs, arrays = [], [placed(comm, np.ones(count, np.float32)) for count, _ in calls]
            for array, (_, op) in zip(arrays, calls, strict=True):
                comm.all_reduce(array, op)
                comm.synchronize()
                stream.begin_capture()
                comm.all_reduce(array, op)
                graphs.append(stream.end_capture())
            for graph in graphs[:: 1 if comm.rank else -1]:
                graph.launch(stream)
            stream.synchronize()
            assert all(np.isnan(each.get()).all() for each in arrays)
            found.append(raised(comm.close))
    if engine == "copy" and vgpu.is_active():
        # Copies cannot be called off, so those of the failed calls meet in the scratch.
        assert all("race on bytes" in each for each in vgpu.take_problems())
    return found


@pytest.mark.parametrize(
    ("machine", "engine", "cases"),
    [
        pytest.param(ANY, "fused", DIFFERENT_CALLS, marks=pytest.mark.any_gpu),
        pytest.param(ANY, "copy", DIFFERENT_CALLS[:1], marks=pytest.mark.any_gpu),
        ("pcie-no-p2p", "fused", DIFFERENT_CALLS[-1:]),
    ],
    ids=["fused", "copy", "through host memory"],
)
def test_replays_of_different_calls_give_nan_and_an_error_long_before_the_timeout(one_engine, machine, engine, cases):
    for errors in on_ranks(replaying_in_opposite_orders, 2, engine, cases, machine=machine):
        assert len(errors) == len(cases)
        assert all(each.startswith("MismatchError: On the GPUs, a rank found rank") for each in errors)


def test_ranks_find_a_mismatch_though_their_calls_link_different_pairs(virtual, cupy, one_engine):
    """A tiny call goes through host memory here, and a large one over NVLink."""
    gpus = [0, 1, 4, 7]
    comm, graphs = topocomm.Communicator(gpus, timeout=100), []
    streams = streams_on(gpus)
    for count in (4, 100_000):
        arrays = comm.all_reduce(to_gpus(whole_numbers(4, count), gpus))
        comm.synchronize()
        for stream in streams:
            stream.begin_capture()
        comm.all_reduce(arrays, stream=streams)
        graphs.append([each.end_capture() for each in streams])
    for rank, stream in enumerate(streams):
        with cupy.cuda.Device(gpus[rank]):
            graphs[rank == 0][rank].launch(stream)
    with pytest.raises(topocomm.MismatchError):
        comm.close()


def was_logged(caplog, words):
    return poll(lambda: any(words in each.message and each.levelno == logging.ERROR for each in caplog.records), 60)


def test_a_failure_is_printed_though_the_program_only_replays(virtual, cupy, one_engine, caplog):
    comm = topocomm.Communicator([0, 1], timeout=0.3)
    arrays = comm.all_reduce(to_gpus(whole_numbers(2, 256), [0, 1]))
    streams = streams_on([0, 1])
    for stream in streams:
        stream.begin_capture()
    comm.all_reduce(arrays, stream=streams)
    graph, _ = (each.end_capture() for each in streams)
    graph.launch(streams[0])
    streams[0].synchronize()
    assert np.isnan(arrays[0].get()).all()
    assert was_logged(caplog, "a kernel waited for rank 1")
    with pytest.raises(topocomm.CollectiveTimeoutError):
        comm.close()


@pytest.mark.parametrize(("engine", "count"), [("fused", 256), ("fused", 300_001), ("copy", 3000)])
def test_a_replay_after_close_gives_nan_and_says_so(cupy, caplog, engine, count):
    with topocomm.Communicator([0, 0], engine=engine) as comm:
        arrays = to_gpus(whole_numbers(2, count), [0, 0])
        graph, stream = graph_of_steps(cupy, comm, arrays, steps=1)
    graph.launch(stream)
    stream.synchronize()
    assert np.isnan(to_host(arrays)).all()
    assert was_logged(caplog, "replayed after its communicator was closed")


@pytest.mark.parametrize("is_closed", [True, False])
def test_the_buffers_are_freed_once_the_last_graph_has_gone(virtual, cupy, is_closed):
    """On a GPU where no other test has left a graph."""

    def is_freed():
        topocomm.Communicator([5, 5]).close()
        return virtual.allocated_bytes(5) - before < 16 << 20

    arrays = to_gpus(whole_numbers(2, 256), [5, 5])
    before, comm = virtual.allocated_bytes(5), topocomm.Communicator([5, 5])
    with cupy.cuda.Device(5):
        graph, state = graph_of_steps(cupy, comm, arrays, steps=1), world_of(comm).state
    if is_closed:
        comm.close()
    del comm
    assert not is_freed()
    del graph
    assert poll(lambda: not state.has_graphs, 60)
    assert is_freed()


def closing_while_one_rank_keeps_its_graph():
    import cupy

    with topocomm.init("cuda", engine="copy", timeout=100) as comm, cupy.cuda.Device(comm.ordinal):
        array = comm.all_reduce(placed(comm, np.ones(3000, np.float32)))
        graph, stream = graph_of_steps(cupy, comm, array, steps=1)
        if comm.rank:
            del graph
            assert poll(lambda: not world_of(comm).state.has_graphs, 60)
    with topocomm.init("cpu", timeout=100) as hosts, cupy.cuda.Device(comm.ordinal):
        if not comm.rank:
            # Its copies still write to the other rank's scratch.
            graph.launch(stream)
            stream.synchronize()
        hosts.barrier()
        return bool(np.isnan(array.get()).all())


def test_a_rank_keeps_the_memory_that_a_peers_graph_writes_to(one_engine):
    outcome = on_ranks(closing_while_one_rank_keeps_its_graph, 2, machine="dgx1-v100")
    assert outcome == [True, False]


def replaying_as_soon_as_it_has_closed():
    import cupy

    comm = topocomm.init("cuda", timeout=100)
    with cupy.cuda.Device(comm.ordinal):
        array = comm.all_reduce(placed(comm, np.ones(100, np.float32)))
        graph, stream = graph_of_steps(cupy, comm, array, steps=1)
        if comm.rank:
            # Long enough for a peer that did not wait to replay.
            poll(lambda: world_of(comm).state.failure, 1)
        error = raised(comm.close)
        graph.launch(stream)
        stream.synchronize()
        return error, bool(np.isnan(array.get()).all())


def test_a_replay_after_close_does_not_fail_a_peer_that_has_yet_to_close(one_engine):
    assert on_ranks(replaying_as_soon_as_it_has_closed, 2, machine="dgx1-v100") == [["nothing", True]] * 2


def test_a_close_frees_what_another_thread_has_just_tried_in_vain():
    is_trying, has_closed, tries = threading.Event(), threading.Event(), []

    def attempt():
        tries.append(was_free := is_trying.is_set())
        is_trying.set()
        if not was_free:
            has_closed.wait(0.2)
        return was_free

    replays.free_later(attempt)
    (other := threading.Thread(target=replays.free_leftovers)).start()
    assert is_trying.wait(30)
    replays.free_leftovers()
    found = list(tries)
    has_closed.set()
    other.join()
    assert found == [False, True]
