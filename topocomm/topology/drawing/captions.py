"""The words that every picture uses for a machine's parts."""

from topocomm.text import counted, printable
from topocomm.topology import products
from topocomm.topology.graph import gb_per_s
from topocomm.topology.layout import Connection, Gpu, Layout, Medium, Node, NodeKind, Origin

ASSUMED, MEASURED = "*", "\N{DAGGER}"
# The assumptions that a flag of the same name replaces.
FLAGGED = ("gpu_model", "nvlink_speed", "pcie_generation", "pcie_width", "fabric", "peer_access")

_KINDS = {
    NodeKind.NVSWITCH: "NVSwitch",
    NodeKind.PCIE_SWITCH: "PCIe switch",
    NodeKind.HOST_BRIDGE: "host bridge",
}
_NUMBERED = {NodeKind.NUMA_NODE: "NUMA", NodeKind.SOCKET: "socket", NodeKind.MEMORY: "memory"}


def title(layout: Layout) -> str:
    return f"{printable(layout.name)}: {counted(len(layout.gpus), 'GPU')}"


def node_name(node: Node) -> str:
    return _KINDS.get(node.kind) or f"{_NUMBERED[node.kind]} {node.name.lstrip('abcdefghijklmnopqrstuvwxyz')}"


def model(layout: Layout, gpu: Gpu) -> str:
    """The GPU's product in a word or two. A guess is only a likeness, as other products have the same links."""
    if gpu.name:
        return printable(products.short_name(gpu.name))
    if gpu.model is None or gpu.model == "generic":
        return ""
    return products.short_name(gpu.model) + (f"-like{ASSUMED}" if "gpu_model" in layout.assumptions else "")


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def rate(connection: Connection) -> str:
    value = gb_per_s(connection)
    mark = {Origin.ASSUMED: ASSUMED, Origin.MEASURED: " (measured)"}.get(connection.origin, "")
    return "" if value is None else f"{number(value)} GB/s{mark}"


def rates(connection: Connection) -> tuple[str, ...]:
    """Wordings of the rate, for a picture with little room."""
    if (value := gb_per_s(connection)) is None:
        return ()
    mark = {Origin.ASSUMED: ASSUMED, Origin.MEASURED: MEASURED}.get(connection.origin, "")
    return f"{number(value)} GB/s{mark}", f"{number(value)}{mark}"


def kinds(connection: Connection) -> tuple[str, ...]:
    """Wordings of the kind, from the longest to the shortest."""
    if connection.medium is Medium.PCIE:
        return kind(connection), f"{connection.generation}.0 x{connection.lanes}", f"x{connection.lanes}"
    return (kind(connection),) if kind(connection) else ()


def kind(connection: Connection) -> str:
    if connection.medium is Medium.PCIE:
        return f"PCIe {connection.generation}.0 x{connection.lanes}"
    if connection.medium is Medium.NVLINK:
        return f"NV{connection.lanes}"
    return "C2C" if connection.medium is Medium.C2C else ""


def link(connection: Connection) -> str:
    return ", ".join(filter(None, (kind(connection), rate(connection))))


def children(layout: Layout) -> dict[str | None, list[str]]:
    """The PCIe tree from the sockets down, in the order of the GPUs below. None holds the sockets."""
    above = {each.ends[0]: each.ends[1] for each in layout.connections if each.medium in (Medium.PCIE, Medium.ON_CHIP)}
    below: dict[str | None, list[str]] = {}
    for gpu in sorted(layout.gpus, key=lambda gpu: gpu.id):
        node: str | None = gpu.node
        while node is not None and node not in below.setdefault(above.get(node), []):
            below[above.get(node)].append(node)
            node = above.get(node)
    return below
