"""The copy engine and the CPU's threads with a process for each GPU, on machines with no peer access."""

import os
import re
import time
from pathlib import Path

import numpy as np
import pytest

import topocomm
from tests.support import cases
from tests.support.cases import placed
from tests.support.commands import ANY
from tests.support.gpus import hold_stream
from tests.support.ranks import PROMPT_SECONDS, die, on_ranks, raised
from tests.support.values import COLLECTIVES, assert_results, assert_same_bits, call_of, oracle, whole_numbers
from tools import vgpu

pytestmark = pytest.mark.usefixtures("one_engine")
NO_PEER_ACCESS = {"NCCL_P2P_DISABLE": "1"}


def eager_and_replayed(engine, algorithms, count):
    import cupy

    for seed, algorithm in enumerate(algorithms):
        with topocomm.init(engine=engine, algorithm=algorithm, timeout=100) as comm:
            cases.every_collective(comm, count, seed=seed)
            with cupy.cuda.Device(int(comm.device[5:])), cupy.cuda.Stream(non_blocking=True) as stream:
                replay_on_new_data(comm, cupy, stream, comm.size * count)
    return True


def replay_on_new_data(comm, cupy, stream, count):
    zeros = [np.zeros(count, np.float32)] * comm.size
    array = cupy.zeros(count, np.float32)
    outputs = {each: cupy.zeros(len(oracle(each, zeros, root=1)[1]), np.float32) for each in COLLECTIVES}
    stream.begin_capture()
    for collective, out in outputs.items():
        getattr(comm, collective)(array, out=out, **call_of(collective, root=1))
    graph = stream.end_capture()
    for seed in (1, 2):
        inputs = whole_numbers(comm.size, count, seed=seed)
        array.set(inputs[comm.rank])
        graph.launch()
        for collective, out in outputs.items():
            assert_results([out], [oracle(collective, inputs, root=1)[comm.rank]])
        assert_same_bits(comm.all_reduce(array).get(), sum(inputs))


@pytest.mark.parametrize(
    "ranks", [pytest.param(ranks, marks=[pytest.mark.full] * (ranks not in (2, 3))) for ranks in range(2, 9)]
)
def test_every_collective_eagerly_and_in_graphs(ranks):
    results = on_ranks(
        eager_and_replayed,
        ranks,
        "copy",
        ["ps", "ring"],
        700,
        machine="dgx1-v100",
        flags=["--shuffle"],
        env=NO_PEER_ACCESS,
    )
    assert results == [True] * ranks


@pytest.mark.any_gpu
@pytest.mark.parametrize(("engine", "algorithm"), [("copy", "direct"), ("fused", "ps")])
def test_straight_to_peers_and_the_fused_engine_on_the_cpu(engine, algorithm):
    assert on_ranks(eager_and_replayed, 3, engine, [algorithm], 700, machine=ANY) == [True] * 3


def pipelined():
    from topocomm.schedule import staging

    # So little room that the scratch is reused within each call.
    staging.GPU_SCRATCH_BYTES = 64 << 10
    with topocomm.init(engine="copy", algorithm="ps") as comm:
        for seed in range(4):
            inputs = whole_numbers(comm.size, 200_001, seed=seed)
            array = placed(comm, inputs[comm.rank])
            vgpu.reset_counters()
            comm.all_reduce(array)
            calls = vgpu.calls()
            assert_same_bits(array.get(), sum(inputs))
    return calls


def test_a_pipeline_is_issued_without_waiting_for_the_gpu():
    for calls in on_ranks(pipelined, 3, machine="pcie-no-p2p", flags=["--shuffle"]):
        assert calls["cuMemcpyAsync"] > 20
        assert not [name for name in calls if re.search("Synchronize|Alloc|Create", name)]


@pytest.mark.parametrize("engine", ["copy", "fused"])
@pytest.mark.parametrize("formats", [1, pytest.param(3, marks=pytest.mark.full)])
@pytest.mark.any_gpu
def test_a_narrow_wire(engine, formats):
    assert (
        len(set(on_ranks(cases.narrow_sums, 3, "cuda", 12_032, engine, formats, machine=ANY, env=NO_PEER_ACCESS))) == 1
    )


def killed(algorithm, is_replayed):
    import cupy

    with topocomm.init(engine="copy", algorithm=algorithm) as comm:
        array = comm.all_reduce(placed(comm, np.ones(50_000, np.float32)))
        comm.synchronize()
        with array.device, cupy.cuda.Stream(non_blocking=True) as stream:
            if is_replayed:
                stream.begin_capture()
                comm.all_reduce(array)
                graph = stream.end_capture()
            if comm.rank == 1:
                _flag = hold_stream()
            graph.launch() if is_replayed else comm.all_reduce(array)
            if comm.rank == 1:
                die()
            started = time.monotonic()
            stream.synchronize()
            # Queued copies cannot be called back, so after a failure they may race in the scratch.
            assert all(each.startswith("race") for each in vgpu.take_problems())
            return raised(comm.synchronize), time.monotonic() - started, bool(np.isnan(array.get()).all())


@pytest.mark.parametrize(("algorithm", "is_replayed"), [("ps", False), ("ps", True), ("ring", False)])
def test_the_survivors_streams_end_and_they_raise(algorithm, is_replayed):
    results = on_ranks(killed, 3, algorithm, is_replayed, machine="pcie-no-p2p")
    assert results.pop(1) is None
    for error, seconds, is_spoilt in results:
        assert re.match("PeerLostError: .*rank 1 ended", error)
        assert seconds < PROMPT_SECONDS
        assert is_spoilt


def threads_while_idle():
    def switches():
        """How often each thread that the call has started has been run."""
        tasks = set(os.listdir("/proc/self/task")) - before
        names = {each: Path(f"/proc/self/task/{each}/comm").read_text() for each in tasks}
        own = (each for each in tasks if names[each] == "topocomm-reduce\n")
        return {
            each: re.findall(r"switches:\s+(\d+)", Path(f"/proc/self/task/{each}/status").read_text()) for each in own
        }

    before = set(os.listdir("/proc/self/task"))
    with topocomm.init(engine="copy", algorithm="ps") as comm:
        comm.all_reduce(placed(comm, np.ones(50_000, np.float32)))
        comm.synchronize()
        time.sleep(0.3)
        first = switches()
        time.sleep(0.3)
        return len(first), switches() == first


def test_the_first_rank_has_the_threads_and_they_sleep_while_the_job_is_idle():
    (threads, sleeps), (others, _) = on_ranks(threads_while_idle, 2, machine="pcie-no-p2p")
    assert 1 <= threads <= max(1, len(os.sched_getaffinity(0)) // 2)
    assert (sleeps, others) == (True, 0)
