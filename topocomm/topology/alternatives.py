"""A machine as it would be if one of the assumptions about it were wrong."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from topocomm.topology import hardware
from topocomm.topology.assumptions import Hints, complete
from topocomm.topology.layout import NVSWITCH, Connection, Medium, Origin
from topocomm.topology.machine import Topology, graph_of, layout_of

_NARROW_LANES = 4
_HOST_LINKS = {Medium.MEMORY: "host memory", Medium.SOCKET: "the link between the sockets"}


class Alternative(NamedTuple):
    """`subject` is the key of the assumption, `assumed` says what it is, and `instead` what `machine` has."""

    subject: str
    assumed: str
    instead: str
    machine: Topology


def alternatives(machine: Topology) -> Iterator[Alternative]:
    layout, graph = layout_of(machine), graph_of(machine)

    def hinted(hints: Hints) -> Topology:
        return Topology(complete(layout, hints))

    def changed(applies: Callable[[Connection], bool], change: Callable[[Connection], Connection]) -> Topology:
        links = (
            change(each) if each.origin is Origin.ASSUMED and applies(each) else each for each in layout.connections
        )
        return Topology(replace(layout, connections=tuple(links)))

    def halved(medium: Medium, name: str) -> Topology:
        return changed(
            lambda each: each.medium is medium, lambda each: replace(each, **{name: getattr(each, name) / 2})
        )

    found: list[tuple[str, str, str, Topology]] = []
    over_pcie = [allowed for two, allowed in layout.peer_access.items() if not graph.lanes(*two)]
    if any(over_pcie):
        found += [("peer_access", "PCIe has peer access", "without it", hinted(Hints(peer_access="nvlink")))]
    elif over_pcie:
        found += [("peer_access", "PCIe has no peer access", "with it", hinted(Hints(peer_access="all")))]
    if ((last := graph.uplinks[layout.gpus[-1].node]).lanes or 0) > _NARROW_LANES:
        narrow = changed(lambda each: each is last, lambda each: replace(each, lanes=_NARROW_LANES))
        found += [("pcie_width", "every slot has its card's full width", f"with one x{_NARROW_LANES} slot", narrow)]
    if (generation := last.generation or 0) - 1 in hardware.PCIE_GIGATRANSFERS and last.origin is Origin.ASSUMED:
        older = hinted(Hints(pcie_generation=generation - 1))
        found += [("pcie_generation", f"the slots are PCIe {generation}.0", f"with PCIe {generation - 1}.0", older)]
    for medium, name in _HOST_LINKS.items():
        if rate := next((each.gb_per_s for each in layout.connections if each.medium is medium), None):
            found += [("host", f"{name} carries {rate:.0f} GB/s", "at half that", halved(medium, "gb_per_s"))]
    if rate := next((each.lane_gb_per_s for each in layout.connections if each.medium is Medium.NVLINK), None):
        slower = halved(Medium.NVLINK, "lane_gb_per_s")
        found += [("nvlink_speed", f"an NVLink lane carries {rate:.4g} GB/s", "at half that", slower)]
    if "fabric" in layout.assumptions:
        fabrics = ["a direct mesh", "an NVSwitch"][:: -1 if (is_switch := NVSWITCH in graph.kinds) else 1]
        other = hinted(Hints(fabric="mesh" if is_switch else "switch"))
        found += [("fabric", f"NVLink has {fabrics[0]}", f"with {fabrics[1]}", other)]
    return (Alternative(*each) for each in found if each[0] in layout.assumptions and each[3] != machine)
