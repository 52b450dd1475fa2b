"""Mistakes in the use of streams and memory are reported, and correct use is not."""

import itertools

import numpy
import pytest

from tools import vgpu

from .support import allow, copy, new_stream, on_device, run

WORDS = numpy.arange(32)


def only_problem():
    (problem,) = vgpu.take_problems()
    return problem


@pytest.mark.parametrize("order", ["event", "host", None])
@pytest.mark.parametrize("consumer", ["copy", "kernel"])
def test_a_dropped_wait_is_a_race(cupy, consumer, order):
    source, middle, target = on_device(0, WORDS), on_device(1, 0 * WORDS), on_device(1, 0 * WORDS)
    first, second = new_stream(0), new_stream(1)
    copy(middle, source, first)
    if order == "event":
        second.wait_event(first.record())
    elif order == "host":
        first.synchronize()
    else:
        vgpu.calls()  # The copy has now finished, so the result will be right, but nothing guarantees that.
    if consumer == "copy":
        copy(target, middle, second)
    else:
        run("copy_words", second, target, middle, 32)
    second.synchronize()
    first.synchronize()
    assert (target.get() == WORDS).all()
    if not order:
        assert "race on bytes [0, 256)" in only_problem()


def test_reads_and_disjoint_writes_do_not_race(cupy):
    source, target = on_device(0, WORDS[:16]), on_device(0, 0 * WORDS)
    copy(target[:16], source, new_stream())
    copy(target[16:], source, new_stream())
    cupy.cuda.runtime.deviceSynchronize()
    assert vgpu.take_problems() == []


@pytest.mark.parametrize("non_blocking", [False, True])
def test_only_blocking_streams_wait_for_the_legacy_stream(cupy, non_blocking):
    source, target = on_device(0, WORDS), on_device(0, WORDS)
    copy(target, source, cupy.cuda.Stream.null)
    copy(target, source, cupy.cuda.Stream(non_blocking=non_blocking))
    assert len(vgpu.take_problems()) == non_blocking


def test_a_kernel_needs_peer_access(cupy):
    near, far, stream = on_device(0, WORDS), on_device(5, WORDS), new_stream()
    run("copy_words", stream, near, far, 32)
    assert "peer access to gpu5 is not enabled" in only_problem()


def test_overruns(cupy):
    short, long, stream = on_device(0, WORDS[:31]), on_device(0, WORDS), new_stream()
    run("copy_words", stream, short, long, 32)
    assert "overrun: bytes [248, 256) of the 248 bytes" in only_problem()
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="cudaErrorInvalidValue"):
        copy(short, long, stream)
    assert "overrun: bytes [0, 256)" in only_problem()


def test_use_after_free(cupy):
    target, freed, stream = on_device(0, WORDS), cupy.cuda.runtime.malloc(256), new_stream()
    cupy.cuda.runtime.free(freed)
    run("copy_words", stream, target, freed, 32)
    assert "use after free" in only_problem()


def test_freeing_does_not_wait_for_another_gpu(cupy):
    target, source, stream = on_device(1, WORDS), on_device(0, WORDS), new_stream(1)
    copy(target, source, stream)
    del source
    assert "use after free" in only_problem()


def test_new_memory_is_poisoned(cupy):
    assert numpy.isnan(cupy.empty(5).get()).all()


def test_an_event_belongs_to_one_device(cupy):
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="InvalidResourceHandle"):
        cupy.cuda.Event().record(new_stream(1))
    assert "wrong device" in only_problem()


def test_calls_and_allocations_are_counted(cupy):
    before, pointer = vgpu.allocated_bytes(0), cupy.cuda.runtime.malloc(1000)
    assert vgpu.allocated_bytes(0) == before + 1000
    cupy.cuda.runtime.free(pointer)
    assert vgpu.allocated_bytes(0) == before
    assert vgpu.calls()["cudaMalloc"] == 1


def test_bytes_are_counted_on_the_links_they_cross(cupy):
    source, neighbour, stranger, stream = on_device(0, WORDS), on_device(1, WORDS), on_device(5, WORDS), new_stream()
    allow(0, 1)
    vgpu.reset_counters()
    copy(neighbour, source, stream)
    run("copy_words", stream, source, neighbour, 3)
    assert vgpu.link_bytes() == {("gpu0", "gpu1"): 256, ("gpu1", "gpu0"): 24}
    vgpu.reset_counters()
    copy(stranger, source, stream)
    stream.synchronize()
    path = ["gpu0", "pcie0", "socket0", "host", "socket1", "pcie2", "gpu5"]
    assert vgpu.link_bytes() == dict.fromkeys(itertools.pairwise(path), 256)
