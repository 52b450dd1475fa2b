"""Keeps a group's calls on the host in order, when some of them need Python after the caller has gone on."""

import os
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from topocomm import config
from topocomm.errors import ArgumentError, CollectiveTimeoutError, StillRunningError

_JOIN_SECONDS = 2.0
_POLL_SECONDS = 0.25


class _Worker(threading.Thread):
    """The thread of a `WorkQueue`."""


def is_in_any_worker() -> bool:
    """Whether this thread is the worker of some group's queue. Callbacks that could not run at once run there."""
    return isinstance(threading.current_thread(), _Worker)


class QueuedCall:
    """A task in a queue, and its outcome. A task that `is_callback` runs the script's code, which has no deadline."""

    def __init__(self, queue: "WorkQueue", task: Callable[[], object], is_callback: bool) -> None:
        self._queue, self._task, self._is_callback, self._done = queue, task, is_callback, threading.Event()
        self._error: BaseException | None = None

    def run(self) -> None:
        queue, is_nested = self._queue, self._queue.callback_since is not None
        queue.callback_since = time.monotonic() if self._is_callback else None
        try:
            with queue.lock:
                self._task()
        except BaseException as error:
            self._error = error
            # Nobody may ever wait for it.
            config.logger().error("%s", error)
        queue.callback_since = time.monotonic() if is_nested else None
        del self._task
        self._done.set()

    def is_completed(self) -> bool:
        return self._done.is_set()

    def wait(self, timeout: float | None = None) -> None:
        self._queue.run_until(self._done)
        # Each call in the queue has its own deadline.
        while not self._done.wait(timeout or _POLL_SECONDS):
            if timeout:
                raise StillRunningError.after(timeout)
            self._queue.check_callback()
        if self._error:
            raise self._error


class WorkQueue:
    """A worker thread that runs tasks in order. With none queued, a caller makes its own call under the lock `turn`.

    A future's callback is a task too. Its own calls run at once, ahead of the tasks that are queued behind it.
    """

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._worker: threading.Thread | None = None
        self.lock, self._counting, self._pid = threading.RLock(), threading.Lock(), os.getpid()
        self.length = 0
        # Held while the futures of the group's calls are being completed.
        self.futures_lock = threading.RLock()
        # The time-out of the latest call, which is also how long a callback may hold up the queue.
        self.timeout = float("inf")
        # When the running callback began, or returned from its latest call. None outside callbacks.
        self.callback_since: float | None = None

    @property
    def is_in_own_worker(self) -> bool:
        return threading.current_thread() is self._worker

    def submit(self, task: Callable[[], object], is_callback: bool = False) -> QueuedCall:
        self.defer((call := QueuedCall(self, task, is_callback)).run)
        return call

    def defer(self, action: Callable[[], None]) -> None:
        """Runs the action after the tasks so far. Called from a callback, it runs the action at once."""
        if os.getpid() != self._pid:
            raise ArgumentError("This process group belongs to the parent process. A forked child must not use it.")
        if self.is_in_own_worker:
            return action()
        with self._counting:
            self.length += 1
            if self._worker is None:
                self._worker = _Worker(target=self._work, name="topocomm", daemon=True)
                self._worker.start()
            return self._tasks.put(action)

    def run_until(self, event: threading.Event) -> None:
        """In a callback, runs queued tasks until the event is set, as nobody else would."""
        while self.is_in_own_worker and not event.is_set() and self._next():
            continue

    def check_callback(self) -> None:
        """Raises if a callback has held up the queue for longer than the time-out."""
        if (since := self.callback_since) is not None and time.monotonic() - since > self.timeout:
            raise CollectiveTimeoutError(
                f"A future's callback has not returned within {self.timeout:g} s, and its group's later calls wait for "
                "it. It may be waiting for one of them, or for the thread that made them."
            )

    def drain(self) -> None:
        """Waits until the calls so far have been made, and their callbacks have run."""
        if self.length:
            self.submit(lambda: None).wait()

    def stop(self) -> None:
        """Ends the worker. A thread that is still in torch when Python ends would abort the process."""
        if (worker := self._worker) is not None and not self.is_in_own_worker:
            self._tasks.put(None)
            worker.join(_JOIN_SECONDS)
            self._worker = None

    def _work(self) -> None:
        while self._next():
            continue

    def _next(self) -> bool:
        if (action := self._tasks.get()) is None:
            return False
        action()
        with self._counting:
            self.length -= 1
        return True
