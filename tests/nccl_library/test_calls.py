"""What the library serves, in each way that NCCL programs call."""

import ctypes
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import topocomm
from tests.support import measurements, nccl
from tests.support.commands import command, succeeded
from tests.support.nccl import Comm, group, hear, join, meet, tell
from tests.support.nccl_jobs import OURS, check_shift, check_sum, job, reached_nccl
from tests.support.ranks import rank
from tests.support.values import assert_same_bits, left_to_right, noise, whole_numbers
from tools import vgpu
from topocomm.polling import poll
from topocomm.runtime.arithmetic import named_type
from topocomm.tuning.candidates import NCCL, Candidate


def every_collective(dtype, op, counts):
    comm, dtype, root = join(), named_type(dtype), 1
    own, size = comm.rank, comm.size
    for count, is_in_place in ((count, each) for count in counts for each in (False, True)):
        inputs = whole_numbers(size, (size, count), dtype, seed=count)
        total = left_to_right(inputs, op)
        cases = {
            "AllReduce": (..., ..., total, size * count, op),
            "Reduce": (..., ..., total if own == root else None, size * count, op, root),
            "ReduceScatter": (..., own, total[own], count, op),
            "AllGather": (own, ..., np.stack([each[at] for at, each in enumerate(inputs)]), count),
            "Broadcast": (..., ..., inputs[root], size * count, root),
        }
        for name, (read, written, expected, *arguments) in cases.items():
            source = comm.array(inputs[own])
            target = source if is_in_place else comm.array(np.zeros_like(total))
            comm.call(name, source[read], target[written], *arguments)
            if expected is not None:
                assert_same_bits(comm.values(target[written]), expected)
            if not is_in_place or expected is None:
                assert_same_bits(comm.values(source), inputs[own])
    comm.destroy()
    return reached_nccl()


@pytest.mark.parametrize(
    ("machine", "env", "dtype", "op"),
    [
        ("dgx1-v100", {}, "float32", "sum"),
        ("pcie-no-p2p", {"TOPOCOMM_ALGORITHM": "ps"}, "float32", "sum"),
        pytest.param("bridged-pairs", {"TOPOCOMM_ENGINE": "copy"}, "bfloat16", "sum", marks=pytest.mark.full),
        pytest.param("hgx-h100", {"TOPOCOMM_ALGORITHM": "ring"}, "int32", "max", marks=pytest.mark.full),
    ],
)
def test_every_collective_in_place_and_out_of_place(machine, env, dtype, op):
    assert job(every_collective, 3, dtype, op, [3, 4100], machine=machine, env=OURS | env) == [0] * 3


def from_one_thread(count):
    comms = Comm.for_all([2, 0, 1])
    check_sum(comms, count)
    check_shift(comms)
    for at in (1, 2, 0):
        comms[at].destroy()
    return reached_nccl(), [vgpu.allocated_bytes(each) < 64 << 20 for each in range(3)]


@pytest.mark.parametrize(("engine", "count"), [("fused", 1000), ("copy", 1_100_000)])
def test_one_thread_for_all_gpus_with_mixed_groups(engine, count):
    assert job(from_one_thread, 1, count, env=OURS | {"TOPOCOMM_ENGINE": engine}) == [[0, [True] * 3]]


def from_threads():
    """Two processes, each with a thread for each of its two GPUs."""
    if rank() == 0:
        tell("id", bytes(nccl.new_id()))
    identity = nccl.UniqueId.from_buffer_copy(hear("id"))

    def run(own):
        comm = Comm.create(identity, 4, own, own)
        for seed in range(5):
            check_sum([comm], seed=seed)
        comm.destroy()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, (2 * rank(), 2 * rank() + 1)))
    return reached_nccl()


def test_a_thread_for_each_gpu_in_two_processes():
    assert job(from_threads, 2) == [0, 0]


def in_graphs():
    comm, inputs = join(), whole_numbers(2, 1000)
    array, integers = comm.array(inputs[comm.rank]), comm.array(np.int32([4, 8]) * comm.rank)
    # Rank 1 begins only once rank 0 has its whole graph.
    if comm.rank:
        hear("captured")
    comm.stream.begin_capture()
    comm.all_reduce(array), comm.all_reduce(integers, "avg"), comm.all_reduce(array)
    graph = comm.stream.end_capture()
    tell("captured")
    for replay in range(7):
        array.set(replay * inputs[comm.rank], comm.stream)
        graph.launch(comm.stream)
        assert_same_bits(comm.values(array), 2 * (replay * sum(inputs)))
        check_sum([comm], seed=replay)
    assert comm.values(integers).tolist() == [2, 4]
    return reached_nccl()


@pytest.mark.parametrize("env", [{}, {"TOPOCOMM_PROTOCOL": "push"}, {"TOPOCOMM_ENGINE": "copy"}], ids=str)
def test_graphs_are_served_and_the_summary_counts_their_replays(env):
    outcome = job(in_graphs, 2, env=OURS | env)
    assert outcome == [1, 1]
    assert re.search(r"rank 0: all_reduce: 14 calls, 54.69 KiB, by direct.*, in replays of graphs\n", outcome.stderr)
    assert "all_reduce: 7 calls, 56 B, by nccl, in replays of graphs, as topocomm has no avg of int32" in outcome.stderr
    assert "rank 1:" not in outcome.stderr


def without_blocking():
    if rank() == 2:
        hear("returned")
    comm = join(blocks=False)
    if rank() == 0:
        assert comm.state == nccl.IN_PROGRESS
        tell("returned")
    check_sum([comm.ready()])
    part = comm.split(-1 if rank() == 1 else 5, key=-rank())
    comm.ready()
    if rank() != 1:
        assert part.ready().rank == 1 - rank() // 2
        check_sum([part])
    # The parent goes first, and each rank by itself.
    if rank():
        hear(f"destroyed{rank() - 1}")
    comm.destroy()
    tell(f"destroyed{rank()}")
    if rank() != 1:
        check_sum([part], seed=1)
        part.abort()
    return reached_nccl()


def test_creation_that_does_not_block_splits_and_destruction_in_any_order():
    assert job(without_blocking, 3) == [0] * 3


def ahead_of_the_other():
    import cupy

    comm, inputs = join(), [whole_numbers(2, count) for count in (256, 4096, 60_000, 256)]
    kernel = cupy.RawKernel('extern "C" __global__ void compute() {}', "compute")
    other = cupy.cuda.Stream(non_blocking=True)
    kernel((1,), (1,), ())
    arrays = [comm.array(each[comm.rank]) for each in inputs]
    comm.stream.synchronize()
    if comm.rank:
        hear("called")
    comm.all_reduce(arrays[0])
    if not comm.rank:
        kernel((1,), (1,), (), stream=other)
        assert poll(lambda: other.done, 20)
        assert not comm.stream.done
    for each in arrays[1:]:
        comm.all_reduce(each)
    tell("called")
    assert_same_bits(np.hstack([comm.values(each) for each in arrays]), np.hstack([sum(each) for each in inputs]))
    return reached_nccl()


def test_not_even_the_first_calls_wait_for_another_host_or_hold_up_other_streams():
    assert job(ahead_of_the_other, 2, env=OURS | {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}) == [0, 0]


def as_measured():
    """Ours takes 1 us up to 16 KiB, and NCCL 4 us. At 1 MiB NCCL is faster."""
    own, slow = Candidate("direct", "one-shot", "fused", protocol="low-latency"), Candidate("ring", "", "fused")
    with topocomm.Communicator([0, 1]) as comm:
        small = (measurements.row(nbytes, own, slow, slow._replace(blocks=2), NCCL) for nbytes in (1 << 10, 16 << 10))
        measurements.store(comm, *small, measurements.row(1 << 20, NCCL, own))
    comms, found = Comm.for_all([0, 1]), []

    def note():
        found.append([reached_nccl(), vgpu.allocated_bytes(0) > 32 << 20])
        vgpu.reset_counters()

    vgpu.reset_counters()
    for count in (1 << 18, 1000):
        check_sum(comms, count)
        note()
    for calls in (3, 5):
        inputs = whole_numbers(2, (calls, 1024))
        arrays = [comm.array(each) for comm, each in zip(comms, inputs, strict=True)]
        with group():
            for comm, array in zip(comms, arrays, strict=True):
                for row in array:
                    comm.all_reduce(row)
        assert_same_bits([comm.values(each) for comm, each in zip(comms, arrays, strict=True)], [sum(inputs)] * 2)
        note()
    for comm, array in zip(comms, arrays, strict=True):
        place, window = nccl.address(array.data.ptr), ctypes.byref(nccl.address())
        nccl.checked(nccl.library().ncclCommWindowRegister(comm.handle, place, ctypes.c_size_t(4096), window, 1))
    check_sum(comms)
    note()
    return found


def test_it_takes_what_was_measured_to_be_faster_and_no_memory_before_that():
    outcome = job(as_measured, 1, env={"TOPOCOMM_PROBE": "0"})
    assert outcome == [[[2, False], [0, True], [0, True], [10, True], [2, True]]]
    assert "rank 0: saved 12.0 us against NCCL's 16.0 us for 4 calls" in outcome.stderr


def deterministic():
    comm, inputs = join(), noise(3, 5000)
    assert_same_bits(comm.values(comm.all_reduce(comm.array(inputs[comm.rank]))), left_to_right(inputs))
    with pytest.raises(nccl.NcclError, match=r"TOPOCOMM_DETERMINISTIC .* no avg of int32"):
        comm.all_reduce(comm.array(np.int32([1])), "avg")
    check_shift([comm])
    return reached_nccl()


def test_deterministic_keeps_every_reduction_from_nccl():
    assert job(deterministic, 3, env={"TOPOCOMM_DETERMINISTIC": "1", "TOPOCOMM_PROBE": "0"}) == [0] * 3


def within_limits():
    comm, found = join(), []
    for count in (15_000, 20_000):
        array = comm.all_reduce(comm.array(np.full(count, 1 + 2**-12, np.float32)))
        found.append(set(comm.values(array).tolist()).pop())
    check_shift([comm], 100)
    return *found, vgpu.take_largest_grid()


def test_the_wire_max_blocks_and_traces_apply(tmp_path):
    env = OURS | {"TOPOCOMM_WIRE": "bf16", "TOPOCOMM_MAX_BLOCKS": "2", "TOPOCOMM_TRACE": str(tmp_path)}
    assert job(within_limits, 2, env=env) == [[2 + 2**-11, 2, 2]] * 2
    rows = json.loads(succeeded(command("report", tmp_path, "--json")))["calls"]
    assert sum(row["calls"] for row in rows if row["call"] == "all_reduce") == 3
    assert {(row["call"], row["path"]) for row in rows} >= {("send", "nccl"), ("recv", "nccl")}


def making_many(count):
    def held():
        """By the program, and by its helper."""
        folders = [Path("/proc/self"), Path(f"/proc/{nccl.helper_pid()}")]
        files = [len(os.listdir(folder / each)) for folder in folders for each in ("fd", "task")]
        return [
            vgpu.allocated_bytes(rank()),
            *files,
            *((each / "maps").read_text().count("memfd:topocomm") for each in folders),
        ]

    first = join()
    array = first.array(np.ones(256, np.float32))
    before = held()
    for number in range(count):
        comm = join(f"id{number}") if number % 2 else first.split(0)
        comm.stream = first.stream
        array.set(np.ones(256, np.float32), comm.stream)
        assert set(comm.values(comm.all_reduce(array))) == {2}
        comm.abort() if number % 3 else comm.destroy()
    meet("done")
    assert poll(lambda: all(now <= then for now, then in zip(held(), before, strict=True)), 30), (held(), before)
    return reached_nccl()


@pytest.mark.parametrize("count", [12, pytest.param(1000, marks=pytest.mark.full)])
def test_communicators_that_come_and_go_leak_nothing(count):
    assert job(making_many, 2, count) == [0, 0]
