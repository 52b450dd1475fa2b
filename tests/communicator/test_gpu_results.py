import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from tests.support.gpus import to_gpus, to_host
from tests.support.values import (
    BFLOAT16,
    COMBINATIONS,
    HALVES,
    assert_close,
    assert_same_bits,
    left_to_right,
    noise,
    whole_numbers,
)
from topocomm import Communicator
from topocomm.runtime.cuda.buffers import GpuBuffers


@pytest.fixture(params=["auto", "fused", "copy"], autouse=True)
def engine(request, monkeypatch):
    if request.param == "auto":
        request.getfixturevalue("without_nccl")
    else:
        request.getfixturevalue("one_engine")
        monkeypatch.setenv("TOPOCOMM_ENGINE", request.param)


# Each combination compiles its own kernels.
QUICK = [("float32", "sum"), ("float16", "avg"), (BFLOAT16, "sum"), ("complex128", "prod")]


@pytest.mark.parametrize(
    ("dtype", "op"),
    [pytest.param(*each, marks=() if each in QUICK else pytest.mark.full) for each in COMBINATIONS],
    ids=str,
)
def test_every_type_and_op_is_right_and_the_same_on_every_rank(gpus, dtype, op):
    inputs = noise(4, 1003, dtype)
    expected = left_to_right(inputs, op)
    with Communicator(gpus) as communicator:
        results = to_host(communicator.all_reduce(to_gpus(inputs, gpus), op))
    assert_close(results[0], expected)
    assert_same_bits(results, [results[0]] * 4)
    with Communicator(gpus, deterministic=True) as communicator:
        assert_same_bits(to_host(communicator.all_reduce(to_gpus(inputs, gpus), op)), [expected] * 4)


@pytest.mark.parametrize("count", [0, 1, 65, 300_001])
def test_every_collective_is_right_at_every_size(gpus, count):
    inputs = whole_numbers(4, count)
    with Communicator(gpus) as communicator:
        assert_same_bits(to_host(communicator.all_reduce(to_gpus(inputs, gpus))), [sum(inputs)] * 4)
        assert_same_bits(to_host(communicator.broadcast(to_gpus(inputs, gpus), 2)), [inputs[2]] * 4)
        assert_same_bits(to_host(communicator.reduce(to_gpus(inputs, gpus), root=3)), [*inputs[:3], sum(inputs)])


@pytest.mark.parametrize("devices", [[0], [0, 0, 0], [0, 1, 0, 1, 1], [0, 5, 6]], ids=str)
@pytest.mark.full
def test_ranks_may_share_a_gpu_or_have_no_nvlink(cupy, devices):
    devices = [device % cupy.cuda.runtime.getDeviceCount() for device in devices]
    inputs = whole_numbers(len(devices), 5000)
    with Communicator(devices) as communicator:
        outputs = communicator.all_reduce(to_gpus(inputs, devices), out=to_gpus(noise(len(devices), 5000), devices))
        assert_same_bits(to_host(outputs), [sum(inputs)] * len(devices))


def test_subnormals_are_kept_as_on_the_host(gpus):
    inputs = [each.astype(np.uint32).view(np.float32) for each in whole_numbers(4, 100)]
    with Communicator(gpus) as communicator:
        assert_same_bits(to_host(communicator.all_reduce(to_gpus(inputs, gpus)))[1], sum(inputs))


@pytest.mark.parametrize("dtype", [HALVES[0], pytest.param(BFLOAT16, marks=pytest.mark.full)], ids=str)
def test_the_16_bit_average_of_equal_values_is_that_value(gpus, dtype):
    every_value = np.arange(65536, dtype=np.uint16).view(dtype)
    with Communicator(gpus[:3]) as communicator:
        assert_same_bits(to_host(communicator.all_reduce(to_gpus([every_value] * 3, gpus[:3]), "avg"))[2], every_value)


def test_strided_and_unaligned_arrays_leave_their_neighbours_alone(cupy, gpus):
    cuts = [lambda x: x[:40, :30], lambda x: x[:30, :40].T, lambda x: x[::-2, 1::2], lambda x: x[20:60, 30:]]
    expected = whole_numbers(4, (80, 60))
    with cupy.cuda.using_allocator(None):
        bases = to_gpus(expected, gpus)
    total = sum(cut(each) for cut, each in zip(cuts, expected, strict=True))
    for cut, each in zip(cuts, expected, strict=True):
        cut(each)[...] = total
    with Communicator(gpus) as communicator:
        communicator.all_reduce([cut(base) for cut, base in zip(cuts, bases, strict=True)])
        assert_same_bits(to_host(bases), expected)

        flat = to_gpus(values := whole_numbers(4, 1001), gpus)
        communicator.all_reduce([each[1:-1] for each in flat])
        assert_same_bits(to_host(flat)[2], np.concatenate([values[2][:1], sum(values)[1:-1], values[2][-1:]]))


class Exporting:
    """Shows only some of an array's protocols."""

    def __init__(self, array, *names):
        self.array, self.names = array, names

    def __getattr__(self, name):
        if name not in self.names:
            raise AttributeError(name)
        return getattr(self.array, name)


@pytest.mark.parametrize("names", [("__dlpack__", "__dlpack_device__"), ("__cuda_array_interface__",)], ids=str)
def test_foreign_arrays_are_accepted(gpus, names):
    arrays = to_gpus(inputs := whole_numbers(4, (5, 7)), gpus)
    with Communicator(gpus) as communicator:
        communicator.all_reduce([Exporting(each, *names) for each in arrays])
        assert_same_bits(to_host(arrays), [sum(inputs)] * 4)


def side_streams(cupy, gpus):
    streams = []
    for device in gpus:
        with cupy.cuda.Device(device):
            streams.append(cupy.cuda.Stream(non_blocking=True))
    return streams


@pytest.mark.parametrize("async_op", [False, True])
def test_a_call_is_ordered_between_the_callers_kernels(cupy, gpus, async_op):
    arrays, streams = to_gpus(inputs := whole_numbers(4, 20_000), gpus), side_streams(cupy, gpus)

    def double():
        for device, stream, array in zip(gpus, streams, arrays, strict=True):
            with cupy.cuda.Device(device), stream:
                array += array

    with Communicator(gpus) as communicator:
        for device in gpus:
            cupy.cuda.Device(device).synchronize()
        double()
        work = communicator.all_reduce(arrays, stream=streams, async_op=async_op)
        if async_op:
            work.wait(stream=streams)
        double()
        for stream in streams:
            stream.synchronize()
        assert_same_bits(to_host(arrays), [4 * sum(inputs)] * 4)


def test_arrays_that_the_caller_drops_live_until_the_call_ends(cupy, gpus):
    inputs, outputs = whole_numbers(4, 50_000), to_gpus(noise(4, 50_000), gpus)
    with Communicator(gpus) as communicator:
        work = communicator.all_reduce(to_gpus(inputs, gpus), out=outputs, async_op=True)
        gc.collect()
        to_gpus(noise(4, 50_000), gpus)  # The pool would hand out the same blocks again.
        assert_same_bits(to_host(work.wait()), [sum(inputs)] * 4)
        communicator.synchronize()
        assert work.is_completed()


def test_a_new_result_is_not_written_while_its_memory_is_still_in_use(cupy, gpus):
    inputs, streams, copies = whole_numbers(4, 5000), side_streams(cupy, gpus), []
    arrays = to_gpus(inputs, gpus)
    with Communicator(gpus) as communicator:
        for device in gpus:
            with cupy.cuda.Device(device):
                # The temporary goes back to the pool at once, and is as large as the result.
                copies.append(cupy.ones(20_000, cupy.float32) + 1)
        results = communicator.all_gather(arrays, stream=streams)
        communicator.synchronize()
        assert_same_bits(to_host(results), [np.concatenate(inputs)] * 4)
        assert all((each == 2).all() for each in to_host(copies))


def test_threads_on_their_own_default_streams_take_turns(cupy, gpus):
    inputs = [whole_numbers(4, 50_000, seed=seed) for seed in range(2)]
    arrays = [to_gpus(each, gpus) for each in inputs]
    with Communicator(gpus) as communicator, ThreadPoolExecutor(1) as other:
        for device in gpus:
            cupy.cuda.Device(device).synchronize()
        call = partial(communicator.all_reduce, stream=[cupy.cuda.Stream.ptds] * 4)
        other.submit(call, arrays[0]).result()
        call(arrays[1])
        communicator.synchronize()
        assert_same_bits([to_host(each)[0] for each in arrays], [sum(each) for each in inputs])


def test_waiting_finds_the_streams_by_the_arrays_of_ranks_that_only_receive(gpus, monkeypatch):
    arrays, seen = to_gpus(whole_numbers(4, 50_000), gpus), []
    with Communicator(gpus) as communicator:
        work = communicator.broadcast(arrays, async_op=True)
        monkeypatch.setattr(GpuBuffers, "_current", lambda _, array, device: seen.append(array) or 0)
        work.wait()
        assert list(map(id, seen)) == list(map(id, arrays))


def test_the_callers_current_device_is_kept(cupy, gpus):
    arrays = to_gpus(whole_numbers(4, 10), gpus)
    with cupy.cuda.Device(gpus[2]), Communicator(gpus) as communicator:
        communicator.all_reduce(arrays)
        assert cupy.cuda.runtime.getDevice() == gpus[2]
