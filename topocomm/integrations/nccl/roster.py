"""Finds out whether all the ranks of a communicator are on this machine and have topocomm, which NCCL does not say.

Each rank signs in, by binding a socket that is named after the communicator, before NCCL makes that. NCCL returns only
once every rank has come. So by then all the names that will ever be there are there.
"""

import errno
import socket
from contextlib import ExitStack, suppress

from topocomm.bootstrap.unix import address_of, all_come
from topocomm.topology.layout import MAX_GPUS

_SETTLED = "settled"


class Roster(ExitStack):
    """A rank signs in as one of `size`: its communicator's ranks, or those of the parent that it is split from."""

    def __init__(self, key: str, rank: int, size: int) -> None:
        super().__init__()
        self.key, self._rank, self._size = key, rank, size
        self._sign(rank)

    def all_come_early(self, seconds: float, timeout: float) -> bool:
        """Whether all the ranks come here in time, before any has let NCCL start."""
        return all_come(f"{self.key}/early", self._rank, self._size, seconds, timeout, lambda: self._has(_SETTLED))

    def settle(self) -> None:
        """Tells the ranks that are waiting, or have yet to come, that this one lets NCCL start."""
        with suppress(OSError):
            self._sign(_SETTLED)

    def has_all(self, size: int) -> bool:
        """For after NCCL has made a communicator of so many ranks."""
        return size <= MAX_GPUS and sum(map(self._has, range(self._size))) == size

    def _sign(self, name: object) -> None:
        listener = self.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(address_of(f"{self.key}/{name}"))
        listener.listen(0)

    def _has(self, name: object) -> bool:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
            # Nobody accepts, so all but the first find the queue full.
            return probe.connect_ex(address_of(f"{self.key}/{name}")) in (0, errno.EAGAIN)
