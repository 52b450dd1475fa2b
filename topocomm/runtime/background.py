"""A thread that runs asynchronous calls in the order they were made."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue

from topocomm.errors import CollectiveTimeoutError
from topocomm.runtime.engine import Pending

Task = Callable[[], Pending | None]


class Queued:
    """What a task returns is waited for in turn."""

    def __init__(self) -> None:
        self.future: Future[Pending | None] = Future()
        self.was_heard = False

    def is_done(self) -> bool:
        return self.future.done() and (
            self.future.exception() is not None or (pending := self.future.result()) is None or pending.is_done()
        )

    def wait(self, timeout: float, stream: object = None) -> None:
        if pending := self.join(timeout):
            pending.wait(timeout, stream)

    def join(self, timeout: float) -> Pending | None:
        if not wait([self.future], min(timeout, threading.TIMEOUT_MAX)).done:
            raise CollectiveTimeoutError(f"An asynchronous call is still running after {timeout:g} s.")
        self.was_heard = True
        return self.future.result()


class Background:
    """The thread is a daemon: one that waits for an absent rank must not keep the process from ending."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[tuple[Task, Queued] | None] = SimpleQueue()
        self._pid = 0
        self._latest: Queued | None = None
        self._failed: list[Queued] = []

    @property
    def is_busy(self) -> bool:
        return self._latest is not None and not self._latest.future.done()

    def submit(self, task: Task) -> Queued:
        # A forked child has the queue but not its thread.
        if self._pid != os.getpid():
            self._pid, self._tasks = os.getpid(), SimpleQueue()
            threading.Thread(target=_work, args=(self._tasks, self._failed), name="topocomm", daemon=True).start()
        self._latest = Queued()
        self._tasks.put((task, self._latest))
        return self._latest

    def settle(self, timeout: float) -> None:
        """Waits for every task. Their errors are kept for whoever waits for them, or drains."""
        if (latest := self._latest) is None:
            return
        if self._pid == os.getpid() and not wait([latest.future], min(timeout, threading.TIMEOUT_MAX)).done:
            latest.join(0)
        self._latest = None
        self._failed[:] = [each for each in self._failed if not each.was_heard]

    def drain(self, timeout: float) -> None:
        """Also raises the first error that nobody has waited for."""
        self.settle(timeout)
        if unheard := [each for each in self._failed if not each.was_heard]:
            self._failed.clear()
            unheard[0].join(timeout)

    def stop(self) -> None:
        self._tasks.put(None)
        self._pid = 0


def _work(tasks: "SimpleQueue[tuple[Task, Queued] | None]", failed: list[Queued]) -> None:
    while job := tasks.get():
        try:
            job[1].future.set_result(job[0]())
        except BaseException as error:
            failed.append(job[1])
            job[1].future.set_exception(error)
        # Or the call's arrays would live until the next one.
        del job
