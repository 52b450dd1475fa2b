"""`Work`: a collective that was started with `async_op=True`."""

import math
from contextlib import AbstractContextManager
from typing import Any

from topocomm.errors import ArgumentError
from topocomm.runtime.engine import Pending


def checked_timeout(seconds: float) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise ArgumentError(f"timeout is {seconds!r}. Give a positive number of seconds.")
    return float(seconds)


class Work:
    """Leave the call's arrays alone until `wait` has returned."""

    def __init__(self, pending: Pending | None, result: Any, timeout: float, lock: AbstractContextManager[Any]) -> None:
        self._pending, self._result, self._timeout, self._lock = pending, result, timeout, lock

    def is_completed(self) -> bool:
        """Whether the collective has finished. Never blocks."""
        with self._lock:
            return self._pending is None or self._pending.is_done()

    def wait(self, timeout: float | None = None, *, stream: Any = None) -> Any:
        """Returns what the blocking call would have.

        On the host it waits for the result. On GPUs it returns at once, having made the current streams, or those
        given as in the collectives, wait for it.
        """
        seconds = self._timeout if timeout is None else checked_timeout(timeout)
        if self._pending is not None:
            with self._lock:
                self._pending.wait(seconds, stream)
        return self._result
