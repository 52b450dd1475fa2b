"""What real links, protocols and engines cost beyond nominal rates. docs/developers/costs.md has the sources.

topocomm and NCCL are charged from this one table, each with a process for each GPU.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from topocomm.schedule import staging as stagings
from topocomm.schedule.simulate import Costs
from topocomm.schedule.staging import Staging
from topocomm.topology.graph import Route
from topocomm.topology.hardware import model_of
from topocomm.topology.layout import Link, Medium, Origin
from topocomm.topology.machine import Topology, layout_of

# The part of a link's nominal rate that kernels reach in a collective, fitted to published sweeps of NCCL's rings.
# NVLink's is by the major compute capability; the generations that have no sweep take the last figure.
_NVLINK_EFFICIENCY = {7: 0.89, 8: 0.74, 9: 0.82}
_OTHER_NVLINK_EFFICIENCY = 0.8
_PCIE_EFFICIENCY, _PCIE_TO_HOST_EFFICIENCY = 0.65, 0.5
# A measured rate is that of a copy, which in published figures reaches about this part of the nominal one.
_COPY_EFFICIENCY = {Medium.NVLINK: 0.92, Medium.PCIE: 0.8}
# What bench/one_gpu.py can measure of those.
TO_HOST_OVER_COPY = _PCIE_TO_HOST_EFFICIENCY / _COPY_EFFICIENCY[Medium.PCIE]


class Protocol(NamedTuple):
    """What it costs to pass data from one GPU's kernel to another's in one way."""

    launch_seconds: float
    nvlink_hop_seconds: float
    pcie_hop_seconds: float
    host_hop_seconds: float
    # The bytes of data for each byte on a link.
    payload: float
    # A block's rate, as a part of that with fences.
    block_speed: float


# Data, a fence and a flag: NCCL's Simple, and all of topocomm's protocols but one. From NCCL's tuning model.
FENCED = Protocol(8.4e-6, 3.4e-6, 5.7e-6, 5.7e-6, 1, 1)
# A flag in each word: NCCL's LL, and topocomm's low-latency protocol. PCIe's hop is from NCCL's tuning model, and the
# other two are fitted to published sweeps.
LOW_LATENCY = Protocol(6.6e-6, 1.2e-6, 1.0e-6, 2.0e-6, 1 / 2, 1 / 6)
# A flag in each 128 bytes, which only NCCL has, and only on NVLink. From its tuning model.
LL128 = Protocol(14.0e-6, 1.9e-6, 2.5e-6, 2.5e-6, 120 / 128, 1)
# Assumed. The published reports say only that such writes reach a fraction of the rate to one peer.
_ALL_TO_ALL_EFFICIENCY = 0.5
# NCCL's tuning model gives a block 20 GB/s of a ring, and 36.7 from Hopper on. A ring accesses each byte three times.
_BLOCK_BYTES_PER_SECOND, _HOPPER_BLOCK_BYTES_PER_SECOND = 3 * 20e9, 3 * 36.7e9
# From published runs of p2pBandwidthLatencyTest: the host's time for a copy, the GPU's for a tiny one, and that of two
# copies with an event between them.
DRIVER_CALL_SECONDS, _COPY_GAP_SECONDS, _COPY_HOP_SECONDS = 2.5e-6, 2e-6, 12e-6
# Issuing takes the job's own thread, so the copy engine gets only so many calls, even if more pieces would be faster.
_DRIVER_CALLS_FOR_ANY_SIZE, _DRIVER_CALLS_PER_BYTE = 100, 3 / 2**20
# Assumed: four threads that each read their sources about as fast as one does in bench/host_arrays.py.
REDUCING_THREADS, THREAD_BYTES_PER_SECOND, _WAKE_SECONDS = 4, 12e9, 10e-6
# The bytes on a link for each byte of float32.
_WIRE_BYTES = {"exact": 1, "bf16": 1 / 2, "int8": 17 / 64}


def generation(topology: Topology) -> int:
    """The oldest GPU's major compute capability, or 0."""
    return min((model_of(gpu).compute_capability or 0) // 10 for gpu in layout_of(topology).gpus)


def is_nvlink(route: Route) -> bool:
    return all(link.medium is Medium.NVLINK for link in route)


def _reaches_host(route: Route) -> bool:
    return any(link.medium is Medium.MEMORY for link in route)


@dataclass(frozen=True, kw_only=True)
class GpuCosts(Costs):
    protocol: Protocol
    nvlink_efficiency: float
    is_dma: bool = False

    @classmethod
    def of_protocol(cls, topology: Topology, protocol: Protocol) -> "GpuCosts":
        """What any library pays."""
        major = generation(topology)
        block = _HOPPER_BLOCK_BYTES_PER_SECOND if major >= 9 else _BLOCK_BYTES_PER_SECOND
        return cls(
            launch_seconds=protocol.launch_seconds,
            all_to_all_efficiency=_ALL_TO_ALL_EFFICIENCY,
            payload=protocol.payload,
            block_bytes_per_second=block * protocol.block_speed,
            host_bytes_per_second=REDUCING_THREADS * THREAD_BYTES_PER_SECOND,
            wake_seconds=_WAKE_SECONDS,
            cpu_memory_share=1,
            scratch_bytes=math.inf,
            protocol=protocol,
            nvlink_efficiency=_NVLINK_EFFICIENCY.get(major, _OTHER_NVLINK_EFFICIENCY),
        )

    @classmethod
    def of(cls, topology: Topology, staging: Staging = Staging.PUSH, wire: str = "exact") -> "GpuCosts":
        """What topocomm pays."""
        if staging is Staging.LOW_LATENCY:
            return replace(cls.of_protocol(topology, LOW_LATENCY), scratch_bytes=stagings.LOW_LATENCY_BUFFER_BYTES / 2)
        payload = 1 / _WIRE_BYTES[wire]
        costs = replace(
            cls.of_protocol(topology, FENCED), payload=payload, scratch_bytes=payload * stagings.GPU_SCRATCH_BYTES
        )
        if staging is Staging.COPY:
            costs = replace(costs, driver_call_seconds=DRIVER_CALL_SECONDS, copy_gap_seconds=_COPY_GAP_SECONDS)
            return replace(costs, scratch_bytes=2 * costs.scratch_bytes, is_dma=True)
        return costs

    def most_driver_calls(self, nbytes: float) -> float:
        return max(_DRIVER_CALLS_FOR_ANY_SIZE, _DRIVER_CALLS_PER_BYTE * nbytes)

    def hop_seconds(self, route: Route) -> float:
        if self.is_dma:
            return _COPY_HOP_SECONDS
        if is_nvlink(route):
            return self.protocol.nvlink_hop_seconds
        return self.protocol.host_hop_seconds if _reaches_host(route) else self.protocol.pcie_hop_seconds

    def efficiency(self, link: Link, route: Route) -> float:
        of_nominal = self._of_nominal(link, route)
        if link.origin is Origin.MEASURED:
            return min(1, of_nominal / _COPY_EFFICIENCY.get(link.medium, 1))
        return of_nominal

    def _of_nominal(self, link: Link, route: Route) -> float:
        if link.medium in (Medium.NVLINK, Medium.C2C):
            return self.nvlink_efficiency
        if link.medium is not Medium.PCIE:
            return 1
        # Through host memory, published copies in both directions at once are no faster than kernels.
        if _reaches_host(route):
            return _PCIE_TO_HOST_EFFICIENCY
        return _COPY_EFFICIENCY[Medium.PCIE] if self.is_dma else _PCIE_EFFICIENCY
