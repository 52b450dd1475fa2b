"""Breaks the ordering of both CUDA engines on purpose, to show that the virtual GPUs would notice."""

from dataclasses import replace

import numpy as np
import pytest

import topocomm
from tests.support.gpus import to_gpus, to_host
from tests.support.measurements import learn, row
from tests.support.values import assert_same_bits, oracle, whole_numbers
from topocomm.api.base import world_of
from topocomm.collectives import Collective
from topocomm.runtime.cuda import kernels, scratch_layout
from topocomm.runtime.executor import CODES, COPY, FUSED, Schedule
from topocomm.runtime.tiling import tile
from topocomm.schedule import staging
from topocomm.schedule.compiler import compile_plan
from topocomm.schedule.placement import Placement
from topocomm.schedule.staging import Staging
from topocomm.tuning.candidates import Candidate
from topocomm.tuning.measure import Case

pytestmark = pytest.mark.usefixtures("one_engine")
GPUS = [0, 1, 2, 4]
COUNT = 8192


class Harness:
    """Gives an executor programs that no verifier has seen."""

    def __init__(self, virtual, engine, collective=Collective.ALL_REDUCE):
        self.virtual, self.communicator = virtual, topocomm.Communicator(GPUS, engine=engine)
        self.group = world_of(self.communicator).group
        self.executor = self.group.selector.executors[engine]
        plan = topocomm.plan(self.communicator.topology, "kl", "nvlink", collective=collective)
        self.program = compile_plan(plan, Placement.of(plan), Staging.COPY if engine == COPY else Staging.PUSH)
        self.key = Case(collective, "sum", 0, np.dtype(np.float32), COUNT, 4).key(deterministic=False)
        # This lets the C core read the arrays.
        self.key.numbers()
        self.executor.start(self.key)

    def problems(self, program, calls=1, pieces=4):
        prepared, arrays = (
            self.executor.prepare(self.key, Schedule(program, pieces, blocks=2)),
            to_gpus(whole_numbers(4, COUNT), GPUS),
        )
        for _ in range(calls):
            self.group.dispatcher.call(CODES[self.key.collective], "sum", 0, arrays, None, None, None, False, prepared)
        self.communicator.synchronize()
        return self.virtual.take_problems()

    def is_caught(self, program, **keywords):
        """A wait may be covered by chance, when a rank reads a later value of another flag than it had to."""
        return any(self.problems(program, **keywords) for _ in range(20))


@pytest.mark.parametrize("engine", [COPY, FUSED])
def test_the_deletion_of_any_wait_is_caught(virtual, engine):
    harness = Harness(virtual, engine)
    assert harness.problems(harness.program, calls=3) == []
    assert len(harness.program.waits) >= 8
    for wait in harness.program.waits:
        assert harness.is_caught(
            replace(harness.program, waits=tuple(each for each in harness.program.waits if each != wait))
        )
    harness.communicator.close()


def test_a_root_that_could_run_two_calls_ahead_is_caught(virtual, monkeypatch):
    harness = Harness(virtual, FUSED, Collective.BROADCAST)
    assert harness.problems(harness.program, calls=6, pieces=1) == []
    monkeypatch.setattr(scratch_layout.ScratchLayout, "handshakes", lambda *_: [])
    assert harness.is_caught(harness.program, calls=6, pieces=1)
    harness.communicator.close()


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("st.release.sys", "st.relaxed.sys"),
        pytest.param("ld.acquire.sys", "ld.relaxed.sys", marks=pytest.mark.full),
        pytest.param("st.release.sys", "st.release.gpu", marks=pytest.mark.full),
        pytest.param(
            "int i = lane(); i < table->wait_count;",
            "int i = lane(); i < table->wait_count - 1;",
            marks=pytest.mark.full,
        ),
    ],
)
def test_a_weakened_kernel_is_caught(virtual, monkeypatch, right, wrong):
    with_kernel(monkeypatch, (right, wrong))
    harness = Harness(virtual, FUSED)
    assert harness.is_caught(harness.program)
    harness.communicator.close()


@pytest.mark.parametrize("schedules", [40, pytest.param(1000, marks=pytest.mark.full)])
def test_all_reduce_is_right_under_random_schedules(virtual, monkeypatch, schedules):
    # So little room that the scratch is reused within each call.
    monkeypatch.setattr(staging, "GPU_SCRATCH_BYTES", 16 << 10)
    communicators = [topocomm.Communicator(GPUS, algorithm=name) for name in ("packing", "ring", "direct", "ps")]
    for seed in range(schedules):
        virtual.reseed(seed)
        inputs = whole_numbers(4, int(np.random.default_rng(seed).choice([1, 100, 3001, 20_000])), seed=seed)
        assert_same_bits(to_host(communicators[seed % 4].all_reduce(to_gpus(inputs, GPUS))), [sum(inputs)] * 4)
    for each in communicators:
        each.close()


@pytest.mark.parametrize("engine", ["fused", "copy"])
def test_a_message_larger_than_the_scratch_goes_through_it_in_pieces(gpus, monkeypatch, engine):
    monkeypatch.setattr(staging, "GPU_SCRATCH_BYTES", 256 << 10)
    inputs = whole_numbers(4, 200_001)
    with topocomm.Communicator(gpus, engine=engine) as communicator:
        assert_same_bits(to_host(communicator.all_reduce(to_gpus(inputs, gpus))), [sum(inputs)] * 4)


def with_kernel(monkeypatch, *changes):
    """Kernels are compiled from the source with each `(right, wrong)` replaced."""
    source = kernels.source

    def changed(short=None):
        text = source(short)
        for right, wrong in changes:
            assert text.count(right) == 1 or short
            text = text.replace(right, wrong)
        return text

    monkeypatch.setattr(kernels, "source", changed)
    monkeypatch.setattr(kernels, "_loaded", {})


def goes_wrong(calls):
    """Whether any of these low-latency calls, as collective and count, gives a wrong result or never ends."""
    communicator, pending = topocomm.Communicator([0, 1], algorithm="direct", timeout=3), []
    try:
        for seed, (collective, count) in enumerate(calls):
            inputs = whole_numbers(2, count, seed=seed)
            pending.append((to_gpus(inputs, [0, 1]), oracle(collective, inputs)))
        for (collective, _), (arrays, _) in zip(calls, pending, strict=True):
            getattr(communicator, collective)(arrays)
        communicator.close()
    except topocomm.CollectiveTimeoutError:
        return True
    return any(not np.array_equal(to_host(arrays), expected) for arrays, expected in pending)


@pytest.mark.full
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("(Flag)low == flag & (Flag)high == flag", "(Flag)low == flag"),
        ("return await_handshakes<false>(", "return true || await_handshakes<false>("),
        (" & two.has(flag)", ""),
        ("offset(call % LOW_LATENCY_BUFFERS * buffer_bytes + ", "offset("),
    ],
)
def test_a_weakened_low_latency_kernel_is_caught(virtual, monkeypatch, right, wrong):
    monkeypatch.setenv("TOPOCOMM_PROTOCOL", "low-latency")
    calls = [("all_reduce", 20)] * 8 + [("all_reduce", 9000)] * 12 + [("broadcast", 100)] * 40
    assert not goes_wrong(calls)
    with_kernel(monkeypatch, (right, wrong))
    assert any(goes_wrong(calls) for _ in range(20))


@pytest.mark.parametrize("refreshes", [True, False])
@pytest.mark.full
def test_flags_that_come_round_again_do_not_pass_for_new(virtual, monkeypatch, refreshes):
    """With flags of 8 bits, a long call comes every 256 calls, and finds its own flag where it last wrote."""
    monkeypatch.setenv("TOPOCOMM_PROTOCOL", "low-latency")
    monkeypatch.setattr(staging, "LOW_LATENCY_BUFFER_BYTES", 8 << 10)
    narrow = ("typedef u32 Flag;", "typedef u8 Flag;"), ("PERIOD = 16 *", "PERIOD = 2 *")
    with_kernel(monkeypatch, *narrow, *[("refresh_flags(rank", "if (false) refresh_flags(rank")] * (not refreshes))
    assert (
        goes_wrong(([("all_reduce", 360)] * 4 + [("all_reduce", 1)] * 252) * 2 + [("all_reduce", 360)] * 4) != refreshes
    )


@pytest.mark.parametrize("engine", [COPY, FUSED])
def test_the_cpus_of_two_sockets_reduce_in_two_levels(virtual, engine):
    inputs = whole_numbers(4, 30_001)
    with topocomm.Communicator(GPUS, engine=engine) as communicator:
        candidate = Candidate("ps", "in host memory, two levels", engine, piece_bytes=16 << 10)
        learn(communicator, row(128 << 10, candidate))
        assert_same_bits(to_host(communicator.all_reduce(to_gpus(inputs, GPUS))), [sum(inputs)] * 4)
        assert communicator.explain(128 << 10).to_dict()["choice"]["variant"] == candidate.variant


def test_no_slice_is_longer_than_a_kernel_can_count():
    plan = topocomm.plan(topocomm.Topology.load("dgx1-v100").select([0, 1]), "direct", collective="all_gather")
    program = compile_plan(plan, Placement.of(plan), Staging.ZERO_COPY)
    assert tile(program, 1 << 36, 1, 1, 1 << 20, lambda grains: 128 * grains).slice_limit * 128 == 1 << 30
