"""Which GPUs can reach each other, and over which physical links."""

from .machine import Gpu, Machine


def over_nvlink(machine: Machine, source: int, target: int) -> list[str] | None:
    """The nodes on the way from one GPU to another, if NVLink joins them."""
    if machine.active_lanes(source, target):
        return [f"gpu{source}", f"gpu{target}"]
    if machine.active_lanes(source, "switch") and machine.active_lanes(target, "switch"):
        return [f"gpu{source}", "nvswitch", f"gpu{target}"]
    return None


def can_access_peer(machine: Machine, source: int, target: int) -> bool:
    if source == target or machine.gpus[source].mig or machine.gpus[target].mig:
        return False
    policy = machine.settings.peer_access
    return policy == "all" or (policy == "nvlink" and over_nvlink(machine, source, target) is not None)


def to_host(machine: Machine, index: int) -> list[str]:
    gpu = machine.gpus[index]
    bypasses_pcie = gpu.c2c_links or machine.active_lanes(index, "cpu")
    switches = [] if bypasses_pcie else gpu.pcie_switches[::-1]
    return [f"gpu{index}", *switches, f"socket{gpu.socket}", "host"]


def to_peer(machine: Machine, source: int, target: int) -> list[str]:
    """The way that a direct access takes: NVLink, or else up the PCIe tree only as far as needed."""
    if path := over_nvlink(machine, source, target):
        return path
    up, down = to_host(machine, source)[:-1], to_host(machine, target)[:-1]
    for steps, node in enumerate(up):
        if node in down:
            return up[:steps] + down[down.index(node) :: -1]
    return up + down[::-1]


def common_ancestor(first: Gpu, second: Gpu) -> int:
    """A value of nvmlGpuTopologyLevel_t."""
    single, multiple, host_bridge, node, system = 10, 20, 30, 40, 50
    if first.socket != second.socket:
        return system
    if first.pcie_switches and first.pcie_switches[:1] == second.pcie_switches[:1]:
        return single if first.pcie_switches == second.pcie_switches else multiple
    return host_bridge if first.host_bridge == second.host_bridge else node
