"""Every hardware figure, with its source. Rates are GB/s in one direction."""

import re
from dataclasses import dataclass

from topocomm.errors import TopologyError
from topocomm.text import listing
from topocomm.topology.layout import Medium


@dataclass(frozen=True, slots=True)
class GpuModel:
    key: str
    pattern: str
    compute_capability: int | None
    nvlink_lanes: int
    lane_gb_per_s: float
    pcie_generation: int
    pcie_peer_access: bool = True


# Lanes, lane rates and PCIe generations are the nominal ones of NVIDIA's product specifications. GeForce drivers
# allow peer access over NVLink only. The first pattern that matches a product name wins.
GPU_MODELS = {
    model.key: model
    for model in (
        GpuModel("k80", r"K[248]0[a-z]?", 37, 0, 0, 3),
        GpuModel("p100", r"G?P100", 60, 4, 20, 3),
        GpuModel("v100", r"G?V100S?", 70, 6, 25, 3),
        GpuModel("t4", r"T4", 75, 0, 0, 3),
        GpuModel("rtx2080ti", r"(RTX ?)?20[678]0( ?Ti)?|TITAN RTX", 75, 2, 25, 3, pcie_peer_access=False),
        GpuModel("a100", r"A100", 80, 12, 25, 4),
        GpuModel("a800", r"A800", 80, 8, 25, 4),
        GpuModel("a30", r"A30", 80, 4, 25, 4),
        GpuModel("a6000", r"(RTX ?)?A(4500|5[05]00|6000)|A40", 86, 4, 14.0625, 4),
        GpuModel("rtx3090", r"(RTX ?)?30[6-9]0", 86, 4, 14.0625, 4, pcie_peer_access=False),
        GpuModel("l40", r"L4|L20|L40S?|RTX ?[56]000 ?Ada", 89, 0, 0, 4),
        GpuModel("rtx4090", r"(RTX ?)?40[6-9]0D?", 89, 0, 0, 4, pcie_peer_access=False),
        GpuModel("h100", r"H100|H200|H20", 90, 18, 25, 5),
        GpuModel("h800", r"H800", 90, 8, 25, 5),
        GpuModel("gh200", r"GH200", 90, 18, 25, 5),
        GpuModel("b200", r"B[123]00", 100, 18, 50, 5),
        GpuModel("gb200", r"GB[23]00", 100, 18, 50, 5),
        GpuModel("rtxpro6000", r"RTX ?PRO ?[456]000", 120, 0, 0, 5),
        GpuModel("rtx5090", r"(RTX ?)?50[6-9]0D?", 120, 0, 0, 5, pcie_peer_access=False),
        GpuModel("generic", r"generic", None, 0, 0, 4),
    )
}

# By nvmlNvlinkVersion_t in nvml.h, which counts 1.0, 2.0, 2.2, 3.0, 3.1, 4.0 and 5.0.
NVLINK_LANE_GB_PER_S = {1: 20.0, 2: 25.0, 3: 25.0, 4: 25.0, 5: 14.0625, 6: 25.0, 7: 50.0}
COMMON_LANE_GB_PER_S = 25.0

# The PCI Express base specifications: transfers per second, and the share left by line coding (flits from 6.0).
PCIE_GIGATRANSFERS = {1: 2.5, 2: 5.0, 3: 8.0, 4: 16.0, 5: 32.0, 6: 64.0}
_PCIE_CODING = {1: 8 / 10, 2: 8 / 10, 3: 128 / 130, 4: 128 / 130, 5: 128 / 130, 6: 242 / 256}
PCIE_FULL_WIDTH = 16

# NVIDIA's Grace specification: 900 GB/s for both directions together.
C2C_GB_PER_S = 450.0

# No source describes the host, so these are assumed from the servers of each PCIe generation. Between sockets: one
# 9.6 GT/s QPI link, two xGMI links, one 24 GT/s UPI link. Memory: half the peak of four DDR4-2400, eight DDR4-3200 or
# eight DDR5-4800 channels, as reads and writes share them.
_SOCKET_GB_PER_S = {3: 19.2, 4: 36.0, 5: 48.0}
_MEMORY_GB_PER_S = {3: 38.4, 4: 102.4, 5: 153.6}

# Assumed, so that routes add up to what CUDA's p2pBandwidthLatencyTest reports: 1 to 3 us for a direct write, and
# 11 to 20 us by way of the host.
LATENCY_SECONDS = {
    Medium.NVLINK: 1.2e-6,
    Medium.C2C: 1.2e-6,
    Medium.PCIE: 0.6e-6,
    Medium.ON_CHIP: 0.05e-6,
    Medium.SOCKET: 0.3e-6,
    Medium.MEMORY: 5e-6,
}


def pcie_gb_per_s(generation: int, lanes: int) -> float:
    return PCIE_GIGATRANSFERS[generation] * _PCIE_CODING[generation] / 8 * lanes


def host_gb_per_s(medium: Medium, pcie_generation: int) -> float:
    """The assumed rate of a socket link or of memory, in a server of this age."""
    table = _SOCKET_GB_PER_S if medium is Medium.SOCKET else _MEMORY_GB_PER_S
    return table[min(max(pcie_generation, min(table)), max(table))]


def recognise(name: str) -> GpuModel | None:
    """The model behind a key or a product name such as `Tesla V100-SXM2-32GB`."""
    for model in GPU_MODELS.values():
        if re.search(rf"(?<![a-z0-9])({model.key}|{model.pattern})(?![a-z0-9])", name, re.IGNORECASE):
            return model
    return None


def model_named(name: str) -> GpuModel:
    model = recognise(name)
    if model is None:
        raise TopologyError(f"Unknown GPU model {name!r}. Choose the nearest of {listing(GPU_MODELS, 'or')}.")
    return model
