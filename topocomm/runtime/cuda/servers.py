"""Threads that run a host's lane: they reduce in pinned memory while the GPUs write and read it."""

import os
from functools import partial

from topocomm.runtime import _native
from topocomm.runtime.background import Background

# prediction/costs.py assumes this many.
_MOST_THREADS = 4


class Server:
    def __init__(self, abort_address: int) -> None:
        self._abort_address = abort_address
        threads = max(1, min(_MOST_THREADS, len(os.sched_getaffinity(0)) // 2))
        self._threads = [Background() for _ in range(threads)]
        self._served = [0] * threads

    def submit(self, lane: "_native._Lane", channels: int) -> None:
        for number, thread in enumerate(self._threads[:channels]):
            thread.submit(partial(self._serve, lane, number))

    def stop(self, timeout: float) -> None:
        """The threads must be out of the pinned memory before it goes."""
        for thread in self._threads:
            thread.drain(timeout)
            thread.stop()

    def _serve(self, lane: "_native._Lane", number: int) -> None:
        self._served[number] = _native.serve(
            lane, self._served[number], number, len(self._threads), self._abort_address
        )
