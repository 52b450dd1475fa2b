import array
import os
import signal
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.ranks import alone, raised
from tests.support.values import (
    COMBINATIONS,
    HALVES,
    assert_close,
    assert_same_bits,
    left_to_right,
    noise,
    whole_numbers,
)
from topocomm import Communicator, Topology


@pytest.fixture(scope="module")
def dgx():
    with Communicator(["cpu"] * 8, topology="dgx1-v100") as communicator:
        yield communicator


@pytest.fixture(scope="module")
def exact():
    with Communicator(["cpu"] * 8, topology="dgx1-v100", deterministic=True) as communicator:
        yield communicator


@pytest.mark.parametrize(("dtype", "op"), COMBINATIONS, ids=str)
def test_every_type_and_op_is_right_and_the_same_on_every_rank(dgx, exact, dtype, op):
    inputs = noise(8, 5003, dtype)
    expected = left_to_right(inputs, op)
    results = dgx.all_reduce([each.copy() for each in inputs], op)
    assert_close(results[0], expected)
    for result in results:
        assert_same_bits(result, results[0])
    for result in exact.all_reduce(inputs, op):
        assert_same_bits(result, expected)


@pytest.mark.parametrize("count", [0, 1, 63, 64, 65, 4097, 3_000_001])
@pytest.mark.parametrize("topology", ["dgx1-v100", "pcie-no-p2p", "bridged-pairs", "dgx2"])
def test_deterministic_bits_depend_on_neither_size_nor_machine(topology, count):
    ranks = len(Topology.load(topology).gpus)
    inputs = noise(ranks, count)
    expected = left_to_right(inputs)
    with Communicator(["cpu"] * ranks, topology=topology, deterministic=True) as communicator:
        for result in communicator.all_reduce(inputs):
            assert_same_bits(result, expected)


@pytest.mark.parametrize("root", [0, 5])
@pytest.mark.parametrize("count", [7, 2_000_003])
def test_reduce_writes_only_the_root_and_broadcast_everyone(dgx, root, count):
    inputs = whole_numbers(8, count)
    reduced = dgx.reduce([each.copy() for each in inputs], root=root)
    for rank in range(8):
        assert_same_bits(reduced[rank], sum(inputs) if rank == root else inputs[rank])
    for result in dgx.broadcast([each.copy() for each in inputs], root):
        assert_same_bits(result, inputs[root])


def test_out_leaves_the_inputs_alone_even_when_they_are_read_only(dgx):
    inputs, outputs = whole_numbers(8, (3, 50)), noise(8, (3, 50))
    for each in inputs:
        each.flags.writeable = False
    assert dgx.all_reduce(inputs, out=outputs) is outputs
    for rank, original in enumerate(whole_numbers(8, (3, 50))):
        assert_same_bits(inputs[rank], original)
        assert_same_bits(outputs[rank], sum(inputs))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("ranks", [2, 3, 5, 7, 8])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.full
def test_the_16_bit_average_of_equal_values_is_that_value(dtype, ranks, deterministic):
    every_value = np.arange(65536, dtype=np.uint16).view(dtype)
    machine = Topology.load("dgx1-v100").select(range(ranks))
    with Communicator(["cpu"] * ranks, topology=machine, deterministic=deterministic) as communicator:
        for result in communicator.all_reduce([every_value.copy() for _ in range(ranks)], "avg"):
            assert_same_bits(result, every_value)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_the_16_bit_average_of_huge_values_stays_finite(dgx, dtype):
    largest = np.array([0x7BFF if dtype == np.float16 else 0x7F7F], np.uint16)
    inputs = [(largest - (np.arange(999) * rank % 3).astype(np.uint16)).view(dtype) for rank in range(8)]
    expected = left_to_right(inputs, "avg")
    assert_close(dgx.all_reduce(inputs, "avg")[3], expected)


@pytest.mark.parametrize("op", ["sum", "avg", "min", "max", "prod"])
@pytest.mark.parametrize("dtype", [*HALVES, np.float32, np.float64], ids=str)
def test_a_nan_on_any_rank_reaches_everyone(dgx, dtype, op):
    inputs = noise(8, 16, dtype)
    for rank in range(8):
        inputs[rank][rank] = np.nan
    for result in dgx.all_reduce(inputs, op):
        assert np.isnan(result.astype(np.float64)).tolist() == [True] * 8 + [False] * 8


@st.composite
def views(draw, shape):
    """A function that cuts a view of this shape, with any order and steps, out of a larger array."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, -1, -3])) for _ in shape]
    whole = [shape[axis] * abs(steps[axis]) for axis in order]
    cut = (*(slice(None, None, step) for step in steps), ...)
    return whole, lambda base: base.transpose(np.argsort(order))[cut]


@given(st.data(), st.lists(st.integers(1, 14), max_size=4), st.sampled_from(["i1", "f2", "f4", "i8", "c16"]))
def test_ranks_may_have_any_strides_and_neighbours_stay_untouched(dgx, data, shape, dtype):
    layouts = [data.draw(views(shape)) for _ in range(8)]
    bases = [whole_numbers(1, whole, dtype, seed)[0] for seed, (whole, _) in enumerate(layouts)]
    expected = [base.copy() for base in bases]
    arrays = [cut(base) for (_, cut), base in zip(layouts, bases, strict=True)]
    total = left_to_right(arrays)
    for (_, cut), each in zip(layouts, expected, strict=True):
        cut(each)[...] = total
    dgx.all_reduce(arrays)
    for base, each in zip(bases, expected, strict=True):
        assert_same_bits(base, each)


def test_the_columns_of_one_matrix_can_be_the_ranks(dgx):
    (matrix,) = whole_numbers(1, (70_000, 8))
    expected = np.repeat(matrix.sum(axis=1, keepdims=True), 8, axis=1)
    dgx.all_reduce([matrix[:, rank] for rank in range(8)])
    assert_same_bits(matrix, expected)


class OnlyDlpack:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


def test_buffers_and_dlpack_arrays_mix_with_numpy():
    buffer, hidden, plain = array.array("d", [1, 2, 3]), np.array([10.0, 0, 20, 0, 30]), np.array([100.0, 200, 300])
    with Communicator(["cpu"] * 3) as communicator:
        communicator.all_reduce([buffer, OnlyDlpack(hidden[::2]), plain])
    assert list(buffer) == plain.tolist() == [111, 222, 333]
    assert hidden.tolist() == [111, 0, 222, 0, 333]


def test_one_rank_returns_its_own_values():
    (values,), out = noise(1, 100), [np.zeros(100, np.float32)]
    with Communicator(["cpu"]) as communicator:
        assert_same_bits(communicator.all_reduce([values], "avg", out=out)[0], values)


def test_asynchronous_calls_take_effect_in_order(dgx):
    arrays = whole_numbers(8, 500_000, np.int64)
    expected = sum(arrays) * 64
    works = [dgx.all_reduce(arrays, async_op=True) for _ in range(2)]
    dgx.all_reduce(arrays)
    assert all(work.is_completed() and work.wait() is arrays for work in works)
    assert_same_bits(arrays[7], expected)


def test_threads_can_share_a_communicator(dgx):
    inputs = [whole_numbers(8, 300_000 + seed, seed=seed) for seed in range(4)]
    expected = [sum(each) for each in inputs]
    threads = [threading.Thread(target=dgx.all_reduce, args=(each,)) for each in inputs]
    for thread in threads:
        thread.start()
    for thread, arrays, total in zip(threads, inputs, expected, strict=True):
        thread.join(60)
        assert_same_bits(arrays[2], total)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_go_on_using_host_ranks(dgx):
    dgx.all_reduce(whole_numbers(8, 1 << 20), async_op=True).wait()
    if (child := os.fork()) == 0:
        try:
            arrays = whole_numbers(8, 1 << 20)
            expected = sum(arrays)
            os._exit(not np.array_equal(dgx.all_reduce(arrays, async_op=True).wait(30)[1], expected))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def forked_during_a_call():
    class Slow:
        def __dlpack_device__(self):
            entered.set()
            forked.wait(10)
            raise TypeError

        __dlpack__ = None

    entered, forked = threading.Event(), threading.Event()
    with Communicator(["cpu"] * 2) as comm:
        threading.Thread(target=raised, args=(comm.all_reduce, [Slow(), Slow()])).start()
        entered.wait(10)
        if not (child := os.fork()):
            signal.alarm(3)
            os._exit(int(comm.all_reduce([np.array([3]), np.array([4])])[0][0]))
        forked.set()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_child_that_is_forked_during_another_threads_call_does_not_wait_for_it():
    assert alone(forked_during_a_call) == 7
