"""Writes the Chrome trace that TOPOCOMM_TRACE asks for."""

import itertools
import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from topocomm import settings
from topocomm.errors import ArgumentError

_END = b"\n]}\n"
_numbers = itertools.count()


class Trace:
    """The file is whole after every event, so a job that is killed still leaves one that opens."""

    def __init__(self, folder: str, rank: int, on_gpus: bool) -> None:
        self._rank, self._lock = rank, threading.Lock()
        path = Path(folder, f"rank{rank}-{os.getpid()}-{next(_numbers)}.json")
        clock = "the host's time to enqueue each call" if on_gpus else "the time of each call"
        name = {"name": "process_name", "ph": "M", "pid": rank, "args": {"name": f"rank {rank}: {clock}"}}
        head = {"format": "topocomm.trace", "version": 1, "origin": "measured"}
        start = f'{json.dumps(head)[:-1]}, "traceEvents": [\n{json.dumps(name)}'.encode()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("wb", buffering=0)
            self._file.write(start + _END)
        except OSError as error:
            raise ArgumentError(f"TOPOCOMM_TRACE is {folder!r}, which cannot be written: {error.strerror}.") from None
        self._length = len(start)

    @classmethod
    def if_wanted(cls, rank: int, on_gpus: bool) -> "Trace | None":
        return cls(folder, rank, on_gpus) if (folder := settings.trace_folder()) else None

    @contextmanager
    def span(self, name: str, nbytes: int) -> Iterator[None]:
        # The same clock in every process of a machine, so the ranks' files line up.
        started, details = time.monotonic_ns(), dict[str, object](bytes=nbytes)
        try:
            yield
        except BaseException as error:
            details["error"] = type(error).__name__
            raise
        finally:
            times = {"ts": started / 1e3, "dur": (time.monotonic_ns() - started) / 1e3}
            self._add(
                {"name": name, "ph": "X", "pid": self._rank, "tid": threading.get_native_id(), **times, "args": details}
            )

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _add(self, event: dict[str, object]) -> None:
        line = f",\n{json.dumps(event)}".encode()
        with self._lock:
            if self._file.closed:
                return
            try:
                self._length += os.pwrite(self._file.fileno(), line + _END, self._length) - len(_END)
            except OSError as error:
                settings.logger().warning("The trace ends here: %s", error.strerror)
                self._file.close()
