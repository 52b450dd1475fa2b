"""Every hardware figure, with its source. Rates are GB/s in one direction."""

import re
from dataclasses import dataclass

from topocomm.errors import TopologyError
from topocomm.text import listing
from topocomm.topology.layout import Gpu, Medium


@dataclass(frozen=True, slots=True)
class GpuModel:
    """The figures that a family of products shares. Its key is that of the best known of them."""

    key: str
    # Matches the products' names.
    pattern: str
    compute_capability: int | None
    nvlink_lanes: int
    lane_gb_per_s: float
    pcie_generation: int
    source: str
    pcie_peer_access: bool = True

    def search(self, name: str) -> re.Match[str] | None:
        """Where a name has one of this model's products. A short one that is cut may be the start of another."""
        product = rf"(?![a-z]\d\d?\.\.\.)(?:{self.pattern}|{self.key})"
        return re.search(rf"(?<![a-z0-9]){product}(?![a-z0-9])", name, re.IGNORECASE)


# How nvidia-smi ends a name that is too long for its table.
CUT = "..."

_SEEN = "lanes: published `nvidia-smi topo -m` or NCCL dumps; rates: NVML's link version and NVIDIA's specification"
_SPECIFIED = "NVIDIA's product specification"
_GEFORCE = "NVIDIA's product specification; no PCIe peer access: published p2pBandwidthLatencyTest runs"

_ADA = r"RTX ?(2000E?|4[05]00|5000|5880|6000)( ?Ada|(?= SFF Ada)|(?<=NVIDIA RTX \d{4})(?=\.\.\.))"


def _geforce(series: int) -> str:
    """The pattern of a GeForce series. Old tables cut a name inside its number, as in `GeForce RTX 208...`."""
    return rf"(RTX ?)?{series}[5-9]0(D|Ti|SUPER)?|RTX {series}[5-9](?=\.\.\.)"


# All figures are nominal. The first row that matches a product name, or a compute capability, wins.
GPU_MODELS = {
    model.key: model
    for model in (
        GpuModel("k80", r"K[248]0[a-z]?", 37, 0, 0, 3, _SPECIFIED),
        GpuModel("p100", r"G?P100", 60, 4, 20, 3, _SEEN),
        GpuModel("v100", r"G?V100S?", 70, 6, 25, 3, _SEEN),
        GpuModel("t4", r"T4", 75, 0, 0, 3, _SPECIFIED),
        GpuModel("rtx2080ti", rf"{_geforce(20)}|TITAN RTX", 75, 2, 25, 3, _GEFORCE, False),
        GpuModel("a100", r"A100", 80, 12, 25, 4, _SEEN),
        GpuModel("a800", r"A800", 80, 8, 25, 4, _SPECIFIED),
        GpuModel("a30", r"A30", 80, 4, 25, 4, _SPECIFIED),
        GpuModel("a6000", r"(RTX ?)?A(4500|5[05]00|6000)|A40", 86, 4, 14.0625, 4, _SPECIFIED),
        GpuModel("a10", r"A10G?|A16|A2|(RTX ?)?A([124]000|400)", 86, 0, 0, 4, _SPECIFIED),
        GpuModel("rtx3090", _geforce(30), 86, 4, 14.0625, 4, _GEFORCE, False),
        GpuModel("l40", rf"L4|L20|L40S?|{_ADA}", 89, 0, 0, 4, _SPECIFIED),
        GpuModel("rtx4090", _geforce(40), 89, 0, 0, 4, _GEFORCE, False),
        GpuModel("h100", r"H100|H200|H20", 90, 18, 25, 5, _SEEN),
        GpuModel("h800", r"H800", 90, 8, 25, 5, _SEEN),
        GpuModel("gh200", r"GH200", 90, 18, 25, 5, _SPECIFIED),
        GpuModel("b200", r"B[123]00", 100, 18, 50, 5, _SPECIFIED),
        GpuModel("gb200", r"GB[23]00", 100, 18, 50, 5, _SEEN),
        GpuModel("rtxpro6000", r"RTX ?PRO ?([2456]000|4500)", 120, 0, 0, 5, _SPECIFIED),
        GpuModel("rtx5090", _geforce(50), 120, 0, 0, 5, _GEFORCE, False),
        GpuModel("generic", r"generic", None, 0, 0, 4, "assumed"),
    )
}

# By nvmlNvlinkVersion_t in nvml.h, which counts 1.0, 2.0, 2.2, 3.0, 3.1, 4.0 and 5.0.
NVLINK_LANE_GB_PER_S = {1: 20.0, 2: 25.0, 3: 25.0, 4: 25.0, 5: 14.0625, 6: 25.0, 7: 50.0}
COMMON_LANE_GB_PER_S = 25.0

# The PCI Express base specifications: transfers per second, and the share left by line coding (flits from 6.0).
PCIE_GIGATRANSFERS = {1: 2.5, 2: 5.0, 3: 8.0, 4: 16.0, 5: 32.0, 6: 64.0}
_PCIE_CODING = {1: 8 / 10, 2: 8 / 10, 3: 128 / 130, 4: 128 / 130, 5: 128 / 130, 6: 242 / 256}
PCIE_WIDTHS = (1, 2, 4, 8, 16)
PCIE_FULL_WIDTH = 16
# The cards known to have fewer lanes than that. The list may lack some. An A16 has four GPUs behind its 16.
NARROW_CARDS = {r"RTX (?:[35]050|[45]060|2000|PRO 2000|A400|A1000)\b.*|A2": 8, "A16": 4}

# Of the GeForce cards, only these take an NVLink bridge.
BRIDGED_GEFORCE = r"RTX (?:3090|2080|2070 SUPER)"

# NVIDIA's Grace specification: 900 GB/s for both directions together, which a CPU's GPUs share.
C2C_GB_PER_S = 450.0

# No source describes the host, so these are assumed from the servers of each PCIe generation. Between sockets: one
# 9.6 GT/s QPI link, two xGMI links, one 24 GT/s UPI link. Memory: half the peak of four DDR4-2400, eight DDR4-3200 or
# eight DDR5-4800 channels, as reads and writes share them.
_SOCKET_GB_PER_S = {3: 19.2, 4: 36.0, 5: 48.0}
_MEMORY_GB_PER_S = {3: 38.4, 4: 102.4, 5: 153.6}


def pcie_gb_per_s(generation: int, lanes: int) -> float:
    return PCIE_GIGATRANSFERS[generation] * _PCIE_CODING[generation] / 8 * lanes


def host_gb_per_s(medium: Medium, pcie_generation: int) -> float:
    """The assumed rate of a socket link or of memory, in a server of this age."""
    table = _SOCKET_GB_PER_S if medium is Medium.SOCKET else _MEMORY_GB_PER_S
    return table[min(max(pcie_generation, min(table)), max(table))]


def model_of(gpu: Gpu) -> GpuModel:
    return GPU_MODELS[gpu.model or "generic"]


def recognise(name: str) -> GpuModel | None:
    """The model behind a key or a product name such as `Tesla V100-SXM2-32GB`."""
    return next((model for model in GPU_MODELS.values() if model.search(name)), None)


def with_capability(compute_capability: int | None) -> GpuModel | None:
    models = (model for model in GPU_MODELS.values() if model.compute_capability == compute_capability)
    return next(models, None) if compute_capability else None


def model_named(name: str) -> GpuModel:
    model = recognise(name)
    if model is None:
        raise TopologyError(f"Unknown GPU model {name[:40]!r}. Choose the nearest of {listing(GPU_MODELS, 'or')}.")
    return model
