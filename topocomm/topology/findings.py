"""What is worth knowing about a machine, in plain words."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

from topocomm.text import counted, listing, ranges
from topocomm.topology import hardware, products
from topocomm.topology.graph import Graph, gb_per_s
from topocomm.topology.layout import NVSWITCH, Connection, Gpu, Layout, Medium, NodeKind, Origin
from topocomm.topology.link_faults import LostLanes, lost_lanes


@dataclass(frozen=True)
class Finding:
    kind: str
    gpus: tuple[int, ...]
    text: str


def findings(layout: Layout, graph: Graph) -> list[Finding]:
    if len(layout.gpus) == 1:
        return list(_narrow_slots(layout, graph))
    checks = (_islands, _uneven_links, _peer_access, _narrow_slots, _shared_uplinks)
    return [finding for check in checks for finding in check(layout, graph)]


def _named(gpus: list[int]) -> str:
    return f"GPU{'s' if len(gpus) > 1 else ''} {ranges(gpus)}"


def _islands(layout: Layout, graph: Graph) -> Iterator[Finding]:
    islands, ids = graph.nvlink_islands(), tuple(gpu.id for gpu in layout.gpus)
    if len(islands) == len(ids) and "nvlink" in layout.assumptions:
        return
    if len(islands) == len(ids):
        yield Finding("no_nvlink", ids, "No NVLink joins these GPUs, so PCIe sets the speed of every collective.")
    elif len(islands) > 1:
        fastest = max(graph.pair_gb_per_s(a, b) for one, other in combinations(islands, 2) for a in one for b in other)
        groups = listing(f"[{ranges(island)}]" for island in islands)
        text = f"NVLink leaves the islands {groups}. A copy between them gets at most {fastest:.3g} GB/s."
        yield Finding("nvlink_islands", ids, text)


def _lost(fault: LostLanes) -> Finding:
    far = f"GPU {fault.gpus[1]}" if len(fault.gpus) > 1 else "the NVSwitch" if NVSWITCH in fault.ends else "its CPU"
    state = f"has {fault.lanes} of its {fault.expected} lanes" if fault.lanes else "is down"
    return Finding("uneven_link", fault.gpus, f"The NVLink between GPU {fault.gpus[0]} and {far} {state}.")


def _uneven_links(layout: Layout, graph: Graph) -> Iterator[Finding]:
    faults = lost_lanes(layout, graph)
    yield from map(_lost, faults)
    links = [each for each in layout.connections if each.medium is Medium.NVLINK]
    lanes = {gpu.id: sum(each.lanes or 0 for each in links if gpu.node in each.ends) for gpu in layout.gpus}
    for fault in faults:
        lanes.update({gpu: lanes[gpu] + fault.expected - fault.lanes for gpu in fault.gpus})
    most = max(lanes.values())
    for count in sorted(set(lanes.values()) - {0, most}):
        short = [gpu for gpu in lanes if lanes[gpu] == count]
        text = (
            f"{_named(short)}: {counted(count, 'NVLink lane')} in use, where others have {most}. A lane is down, or "
            "leads to a GPU that is not shown."
        )
        yield Finding("uneven_link", tuple(short), text)


def _peer_access(layout: Layout, graph: Graph) -> Iterator[Finding]:
    refused = [two for two, allowed in layout.peer_access.items() if not allowed]
    if wasted := sorted({gpu for two in refused if graph.lanes(*two) for gpu in two}):
        yield Finding("unusable_nvlink", tuple(wasted), f"{_named(wasted)} have NVLink but no peer access to use it.")
    if refused:
        pairs = len(layout.peer_access)
        who = "No pair has" if len(refused) == pairs else f"{len(refused)} of {pairs} pairs have no"
        assumed = " (assumed)" if "peer_access" in layout.assumptions else ""
        text = f"{who} peer access{assumed}. Such copies go through host memory, and cross PCIe twice."
        yield Finding("no_peer_access", tuple(sorted({gpu for two in refused for gpu in two})), text)


def slot_rates(layout: Layout, graph: Graph) -> Iterator[tuple[Gpu, Connection, float]]:
    """Each GPU that depends on PCIe, with its link and the GB/s that its card can take, as far as that is known."""
    for gpu in layout.gpus:
        slot, best = graph.uplinks[gpu.node], hardware.model_of(gpu).pcie_generation
        if "gpu_model" in layout.assumptions or (
            slot.origin is Origin.ASSUMED and "pcie_generation" in layout.assumptions
        ):
            best = 0
        if not graph.cpu_link(gpu.id):
            yield gpu, slot, hardware.pcie_gb_per_s(max(best, slot.generation or 0), products.card_lanes(gpu))


def nominal_gb_per_s(link: Connection) -> float:
    return gb_per_s(replace(link, gb_per_s=None)) or 0


def _narrow_slots(layout: Layout, graph: Graph) -> Iterator[Finding]:
    slow: dict[str, list[int]] = {}
    for gpu, slot, full in slot_rates(layout, graph):
        if (actual := nominal_gb_per_s(slot)) < full:
            text = f"PCIe {slot.generation}.0 x{slot.lanes} carries {actual:.3g} GB/s, of {full:.3g} in a full slot."
            slow.setdefault(text, []).append(gpu.id)
    for text, gpus in slow.items():
        yield Finding("narrow_slot", tuple(gpus), f"{_named(gpus)}: {text}")


def _shared_uplinks(layout: Layout, graph: Graph) -> Iterator[Finding]:
    alike: dict[tuple[float, float], list[list[int]]] = {}
    for node in layout.nodes:
        below = [gpu for gpu in layout.gpus if node.name in graph.ancestors(gpu.node) and not graph.cpu_link(gpu.id)]
        if node.kind is NodeKind.PCIE_SWITCH and below:
            rate = gb_per_s(graph.uplinks[node.name]) or 0
            groups = alike.setdefault((rate, rate / len(below)), [])
            ids = [gpu.id for gpu in below]
            if rate < 0.99 * sum(gb_per_s(graph.uplinks[gpu.node]) or 0 for gpu in below) and ids not in groups:
                groups.append(ids)
    for (rate, each), groups in alike.items():
        if not groups:
            continue
        names = listing(f"[{ranges(group)}]" for group in groups)
        gpus = tuple(gpu for group in groups for gpu in group)
        if len(gpus) == len(groups):
            text = f"{_named(list(gpus))}: a switch's uplink carries only {rate:.3g} GB/s."
            yield Finding("narrow_uplink", gpus, text)
        else:
            text = f"GPUs {names} share a PCIe uplink of {rate:.3g} GB/s: {each:.3g} for each when all use it."
            yield Finding("shared_uplink", gpus, text)
