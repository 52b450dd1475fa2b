"""Some ranks of a PyTorch job, and how they start a communicator."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist

from topocomm import config
from topocomm.bootstrap import gloo
from topocomm.bootstrap.unix import UnixBootstrap
from topocomm.config import Agreement, Config, Reach
from topocomm.errors import CollectiveTimeoutError, DeviceError, PeerLostError, TopocommError
from topocomm.group.world import World
from topocomm.integrations.pytorch.job import Job
from topocomm.runtime.cuda import api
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
    # Whether the script has chosen NCCL. One that has not may have ranks that share a GPU.
    has_nccl: bool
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

    def pair(self, peer: int) -> "GroupRanks":
        ends = sorted((self.rank, peer))
        return self._replace(
            key=f"{self.key}/{ends}",
            rank=ends.index(self.rank),
            global_ranks=[self.global_ranks[each] for each in ends],
        )

    def start(self, purpose: str, device: Any, timeout: float, only_sends: bool = False) -> World | str:
        """A communicator, or on all the ranks the reason why the original back end must serve."""
        try:
            return self._start(purpose, device, timeout, only_sends)
        except (PeerLostError, CollectiveTimeoutError):
            raise
        except TopocommError as error:
            if self.rank == 0:
                warning = f"{device.type} tensors stay with the original back end. {printable(str(error))}"
                print(f"topocomm: warning: {warning}", file=sys.stderr)
            return "topocomm did not start"

    def _start(self, purpose: str, device: Any, timeout: float, only_sends: bool) -> World | str:
        is_cuda, key = device.type == "cuda", f"{self.key}/{purpose}"
        is_whole_job = not dist.is_initialized() or len(self.global_ranks) == dist.get_world_size()
        chosen = replace(
            Config.read(timeout=timeout),
            label=self.label,
            agreement=Agreement.DEFERRED,
            reach=Reach.JOB if is_whole_job else Reach.SOME_RANKS,
            sends_like_gloo=True,
            inherits_verdicts=True,
            nccl_takes_all=self.has_nccl,
        )
        chosen = replace(chosen, algorithm="direct", only_sends=True) if only_sends else chosen
        topology = config.topology() if is_cuda else None

        def device_of(_: object) -> int | None:
            """This rank's GPU. It is found inside the bootstrap, so that all the ranks hear if one lacks CuPy."""
            if is_cuda and device.index >= api.device_count():
                raise DeviceError(f"CuPy does not see cuda:{device.index}.")
            return int(device.index) if is_cuda else None

        if is_cuda and self.machine_count == len(self.global_ranks) and not chosen.deterministic:
            return "no two ranks share a machine"
        if self.machine_count > 1:
            network = gloo.if_all_connect(
                dist.PrefixStore(key, self.store), self.rank, self.global_ranks, timeout, self.has_nccl
            )
            world = cluster.join(
                network, key, device_of, topology, chosen, partial(self.job.check_alive, self.global_ranks)
            )
        else:
            with self.bootstrap(purpose, timeout) as bootstrap:
                world = machine.join(bootstrap, [device_of(self.rank)], topology, chosen)
        self.job.share_last_calls(world)
        return world
