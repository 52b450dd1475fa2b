"""A graph can be changed while it is captured, and keeps user objects alive."""

import ctypes
import gc
import queue
import threading

import numpy
import pytest

from tools import vgpu
from tools.vgpu import Node

from . import driver
from .support import copy, load, new_stream, on_device, pinned, run, zeros

WORDS = numpy.arange(32)
NO_DESTRUCTOR_SYNC = MOVE = 1
NOT_PERMITTED = 800
Destructor = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def write(stream, word):
    """Capture a kernel, and return the graph and the kernel's node."""
    run("every_block_writes", stream, word)
    graph, (node,) = driver.capture_info(stream)
    return graph, node


def is_refused(problem, name, *arguments):
    with pytest.raises(driver.DriverError):
        driver.call(name, *arguments)
    return [problem in each for each in vgpu.take_problems()] == [True]


@pytest.mark.parametrize("waits", [True, False])
def test_event_nodes_beside_the_stream_order_a_graph_with_other_work(cupy, waits):
    source, target, stream, other = on_device(0, WORDS), zeros(0, 32), new_stream(), new_stream()
    event = cupy.cuda.Event(disable_timing=True)
    load(0, "every_block_writes")
    stream.begin_capture()
    copy(target[1:], source[1:], stream)
    graph, _ = driver.capture_info(stream)
    record = driver.make("cuGraphAddEventRecordNode", graph, 0, 0, event.ptr)
    wait = driver.make("cuGraphAddEventWaitNode", graph, 0, 0, event.ptr)
    driver.call("cuStreamUpdateCaptureDependencies", stream.ptr, [wait], 1, driver.ADD)
    _, kernel = write(stream, target)
    driver.call("cuGraphAddDependencies", graph, [kernel], [record], 1)
    captured = stream.end_capture()
    assert vgpu.nodes_of(captured) == [
        Node("copy", "", []),
        Node("event record", "", [3]),
        Node("event wait", "", []),
        Node("kernel", "every_block_writes", [0, 2]),
    ]

    run("every_block_writes", other, target)
    if waits:
        event.record(other)
    captured.launch(stream)
    other.wait_event(event)
    run("every_block_writes", other, target)
    assert [each[:4] for each in vgpu.take_problems()] == ([] if waits else ["race"])


def test_a_node_that_is_cut_off_need_not_be_joined_and_orders_nothing(cupy):
    word, stream = zeros(0, 1), new_stream()
    stream.begin_capture()
    write(stream, word)
    _, second = write(stream, word)
    write(stream, word)
    driver.call("cuStreamUpdateCaptureDependencies", stream.ptr, [second], 1, driver.SET)
    write(stream, word)
    captured = stream.end_capture()
    assert [node.dependencies for node in vgpu.nodes_of(captured)] == [[], [0], [1], [1]]
    captured.launch(stream)
    assert {each[:4] for each in vgpu.take_problems()} == {"race"}


def test_bad_edges_are_refused(cupy):
    word, stream = zeros(0, 1), new_stream()
    stream.begin_capture()
    _, foreign = write(stream, word)
    stream.end_capture()
    stream.begin_capture()
    graph, first = write(stream, word)
    _, second = write(stream, word)
    assert is_refused("already depends", "cuGraphAddDependencies", graph, [first], [second], 1)
    assert is_refused("not a node of this graph", "cuGraphAddDependencies", graph, [foreign], [second], 1)
    driver.call("cuGraphAddDependencies", graph, [second], [first], 1)
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="InvalidValue"):
        stream.end_capture()
    assert vgpu.take_problems() == ["cudaGraphInstantiate: the graph has a cycle"]


@pytest.fixture
def _no_collection():
    """A collection on a destructor's thread could free CuPy's memory there."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_no_collection")
@pytest.mark.parametrize("last", ["caller", "graph", "executable graph", "launch"])
def test_a_user_object_lasts_until_its_last_holder_has_gone(cupy, last):
    runtime, stream, flag, calls = cupy.cuda.runtime, new_stream(), pinned(1), queue.SimpleQueue()
    destructor = Destructor(lambda data: calls.put((data, threading.get_ident())))
    handle = driver.make("cuUserObjectCreate", 7, destructor, 2, NO_DESTRUCTOR_SYNC)
    stream.begin_capture()
    run("forward", stream, 0, 0, 0, 1, flag.ctypes.data, 0)
    _event = stream.record()  # It outlives the graph, and is no holder.
    driver.call("cuGraphRetainUserObject", driver.capture_info(stream)[0], handle, 1, MOVE)
    graph = runtime.streamEndCapture(stream.ptr)
    executable = runtime.graphInstantiate(graph)
    runtime.graphLaunch(executable, stream.ptr)
    holders = {
        "caller": lambda: driver.call("cuUserObjectRelease", handle, 1),
        "graph": lambda: runtime.graphDestroy(graph),
        "executable graph": lambda: runtime.graphExecDestroy(executable),
        "launch": lambda: (flag.fill(1), stream.synchronize()),
    }
    let_go = holders.pop(last)
    for each in holders.values():
        each()
    try:
        with pytest.raises(queue.Empty):
            calls.get(timeout=0.05)
    finally:
        let_go()
    data, thread = calls.get(timeout=60)
    assert data == 7
    assert thread != threading.get_ident()


@pytest.mark.usefixtures("_no_collection")
def test_a_destructor_must_not_call_cuda(cupy):
    statuses = queue.SimpleQueue()
    destructor = Destructor(lambda _: statuses.put(ctypes.CDLL("libcuda.so.1").cuInit(0)))
    driver.call("cuUserObjectRelease", driver.make("cuUserObjectCreate", 0, destructor, 1, NO_DESTRUCTOR_SYNC), 1)
    assert statuses.get(timeout=60) == NOT_PERMITTED
    assert vgpu.take_problems() == ["cuInit: a user object's destructor must not call CUDA"]


@pytest.mark.parametrize(
    ("version", "symbol"), [(12000, "cuGraphAddDependencies"), (12030, "cuGraphAddDependencies_v2")]
)
def test_a_lookup_gives_the_function_of_the_version_asked_for(cupy, version, symbol):
    found = ctypes.c_void_p()
    driver.call("cuGetProcAddress_v2", b"cuGraphAddDependencies", ctypes.byref(found), version, 0, 0)
    assert found.value == ctypes.cast(getattr(ctypes.CDLL("libcuda.so.1"), symbol), ctypes.c_void_p).value
