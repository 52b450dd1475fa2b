import gc
import json
import os
import shutil
import subprocess
import tracemalloc

import numpy as np
import pytest

import topocomm
from tests.support import cases
from tests.support.gpus import watch_uncached_calls
from tests.support.ranks import on_ranks, raised
from tests.support.values import (
    COLLECTIVES,
    COMBINATIONS,
    HALVES,
    assert_results,
    assert_same_bits,
    call_of,
    left_to_right,
    noise,
    oracle,
    whole_numbers,
)
from topocomm.api.base import world_of
from topocomm.core import _native
from topocomm.planning.planner import SHAPES
from topocomm.runtime.host import rounds


@pytest.mark.parametrize("ranks", [1, 2, 3, pytest.param(5, marks=pytest.mark.full)])
def test_every_collective_type_and_op_gives_the_deterministic_bits(ranks):
    assert on_ranks(cases.deterministic_bits, ranks, "cpu", None, [1, 5, 1000, 50_000]) == [True] * ranks


@pytest.mark.parametrize(
    ("ranks", "topology"), [(3, None), (4, "pcie-no-p2p"), pytest.param(8, "dgx1-v100", marks=pytest.mark.full)]
)
def test_every_algorithm_runs_between_processes(ranks, topology):
    assert on_ranks(cases.every_algorithm, ranks, "cpu", topology, SHAPES, 100_000) == ["cpu"] * ranks


@pytest.mark.parametrize("case", [cases.arrays_from_empty, cases.sends, cases.queued_calls])
@pytest.mark.parametrize("ranks", [2, 3])
def test_zero_copy_sends_and_asynchronous_calls(case, ranks):
    assert on_ranks(case, ranks, "cpu", 400_003) == [True] * ranks


def in_several_pieces(instruction_set):
    """Steps take turns within a round, except where an array is strided: here rank 1's, in every other call."""
    _native.instruction_sets = lambda: (instruction_set,)
    with topocomm.init("cpu", deterministic=True) as comm:
        for number, (dtype, op) in enumerate(COMBINATIONS):
            inputs = noise(2, 1_700_000 // np.dtype(dtype).itemsize + number, dtype, seed=number)
            own = np.repeat(inputs[1], 2)[::2] if comm.rank and number % 2 else inputs[comm.rank].copy()
            assert_same_bits(comm.all_reduce(own, op), left_to_right(inputs, op))
    return True


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
def test_long_messages_have_numpys_bits_in_every_type(instruction_set):
    assert on_ranks(in_several_pieces, 2, instruction_set) == [True] * 2


def past_the_caches():
    """The first rounds of such a call try streamed and ordinary stores in turn."""
    with topocomm.init("cpu") as comm:
        for collective in ("all_gather", "reduce_scatter", "broadcast", "all_to_all"):
            inputs = whole_numbers(2, 2 * 2_200_003)
            expected = oracle(collective, inputs, root=1)[comm.rank]
            out = None if collective == "broadcast" else np.empty(expected.size + 1, expected.dtype)[1:]
            result = getattr(comm, collective)(inputs[comm.rank], out=out, **call_of(collective, root=1))
            assert_results([result], [expected])
    return inputs[0].nbytes


def test_outputs_that_may_be_streamed_are_right():
    assert min(on_ranks(past_the_caches, 2)) > rounds._UNCACHED_BYTES


def test_split_groups_by_color_and_orders_by_key():
    assert on_ranks(cases.splits, 5, "cpu") == [[4, 0], [3, 1], None, [3, 1], [4, 0]]


def repeated_calls():
    """The same few calls in a random order, on new data each time, so that all go through the call cache."""
    chooser = np.random.default_rng(0)
    with topocomm.init("cpu") as comm:
        slow = watch_uncached_calls(comm)
        for seed in range(1200):
            if seed == 900:
                slow.clear()
            collective = str(chooser.choice([name for name in COLLECTIVES if name != "gather"]))
            inputs = whole_numbers(
                comm.size, comm.size * chooser.choice([1, 300, 20_000, 200_000], p=[0.3, 0.3, 0.3, 0.1]), seed=seed
            )
            expected = oracle(collective, inputs, root=1)
            out = None if collective in ("all_reduce", "broadcast") else np.empty_like(expected[1])
            result = getattr(comm, collective)(inputs[comm.rank].copy(), out=out, **call_of(collective, root=1))
            assert_results([result], [expected[comm.rank]])
    return len(slow)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.full)])
def test_a_repeated_call_is_right_and_skips_python(ranks):
    assert on_ranks(repeated_calls, ranks) == [0] * ranks


def a_root_that_changes():
    with topocomm.init("cpu") as comm:
        root = np.array(0)
        first = comm.broadcast(np.array([comm.rank]), root).item()
        root += 1
        return first, comm.broadcast(np.array([comm.rank]), root).item()


def test_a_root_that_changes_in_place_is_not_taken_for_the_old_one():
    assert on_ranks(a_root_that_changes, 2) == [[0, 1]] * 2


def odd_arrays():
    with topocomm.init("cpu") as comm:
        inputs = whole_numbers(3, (40, 700))
        frame = np.full((80, 702), -1, np.float32)
        own = [inputs[0].copy(), np.asfortranarray(inputs[1]), frame[::-2, 1:-1]][comm.rank]
        own[...] = inputs[comm.rank]
        assert_same_bits(comm.all_reduce(own).copy(), sum(inputs))
        assert (frame[::2] == -1).all()

        special = np.array([[np.nan, np.inf, np.inf, 1], [1, 1, -np.inf, 2], [1, 1, 1, 3]])[comm.rank]
        assert_same_bits(comm.all_reduce(special.copy()), np.array([np.nan, np.inf, np.nan, 6]))
        assert_same_bits(comm.all_reduce(special.copy(), "min"), np.array([np.nan, 1, -np.inf, 1]))
        for dtype in HALVES:
            every_value = np.arange(65536, dtype=np.uint16).view(dtype)
            assert_same_bits(comm.all_reduce(every_value.copy(), "avg"), every_value)
        assert comm.all_reduce(np.empty((0, 3))).shape == (0, 3)
        assert comm.all_reduce(bytearray([comm.rank, 255])) == bytearray([3, 253])
        assert comm.all_gather(np.array(comm.rank)).tolist() == [0, 1, 2]
        return comm.scatter(np.arange(6.0) if comm.rank == 1 else None, 1, out=np.empty(2)).tolist()


def test_memory_orders_special_values_and_empty_arrays():
    assert on_ranks(odd_arrays, 3) == [[0, 1], [2, 3], [4, 5]]


def more_than_two_billion_elements():
    period = (np.arange(251) * 7).astype(np.uint8)
    with topocomm.init("cpu") as comm:
        array = np.tile(period * np.uint8(comm.rank + 1), 2**31 // 251 + 1000)
        return bool((comm.all_reduce(array).reshape(-1, 251) == period * np.uint8(3)).all())


@pytest.mark.full
def test_counts_above_32_bits():
    assert on_ranks(more_than_two_billion_elements, 2) == [True, True]


def _status(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith(field))


def large_arrays(mib):
    with topocomm.init("cpu") as comm:
        pattern = np.arange(1024, dtype=np.float32)
        array = np.tile(pattern + comm.rank, (mib << 8, 1))
        assert (comm.all_reduce(array) == 8 * pattern + 28).all()
        comm.barrier()
        return os.fstat(world_of(comm).state._file).st_blocks * 512


@pytest.mark.parametrize("mib", [16, pytest.param(256, marks=pytest.mark.full)])
def test_eight_ranks_need_little_shared_memory(mib):
    small = ("unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"', "sh")
    can_mount = shutil.which("unshare") and not subprocess.run([*small, "true"], capture_output=True).returncode
    assert max(on_ranks(large_arrays, 8, mib, prefix=small if can_mount else ())) < 40 << 20


def many_calls(calls):
    """The growth over a third of the calls. A leak shows in each third, and a buffer that is made late in one."""
    with topocomm.init("cpu") as comm:
        array, sizes = np.zeros(64, np.float32), []
        tracemalloc.start()
        for _ in range(3):
            for number in range(calls // 3):
                comm.all_reduce(array if number % 100 else array[::2], async_op=number % 1000 == 0)
            gc.collect()  # It also empties the interpreter's free lists.
            sizes.append((_status("VmRSS"), tracemalloc.get_traced_memory()[0]))
        return np.diff(sizes, axis=0).min(axis=0).tolist()


@pytest.mark.parametrize("calls", [100_000, pytest.param(1_000_000, marks=pytest.mark.full)])
def test_memory_stays_flat(calls):
    for resident, traced in on_ranks(many_calls, 2, calls):
        assert resident < 256 << 10
        assert traced < 16 << 10


def dropped_arrays():
    with topocomm.init("cpu") as comm:
        kept = comm.empty((3, 5), "bfloat16")
        kept[...] = comm.rank
        for _ in range(20):
            comm.empty(8 << 20, np.uint8).fill(1)
        held = _status("RssShmem")
    return held, float(kept.sum())


def test_empty_gives_memory_back_and_its_arrays_outlive_the_communicator():
    results = on_ranks(dropped_arrays, 2)
    assert [total for _, total in results] == [0, 15]
    assert all(held < 4 << 20 for held, _ in results)


def traced_calls():
    comm = topocomm.init("cpu")
    for _ in range(3):
        comm.all_reduce(np.zeros(10))
    comm.barrier()


def test_each_rank_leaves_a_whole_trace_and_a_log_even_without_closing(tmp_path):
    outcome = on_ranks(traced_calls, 2, env={"TOPOCOMM_TRACE": str(tmp_path / "new"), "TOPOCOMM_LOG": "info"})
    assert "all_reduce of 80 B: direct, one-shot" in outcome.stderr
    traces = [json.loads(path.read_text())["traceEvents"][1:] for path in sorted((tmp_path / "new").iterdir())]
    for rank, events in enumerate(traces):
        assert [(e["pid"], e["name"], e["args"]["bytes"]) for e in events] == [(rank, "all_reduce", 80)] * 3 + [
            (rank, "barrier", 0)
        ]
    assert len(traces) == 2


def short_gathers():
    """Their data leaves before the ranks have agreed, and their own part is copied afterwards."""
    with topocomm.init("cpu") as comm:
        inputs, rank = whole_numbers(comm.size, 50), comm.rank
        for step in (1, 2, 1):
            out = np.full(comm.size * 50 * step, -1, np.float32)
            dtype = "i4" if rank else "f4"
            error = raised(comm.all_gather, inputs[rank].view(dtype), out=out.view(dtype)[::step])
            assert (error.partition(":")[0], set(out)) == ("MismatchError", {-1})
            comm.all_gather(np.repeat(inputs[rank], step)[::step], out=out[::step])
            assert_same_bits(out[::step], np.concatenate(inputs))
            assert step == 1 or set(out[1::2]) == {-1}
    return True


def test_a_short_gather_that_is_refused_writes_nothing():
    assert on_ranks(short_gathers, 3) == [True] * 3


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_narrow_wire(ranks):
    assert len(set(on_ranks(cases.narrow_sums, ranks, "cpu", 300_032))) == 1
