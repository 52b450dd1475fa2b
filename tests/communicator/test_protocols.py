"""Each protocol of the fused engine gives the same results, and keeps to what it was allowed."""

import os
import random

import numpy as np
import pytest

import topocomm
from bench import virtual_time
from tests.support import cases
from tests.support.commands import ANY, command, succeeded
from tests.support.gpus import hold_stream, to_gpus, to_host
from tests.support.ranks import alone, on_ranks
from tests.support.values import (
    COLLECTIVES,
    COMBINATIONS,
    assert_results,
    assert_same_bits,
    call_of,
    noise,
    oracle,
    uneven_case,
    whole_numbers,
)
from tools import vgpu
from topocomm import config
from topocomm.schedule import staging

PROTOCOLS = config.PROTOCOLS[1:]
ALGORITHMS = ("direct", "packing", "ring")


def like_flags(ranks, shape, dtype, seed):
    """Small whole numbers, as are the numbers of the calls so far, among the bits of zeros, NaN and every bit set."""
    generator = np.random.default_rng(seed)
    choices = np.array([*range(max(0, seed // 3 - 4), seed + 4), 0, 0x7FC00000, 0x80000000, 0xFFFFFFFF], np.uint32)
    return list(generator.choice(choices, (ranks, *shape)).view(dtype))


def random_case(ranks, seed):
    """A collective with its inputs and counts. Some ranks have nothing to send or to receive."""
    chooser = random.Random(seed)
    collective, rows = COLLECTIVES[seed % len(COLLECTIVES)], chooser.choice([1, 3, 70, 900, 3000])
    return collective, *uneven_case(collective, ranks, rows, (), np.int32, seed, like_flags), chooser.randrange(ranks)


@pytest.mark.parametrize("schedules", [24, pytest.param(1000, marks=pytest.mark.full)])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_collective_under_random_schedules(virtual, one_engine, monkeypatch, protocol, schedules):
    monkeypatch.setenv("TOPOCOMM_PROTOCOL", protocol)
    # So little room that it is reused within a call.
    monkeypatch.setattr(staging, "GPU_SCRATCH_BYTES", 32 << 10)
    monkeypatch.setattr(staging, "LOW_LATENCY_BUFFER_BYTES", 32 << 10)
    gpus, pending = [0, 1, 2, 4], []
    communicators = [topocomm.Communicator(gpus, algorithm=name) for name in ALGORITHMS]
    for seed in range(schedules):
        virtual.reseed(seed)
        collective, inputs, counts, root = random_case(4, seed)
        call = getattr(communicators[seed // 8 % 3], collective)
        results = call(to_gpus(inputs, gpus), **call_of(collective, "sum", root, counts))
        pending.append((results, oracle(collective, inputs, "sum", root, counts)))
        # Reading a result would keep the calls apart.
        while seed % 8 == 7 and pending:
            assert_results(*pending.pop())
    for each in communicators:
        assert each.explain(64).to_dict()["choice"]["protocol"] == protocol
        each.close()


def under_random_schedules(protocols, schedules):
    staging.GPU_SCRATCH_BYTES = staging.LOW_LATENCY_BUFFER_BYTES = 32 << 10
    for number, protocol in enumerate(protocols):
        os.environ["TOPOCOMM_PROTOCOL"], pending = protocol, []
        for turn in range(min(3, schedules // 8)):
            with topocomm.init("cuda", algorithm=ALGORITHMS[(number + turn) % 3], timeout=200) as comm:
                for seed in (each for each in range(schedules) if each // 8 % 3 == turn):
                    vgpu.is_active() and vgpu.reseed(seed * comm.size + comm.rank)
                    collective, inputs, counts, root = random_case(comm.size, seed)
                    own = counts[comm.rank] if collective == "all_to_all" else counts
                    array = cases.placed(comm, inputs[comm.rank])
                    result = getattr(comm, collective)(array, **call_of(collective, "sum", root, own))
                    pending.append(([result], [oracle(collective, inputs, "sum", root, counts)[comm.rank]]))
                    while seed % 8 == 7 and pending:
                        assert_results(*pending.pop())
    return True


@pytest.mark.parametrize(
    ("machine", "protocols", "schedules"),
    [
        pytest.param(ANY, PROTOCOLS, 8, marks=pytest.mark.any_gpu),
        ("pcie-no-p2p", ["low-latency"], 3),
        *(pytest.param("bridged-pairs", [each], 1000, marks=pytest.mark.full) for each in PROTOCOLS),
    ],
    ids=str,
)
def test_every_collective_across_processes(machine, protocols, schedules):
    env = {"TOPOCOMM_PROBE": "0"}
    assert on_ranks(under_random_schedules, 3, protocols, schedules, machine=machine, env=env) == [True] * 3


QUICK = [(np.dtype(dtype), op) for dtype, op in (("float16", "avg"), ("complex128", "prod"), ("uint8", "sum"))]


@pytest.mark.parametrize(
    ("dtype", "op"),
    [pytest.param(*each, marks=() if each in QUICK else pytest.mark.full) for each in COMBINATIONS],
    ids=str,
)
@pytest.mark.parametrize("protocol", ["push", "low-latency"])
def test_deterministic_bits_at_any_alignment(cupy, one_engine, monkeypatch, protocol, dtype, op):
    monkeypatch.setenv("TOPOCOMM_PROTOCOL", protocol)
    # More sources than are loaded together.
    gpus, count = [rank % min(2, cupy.cuda.runtime.getDeviceCount()) for rank in range(6)], 1100
    with topocomm.Communicator(gpus, deterministic=True, algorithm="direct") as comm:
        for seed in range(3):
            values = noise(6, count + 32, dtype, seed)
            starts = [(5 * seed + 3 * rank) % 17 for rank in range(6)]
            whole = to_gpus(values, gpus)
            comm.all_reduce([each[start : start + count] for each, start in zip(whole, starts, strict=True)], op)
            (expected, *_) = oracle("all_reduce", [v[s : s + count] for v, s in zip(values, starts, strict=True)], op)
            for before, after, start in zip(values, to_host(whole), starts, strict=True):
                before[start : start + count] = expected
                assert_same_bits(after, before)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_graph_replays_on_new_data_between_other_calls(cupy, gpus, one_engine, monkeypatch, protocol):
    monkeypatch.setenv("TOPOCOMM_PROTOCOL", protocol)
    devices, stream = [gpus[0]] * 3, cupy.cuda.Stream(non_blocking=True)
    arrays = to_gpus(whole_numbers(3, 500), devices)
    cupy.cuda.Device().synchronize()
    with topocomm.Communicator(devices) as comm, stream:
        comm.all_reduce(arrays)
        stream.begin_capture()
        comm.all_reduce(arrays)
        graph = stream.end_capture()
        for seed in range(6):
            values = whole_numbers(3, 500, seed=seed)
            for array, each in zip(arrays, values, strict=True):
                array.set(each)
            graph.launch()
            comm.broadcast(arrays, root=seed % 3)
            assert_same_bits(to_host(arrays), [sum(values)] * 3)


def test_small_and_large_calls_take_turns(cupy, gpus, without_nccl):
    with topocomm.Communicator(gpus) as comm:
        sizes = [5, 70_001, 300, 300, 70_001, 5] * 2
        values = [whole_numbers(4, size, seed=seed) for seed, size in enumerate(sizes)]
        results = [comm.all_reduce(to_gpus(each, gpus)) for each in values]
        for result, each in zip(results, values, strict=True):
            assert_same_bits(to_host(result), [sum(each)] * 4)


def trips(counts, nbytes):
    found = []
    for count in counts:
        with topocomm.Communicator(range(count)) as comm:
            seconds = virtual_time.virtual_seconds(comm, nbytes) - virtual_time.LAUNCH_SECONDS
            found.append(round(seconds / virtual_time.TRIP_SECONDS, 2))
    return found


@pytest.mark.full
def test_a_small_all_reduce_is_one_trip_on_fully_linked_gpus():
    found = alone(
        trips, [*range(2, 9)], 4 << 10, machine="hgx-h100", flags=["--timed", "--no-nccl"], env={"TOPOCOMM_PROBE": "0"}
    )
    assert all(1 <= each < 1.2 for each in found), found


@pytest.mark.full
def test_a_tiny_all_reduce_goes_through_host_memory_if_that_saves_trips():
    (found,) = alone(trips, [8], 64, machine="dgx1-v100", flags=["--timed", "--no-nccl"], env={"TOPOCOMM_PROBE": "0"})
    # NVLink alone would take four.
    assert 2 <= found < 2.5


def model_over_virtual_time(sizes):
    with topocomm.Communicator(engine="fused") as comm:
        return [
            virtual_time.modelled_seconds(virtual_time.chosen_plan(comm, size))
            / virtual_time.virtual_seconds(comm, size)
            for size in sizes
        ]


@pytest.mark.parametrize(
    ("machine", "sizes"),
    [
        ("bridged-pairs", [16 << 10, 1 << 20]),
        *(
            pytest.param(name, [16 << 10, 1 << 20, 16 << 20], marks=pytest.mark.full)
            for name in ("dgx1-v100", "gh200", "power9", "bridged-pairs", "pcie-10", "pcie-no-p2p")
        ),
        pytest.param("hgx-h100", [16 << 10, 1 << 20], marks=pytest.mark.full),
        pytest.param(
            "hgx-h100",
            [16 << 20],
            marks=[pytest.mark.full, pytest.mark.xfail(reason="The model ignores a GPU's own memory.", strict=True)],
        ),
    ],
    ids=str,
)
def test_the_simulator_agrees_with_the_kernels_virtual_time(machine, sizes):
    env = {"TOPOCOMM_PROBE": "0"}
    ratios = alone(model_over_virtual_time, sizes, machine=machine, flags=["--timed"], env=env)
    assert ratios == pytest.approx([1] * len(sizes), abs=0.2)


@pytest.mark.parametrize(
    ("level", "direct"),
    [
        ("LOC", set()),
        ("NVL", set()),
        ("1", {"0-1"}),
        ("PXB", {"0-1"}),
        ("SYS", {"0-1", "0-5", "1-5"}),
        ("?", {"0-1", "0-5", "1-5"}),
    ],
)
def test_nccl_p2p_level_limits_peer_access(level, direct):
    assert (
        set(alone(peers, [0, 1, 5], machine="pcie-10", env={"NCCL_P2P_LEVEL": level, "TOPOCOMM_PROBE": "0"})) == direct
    )


def peers(gpus):
    from topocomm.topology.machine import layout_of

    with topocomm.Communicator(gpus) as comm:
        pairs = [layout_of(each).peer_access for each in (comm.topology, topocomm.Topology.load().select(gpus))]
    assert pairs[0] == pairs[1]
    return [f"{one}-{other}" for (one, other), is_direct in pairs[0].items() if is_direct]


def largest_launch(engine, max_blocks):
    with topocomm.Communicator([0, 0, 1], engine=engine, max_blocks=max_blocks) as comm:
        vgpu.take_largest_grid()
        for count in (4000, 200_000):
            values = whole_numbers(3, count)
            assert_same_bits(to_host(comm.all_reduce(to_gpus(values, [0, 0, 1]))), [sum(values)] * 3)
    return vgpu.take_largest_grid()


@pytest.mark.parametrize("engine", ["fused", "copy"])
def test_max_blocks_caps_every_launch(virtual, one_engine, engine):
    assert largest_launch(engine, 3) <= 3 < largest_launch(engine, None)


def test_two_communicators_fit_on_the_gpus_in_either_order(virtual, cupy, one_engine):
    """Each GPU starts another's call first. If that could fill the GPU, neither would ever end."""
    values, streams = whole_numbers(2, 60_000), []
    with topocomm.Communicator([0, 3], timeout=20) as one, topocomm.Communicator([0, 3], timeout=20) as other:
        arrays = [comm.all_reduce(to_gpus(values, [0, 3])) for comm in (one, other)]
        holds = []
        for device in (0, 3, 0, 3):
            with cupy.cuda.Device(device):
                cupy.cuda.Device().synchronize()
                hold_stream()[0] = 1
                streams.append(cupy.cuda.Stream(non_blocking=True))
        for device, stream in ((0, streams[0]), (3, streams[3])):
            with cupy.cuda.Device(device), stream:
                holds.append(hold_stream())
        one.all_reduce(arrays[0], stream=streams[:2])
        other.all_reduce(arrays[1], stream=streams[2:])
        virtual.calls()
        for each in holds:
            each[0] = 1
    assert_same_bits(to_host([*arrays[0], *arrays[1]]), [2 * sum(values)] * 4)


def test_bad_limits_are_refused(cupy, monkeypatch):
    for bad in (0, -1, 1.5, True, "4"):
        with pytest.raises(ValueError, match="whole number of blocks"):
            topocomm.Communicator([0], max_blocks=bad)
    with pytest.raises(ValueError, match="3 ranks share a GPU"):
        topocomm.Communicator([0, 0, 0], max_blocks=2)
    with pytest.raises(ValueError, match="NCCL would not keep to max_blocks"):
        topocomm.Communicator([0], algorithm="nccl", max_blocks=2)
    for name, value in {"TOPOCOMM_MAX_BLOCKS": "few", "TOPOCOMM_PROTOCOL": "LL"}.items():
        monkeypatch.setenv(name, value)
        with pytest.raises(ValueError, match=value):
            topocomm.Communicator([0])
        monkeypatch.delenv(name)


def test_a_plan_names_its_protocol_and_blocks():
    assert "by the low-latency protocol on 1 block" in succeeded(
        command("plan", "--topology", "hgx-a100", "--size", "8")
    )
