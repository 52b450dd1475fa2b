"""Programs that are right by CUDA's order of streams and events, and can still hang on a real GPU."""

import os
import signal
import threading
from pathlib import Path

import cupy

from tools import vgpu
from tools.vgpu import session

from ..support import load, new_stream, run, wait_until, zeros


def _wait(stream, flag):
    run("forward", stream, 0, 0, 0, 1, flag, 0)


def _post(stream, flag):
    run("forward", stream, 0, 0, 0, 1, 0, flag)


def _problems():
    cupy.cuda.runtime.deviceSynchronize()
    return vgpu.take_problems()


def meetings(grids):
    """The problems of each kernel whose blocks of 512 threads wait for each other."""
    found = []
    for name, blocks in grids:
        count, values = zeros(0, 1), zeros(0, 40)
        run(name, new_stream(), count, values, blocks=blocks, threads=512)
        found.append(_problems())
    return found


def loads():
    """The problems of each step, if it comes between a kernel that waits and the kernel that it waits for."""
    steps = {
        "a loaded kernel": lambda: load(0, "forward"),
        "another device": lambda: load(1, "meet"),
        "another kernel": lambda: load(0, "meet"),
        "another module": lambda: cupy.RawModule(code='extern "C" __global__ void nothing() {}').compile(),
    }
    found = {}
    for name, step in steps.items():
        flag = zeros(0, 1)
        _wait(new_stream(), flag)
        step()
        _post(new_stream(), flag)
        found[name] = _problems()
    return found


def load_behind_a_host_function():
    """The function never returns. The process dies once that has been noticed."""
    load(0, "forward")
    new_stream().launch_host_func(threading.Event.wait, threading.Event())
    threading.Thread(target=load, args=(0, "meet"), daemon=True).start()
    wait_until(lambda: session.problems(Path(os.environ[session.VARIABLE])))
    os.kill(os.getpid(), signal.SIGKILL)


def _replay_two(stream, flag):
    stream.begin_capture()
    _wait(stream, flag)
    _wait(stream, flag)
    stream.end_capture().launch(stream)


def _event(stream):
    return stream.record(cupy.cuda.Event(disable_timing=True))


_BEFORE_THE_POST = {
    "a kernel": _wait,
    "a kernel and an event": lambda stream, flag: (_wait(stream, flag), _event(stream)),
    "a kernel and a timing event": lambda stream, flag: (_wait(stream, flag), stream.record(cupy.cuda.Event())),
    "two kernels": lambda stream, flag: (_wait(stream, flag), _wait(stream, flag)),
    "a wait for a kernel": lambda stream, flag: (_wait(stream, flag), new_stream().wait_event(_event(stream))),
    "a graph of two kernels": _replay_two,
}


def queues(cases):
    """The problems when so many streams each get that work, which waits for a kernel on one more stream."""
    found = []
    load(0, "forward")
    for work, count in cases:
        flag, streams = zeros(0, 1), [new_stream() for _ in range(count)]
        for stream in streams:
            _BEFORE_THE_POST[work](stream, flag)
        _post(new_stream(), flag)
        found.append(_problems())
    return found


def one_word_written_by_two_streams():
    """The second write cannot start before the first has finished, if they share a queue."""
    word, flag, first = zeros(0, 1), zeros(0, 1), new_stream()
    load(0, "forward", "every_block_writes")
    run("every_block_writes", first, word)
    _post(first, flag)
    run("every_block_writes", new_stream(), word)
    return _problems()
