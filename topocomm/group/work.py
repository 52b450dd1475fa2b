"""`Work`: a collective that was started with `async_op=True`."""

import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, Generic

from topocomm.config import checked_timeout
from topocomm.errors import StillRunningError, TopocommError
from topocomm.group.progress import Progress

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    # With the default, a plain `Work` stays a valid annotation.
    Result = TypeVar("Result", covariant=True, default=Any)
else:
    from typing import TypeVar

    Result = TypeVar("Result", covariant=True)

_LEAST_TIMEOUT_SECONDS = 1e-6


class Work(Generic[Result]):
    """An asynchronous call. Leave its arrays alone until `wait` has returned."""

    # The C core sets `_call` itself, as running `__init__` would take a tenth of a small call's time.
    __slots__ = ("__dict__", "__weakref__", "_call")

    def __init__(self, progress: Progress, ticket: int, result: Result, arrays: Sequence[object]) -> None:
        self._call = progress, ticket, result, arrays

    def is_completed(self) -> bool:
        """Whether the collective has finished. Never blocks."""
        progress, ticket, *_ = self._call
        return progress.is_done(ticket)

    def wait(self, timeout: float | None = None, *, stream: Any = None) -> Result:
        """Returns what the blocking call would have.

        On the host it waits for the result. On GPUs it returns at once, having made the current streams, or those
        given as in the collectives, wait for it.
        """
        seconds = None if timeout is None else checked_timeout(timeout)
        progress, ticket, result, arrays = self._call
        progress.wait(ticket, seconds, arrays, stream)
        return result


class CompositeWork(Work[Result]):
    """A call that is made of others. `finish` gives its result once they have ended."""

    def __init__(self, parts: Sequence[Work[Any]], finish: Callable[[], Result]) -> None:
        self._parts, self._finish = parts, cache(finish)

    def is_completed(self) -> bool:
        return all(each.is_completed() for each in self._parts)

    def wait(self, timeout: float | None = None, *, stream: Any = None) -> Result:
        """An error is raised only after all the parts have ended, so that none still writes."""
        deadline = None if timeout is None else time.monotonic() + checked_timeout(timeout)
        errors = []
        for each in self._parts:
            try:
                each.wait(deadline and max(deadline - time.monotonic(), _LEAST_TIMEOUT_SECONDS), stream=stream)
            except StillRunningError:
                raise StillRunningError.after(timeout or 0) from None
            except TopocommError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return self._finish()
