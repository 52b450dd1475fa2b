"""Follows a group's calls after they have returned: it waits for them, and raises what went wrong in them."""

import copy
import math
import threading
from collections.abc import Callable, Sequence
from typing import NoReturn

from topocomm.bootstrap.shared_state import SharedState, gpus_stalled
from topocomm.core import _native
from topocomm.errors import ArgumentError, DeviceError, StillRunningError, TopocommError
from topocomm.group import description
from topocomm.polling import poll
from topocomm.runtime.buffers import Buffers

_LATEST = 2**64 - 1
# A kernel notices a failure within milliseconds, unless it has not started.
_GRACE_SECONDS = 2.0
# Real NCCL takes a second or so to abort.
_THREAD_SECONDS = 10.0


class Progress:
    """A call is known by its ticket, which counts this process's calls from 1."""

    dispatcher: _native.Dispatcher

    def __init__(
        self,
        state: SharedState,
        global_ranks: Sequence[int],
        buffers: Buffers,
        fail: Callable[[TopocommError], TopocommError],
    ) -> None:
        self._state, self._global_ranks, self._buffers, self._fail = state, global_ranks, buffers, fail
        self._on_gpus = buffers.devices[0] is not None
        # The errors of asynchronous calls, which every `wait` raises, and those that nothing has raised yet.
        self._mismatches: dict[int, TopocommError] = {}
        self._unreported: set[int] = set()
        self._first_failed, self._collecting = 0, threading.RLock()

    def is_done(self, ticket: int) -> bool:
        return not self.dispatcher.is_open or self.dispatcher.is_done(ticket)

    def wait(self, ticket: int, seconds: float | None, arrays: Sequence[object], stream: object) -> None:
        """On GPUs it makes the streams of `arrays` wait instead."""
        dispatcher = self.dispatcher
        # Each of the waits behind this one has its own deadline.
        if dispatcher.is_open and not dispatcher.wait_for_launch(ticket, math.inf if seconds is None else seconds):
            raise StillRunningError.after(seconds or 0)
        self._collect()
        if ticket in self._mismatches:
            self._unreported.discard(ticket)
            # A copy, so that its traceback does not keep the caller's arrays alive here.
            raise copy.copy(self._mismatches[ticket])
        if not self._on_gpus:
            # This also lets go of the arrays.
            self.is_done(ticket)
        elif arrays and dispatcher.is_open:
            streams = self._buffers.streams(arrays[: len(self._buffers.devices)], stream)
            if not self._buffers.are_captured(streams):
                dispatcher.order_after(ticket, streams)
            elif not self.is_done(ticket):
                raise ArgumentError("A graph cannot wait for a call from outside it. Wait before the capture begins.")
            self.check_failure()
        if 0 < self._first_failed <= ticket:
            self.check_failure()

    def synchronize(self) -> None:
        """Waits until every call so far has finished, and raises the first error that has not been raised yet."""
        # Each queued call has its own deadline.
        self.dispatcher.wait_for_launch(_LATEST, math.inf)
        timeout, is_idle = self._state.native.timeout, self.dispatcher.is_idle
        if not poll(lambda: is_idle() or self._state.failure, timeout) or self._state.failure:
            # After the time-out the kernels' own deadlines are about to pass, and they know whom they wait for.
            poll(is_idle, min(timeout, _GRACE_SECONDS))
            self._fail(gpus_stalled(timeout))
        self._collect()
        if first := min(self._unreported, default=0):
            self._unreported.clear()
            raise copy.copy(self._mismatches[first])
        self.check_failure()

    def check_failure(self) -> None:
        if failure := self._state.failure:
            has_raised, self._state.has_raised = self._state.has_raised, True
            raise type(failure)(f"The communicator has failed, and stays failed. {failure}") if has_raised else failure

    def raise_error(self, ticket: int) -> NoReturn:
        """For a call that the C core could not make."""
        self._collect()
        if ticket in self._mismatches:
            self._unreported.discard(ticket)
            raise self._mismatches.pop(ticket)
        self.check_failure()
        raise DeviceError("A collective was cut short. Its outputs are undefined.")

    def close(self) -> bool:
        """Ends the core's threads. False if some call goes on: nothing may then be freed."""
        dispatcher = self.dispatcher
        has_ended = dispatcher.wait_for_launch(_LATEST, _GRACE_SECONDS) and poll(dispatcher.is_idle, _GRACE_SECONDS)
        self._collect()
        return dispatcher.close(_THREAD_SECONDS if has_ended else 0) and has_ended

    def _collect(self) -> None:
        # Without the lock, a thread could miss a mismatch that another has taken from the core but not yet stored.
        with self._collecting:
            if not self.dispatcher.is_open:
                return
            self._first_failed = self.dispatcher.first_failed
            for ticket, call, descriptions in self.dispatcher.take_mismatches():
                self._mismatches[ticket] = description.mismatch(call, descriptions, self._global_ranks, False)
                self._unreported.add(ticket)
