"""Refuses what a server has no memory for, before the kernel kills it or gRPC aborts."""

import ctypes
import math
import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from topocomm.kv.servers.messages import ServerMemoryError
from topocomm.text import format_size

# Writes leave this much, so that workers can still connect, read and save.
SPARE_BYTES = 128 << 20
# What may always come out of that, for a moment.
SMALL_BYTES = 16 << 20
_CGROUPS, _MEMINFO = Path("/sys/fs/cgroup"), Path("/proc/meminfo")
_STALE_SECONDS = 0.1
# For each version of control groups: the folder, the limit, the use, and the prefix of the cache's counts.
_CONTROLLERS = (
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


class Room:
    def __init__(self) -> None:
        # What was available when it was last measured, less all that has been asked for since.
        self._left, self._measured = 0.0, 0.0

    @contextmanager
    def for_write(self, nbytes: int, transient: int = 0) -> Iterator[None]:
        """Tables may grow by so much in the block. The rest is held meanwhile, and is free for the write itself."""
        with self._holding(nbytes + transient + SPARE_BYTES, transient + SPARE_BYTES):
            self._left -= nbytes + transient
            try:
                yield
            except MemoryError:
                raise _refusal(nbytes + transient) from None

    def check_read(self, nbytes: int) -> None:
        if nbytes > SMALL_BYTES:
            self._holding(2 * nbytes, 2 * nbytes).close()

    def _holding(self, needed: int, held: int) -> mmap.mmap:
        for is_last_try in (False, True):
            if needed > self._left or time.monotonic() > self._measured + _STALE_SECONDS:
                self._left, self._measured = available_bytes(), time.monotonic()
            with suppress(OSError, OverflowError):
                if needed <= self._left:
                    # Never touched. It fails where the address space or the commit charge is limited.
                    return mmap.mmap(-1, held, mmap.MAP_PRIVATE)
            if not is_last_try:
                ctypes.CDLL(None).malloc_trim(0)
        raise _refusal(needed)


def available_bytes() -> float:
    """What the machine, and each control group above this process, can still give."""
    found = [math.inf]
    with suppress(OSError, KeyError):
        counts = _counts(_MEMINFO)
        found.append(1024 * (counts["MemAvailable:"] + counts["SwapFree:"]))
        groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        for name, limit, use, prefix in (each for each in _CONTROLLERS if each[0] in groups):
            own = Path(groups[name].lstrip("/"))
            for folder in (_CGROUPS / name / each for each in (own, *own.parents)):
                with suppress(OSError, ValueError, KeyError):
                    left = int((folder / limit).read_text()) - int((folder / use).read_text())
                    counts = _counts(folder / "memory.stat")
                    found.append(left + counts[f"{prefix}active_file"] + counts[f"{prefix}inactive_file"])
    return min(found)


def _counts(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count, *_ in map(str.split, path.read_text().splitlines())}


def _refusal(nbytes: int) -> ServerMemoryError:
    return ServerMemoryError(
        f"It has no memory for {format_size(nbytes)} more. Evict rows, drop a store with `topocomm stores`, or add "
        "servers. Nothing was changed."
    )
