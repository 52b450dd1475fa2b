"""Kernels that wait, some of them for ever."""

import os
import signal
import threading
import time
from pathlib import Path

from tools import vgpu
from tools.vgpu import session

from ..support import new_stream, pinned, run, wait_until, zeros

LONG = 0.3  # Several times the tests' --patience.


def _wait_for(flag):
    stream = new_stream()
    run("forward", stream, 0, 0, 0, 1, flag, 0)
    return stream


def for_ever():
    flag = zeros(0, 1)
    _wait_for(flag).synchronize()
    return "returned"


def hopeless():
    """The problems of a flag that nothing sets, and of the most blocks that fit and one more."""
    for_ever()
    found = [vgpu.take_problems()]
    for blocks in (16, 17):
        count, order, stream = zeros(0, 1), zeros(0, blocks), new_stream()
        run("meet", stream, count, order, blocks=blocks, threads=1024)
        stream.synchronize()
        found.append(vgpu.take_problems())
    return found


def patient():
    """Long waits that end: by a deadline, by a CPU thread's flag, and by a late launch."""
    flag, stream = zeros(0, 1), new_stream()
    run("wait_until_deadline", stream, flag, int(LONG * 1e9), threads=1)
    stream.synchronize()

    word = pinned(1)
    stream = _wait_for(word.ctypes.data)
    threading.Timer(LONG, word.fill, [1]).start()
    stream.synchronize()

    stream = _wait_for(flag)
    time.sleep(LONG)
    run("forward", new_stream(), 0, 0, 0, 1, 0, flag)
    stream.synchronize()
    return "returned"


def until_killed():
    """A wait that only the CPU could end. The process dies once that has been noticed."""
    word = pinned(1)
    threading.Thread(target=_wait_for(word.ctypes.data).synchronize, daemon=True).start()
    wait_until(lambda: session.problems(Path(os.environ[session.VARIABLE])))
    os.kill(os.getpid(), signal.SIGKILL)


def abandoned():
    """Free a flag that a kernel still polls, and exit."""
    flag = zeros(0, 1)
    _wait_for(flag)
    del flag
    return "returned"
