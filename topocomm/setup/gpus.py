"""The GPUs' side of the ranks on one machine, for the Python interface and for the NCCL library alike."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from topocomm import devices
from topocomm.bootstrap.base import Bootstrap
from topocomm.bootstrap.shared_state import SharedState
from topocomm.config import logger
from topocomm.core.structs import array_of, c, point
from topocomm.errors import DeviceError
from topocomm.runtime.cuda import api
from topocomm.runtime.cuda.engines import GpuExecutor
from topocomm.runtime.cuda.gpus import Gpus, most_channels
from topocomm.runtime.cuda.resources import Resources
from topocomm.runtime.cuda.shared_memory import GpuMemory
from topocomm.runtime.executor import COPY, FUSED, Executor
from topocomm.schedule.staging import Staging
from topocomm.setup.proxies import proxy_configs
from topocomm.setup.survey import Setup
from topocomm.topology.machine import without_peer_access
from topocomm.tuning.programs import Options


class GpuRanks:
    """Make it before the state is mapped. It takes nothing of the GPUs until `connect`.

    `ordinals` are those of the local ranks. `global_ranks` are the numbers by which errors know all the ranks.
    """

    def __init__(
        self,
        bootstrap: Bootstrap,
        found: Setup,
        state: SharedState,
        ordinals: Mapping[int, int],
        global_ranks: Sequence[int],
        resources: Resources,
        has_sends: bool,
    ) -> None:
        self._found, self.ordinals, self._global_ranks, self.placement = found, ordinals, global_ranks, found.placement
        config, size = found.config, len(found.placement.gpus)
        self.memory = GpuMemory(state, ordinals, size, self.placement.hosts, resources, config.only_nccl, has_sends)
        limit = config.max_blocks and config.max_blocks // max(Counter(ordinals.values()).values())
        with api.guarded("setting up"):
            fitting = bootstrap.all_gather(most_channels(list(ordinals.values())))
        self.channels: int = max(1, min(limit or c.MAX_CHANNELS, *fitting))
        protocol = None if config.protocol == "auto" else Staging(config.protocol)
        self.options = Options(protocol, self.channels, found.p2p_level, config.wire)

    def connect(self, bootstrap: Bootstrap, siblings: Sequence[int] = ()) -> None:
        """Allocates, and opens the peers' memory. `siblings` are the ranks that share this one's address space."""
        memory, names = self.memory, self._global_ranks
        with api.guarded("setting up"):
            heard = bootstrap.all_gather([memory.allocate().hex(), memory.base_of(bootstrap.rank)])
            others = (rank for rank in range(bootstrap.size) if rank != bootstrap.rank)
            problems = [(rank, self._open(rank, rank in siblings, *heard[rank])) for rank in others]
        gpus, refused = self.placement.gpus, []
        for rank, found in enumerate(bootstrap.all_gather([each for each in problems if each[1]])):
            for other, text in found:
                if gpus[rank] == gpus[other]:
                    problem = f"Ranks {names[other]} and {names[rank]} share a GPU, but not its memory: {text}"
                    raise bootstrap.unanimous(DeviceError(problem))
                logger().info("Rank %d cannot access rank %d's GPU: %s", names[rank], names[other], text)
                refused.append((gpus[rank], gpus[other]))
        self.placement = replace(self.placement, topology=without_peer_access(self.placement.topology, refused))

    def engines(self, gpus: Gpus, native: Any) -> dict[str, Executor]:
        """For the group of all the ranks. It enters the threads that reduce on the host in `native`, their config."""
        placement = self.placement
        first_rank = {placement.host(rank): rank for rank in reversed(range(len(placement.gpus)))}
        layout, leaders = self.memory.layout(), {host: first_rank[host] for host in placement.hosts}
        proxies = proxy_configs(layout, leaders, gpus.devices, placement)
        native.proxy_count = len(proxies)
        point(native, proxies=array_of(c.ProxyConfig, proxies))
        return dict.fromkeys((FUSED, COPY), GpuExecutor(gpus, layout, leaders, self.channels, self._global_ranks))

    def _open(self, rank: int, is_sibling: bool, handle: str, base: int) -> str | None:
        """Opens another rank's memory, if the plans may use it. Returns why that cannot be done, if so."""
        own, device = next(iter(self.ordinals.items()))
        if not self.placement.is_direct(own, rank):
            return None
        peer = devices.visible_ordinals().get(self._found.peers[rank].bus_id, device)
        if peer != device and not api.can_access(device, peer):
            return "CUDA offers no peer access"
        return self.memory.adopt(rank, peer, base) if is_sibling else self.memory.open(rank, bytes.fromhex(handle))
