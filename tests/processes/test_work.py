"""Asynchronous calls: their errors, their arrays, and waiting for them."""

import os
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import topocomm
from tests.support.gpus import watch_uncached_calls
from tests.support.ranks import on_ranks, raised


def two_mismatches():
    with topocomm.init("cpu") as comm:
        works = [comm.all_reduce(np.zeros(count + comm.rank), async_op=True) for count in (3, 7)]
        return [
            raised(each).partition(":")[0] for each in (comm.synchronize, comm.synchronize, *(w.wait for w in works))
        ]


def test_each_wait_raises_its_own_error_even_after_synchronize_has():
    assert on_ranks(two_mismatches, 2) == [["MismatchError", "nothing", "MismatchError", "MismatchError"]] * 2


def two_threads_wait(name):
    """One thread pauses as it returns from the function of that name, and the other waits for the call meanwhile."""

    def pause(frame, event, _):
        if event == "return" and frame.f_code.co_qualname == name and not has_paused.is_set():
            has_paused.set()
            time.sleep(0.1)

    with topocomm.init("cpu") as comm, ThreadPoolExecutor(1, initializer=sys.setprofile, initargs=[pause]) as pool:
        work, has_paused = comm.all_reduce(np.zeros(3 + comm.rank), async_op=True), threading.Event()
        first = pool.submit(raised, work.wait)
        assert has_paused.wait(20)
        return [each.partition(":")[0] for each in (raised(work.wait), first.result())]


@pytest.mark.parametrize("name", ["mismatch", "Progress.wait"])
def test_every_thread_that_waits_hears_of_a_mismatch(name):
    assert on_ranks(two_threads_wait, 2, name) == [["MismatchError"] * 2] * 2


def asynchronous_first():
    with topocomm.init("cpu") as comm:
        array, seen = np.zeros(2000, np.float32), watch_uncached_calls(comm)
        for _ in range(5):
            comm.all_reduce(array, async_op=True).wait()
        comm.all_reduce(array)
        return len(seen)


def test_asynchronous_calls_are_cached_with_the_blocking_ones():
    assert on_ranks(asynchronous_first, 2) == [1, 1]


def interrupted_behind_a_queue():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with topocomm.init("cpu") as comm:
        array = comm.all_reduce(np.zeros(4))
        if comm.rank:
            return raised(lambda: [(time.sleep(0.01), comm.all_reduce(array)) for _ in range(300)]).partition(":")[0]
        last = [comm.all_reduce(array, async_op=True) for _ in range(300)][-1]
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        return raised(last.wait).partition(":")[0], last.is_completed()


def test_ctrl_c_ends_a_wait_while_the_queue_still_moves():
    assert on_ranks(interrupted_behind_a_queue, 2)[0] == ["KeyboardInterrupt", False]


def test_an_array_is_let_go_once_its_call_has_been_waited_for():
    with topocomm.Communicator(["cpu"] * 2) as comm:
        arrays = [np.zeros(10), np.zeros(10)]
        alive = weakref.ref(arrays[0])
        comm.all_reduce(arrays, async_op=True).wait()
        del arrays
        assert alive() is None
