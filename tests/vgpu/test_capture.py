"""Stream capture follows CUDA's rules."""

import numpy
import pytest

from tools import vgpu

from .support import copy, new_stream, on_device

WORDS = numpy.arange(32)


def refused(cupy, error):
    return pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match=error)


def test_a_graph_over_two_gpus_runs_only_when_launched(cupy):
    source, middle, target = on_device(0, WORDS), on_device(1, 0 * WORDS), on_device(1, 0 * WORDS)
    first, second = new_stream(0), new_stream(1)
    first.begin_capture()
    copy(middle, source, first)
    second.wait_event(first.record())
    copy(target, middle, second)
    with cupy.cuda.Device(1):
        first.wait_event(second.record())
    graph = first.end_capture()
    assert not target.get().any()
    graph.launch(first)
    first.synchronize()
    assert (target.get() == WORDS).all()


def test_branches_of_a_graph_can_race(cupy):
    source, target, first, second = on_device(0, WORDS), on_device(0, WORDS), new_stream(), new_stream()
    first.begin_capture()
    second.wait_event(first.record())
    copy(target, source, first)
    copy(target, source, second)
    first.wait_event(second.record())
    first.end_capture().launch(first)
    (problem,) = vgpu.take_problems()
    assert "race" in problem
    assert "graph node 1" in problem


def test_every_stream_must_rejoin(cupy):
    source, target, first, second = on_device(0, WORDS), on_device(0, WORDS), new_stream(), new_stream()
    first.begin_capture()
    second.wait_event(first.record())
    copy(target, source, second)
    with refused(cupy, "Unjoined"):
        first.end_capture()
    assert len(vgpu.take_problems()) == 1


@pytest.mark.parametrize("mistake", ["synchronise", "peer copy", "outside event", "malloc"])
def test_forbidden_calls_invalidate_a_capture(cupy, mistake):
    runtime, stream, outside = cupy.cuda.runtime, new_stream(), new_stream().record()
    near, far = on_device(0, WORDS), on_device(1, WORDS)
    mistakes = {
        "synchronise": stream.synchronize,
        "peer copy": lambda: runtime.memcpyPeerAsync(far.data.ptr, 1, near.data.ptr, 0, 8, stream.ptr),
        "outside event": lambda: stream.wait_event(outside),
        "malloc": lambda: runtime.malloc(8),
    }
    stream.begin_capture(runtime.streamCaptureModeGlobal)
    with refused(cupy, "StreamCapture"):
        mistakes[mistake]()
    with refused(cupy, "Invalidated"):
        stream.end_capture()
    assert len(vgpu.take_problems()) == 1
