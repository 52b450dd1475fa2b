"""The network of MPI, through mpi4py."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import mpi4py.run
from mpi4py import MPI

from topocomm.bootstrap.network import NetworkBootstrap, Transfers
from topocomm.errors import CollectiveTimeoutError, PeerLostError
from topocomm.polling import poll
from topocomm.text import plural

# Older MPIs count in 32 bits.
_MOST_BYTES = 1 << 30
# MPI makes progress only while it is polled.
_BUSY_SECONDS = 0.2
_UNFINISHED: list[object] = []


def from_world(timeout: float) -> "MpiNetwork":
    """On a copy of it, so that no message of the program's is mistaken for one of these."""
    copy, request = MPI.COMM_WORLD.Idup()
    if not poll(request.Test, timeout, _BUSY_SECONDS):
        raise CollectiveTimeoutError(f"Setting up: not all the ranks came in {timeout:g} s.")
    return MpiNetwork(copy, timeout)


class MpiNetwork(NetworkBootstrap):
    """Whether an MPI takes device memory cannot be asked in any portable way, so it never gets any."""

    def __init__(self, communicator: Any, timeout: float, global_ranks: Sequence[int] | None = None) -> None:
        super().__init__(communicator.Get_rank(), communicator.Get_size(), timeout, global_ranks)
        self._communicator = communicator

    def exchange(self, sends: Transfers, receives: Transfers, tag: int = 0) -> None:
        try:
            started = [
                (peer, start(array[first : first + _MOST_BYTES], peer, tag))
                for start, transfers in ((self._communicator.Irecv, receives), (self._communicator.Isend, sends))
                for peer, array in transfers
                for first in range(0, len(array), _MOST_BYTES)
            ]
            if poll(partial(MPI.Request.Testall, [request for _, request in started]), self.timeout, _BUSY_SECONDS):
                return
            late = sorted({self.global_ranks[peer] for peer, request in started if not request.Test()})
        except MPI.Exception as error:
            raise PeerLostError(f"Another machine is lost. The outputs are undefined. ({error})") from None
        # MPI may still write to them.
        _UNFINISHED.append((sends, receives))
        raise CollectiveTimeoutError(
            f"On other machines, {plural('rank', late)} did not answer within {self.timeout:g} s. "
            "The outputs are undefined."
        )

    def split(self, ranks: Sequence[int] | None, name: str) -> "MpiNetwork | None":
        part = self._communicator.Split(ranks[0] if ranks else MPI.UNDEFINED, ranks.index(self.rank) if ranks else 0)
        return MpiNetwork(part, self.timeout, [self.global_ranks[rank] for rank in ranks]) if ranks else None

    def close(self, has_failed: bool) -> None:
        if has_failed:
            # Or this process would wait for the lost ones when it finalises MPI.
            mpi4py.run.set_abort_status(1)
        elif not MPI.Is_finalized():
            self._communicator.Free()
