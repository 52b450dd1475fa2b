"""The PCIe tree as Linux shows it. Unlike NVML, it has the switches' uplinks and the CPUs' sockets."""

import os
from collections.abc import Sequence
from pathlib import Path

from topocomm.topology import hardware
from topocomm.topology.builder import bus_id
from topocomm.topology.layout import Gpu
from topocomm.topology.readers import pci


def places(gpus: Sequence[tuple[Gpu, pci.Port]], root: Path = Path("/sys")) -> list[pci.Place] | None:
    """Where each GPU and its slot are, or None unless all are shown. Containers and WSL may hide them."""
    found = [place for gpu, slot in gpus if (place := _place(gpu, slot, root))]
    return found if len(found) == len(gpus) else None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _read(path)
    return int(text) if text.isdecimal() else None


def _place(gpu: Gpu, slot: pci.Port, root: Path) -> pci.Place | None:
    device = Path(os.path.realpath(root / "bus/pci/devices" / (gpu.bus_id or "")))
    if _read(device / "vendor") != hex(pci.NVIDIA):
        return None
    bridges: list[Path] = []
    top = device.parent
    while bus_id(top.name):
        bridges.insert(0, top)
        top = top.parent
    # Below the root port, each switch is two bridges: its upstream port, then a downstream one.
    switches = tuple(_uplink(upstream) for upstream in bridges[1::2])
    numa_node = _number(device / "numa_node") or 0
    first_cpu = _read(root / f"devices/system/node/node{numa_node}/cpulist").replace("-", ",").partition(",")[0]
    socket = _number(root / f"devices/system/cpu/cpu{first_cpu}/topology/physical_package_id")
    return pci.Place(gpu, numa_node, socket, top, switches, slot)


def _uplink(bridge: Path) -> pci.Port:
    generation, lanes = pci.generation_of(_read(bridge / "current_link_speed")), _number(bridge / "current_link_width")
    return pci.Port(bus_id(bridge.name), generation, lanes if lanes in hardware.PCIE_WIDTHS else None)
