"""A handle may name one stream after another, but an id never does."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tools import vgpu

from .driver import DriverError, stream_id
from .support import new_stream, pinned, run

LEGACY, PER_THREAD = 1, 2


def test_the_next_stream_gets_the_handle_of_one_that_is_still_busy(cupy):
    flag, old = pinned(1), new_stream()
    run("forward", old, 0, 0, 0, 1, flag.ctypes.data, 0)
    handle, old_id = old.ptr, stream_id(old.ptr)
    del old
    new = new_stream()
    is_idle = new.done
    flag[0] = 1
    assert new.ptr == handle
    assert is_idle
    assert stream_id(handle) != old_id


def test_a_handle_is_stale_until_it_is_given_out_again(cupy):
    handle = new_stream().ptr
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="InvalidResourceHandle"):
        cupy.cuda.runtime.streamSynchronize(handle)
    assert vgpu.take_problems() == ["cudaStreamSynchronize: the stream was destroyed, or never created"]


def test_every_stream_has_its_own_id(cupy):
    stream = new_stream()
    ids = [stream_id(handle) for handle in (stream.ptr, LEGACY, PER_THREAD)]
    with ThreadPoolExecutor(1) as pool:
        ids.append(pool.submit(stream_id, PER_THREAD).result())
    with cupy.cuda.Device(1):
        ids.append(stream_id(LEGACY))
    assert len(set(ids)) == 5
    assert [stream_id(handle) for handle in (stream.ptr, 0, PER_THREAD)] == ids[:3]


def test_asking_for_the_id_of_a_capturing_stream_ends_the_capture(cupy):
    stream = new_stream()
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
    with pytest.raises(DriverError):
        stream_id(stream.ptr)
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="StreamCaptureInvalidated"):
        stream.end_capture()
    assert [each.partition(":")[0] for each in vgpu.take_problems()] == ["cuStreamGetId"]
