"""Opens the Chrome trace that TOPOCOMM_TRACE asks for. The C core adds each call to it."""

import errno
import itertools
import json
import os
from collections.abc import Mapping
from pathlib import Path

from topocomm.bootstrap import launch_env
from topocomm.config import logger
from topocomm.core.structs import c
from topocomm.errors import ArgumentError

_END = b"\n]}\n"
_numbers = itertools.count()


class Trace:
    def __init__(self, folder: str, rank: int, on_gpus: bool, group: Mapping[str, object]) -> None:
        """`group` has an `id` that its ranks share, a `name` for people, and its `ranks`."""
        path = Path(folder, f"rank{rank}-{os.getpid()}-{next(_numbers)}.json")
        clock = "the host's time to enqueue each call" if on_gpus else "the time of each call"
        name = {"name": "process_name", "ph": "M", "pid": rank, "args": {"name": f"rank {rank}: {clock}"}}
        head = {"format": "topocomm.trace", "version": 1, "origin": "measured"}
        head |= {"rank": rank, "machine": launch_env.machine(), "group": group}
        start = f'{json.dumps(head)[:-1]}, "traceEvents": [\n{json.dumps(name)}'.encode()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("wb", buffering=0)
            self._file.write(start + _END)
        except OSError as error:
            raise ArgumentError(f"TOPOCOMM_TRACE is {folder!r}, which cannot be written: {error.strerror}.") from None
        self.native = c.Trace(length=len(start), file=self._file.fileno(), rank=rank)

    def close(self) -> None:
        if self.native.error:
            logger().warning("The trace ends early: %s", os.strerror(self.native.error))
        self.native.error = errno.EBADF
        self._file.close()
