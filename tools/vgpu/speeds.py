"""How fast the links are in virtual time."""

import itertools

from . import routes
from .machine import Gpu, Machine

Link = tuple[str, str]

# A lane's speed in each direction, by generation, less the encoding's share.
_PCIE_LANE_MB_PER_S = {1: 250, 2: 500, 3: 985, 4: 1969, 5: 3938, 6: 7563}
_BETWEEN_SOCKETS_MB_PER_S = 20_000
_HOST_MEMORY_MB_PER_S = 100_000


def nominal_to_peer(machine: Machine, source: int, target: int) -> float:
    """The speed of a direct path as NVML's answers suggest it."""
    return min(_nominal(machine, link, source) for link in itertools.pairwise(routes.to_peer(machine, source, target)))


def to_peer(machine: Machine, source: int, target: int) -> dict[Link, float]:
    """The MB/s of each link that a direct transfer has to book."""
    slowdown = machine.slowdowns.get("nvlink", 1) if routes.over_nvlink(machine, source, target) else 1
    links = itertools.pairwise(routes.to_peer(machine, source, target))
    speeds = {link: _nominal(machine, link, source) / slowdown for link in links}
    # A bottleneck of the pair's own leaves the links that it shares as fast as ever for the others.
    if factor := machine.slowdowns.get(f"{min(source, target)}-{max(source, target)}"):
        speeds[f"only {source}", f"only {target}"] = min(speeds.values()) / factor
    return speeds


def with_host(machine: Machine, index: int, route: list[str]) -> dict[Link, float]:
    """The same for a route between a GPU and host memory."""
    slowdown = machine.slowdowns.get("host", 1)
    return {link: _nominal(machine, link, index) / slowdown for link in itertools.pairwise(route)}


def _nominal(machine: Machine, link: Link, user: int) -> float:
    """A link's speed. One between PCIe switches is taken to be like the slot of the GPU that uses it."""
    gpus = [int(node[3:]) for node in link if node.startswith("gpu")]
    if "host" in link:
        return max(_HOST_MEMORY_MB_PER_S, _cpu_link(machine, user))
    if all(node.startswith("socket") for node in link):
        return _BETWEEN_SOCKETS_MB_PER_S
    if not gpus:
        return _pcie(machine.gpus[user], machine.gpus[user].pcie_width)
    near, gpu = gpus[0], machine.gpus[gpus[0]]
    if len(gpus) == 2 or "nvswitch" in link:
        return len(machine.active_lanes(near, gpus[1] if len(gpus) == 2 else "switch")) * gpu.lane_mb_per_s or 1
    return _cpu_link(machine, near) or _pcie(gpu, gpu.slot_width or gpu.pcie_width)


def _cpu_link(machine: Machine, index: int) -> int:
    gpu = machine.gpus[index]
    return gpu.c2c_links * gpu.c2c_mb_per_s + len(machine.active_lanes(index, "cpu")) * gpu.lane_mb_per_s


def _pcie(gpu: Gpu, width: int) -> int:
    return _PCIE_LANE_MB_PER_S[min(max(gpu.pcie_generation, 1), 6)] * max(width, 1)
