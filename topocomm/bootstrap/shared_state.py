"""What the processes of a communicator share: memory, the knowledge of who is alive, and its one failure."""

import ctypes
import fcntl
import mmap
import os
import weakref
from collections.abc import Iterable

from topocomm import errors
from topocomm.bootstrap.base import Bootstrap, warning_after
from topocomm.core import _native
from topocomm.core.structs import c
from topocomm.errors import CollectiveTimeoutError, DeviceError, MismatchError, PeerLostError, TopocommError
from topocomm.text import format_size, plural

HEADER_BYTES = -(-ctypes.sizeof(c.SharedHeader) // mmap.PAGESIZE) * mmap.PAGESIZE
_UNDEFINED = "The outputs are undefined."
_GPUS_STALLED = "A collective has not finished on the GPUs after {seconds:g} s"
_HANG_CAUSES = "or a transfer between two GPUs hangs, which `topocomm doctor` would name."
_SPOILED = "Its outputs are filled with NaN."
_MISMATCHED = (
    "On the GPUs, a rank found rank {rank} in a different call. Every rank needs to make the same calls, and to replay "
    f"the graphs of the same captures, in the same order. {_SPOILED}"
)
_WORDS: dict[int, tuple[type[TopocommError], str]] = {
    c.ENDED: (PeerLostError, f"{{call}}: {{who}} ended. {_UNDEFINED}"),
    c.LEFT: (PeerLostError, f"{{call}}: {{who}} closed the communicator without making this call. {_UNDEFINED}"),
    c.INTERRUPTED: (PeerLostError, f"{{call}}: {{who}} was interrupted. {_UNDEFINED}"),
    c.ABORTED: (PeerLostError, f"{{who}} aborted the communicator with calls unfinished. {_UNDEFINED}"),
    c.LOST_HELPER: (PeerLostError, f"The helper process of {{who}} ended. {_UNDEFINED}"),
    c.ABSENT: (CollectiveTimeoutError, "{call}: {who} did not make this call within {seconds:g} s."),
    c.STALLED: (
        CollectiveTimeoutError,
        "{call}: {who} made this call, but did not go on with it within {seconds:g} s.",
    ),
    c.CUDA_FAILED: (DeviceError, f"CUDA failed in a collective on {{who}}: {{text}}. {_UNDEFINED}"),
    c.NCCL_FAILED: (DeviceError, f"NCCL failed ({{text}}). {_UNDEFINED} NCCL_DEBUG=WARN says more."),
    c.NCCL_STALLED: (
        CollectiveTimeoutError,
        f"{_GPUS_STALLED}, so NCCL was aborted. Either earlier work on its streams is still running, {_HANG_CAUSES} "
        + _UNDEFINED,
    ),
}


class SharedState:
    """Every process makes the same reservations in the same order, and then calls `map`."""

    _is_for_another_process = False

    def __init__(self, bootstrap: Bootstrap) -> None:
        self.process, self.process_count, self.global_ranks = bootstrap.rank, bootstrap.size, bootstrap.global_ranks
        # The locks have a file of their own, because closing any descriptor of a file drops them.
        files = bootstrap.share_files(3) if bootstrap.size > 1 or self._is_for_another_process else []
        self._file, locks, self.heap_file = files or (-1, -1, -1)
        self.close = weakref.finalize(self, _close, files)
        self.close.atexit = False
        self.native = c.State(locks=locks, process=self.process, process_count=self.process_count)
        self._address, self._nbytes = ctypes.addressof(self.native), 0
        # Whether the application has been given the failure.
        self.has_raised = False
        self.reserve(HEADER_BYTES)
        self._last_calls_offset = self.reserve(self.process_count * ctypes.sizeof(c.LastCall))
        if files:
            self._hold_lock(files)

    def _hold_lock(self, files: list[int]) -> None:
        """The kernel drops it when the process ends, and a forked child does not inherit it."""
        fcntl.lockf(self.native.locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self.process)

    def reserve(self, nbytes: int) -> int:
        """Returns an offset. Pages take no memory until they are used."""
        offset, self._nbytes = self._nbytes, self._nbytes + whole_pages(nbytes)
        return offset

    def map(self) -> None:
        """The mapping lasts as long as this object."""
        if self._file >= 0:
            os.ftruncate(self._file, self._nbytes)
        self._memory = mmap.mmap(self._file, self._nbytes)
        self.address = self.native.shared = _native.address_of(self._memory)
        self._header = c.SharedHeader.from_address(self.address)
        self.native.launch_lock = self.address + c.SharedHeader.launch_lock.offset
        self.native.launch_bits[: self.process_count] = range(self.process_count)
        self.native.statuses = self.address + c.SharedHeader.statuses.offset
        calls = (c.LastCall * self.process_count).from_address(self.address + self._last_calls_offset)
        self._last_calls = dict(zip(self.global_ranks, calls, strict=True))
        self.native.last_call = ctypes.addressof(calls[self.process])

    def share_last_calls(self, wider: "SharedState") -> None:
        """Makes time-outs tell of each rank's last call in any communicator that shares these with `wider`."""
        self._owner_of_last_calls, self.native.last_call = wider, wider.native.last_call
        self._last_calls = {name: wider._last_calls[name] for name in self._last_calls}

    def last_calls(self) -> str:
        """A sentence for a time-out's error."""
        alike: dict[str, list[int]] = {}
        for name, call in self._last_calls.items():
            text, group = (each.decode(errors="replace") for each in (call.name, call.group))
            words = (
                f"{text} #{call.number}{f' of {format_size(call.bytes)}' * bool(call.bytes)}{group and f' in {group}'}"
            )
            alike.setdefault(words if text else "none", []).append(name)
        return "Last calls: " + "; ".join(f"{plural('rank', names)}: {words}" for words, names in alike.items()) + "."

    def share_launch_order(self, wider: "SharedState") -> None:
        """Puts this communicator's launches in one order with those of another, which has all of its processes.

        Every process calls it before its next call.
        """
        # The lock lasts as long as the mapping that it is in.
        self._wider, self.native.launch_lock = wider, wider.native.launch_lock
        bits = [wider.native.launch_bits[wider.global_ranks.index(name)] for name in self.global_ranks]
        self.native.launch_bits[: self.process_count] = bits

    def set_timeout(self, seconds: float) -> None:
        self.native.timeout, self.native.warning_seconds = seconds, warning_after(seconds)

    def is_alive(self, process: int) -> bool:
        return _native.is_alive(self._address, process)

    def has_left(self, process: int) -> bool:
        """Whether it no longer has any peer's device memory open."""
        return self._header.statuses[process] == c.CLOSED or not self.is_alive(process)

    def has_stayed(self, process: int) -> bool:
        """Whether it is closed, but keeps its peers' device memory open for the sake of a graph."""
        return bool(self._header.statuses[process] == c.KEPT)

    @property
    def has_graphs(self) -> bool:
        """Whether a graph in this process still holds one of its calls."""
        return bool(self.native.live_graphs and ctypes.c_int.from_address(self.native.live_graphs).value)

    def declare(self, status: int) -> None:
        self._header.statuses[self.process] = status

    def check_alive(self, processes: Iterable[int]) -> None:
        """For while these set up another communicator."""
        # In this order, since a process may close and end at any moment.
        if lost := [each for each in processes if not self.is_alive(each) and self._header.statuses[each] == c.OPEN]:
            who = plural("rank", (self.global_ranks[each] for each in lost))
            raise self.fail(PeerLostError(f"Setting up: {who} ended."))

    def who(self, bits: int) -> str:
        return plural("rank", (name for process, name in enumerate(self.global_ranks) if bits >> process & 1))

    def fail(self, error: TopocommError) -> TopocommError:
        """Fails the communicator on every rank. Returns the first failure, which may be another rank's."""
        _native.fail(self._address, type(error).__name__, str(error).encode(errors="replace").decode())
        return self.failure or error

    @property
    def was_interrupted(self) -> bool:
        """Whether the failure is that an exception of the application's, such as Ctrl-C, has ended a call here."""
        is_own = self._header.abort and _native.first_reporter(self._address) == self.process
        return bool(is_own and self._header.reports[self.process].cause == c.INTERRUPTED)

    @property
    def failure(self) -> TopocommError | None:
        if not (word := self._header.abort):
            return None
        # A kernel writes only that word.
        if (reporter := _native.first_reporter(self._address)) < 0:
            cause, other = word >> 16, ctypes.c_int16(word).value
            if cause == c.KERNEL_MISMATCHED:
                return MismatchError(_MISMATCHED.format(rank=other))
            if cause == c.KERNEL_CLOSED:
                return DeviceError(f"A graph was replayed after its communicator was closed. {_SPOILED}")
            awaited = f"rank {other}" if other >= 0 else f"the CPU that reduces in NUMA node {-1 - other}"
            return CollectiveTimeoutError(
                f"{_GPUS_STALLED.format(seconds=self.native.timeout)}: a kernel waited for {awaited}. Either earlier "
                f"work on that rank's stream is still running, {_HANG_CAUSES} {_UNDEFINED} {self.last_calls()}"
            )
        report = self._header.reports[reporter]
        call, text = (each.decode(errors="replace") for each in (report.call, report.text))
        if report.cause == c.FROM_PYTHON:
            error: TopocommError = getattr(errors, call, TopocommError)(text)
            return error
        kind, words = _WORDS[report.cause]
        text = words.format(call=call, who=self.who(report.processes), seconds=report.seconds, text=text)
        return kind(
            f"{text} {self.last_calls()}" if kind is CollectiveTimeoutError and self.process_count > 1 else text
        )


def gpus_stalled(seconds: float) -> CollectiveTimeoutError:
    words = f"{_GPUS_STALLED}. Either earlier work on its streams is still running, {_HANG_CAUSES}"
    return CollectiveTimeoutError(words.format(seconds=seconds))


def whole_pages(nbytes: int) -> int:
    return -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE


def _close(files: list[int]) -> None:
    for file in files:
        os.close(file)
