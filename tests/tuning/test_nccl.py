import ctypes
import os
import time

import numpy as np
import pytest

import topocomm
from tests.support import cases
from tests.support.cases import placed
from tests.support.gpus import hold_stream, nccl_calls, streams_on, to_gpus, to_host
from tests.support.measurements import learn, row
from tests.support.namespaces import machines
from tests.support.ranks import PROMPT_SECONDS, die, on_ranks, raised
from tests.support.values import (
    BFLOAT16,
    COLLECTIVES,
    COMBINATIONS,
    assert_close,
    assert_results,
    assert_same_bits,
    call_of,
    left_to_right,
    oracle,
    uneven_case,
    whole_numbers,
)
from tools import vgpu
from topocomm.api.base import world_of
from topocomm.core.structs import c
from topocomm.runtime.executor import COPY, FUSED
from topocomm.tuning.candidates import NCCL, Candidate

GPUS = [0, 1, 2, 4]


@pytest.fixture
def through_nccl(virtual):
    with topocomm.Communicator(GPUS, algorithm="nccl") as communicator:
        virtual.reset_counters()
        yield communicator


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_every_collective_even_and_uneven_and_repeated(through_nccl, collective):
    uneven, counts = uneven_case(collective, 4, 3, (5,), np.int16 if "reduce" not in collective else np.int32, seed=3)
    results = getattr(through_nccl, collective)(to_gpus(uneven, GPUS), **call_of(collective, root=2, counts=counts))
    assert_results(results, oracle(collective, uneven, root=2, counts=counts))
    for seed in range(3):
        inputs = whole_numbers(4, 40, seed=seed)
        expected = oracle(collective, inputs, root=1)
        out = to_gpus([np.zeros_like(expected[1])] * 4, GPUS)
        getattr(through_nccl, collective)(to_gpus(inputs, GPUS), out=out, **call_of(collective, root=1))
        assert_results(out, expected)
    assert nccl_calls()
    assert not vgpu.calls()["cuLaunchKernelEx"]


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_strided_arrays_are_right_and_their_neighbours_untouched(cupy, through_nccl, collective):
    inputs = whole_numbers(4, (8, 3, 2))
    expected = oracle(collective, [each[::-1, :, 0] for each in inputs], root=3)
    arrays, frames = to_gpus(inputs, GPUS), to_gpus([np.full((*expected[3].shape, 2), -1, np.float32)] * 4, GPUS)
    out = [each[..., 1] for each in frames]
    getattr(through_nccl, collective)([each[::-1, :, 0] for each in arrays], out=out, **call_of(collective, root=3))
    assert_results([each[..., 1].copy() for each in to_host(frames)], expected)
    assert all((each[..., 0] == -1).all() for each in to_host(frames))
    assert nccl_calls()


def test_one_strided_rank_among_dense_ones_in_place(through_nccl):
    inputs = whole_numbers(4, (30, 2))
    arrays = to_gpus([inputs[0], *(each[:, 0].copy() for each in inputs[1:])], GPUS)
    through_nccl.all_reduce([arrays[0][:, 0], *arrays[1:]], async_op=True).wait()
    total = sum(inputs)[:, 0]
    assert_results(arrays, [np.stack([total, inputs[0][:, 1]], axis=1), total, total, total])


@pytest.mark.parametrize("few", [True, pytest.param(False, marks=pytest.mark.full)])
@pytest.mark.full
def test_what_nccl_lacks_or_gets_wrong_goes_another_way(through_nccl, few):
    served = set()
    wanted = {
        ("int16", "sum"),
        ("int8", "min"),
        ("bool", "sum"),
        ("complex64", "sum"),
        ("float32", "avg"),
        ("float32", "max"),
    }
    for dtype, op in (each for each in COMBINATIONS if not few or (each[0].name, each[1]) in wanted):
        inputs = whole_numbers(4, 50, dtype) if op != "prod" else [each % 3 for each in whole_numbers(4, 50, np.int8)]
        inputs, before = [each.astype(dtype) for each in inputs], nccl_calls()
        for result in to_host(through_nccl.all_reduce(to_gpus(inputs, GPUS), op)):
            assert_close(result, left_to_right(inputs, op))
        served |= {(dtype.name, op)} if nccl_calls() > before else set()
    assert served & wanted == wanted - {("int16", "sum"), ("float32", "max")}


def test_nan_and_tiny_averages_keep_their_promises_though_nccl_was_asked_for(through_nccl):
    values = [np.array([np.nan if rank == 2 else rank, rank], np.float32) for rank in range(4)]
    assert_results(through_nccl.all_reduce(to_gpus(values, GPUS), "max"), [np.array([np.nan, 3], np.float32)] * 4)
    tiny = np.array([6e-8, 65504], np.float16)
    assert_results(through_nccl.all_reduce(to_gpus([tiny] * 4, GPUS), "avg"), [tiny] * 4)
    assert not nccl_calls()


def test_calls_keep_their_order_from_one_path_to_another(cupy, virtual, monkeypatch):
    paths = {1 << 10: NCCL, 1 << 12: Candidate("direct", "two-shot", FUSED), 1 << 14: Candidate("ring", "", COPY)}
    inputs = [each % 4 for each in whole_numbers(4, 4096)]
    arrays, expected = to_gpus(inputs, GPUS), [each.astype(np.float64) for each in inputs]
    with topocomm.Communicator(GPUS) as communicator:
        learn(communicator, *(row(nbytes, *dict.fromkeys([each, NCCL])) for nbytes, each in paths.items()))
        virtual.reset_counters()
        # Every path follows every other, on the same memory, with nothing of the caller's to order them.
        for count in (256, 1024, 4096, 1024, 256, 4096, 256):
            communicator.all_reduce([each[:count] for each in arrays], async_op=True)
            total = sum(each[:count] for each in expected)
            for each in expected:
                each[:count] = total
        communicator.synchronize()
    assert_results(arrays, [each.astype(np.float32) for each in expected])
    assert nccl_calls() == 3 * 4
    assert virtual.calls()["cuMemcpyAsync"]


def test_deterministic_never_uses_nccl(empty_cache, virtual, monkeypatch):
    monkeypatch.setenv("TOPOCOMM_PROBE", "0")
    with pytest.raises(ValueError, match="left to right"):
        topocomm.Communicator(GPUS, algorithm="nccl", deterministic=True)
    virtual.reset_counters()
    with topocomm.Communicator(GPUS, deterministic=True) as communicator:
        communicator.all_reduce(to_gpus(whole_numbers(4, 8), GPUS))
    assert not nccl_calls()


def in_processes():
    with topocomm.init(algorithm="nccl", timeout=100) as comm:
        for seed in range(2):
            cases.every_collective(comm, 20, seed=seed)
        inputs = whole_numbers(comm.size, (3, 40), BFLOAT16)
        own = placed(comm, inputs[comm.rank])
        # Only one rank's array is strided, and the second call is a repeated one.
        for index in (np.s_[0], np.s_[1]):
            comm.all_reduce(own[index] if comm.rank else own[index][::-1][::-1])
        comm.all_reduce(own[2, ::2] if comm.rank == 1 else own[2, :20])
        assert_same_bits(to_host([own])[0][:2], left_to_right(inputs)[:2])
        mismatch = raised(comm.all_reduce, own[: 1 + (comm.rank == 1)])
    return [nccl_calls() > 0, mismatch.split(":")[0]]


def test_every_collective_across_processes():
    assert on_ranks(in_processes, 3, machine="dgx1-v100", flags=["--shuffle"]) == [[True, "MismatchError"]] * 3


def test_without_nccl_the_other_paths_serve_and_say_so():
    outcome = on_ranks(in_processes, 2, machine="bridged-pairs", flags=["--no-nccl"])
    assert outcome == [[False, "MismatchError"]] * 2
    assert "nccl was asked for, but it is not installed" in outcome.stderr


def dying():
    import cupy

    with topocomm.init(algorithm="nccl", timeout=100) as comm:
        array = placed(comm, np.ones(1000, np.float32))
        comm.all_reduce(array)
        comm.synchronize()
        if comm.rank == 1:
            with cupy.cuda.Device(1):
                _flag = hold_stream()
        started = time.monotonic()
        comm.all_reduce(array)
        if comm.rank == 1:
            die()
        # The caller's own wait, which topocomm is no part of.
        cupy.cuda.Device(comm.rank).synchronize()
        return [raised(comm.synchronize).split(":")[0], time.monotonic() - started < PROMPT_SECONDS]


def test_nccl_is_aborted_when_a_rank_dies():
    assert on_ranks(dying, 3, machine="dgx1-v100") == [["PeerLostError", True], None, ["PeerLostError", True]]


def test_a_graph_has_its_calls_with_strides_and_stays_right_after_close(cupy, virtual):
    inputs, streams = whole_numbers(4, (30, 2)), streams_on(GPUS)
    arrays = to_gpus(inputs, GPUS)
    for each in arrays:
        each.device.synchronize()
    with topocomm.Communicator(GPUS, algorithm="nccl") as comm:
        for stream in streams:
            stream.begin_capture()
        for column in (0, 1):
            comm.all_reduce([each[:, column] for each in arrays], stream=streams)
        graphs = [stream.end_capture() for stream in streams]
    for gpu, graph, stream in zip(GPUS, graphs, streams, strict=True):
        with cupy.cuda.Device(gpu):
            graph.launch(stream)
    for stream in streams:
        stream.synchronize()
    assert_results(arrays, [sum(inputs)] * 4)
    assert [node.kind for node in virtual.nodes_of(graphs[0])].count("other") == 2


def replaying_alone(how):
    import cupy

    with topocomm.init(algorithm="nccl", timeout=3) as comm, cupy.cuda.Device(comm.rank):
        array, stream = placed(comm, np.ones(1000, np.float32)), cupy.cuda.Stream(non_blocking=True)
        array.device.synchronize()
        stream.begin_capture()
        comm.all_reduce(array, stream=stream)
        graph = stream.end_capture()
        if comm.rank:
            return die() if how == "killed" else None
        graph.launch(stream)
        stream.synchronize()
        return raised(comm.synchronize).split(":")[0]


@pytest.mark.parametrize(("how", "error"), [("killed", "PeerLostError"), ("closed", "CollectiveTimeoutError")])
@pytest.mark.full
def test_a_replay_for_which_no_peer_comes_ends_and_says_so(how, error):
    outcome = on_ranks(replaying_alone, 2, how, machine="dgx1-v100", flags=["--patience", "60"])
    assert (outcome[0], "NCCL was aborted" in outcome.stderr) == (error, True)


def hanging():
    import cupy

    with topocomm.Communicator([0, 1], algorithm="nccl", timeout=1) as comm:
        comm.all_reduce(to_gpus(whole_numbers(2, 100), [0, 1]))
        cupy.cuda.Device(1).synchronize()
        return [raised(comm.synchronize), raised(comm.barrier)]


@pytest.mark.usefixtures("one_engine")
def test_a_hang_in_nccl_ends_at_the_deadline_even_if_the_caller_waits_in_cuda():
    outcome = on_ranks(hanging, 0, machine="dgx1-v100", flags=["--fault", "hang:0-1"])
    assert all(each.startswith("CollectiveTimeoutError") and "NCCL was aborted" in each for each in outcome[0])
    assert "NCCL was aborted" in outcome.stderr


def failing_in_nccl():
    with topocomm.Communicator([0, 1], algorithm="nccl", timeout=30) as comm:
        arrays = comm.all_reduce(to_gpus(whole_numbers(2, 100), [0, 1]))
        # Behind topocomm's back, the ranks disagree, which NCCL reports only asynchronously.
        nccl, native = ctypes.CDLL("libnccl.so.2"), world_of(comm).group.members.native
        nccl.ncclGroupStart()
        for rank, gpu in enumerate((c.Gpu * 2).from_address(native.gpus)):
            address, float32 = ctypes.c_void_p(arrays[rank].data.ptr), 7
            nccl.ncclAllReduce(address, address, ctypes.c_size_t(1 + rank), float32, 0, ctypes.c_void_p(gpu.nccl), None)
        nccl.ncclGroupEnd()
        assert vgpu.take_problems()
        deadline = time.monotonic() + 10
        while (error := raised(comm.synchronize)) == "nothing" and time.monotonic() < deadline:
            time.sleep(0.02)
        return error


def test_an_asynchronous_error_of_nccl_is_raised():
    assert on_ranks(failing_in_nccl, 0, machine="dgx1-v100")[0].startswith("DeviceError: NCCL failed")


def with_the_users_own_nccl(namespaces, interface):
    """Each process uses topocomm on its own machine, and then joins the other machine by itself."""
    import cupy
    from cupy.cuda import nccl

    with topocomm.init("cpu") as hosts:
        with open(f"/run/netns/{namespaces[hosts.rank]}") as namespace:
            assert not ctypes.CDLL(None).setns(namespace.fileno(), 0)
        os.environ.update({"NCCL_SOCKET_IFNAME": interface} if interface else {})
        with topocomm.Communicator([0, 1], algorithm="nccl") as comm:
            comm.all_reduce(to_gpus(whole_numbers(2, 8), [0, 1]))
        assert nccl_calls()
        os.environ.pop("NCCL_SOCKET_IFNAME", None)
        identity = hosts.broadcast(np.frombuffer(nccl.get_unique_id(), np.uint8).copy()).tobytes()
        with cupy.cuda.Device(hosts.rank):
            outcome = raised(nccl.NcclCommunicator, 2, identity, hosts.rank)
        hosts.barrier()
        vgpu.take_problems()
        return outcome


@pytest.mark.parametrize("interface", [None, "lo"])
def test_only_the_user_chooses_the_interface_that_nccl_keeps_for_the_process(interface):
    with machines(2) as hosts:
        outcomes = on_ranks(with_the_users_own_nccl, 2, [each.name for each in hosts], interface, machine="dgx1-v100")
    assert [text.partition(":")[0] for text in outcomes] == ["NcclError" if interface else "nothing"] * 2, outcomes


def test_nccl_and_the_copy_engine_cannot_both_be_asked_for(monkeypatch):
    monkeypatch.setenv("TOPOCOMM_ENGINE", "copy")
    with pytest.raises(ValueError, match="algorithm=nccl asks for NCCL, and TOPOCOMM_ENGINE=copy for"):
        topocomm.Communicator(GPUS, algorithm="nccl")
