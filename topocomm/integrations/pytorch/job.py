"""The ranks of a PyTorch job: where each is, and which of those on this machine are alive."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress

from topocomm.bootstrap.shared_state import SharedState
from topocomm.bootstrap.unix import UnixBootstrap
from topocomm.errors import TopocommError
from topocomm.group.world import World
from topocomm.topology.layout import MAX_GPUS


class Job:
    """A job as one rank sees it, made with its first group. `machines` has each rank's, by its rank in the job."""

    def __init__(self, name: str, machines: dict[int, str], rank: int, timeout: float) -> None:
        self.name, self.machines, self._state = name, machines, None
        self._local = [each for each in machines if machines[each] == machines[rank]]
        key = f"{name}/{hashlib.sha256(machines[rank].encode()).hexdigest()}"
        if 1 < len(self._local) <= MAX_GPUS:
            # Whatever fails here fails again in the first collective, which reports it.
            with (
                suppress(TopocommError),
                UnixBootstrap(key, self._local.index(rank), len(self._local), timeout, self._local) as bootstrap,
            ):
                (state := SharedState(bootstrap)).map()
                bootstrap.all_gather("this process holds its lock")
                self._state = state

    def check_alive(self, ranks: Sequence[int]) -> None:
        """Raises `PeerLostError` if one of these, on this machine, has ended."""
        if self._state:
            self._state.check_alive(self._local.index(each) for each in ranks if each in self._local)

    def share_last_calls(self, world: World) -> None:
        """A rank that others wait for is mostly in a call of another group, which their error should name."""
        if self._state:
            world.state.share_last_calls(self._state)
