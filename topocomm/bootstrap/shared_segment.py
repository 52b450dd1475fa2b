"""Memory and locks that some processes share for as long as any of them lives, with no server and no name on disk.

Each holds the two files, and hands them to a newcomer over a Unix socket. The kernel frees a dead process's locks.
"""

import fcntl
import os
import socket
import struct
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from topocomm.bootstrap.unix import address_of, is_ours
from topocomm.core import _native
from topocomm.errors import ArgumentError, CollectiveTimeoutError
from topocomm.polling import poll

_FLOCK = struct.Struct("hhqqi4x")
_FILE_BYTES = 1 << 62
_FIRST_LOCK = 1 << 20
_HAND_OVER_SECONDS = 2.0

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_in_child() -> None:
    """Or a forked child would keep a dead parent's address taken."""
    for each in list(_sockets):
        each.close()


os.register_at_fork(after_in_child=_close_in_child)


def wait_until(condition: Callable[[], object], timeout: float, describe: Callable[[], str]) -> None:
    if not poll(condition, timeout):
        raise CollectiveTimeoutError(f"{describe()} within {timeout:g} s.")


class SharedSegment:
    """A sparse file that the workers of an asynchronous store map, and a file of their locks."""

    def __init__(self, key: str, rank: int, size: int, timeout: float) -> None:
        self._key, self.rank, self.size, self._timeout = key, rank, size, timeout
        self._files: list[int] = []
        # One process at a time looks for the others, so that only one can find that it is the first.
        with _socket() as door:
            wait_until(lambda: _bind(door, f"{key}/door"), timeout, lambda: "Another worker did not finish joining")
            self._listener = _socket()
            if not _bind(self._listener, f"{key}/{rank}"):
                self._listener.close()
                raise ArgumentError(f"Worker {rank} of this job is running already.")
            try:
                wait_until(self._find, timeout, lambda: "No running worker answered")
                self.memory, self._locks = self._files
                wait_until(lambda: self._try(rank), timeout, lambda: f"The last worker {rank} did not end")
            except BaseException:
                self.close()
                raise
            self._listener.listen(size)
            threading.Thread(target=self._hand_out, name="topocomm shared segment", daemon=True).start()

    def is_alive(self, rank: int) -> bool:
        return rank == self.rank or self._holder(rank) is not None

    def lock(self, number: int) -> None:
        """Between processes only."""
        byte = _FIRST_LOCK + number
        wait_until(
            lambda: self._try(byte), self._timeout, lambda: f"Process {self._holder(byte)} did not release a key"
        )

    def unlock(self, number: int) -> None:
        fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, _FIRST_LOCK + number)

    def unlock_all(self) -> None:
        fcntl.lockf(self._locks, fcntl.LOCK_UN, 0, _FIRST_LOCK)

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        while self._files:
            os.close(self._files.pop())

    def _try(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _holder(self, byte: int) -> int | None:
        kind, *_, pid = _FLOCK.unpack(
            fcntl.fcntl(self._locks, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, byte, 1, 0))
        )
        return None if kind == fcntl.F_UNLCK else int(pid)

    def _find(self) -> bool:
        """False if some worker lives, but none has answered."""
        is_first = True
        for other in (each for each in range(self.size) if each != self.rank):
            with socket.socket(socket.AF_UNIX) as link:
                link.settimeout(_HAND_OVER_SECONDS)
                try:
                    link.connect(address_of(f"{self._key}/{other}"))
                    if is_ours(link) and len(files := socket.recv_fds(link, 1, 2, socket.MSG_CMSG_CLOEXEC)[1]) == 2:
                        self._files = files
                        return True
                except ConnectionRefusedError:
                    continue
                except OSError:
                    pass
                is_first = False
        if is_first:
            self._files = [_native.anonymous_file() for _ in range(2)]
            try:
                os.ftruncate(self._files[0], _FILE_BYTES)
            except OSError as error:
                raise ArgumentError(f"A sparse file cannot be made: {error.strerror}. Raise `ulimit -f`.") from None
        return is_first

    def _hand_out(self) -> None:
        with suppress(OSError):
            while True:
                link, _ = self._listener.accept()
                with link, suppress(OSError):
                    if is_ours(link):
                        socket.send_fds(link, [b"."], list(self._files), socket.MSG_NOSIGNAL)


def _socket() -> socket.socket:
    _sockets.add(made := socket.socket(socket.AF_UNIX))
    return made


def _bind(own: socket.socket, key: str) -> bool:
    try:
        own.bind(address_of(key))
    except OSError:
        return False
    return True
