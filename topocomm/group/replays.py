"""Looks after the user's graphs, whose replays make no call that could raise an error or keep a communicator open."""

import atexit
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from topocomm.bootstrap.shared_state import SharedState
from topocomm.config import logger
from topocomm.errors import TopocommError

_PERIOD_SECONDS, _TURN_SECONDS = 0.05, 5
# Each tries to free what a graph or a peer was still using, and says whether it could.
_leftovers: list[Callable[[], bool]] = []
_freeing = threading.RLock()


def report_failures(state: SharedState, is_open: Callable[[], bool]) -> None:
    """Prints the communicator's failure as soon as there is one, for as long as it has or may get a graph."""
    unreported = threading.Lock()

    def report() -> bool:
        if (failure := state.failure) and not state.has_raised and unreported.acquire(blocking=False):
            logger().error(
                "topocomm has failed on rank %d, and every replay of its graphs now gives NaN. %s",
                state.global_ranks[state.process],
                failure,
            )
        return failure is not None

    def watch() -> None:
        while (is_open() or state.has_graphs) and not report():
            time.sleep(_PERIOD_SECONDS)
        report()
        atexit.unregister(report)

    atexit.register(report)
    threading.Thread(target=watch, name="topocomm replays", daemon=True).start()


def free_later(attempt: Callable[[], bool]) -> None:
    _leftovers.append(attempt)


def free_leftovers() -> None:
    """Freeing waits for the whole GPU, so this is only for when a communicator is made or closed."""
    # Another thread's attempt may fail only because it has come too early, so wait for it and try again.
    if not _freeing.acquire(timeout=_TURN_SECONDS):
        return
    try:
        for attempt in list(_leftovers):
            # An attempt that closes a communicator may have taken it.
            with suppress(ValueError, TopocommError):
                _leftovers.remove(attempt)
                if not attempt():
                    free_later(attempt)
    finally:
        _freeing.release()
