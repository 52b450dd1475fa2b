"""Blocks that wait for each other's flags, in one process."""

import ctypes

import numpy
import pytest

from tools import vgpu

from .support import ARENA_WORDS, allow, module, new_stream, pinned, run, start_ring, wait_until, zeros


def run_ring(devices, rounds=3, **options):
    """Whether the sums came out right, and the problems."""
    for rank, device in enumerate(devices):
        if device != devices[rank - 1]:
            allow(device, devices[rank - 1])
            allow(devices[rank - 1], device)
    arenas, streams = [zeros(device, ARENA_WORDS) for device in devices], [new_stream(device) for device in devices]
    sums = [start_ring(stream, rank, arenas, rounds=rounds, **options) for rank, stream in enumerate(streams)]
    for stream in streams:
        stream.synchronize()
    return all((array.get() == rounds * (rounds + 1) // 2).all() for array in sums), vgpu.take_problems()


def is_race(problems):
    return bool(problems) and all(problem.startswith("race") for problem in problems)


def test_eight_gpus_pass_data_round_a_ring(cupy):
    assert run_ring([0, 1, 2, 3, 7, 6, 5, 4], rounds=8, blocks=8, threads=256) == (True, [])
    assert vgpu.link_bytes()["gpu0", "gpu1"] == 8 * 8 * (256 * 16 + 8)


@pytest.mark.parametrize("schedules", [20, pytest.param(1000, marks=pytest.mark.full)])
@pytest.mark.parametrize("style", ["none", "fences"])
def test_correct_kernels_pass_under_any_schedule(cupy, style, schedules):
    for seed in range(schedules):
        vgpu.reseed(seed)
        assert run_ring([0, 1, 2], mistake=style) == (True, [])


@pytest.mark.parametrize("mistake", ["relaxed release", "relaxed acquire", "gpu release", "gpu acquire"])
def test_weak_ordering_is_reported_though_the_sums_are_right(cupy, mistake):
    is_right, problems = run_ring([0, 1], mistake=mistake)
    assert is_right
    assert is_race(problems)


def test_a_deleted_wait_is_reported(cupy):
    """A reader may also acquire a later round's flag. That is no race, but then its sum is wrong."""
    outcomes = []
    for seed in range(20):
        vgpu.reseed(seed)
        outcomes.append(run_ring([0, 1, 2], mistake="no credit"))
    assert all(is_race(problems) or not is_right for is_right, problems in outcomes)
    assert any(is_race(problems) for _, problems in outcomes)


@pytest.mark.parametrize(("scope", "races"), [("gpu release", False), ("gpu acquire", False), ("block release", True)])
def test_scopes_within_one_gpu(cupy, scope, races):
    assert is_race(run_ring([0, 0], mistake=scope)[1]) == races


def test_blocks_of_one_kernel_can_race(cupy):
    word = zeros(0, 1)
    run("every_block_writes", new_stream(), word, blocks=2)
    (problem,) = vgpu.take_problems()
    assert "block 0 of kernel every_block_writes" in problem
    assert "block 1 of kernel every_block_writes" in problem


def test_the_seed_decides_the_order_of_the_blocks(cupy):
    def order(seed):
        count, arrivals, stream = zeros(0, 1), zeros(0, 16), new_stream()
        vgpu.reseed(seed)
        run("meet", stream, count, arrivals, blocks=16)
        stream.synchronize()
        return arrivals.get().tolist()

    assert order(1) == order(1) != order(2)


def test_a_cpu_thread_can_stand_between_two_gpus(cupy):
    flags, data, first, second = pinned(2), pinned(64), new_stream(0), new_stream(5)
    source, target = cupy.arange(64), zeros(5, 64)
    cupy.cuda.runtime.deviceSynchronize()
    run("forward", second, target, data.ctypes.data, 32, 1, flags[1:].ctypes.data, 0)
    run("forward", first, data.ctypes.data, source, 32, 1, 0, flags.ctypes.data)
    wait_until(lambda: flags[0])
    data *= 2
    flags[1] = 1
    second.synchronize()
    first.synchronize()
    assert (target.get() == 2 * numpy.arange(64)).all()


def test_a_captured_kernel_runs_at_each_launch(cupy):
    stream, count, order = new_stream(), zeros(0, 1), zeros(0, 8)
    module().get_function("meet")
    stream.begin_capture()
    run("meet", stream, count, order, blocks=4)
    graph = stream.end_capture()
    graph.launch(stream)
    graph.launch(stream)
    stream.synchronize()
    assert count.get()[0] == 8


def test_the_driver_through_ctypes(cupy):
    driver, pointer, number = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p, ctypes.c_int(-1)
    context, mapped, word = pointer(), pointer(), pinned(1)
    producer, consumer = new_stream(1), new_stream(1)
    stream = pointer(producer.ptr)
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 1) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    assert cupy.cuda.runtime.getDevice() == 1
    kernel, event = module().get_function("every_block_writes"), cupy.cuda.Event()
    function = pointer(kernel.kernel.ptr)
    assert kernel.attributes["max_threads_per_block"] == 1024
    assert cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(function.value, 512, 0) == 4
    assert cupy.cuda.driver.occupancyMaxPotentialBlockSize(function.value, 0, 0) == (16, 1024)
    assert driver.cudaHostGetDevicePointer(ctypes.byref(mapped), pointer(word.ctypes.data), 0) == 0
    assert driver.cuStreamIsCapturing(stream, ctypes.byref(number)) == number.value == 0

    word[0], size = 7, ctypes.c_size_t(8)
    arguments = (pointer * 1)(ctypes.addressof(mapped))
    packed = (pointer * 5)(1, ctypes.addressof(mapped), 2, ctypes.addressof(size), 0)
    assert driver.cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, stream, arguments, None) == 0
    assert driver.cuEventRecord(pointer(event.ptr), stream) == 0
    assert driver.cuStreamWaitEvent(pointer(consumer.ptr), pointer(event.ptr), 0) == 0
    assert driver.cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, pointer(consumer.ptr), None, packed) == 0
    consumer.synchronize()
    assert driver.cuEventQuery(pointer(event.ptr)) == word[0] == 0


def test_execution_can_be_turned_off(launch):
    outcome = launch("--machine dgx1-v100 --no-execute", "waiting.for_ever")
    assert outcome.result == "returned"
    assert outcome.report["calls"]["cuLaunchKernel"] == 1
