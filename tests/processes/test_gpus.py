import re
import time

import numpy as np
import pytest

import topocomm
from tests.support import cases
from tests.support.cases import placed
from tests.support.commands import ANY
from tests.support.gpus import ORDERING, hold_stream, to_gpus
from tests.support.ranks import PROMPT_SECONDS, die, on_ranks, raised
from tests.support.values import COLLECTIVES, assert_results, assert_same_bits, call_of, oracle, whole_numbers
from tools import vgpu
from topocomm.planning.planner import SHAPES

MACHINES = {"dgx1-v100": 8, "hgx-h100": 8, "bridged-pairs": 4, "pcie-no-p2p": 4, "pcie-10": 10}
QUICK_MACHINES = ("pcie-no-p2p",)
ANY_AND_STAGED = [pytest.param(ANY, marks=pytest.mark.any_gpu), "pcie-no-p2p"]


def in_one_process(algorithms):
    for seed, algorithm in enumerate(algorithms):
        with topocomm.Communicator(algorithm=algorithm) as comm:
            for collective in COLLECTIVES:
                inputs = whole_numbers(comm.size, comm.size * 1500, seed=seed)
                results = getattr(comm, collective)(to_gpus(inputs, range(comm.size)), **call_of(collective, root=1))
                assert_results(results, oracle(collective, inputs, root=1))
    return comm.size


@pytest.mark.parametrize(
    "algorithms", [["packing"], pytest.param(["auto", *SHAPES], marks=pytest.mark.full)], ids=["packing", "all"]
)
@pytest.mark.parametrize(
    ("machine", "ranks"),
    [pytest.param(*each, marks=[pytest.mark.full] * (each[0] not in QUICK_MACHINES)) for each in MACHINES.items()],
)
def test_every_collective_on_every_machine_in_both_process_models(machine, ranks, algorithms):
    devices = on_ranks(
        cases.every_algorithm, ranks, "cuda", None, algorithms, 3000, machine=machine, flags=["--shuffle"]
    )
    assert devices == [f"cuda:{rank}" for rank in range(ranks)]
    assert on_ranks(in_one_process, 0, algorithms, machine=machine) == [ranks]


@pytest.mark.parametrize("env", [{}, {"NCCL_P2P_DISABLE": "1"}, {"CUDA_VISIBLE_DEVICES": "0"}], ids=str)
@pytest.mark.any_gpu
@pytest.mark.full
def test_the_parameter_server_and_the_ring(env):
    assert len(on_ranks(cases.every_algorithm, 3, "cuda", None, ["ps", "ring"], 20_000, machine=ANY, env=env)) == 3


@pytest.mark.any_gpu
@pytest.mark.full
def test_deterministic_bits_across_processes():
    combinations = [("float32", "sum"), ("float16", "avg")]
    assert on_ranks(cases.deterministic_bits, 5, "cuda", combinations, [1001], machine=ANY) == [True] * 5


@pytest.mark.parametrize("case", [cases.arrays_from_empty, cases.sends, cases.queued_calls])
@pytest.mark.parametrize("machine", ANY_AND_STAGED)
def test_zero_copy_sends_and_asynchronous_calls(case, machine):
    count, own_paths = 300_001 if case is cases.sends else 9001, {"TOPOCOMM_MAX_BLOCKS": "32"}
    assert on_ranks(case, 3, "cuda", count, machine=machine, env=own_paths) == [True] * 3


@pytest.mark.any_gpu
def test_split():
    assert on_ranks(cases.splits, 5, "cuda", machine=ANY) == [[4, 0], [3, 1], None, [3, 1], [4, 0]]


def random_schedules(schedules):
    with topocomm.init(algorithm="packing") as trees, topocomm.init(algorithm="ps") as server:
        for seed in range(schedules):
            vgpu.reseed(seed * 10 + trees.rank)
            inputs = whole_numbers(trees.size, [1, 3001, 20_000][seed % 3], seed=seed)
            assert_same_bits((trees, server)[seed % 2].all_reduce(placed(trees, inputs[trees.rank])).get(), sum(inputs))
    return True


@pytest.mark.parametrize("schedules", [20, pytest.param(1000, marks=pytest.mark.full)])
@pytest.mark.usefixtures("one_engine")
def test_all_reduce_under_random_schedules(schedules):
    assert on_ranks(random_schedules, 4, schedules, machine="bridged-pairs") == [True] * 4


def repeated():
    with topocomm.init() as comm:
        array = comm.all_reduce(placed(comm, np.ones(100, np.float32)))
        comm.synchronize()
        vgpu.reset_counters()
        for _ in range(10):
            comm.all_reduce(array)
        error = raised(comm.all_reduce, array[comm.rank :])
        return vgpu.calls(), error, float(array.get()[0])


@pytest.mark.usefixtures("one_engine")
def test_a_repeated_call_is_one_launch_and_a_mismatch_launches_nothing():
    for calls, error, value in on_ranks(repeated, 2, machine="dgx1-v100"):
        assert calls.pop("cuLaunchKernelEx") == 10
        assert calls.keys() <= ORDERING
        assert re.match(r"MismatchError: .*rank 1 passed the shape \[99\]", error)
        assert value == 2**11


def captured():
    import cupy

    with topocomm.init(algorithm="ps") as comm, cupy.cuda.Device(int(comm.device[5:])):
        inputs = whole_numbers(comm.size, 5000)
        array, stream = placed(comm, inputs[comm.rank]), cupy.cuda.Stream(non_blocking=True)
        cupy.cuda.Device().synchronize()
        with stream:
            stream.begin_capture()
            comm.all_reduce(array[::2], "sum")
            graph = stream.end_capture()
            for _ in range(2):
                graph.launch()
                comm.all_reduce(array[1::2])
            graph.launch()
            result = array.get()
        assert_same_bits(result[::2], sum(inputs)[::2] * comm.size**2)
        assert_same_bits(result[1::2], sum(inputs)[1::2] * comm.size)
    return True


@pytest.mark.parametrize("machine", ANY_AND_STAGED)
def test_a_call_can_be_replayed_from_a_graph_between_other_calls(machine):
    assert on_ranks(captured, 3, machine=machine) == [True] * 3


def killed_in_a_collective(algorithm):
    with topocomm.init(algorithm=algorithm) as comm:
        array = comm.all_reduce(placed(comm, np.ones(50_000, np.float32)))
        comm.synchronize()
        if comm.rank == 1:
            with array.device:
                _flag = hold_stream()
        comm.all_reduce(array)
        # The hosts have agreed, so the others' kernels are left waiting.
        if comm.rank == 1:
            die()
        started = time.monotonic()
        return (
            raised(comm.synchronize),
            time.monotonic() - started,
            bool(np.isnan(array.get()).all()),
            raised(comm.barrier),
        )


@pytest.mark.parametrize(("machine", "algorithm"), [("dgx1-v100", "auto"), ("pcie-no-p2p", "ps")])
@pytest.mark.usefixtures("one_engine")
def test_the_survivors_kernels_end_and_they_raise(machine, algorithm):
    results = on_ranks(killed_in_a_collective, 3, algorithm, machine=machine)
    assert results.pop(1) is None
    for error, seconds, is_spoilt, later in results:
        assert re.match("PeerLostError: .*rank 1 ended", error)
        assert seconds < PROMPT_SECONDS
        assert is_spoilt
        assert "stays failed" in later


def over_a_dead_link():
    with topocomm.init(timeout=5) as comm:
        comm.all_reduce(placed(comm, np.ones(10, np.float32)))
        return raised(comm.synchronize)


@pytest.mark.usefixtures("one_engine")
@pytest.mark.full
def test_a_link_that_delivers_nothing_ends_in_a_time_out():
    _, error = on_ranks(over_a_dead_link, 2, machine="dgx1-v100", flags=["--fault", "drop:0-1"])
    assert re.match("CollectiveTimeoutError: .*a kernel waited for rank 0", error)
