"""Some ranks of a PyTorch job, and how they start a communicator."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch.distributed as dist

from topocomm.bootstrap import gloo
from topocomm.bootstrap.unix import UnixBootstrap
from topocomm.config import Config
from topocomm.errors import CollectiveTimeoutError, PeerLostError, TopocommError
from topocomm.group.world import World
from topocomm.integrations.pytorch.job import Job
from topocomm.setup import cluster, machine
from topocomm.text import printable


class GroupRanks(NamedTuple):
    """`key` names these ranks among all others of the machine, and `label` does for people."""

    key: str
    label: str
    store: Any
    rank: int
    # Each one's rank in the job.
    global_ranks: Sequence[int]
    job: Job

    @property
    def machine_count(self) -> int:
        return len({self.job.machines[each] for each in self.global_ranks})

    def bootstrap(self, purpose: str, timeout: float) -> UnixBootstrap:
        """A bootstrap among these ranks, which must be on one machine."""
        check = partial(self.job.check_alive, self.global_ranks)
        return UnixBootstrap(
            f"{self.key}/{purpose}", self.rank, len(self.global_ranks), timeout, self.global_ranks, check
        )

    def start(self, timeout: float) -> World | None:
        """A communicator, or None on all the ranks if the original back end must serve."""
        try:
            return self._start(timeout)
        except (PeerLostError, CollectiveTimeoutError):
            raise
        except TopocommError as error:
            if self.rank == 0:
                _warn_once(str(error))
            return None

    def _start(self, timeout: float) -> World:
        key, chosen = f"{self.key}/cpu", replace(Config.read(timeout=timeout), label=self.label, has_mailboxes=True)
        if self.machine_count > 1:
            network = gloo.if_all_connect(dist.PrefixStore(key, self.store), self.rank, self.global_ranks, timeout)
            check_alive = partial(self.job.check_alive, self.global_ranks)
            world = cluster.join(network, key, lambda _: None, None, chosen, check_alive)
        else:
            with self.bootstrap("cpu", timeout) as bootstrap:
                world = machine.join(bootstrap, [None], None, chosen)
        self.job.share_last_calls(world)
        return world


@cache
def _warn_once(problem: str) -> None:
    print(f"topocomm: warning: cpu tensors stay with the original back end. {printable(problem)}", file=sys.stderr)
