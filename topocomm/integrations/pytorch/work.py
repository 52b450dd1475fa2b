"""The `Work` that each operation returns."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from topocomm.errors import StillRunningError
from topocomm.integrations.pytorch import futures
from topocomm.integrations.pytorch.cpp_objects import is_held_by_cpp
from topocomm.integrations.pytorch.dynamo import untraced
from topocomm.integrations.pytorch.errors import for_torch
from topocomm.integrations.pytorch.work_queue import QueuedCall, WorkQueue

Base: Any = dist.Work


class Work(Base):  # type: ignore[misc]
    """The work of a call that has returned."""

    _results: Sequence[Any] = ()
    _error: BaseException | None = None
    sender = -1

    @untraced
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> list[Any]:
        return list(self._results)

    def source_rank(self) -> int:
        return self.sender

    _source_rank = source_rank

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    @untraced
    def get_future(self) -> Any:
        (future := torch.futures.Future()).set_result(self.result())
        return future

    def when_done_on_host(self, action: Callable[[], None]) -> None:
        """Runs the action once the host has done its part of the call."""
        action()


COMPLETED = Work()

# Works whose calls still use their tensors, and those that C++ may yet call: it does not keep their Python part alive.
held_works: OrderedDict[Work, None] = OrderedDict()


def hold(work: Work) -> Work:
    held_works[work] = None
    return work


def release_finished() -> None:
    """Lets go of the oldest works. It stops at the second that must stay, so it is quick but outpaces new works."""
    staying = 0
    # Another thread may take the same works out.
    with suppress(KeyError):
        while staying < min(2, len(held_works)):
            work, _ = held_works.popitem(last=False)
            if is_held_by_cpp(work) or not work.is_completed():
                held_works[work], staying = None, staying + 1


def _release(work: Work) -> None:
    if not is_held_by_cpp(work):
        held_works.pop(work, None)


class Pending(Protocol):
    """A call on the host. It is the communicator's `Work`, or one that a `WorkQueue` is to make."""

    def wait(self, timeout: float | None = None) -> object: ...
    def is_completed(self) -> bool: ...


class HostWork(Work):
    """The work of an asynchronous call on CPU tensors. As with gloo, it ends only once its callbacks have run."""

    def __init__(self, pending: Pending, results: Sequence[Any], kept: object, queue: WorkQueue) -> None:
        Base.__init__(self)
        self._pending, self._results, self._kept, self._queue = pending, results, kept, queue
        # For each future that has been given out, one without a value whose completion completes it.
        self._triggers: list[Any] = []
        self._callbacks: list[QueuedCall] = []

    @untraced
    def wait(self, timeout: timedelta | None = None) -> bool:
        # Without a time-out here, the call and each one ahead of it still have their own.
        self._finish(seconds := (timeout and timeout.total_seconds()) or None)
        for each in self._awaited_callbacks():
            futures.wait_for_callback(each, seconds)
        if self._error:
            raise self._error
        _release(self)
        return True

    def is_completed(self) -> bool:
        if not (is_done := self._pending.is_completed()) or not self._triggers:
            return is_done
        self._finish()
        return all(each.is_completed() for each in self._awaited_callbacks())

    def exception(self) -> BaseException | None:
        if self._pending.is_completed():
            self._finish()
        return self._error

    @untraced
    def get_future(self) -> Any:
        # Weakly, as an error's traceback may refer to the future. Until the call has ended, the queue holds the work.
        trigger, alive = torch.futures.Future(), weakref.ref(self)

        def wait() -> None:
            if (work := alive()) is not None:
                work._finish()

        # Only an error in a callback makes a future that C++ sees as failed.
        future = trigger.then(lambda _: self._value())
        futures.origins[future] = futures.Origin(self._queue, wait, self._callbacks)
        self._triggers.append(trigger)
        self._finish() if self._pending.is_completed() else self._queue.defer(self._finish)
        return future

    def _awaited_callbacks(self) -> Sequence[QueuedCall]:
        """In the group's own worker, those that have not ended are the caller itself, or are queued behind it."""
        return () if not self._callbacks or self._queue.is_in_own_worker else self._callbacks

    def when_done_on_host(self, action: Callable[[], None]) -> None:
        self.get_future().add_done_callback(lambda _: action())

    def _value(self) -> list[Any]:
        if self._error:
            raise self._error
        return self.result()

    def _finish(self, seconds: float | None = None) -> None:
        """Waits, and completes the futures. It raises only if the call goes on: the call's own error is kept."""
        try:
            self._pending.wait(seconds)
        except Exception as error:
            if isinstance(error, StillRunningError):
                raise for_torch(error) from None
            self._error = self._error or for_torch(error)
        self._kept = None
        if self._triggers:
            with self._queue.futures_lock:
                for trigger in self._triggers:
                    if not trigger.done():
                        trigger.set_result(None)


class CoalescedWork(Work):
    """The work of operations that were coalesced."""

    def __init__(self, works: Sequence[Any]) -> None:
        Base.__init__(self)
        self._works = works

    @untraced
    def wait(self, timeout: timedelta | None = None) -> bool:
        return all([each.wait(timeout or timedelta(0)) for each in self._works])  # noqa: C419

    def is_completed(self) -> bool:
        return all(each.is_completed() for each in self._works)

    def exception(self) -> BaseException | None:
        return next(filter(None, (each.exception() for each in self._works if isinstance(each, Work))), None)

    def result(self) -> list[Any]:
        return [tensor for each in self._works for tensor in each.result()]

    @untraced
    def get_future(self) -> Any:
        every = torch.futures.collect_all([each.get_future() for each in self._works])
        return every.then(lambda done: [tensor for each in done.value() for tensor in each.wait()])
