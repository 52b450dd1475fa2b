"""The bootstrap of processes on one machine: a Unix socket that has no file, and that only their user may join.

Rank 0 listens, and hands out anonymous memory. So nothing has a name that could be left behind, however the job ends.
"""

import errno
import hashlib
import json
import os
import select
import socket
import struct
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Self

from topocomm import errors
from topocomm.bootstrap.base import Bootstrap, Json, lack_of_resources, warning_after
from topocomm.config import logger
from topocomm.core import _native
from topocomm.errors import ArgumentError, CollectiveTimeoutError, MismatchError, PeerLostError, TopocommError
from topocomm.text import plural
from topocomm.version import VERSION

_LENGTH = struct.Struct("I")
_MAX_MESSAGE_BYTES = 64 << 20
_POLL_SECONDS = 0.005
# Rank 0 knows who is missing, so the others give it time to say.
_GRACE_SECONDS = 2.0
_LINGER_SECONDS = 0.7

# A process with no descriptor left gives these up, to tell the other ranks.
_spare_descriptors = [os.open(os.devnull, os.O_RDONLY) for _ in range(2)]


def address_of(key: str) -> str:
    return f"\0topocomm-{os.getuid()}-{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:32]}"


class UnixBootstrap(Bootstrap):
    """Use it in a `with` block, which joins the others and passes any error on to them.

    A process that dies before it connects looks late. `check_alive` raises for it, if the ranks have met before.
    """

    def __init__(
        self,
        key: str,
        rank: int,
        size: int,
        timeout: float,
        global_ranks: Sequence[int] | None = None,
        check_alive: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(rank, size, timeout, global_ranks)
        self._address, self._check_alive = address_of(key), check_alive
        self._links: dict[int, socket.socket] = {}
        self._strangers: list[socket.socket] = []
        self._listener: socket.socket | None = None

    def __enter__(self) -> Self:
        try:
            if self.rank:
                self._join()
            elif self.size > 1:
                self._host()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if lack := lack_of_resources(error):
            error = _Reported(type(lack).__name__, f"Rank {self.global_ranks[self.rank]}: {lack}")
            self._connect_with_spares()
        report = None
        if isinstance(error, TopocommError):
            text = str(error) if isinstance(error, _Reported) else f"Rank {self.global_ranks[self.rank]}: {error}"
            report = {"error": [getattr(error, "kind", type(error).__name__), text]}
        for link in (*self._links.values(), *self._strangers):
            _close(link, report)
        if self._listener:
            with self._listener:
                if report and not isinstance(error, CollectiveTimeoutError):
                    self._tell_latecomers(self._listener, report)
        with suppress(OSError):
            while len(_spare_descriptors) < 2:
                _spare_descriptors.append(os.open(os.devnull, os.O_RDONLY))
        if isinstance(error, _Reported):
            raise getattr(errors, error.kind)(str(error)) from None

    def all_gather(self, value: Json) -> list[Json]:
        if self.rank:
            self._send(0, {"value": value})
            return list(self._collect([0])[0]["values"])
        heard = self._collect(self._links)
        values = json.loads(json.dumps([value, *(heard[rank]["value"] for rank in range(1, self.size))]))
        for rank in self._links:
            self._send(rank, {"values": values})
        return list(values)

    @property
    def links(self) -> list[socket.socket]:
        """Between exchanges, one becomes readable when another rank has called `gather_round`, or has gone."""
        return list(self._links.values())

    def gather_round(self) -> None:
        """Any rank may start this at any time. It returns when all the others have heard of it, and called it too."""
        for rank in self._links:
            self._send(rank, {})
        self._collect(self._links)

    def unanimous(self, error: TopocommError) -> TopocommError:
        return _Reported(type(error).__name__, str(error))

    def check_peers(self) -> None:
        self._raise_for_the_dead()
        for link in _ready(list(self._links.values()), select.POLLRDHUP, 0):
            # What it has said comes first. The last of that is its error, or its end.
            while True:
                self._receive(next(rank for rank, each in self._links.items() if each is link))

    def share_files(self, count: int) -> list[int]:
        files: list[int] = []
        try:
            if self.rank:
                self._collect([0])
                with suppress(ConnectionError):
                    _, files, flags, _ = socket.recv_fds(self._links[0], 1, count, socket.MSG_CMSG_CLOEXEC)
                    if flags & socket.MSG_CTRUNC:
                        raise OSError(errno.EMFILE, "the files did not arrive")
                if len(files) != count:
                    raise self._lost(0)
            while len(files) < count:
                files.append(_native.anonymous_file())
            for rank in self._links if self.rank == 0 else ():
                self._send(rank, {})
                # The next exchange notices a rank that has gone.
                with suppress(ConnectionError):
                    socket.send_fds(self._links[rank], [b"."], files, socket.MSG_NOSIGNAL)
        except BaseException:
            for file in files:
                os.close(file)
            raise
        return files

    def _raise_for_the_dead(self) -> None:
        try:
            self._check_alive()
        except TopocommError as error:
            raise self.unanimous(error) from None

    def _listen(self) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(self._address)
        except OSError as error:
            listener.close()
            if error.errno != errno.EADDRINUSE:
                raise
            raise ArgumentError(
                "Another rank 0 of this job is waiting for its peers. Give each job its own TOPOCOMM_JOB."
            ) from None
        listener.listen(self.size)
        return listener

    def _connect_with_spares(self) -> None:
        while _spare_descriptors:
            os.close(_spare_descriptors.pop())
        with suppress(OSError, TopocommError):
            if self.rank and not self._links:
                self._connect()
            elif self.rank == 0 and not self._links and not self._listener and self.size > 1:
                self._listener = self._listen()

    def _host(self) -> None:
        listener = self._listener = self._listen()

        def have_all_come() -> bool:
            for link in _ready([listener, *self._strangers, *self._links.values()]):
                self._hear(link, listener)
            return len(self._links) == self.size - 1

        self._wait(have_all_come, lambda: [rank for rank in range(1, self.size) if rank not in self._links])
        self._listener = None
        listener.close()
        for rank in self._links:
            self._send(rank, {})

    def _tell_latecomers(self, listener: socket.socket, report: dict[str, Any]) -> None:
        """So that they hear why the set-up has failed, rather than wait for it. One at a time needs one descriptor."""
        left, deadline = self.size - 1 - len(self._links) - len(self._strangers), time.monotonic() + _LINGER_SECONDS
        # They see for themselves that a rank has died, and a dead one never comes.
        with suppress(OSError, TopocommError):
            while left > 0 and time.monotonic() < deadline:
                self._check_alive()
                if _ready([listener]):
                    link, left = listener.accept()[0], left - 1
                    _close(link, report if is_ours(link) else None)

    def _hear(self, link: socket.socket, listener: socket.socket) -> None:
        if link is listener:
            link, _ = listener.accept()
            link.settimeout(self.timeout)
            if is_ours(link):
                self._strangers.append(link)
            else:
                link.close()
        elif link not in self._strangers:
            # A rank that has said hello has nothing more to say yet, unless it is giving up.
            self._receive(next(rank for rank, each in self._links.items() if each is link))
        elif (hello := _read(link)) and "error" in hello:
            raise _Reported(*hello["error"])
        elif hello is None or "rank" not in hello:
            self._strangers.remove(link)
            link.close()
        else:
            rank, same = hello["rank"], [hello.get("size"), hello.get("version")] == [self.size, VERSION]
            if not same or rank in self._links or rank not in range(1, self.size):
                raise MismatchError(
                    f"A process joined as rank {rank} of {hello.get('size')} with topocomm {hello.get('version')}, but "
                    f"this job has {self.size} ranks with {VERSION}, each of them once."
                )
            self._strangers.remove(link)
            self._links[rank] = link

    def _connect(self) -> None:
        def connected() -> bool:
            link = socket.socket(socket.AF_UNIX)
            link.settimeout(self.timeout)
            if link.connect_ex(self._address):
                link.close()
                time.sleep(_POLL_SECONDS)
                return False
            self._links[0] = link
            return True

        self._wait(connected, lambda: [0])
        if not is_ours(self._links[0]):
            self._links.pop(0).close()
            raise ArgumentError("Another user's process has this job's address. Choose another with TOPOCOMM_JOB.")

    def _join(self) -> None:
        self._connect()
        self._send(0, {"rank": self.rank, "size": self.size, "version": VERSION})
        self._collect([0])

    def _wait(self, is_over: Callable[[], object], absent: Callable[[], Sequence[int]]) -> None:
        started, has_warned, is_relayed = time.monotonic(), False, self.rank and self._links
        while not is_over():
            self._raise_for_the_dead()
            waited, who = time.monotonic() - started, plural("rank", (self.global_ranks[rank] for rank in absent()))
            if waited > self.timeout + (_GRACE_SECONDS if is_relayed else 0):
                raise CollectiveTimeoutError(f"Setting up: {who} did not come in {self.timeout:g} s.")
            if waited > max(warning_after(self.timeout), self.extension) and not has_warned and not is_relayed:
                has_warned, own = True, self.global_ranks[self.rank]
                logger().warning("Rank %d has waited %.3g s for %s to set up the communicator.", own, waited, who)

    def _collect(self, ranks: Iterable[int]) -> dict[int, dict[str, Any]]:
        heard: dict[int, dict[str, Any]] = {}

        def absent() -> list[int]:
            return [rank for rank in ranks if rank not in heard]

        def heard_all() -> bool:
            links = {self._links[rank]: rank for rank in absent()}
            heard.update((links[link], self._receive(links[link])) for link in (_ready(list(links)) if links else ()))
            return not absent()

        self._wait(heard_all, absent)
        return heard

    def _send(self, rank: int, message: dict[str, Any]) -> None:
        # Whoever listens to that rank next learns why it has gone.
        with suppress(OSError):
            _write(self._links[rank], message)

    def _receive(self, rank: int) -> dict[str, Any]:
        if (message := _read(self._links[rank])) is None:
            raise self._lost(rank)
        if "error" in message:
            raise _Reported(*message["error"])
        return message

    def _lost(self, rank: int) -> TopocommError:
        return self.unanimous(PeerLostError(f"Setting up: rank {self.global_ranks[rank]} has ended."))


class _RollCall(UnixBootstrap):
    """Only rank 0 and the ranks that have not found it give up early. So none gives up after it was counted."""

    seconds: float
    is_hopeless: Callable[[], bool]

    def _wait(self, is_over: Callable[[], object], absent: Callable[[], Sequence[int]]) -> None:
        if self.rank and self._links:
            super()._wait(is_over, absent)
            return
        deadline = time.monotonic() + self.seconds
        while not is_over():
            if time.monotonic() > deadline or self.is_hopeless():
                raise CollectiveTimeoutError("Not all the ranks are here.")


def all_come(
    key: str, rank: int, size: int, seconds: float, timeout: float, is_hopeless: Callable[[], bool] = bool
) -> bool:
    """Whether all the ranks reach rank 0 on this machine, within `seconds` of each other."""
    (roll_call := _RollCall(key, rank, size, timeout)).seconds = seconds
    roll_call.is_hopeless = is_hopeless
    with suppress(CollectiveTimeoutError, PeerLostError), roll_call:
        return True
    return False


class _Reported(TopocommError):
    """An error that needs no rank put before it. It leaves the `with` block as the class that it names."""

    def __init__(self, kind: str, text: str) -> None:
        super().__init__(text)
        self.kind = kind if isinstance(getattr(errors, kind, None), type) else "TopocommError"


def is_ours(link: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


def _ready(links: Sequence[socket.socket], events: int = select.POLLIN, milliseconds: int = 50) -> list[socket.socket]:
    watcher, by_number = select.poll(), {link.fileno(): link for link in links}
    for link in links:
        watcher.register(link, events)
    return [by_number[number] for number, _ in watcher.poll(milliseconds)]


def _close(link: socket.socket, last_message: dict[str, Any] | None) -> None:
    with link, suppress(OSError):
        if last_message:
            _write(link, last_message)


def _write(link: socket.socket, message: dict[str, Any]) -> None:
    data = json.dumps(message).encode()
    link.sendall(_LENGTH.pack(len(data)) + data, socket.MSG_NOSIGNAL)


def _read(link: socket.socket) -> dict[str, Any] | None:
    """None if the other end has gone, or is no rank."""

    def exactly(nbytes: int) -> bytes:
        data = b""
        while len(data) < nbytes and (part := link.recv(nbytes - len(data))):
            data += part
        return data

    try:
        (length,) = _LENGTH.unpack(exactly(_LENGTH.size))
        message = json.loads(exactly(min(length, _MAX_MESSAGE_BYTES)))
    except (OSError, ValueError, struct.error):
        return None
    return message if isinstance(message, dict) else None
