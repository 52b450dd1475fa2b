"""Checks that hand-edited nodes and links still make a machine."""

import re
from dataclasses import replace
from itertools import combinations

from topocomm.errors import TopologyError
from topocomm.topology.graph import TREE_MEDIA
from topocomm.topology.layout import NVSWITCH, Connection, Layout, Medium, NodeKind

_GPU = "gpu"
# What each medium may join, as (below, above).
_JOINS: dict[Medium, set[tuple[str, str]]] = {
    Medium.NVLINK: {(_GPU, _GPU), (_GPU, NodeKind.NVSWITCH), (_GPU, NodeKind.NUMA_NODE)},
    Medium.C2C: {(_GPU, NodeKind.NUMA_NODE)},
    Medium.PCIE: {(a, b) for a in (_GPU, NodeKind.PCIE_SWITCH) for b in (NodeKind.PCIE_SWITCH, NodeKind.HOST_BRIDGE)},
    Medium.ON_CHIP: {(NodeKind.HOST_BRIDGE, NodeKind.NUMA_NODE), (NodeKind.NUMA_NODE, NodeKind.SOCKET)},
    Medium.SOCKET: {(NodeKind.SOCKET, NodeKind.SOCKET)},
    Medium.MEMORY: {(NodeKind.MEMORY, NodeKind.NUMA_NODE)},
}
# Plans and placement rely on these names.
_NAMES = {NodeKind.NVSWITCH: NVSWITCH, NodeKind.MEMORY: "host[0-9]{1,4}", NodeKind.NUMA_NODE: "numa[0-9]{1,4}"}
_ANY_NAME = r"(?!gpu[0-9]|host[0-9]|nvswitch$)[A-Za-z][\w.:-]{0,31}"
_MAX_HOPS = 64


def checked(layout: Layout) -> Layout:
    """The layout with each link's ends in order, and without NVLinks that have no lanes left."""
    kinds: dict[str, str] = {gpu.node: _GPU for gpu in layout.gpus}
    for node in layout.nodes:
        if node.name in kinds or not re.fullmatch(_NAMES.get(node.kind, _ANY_NAME), node.name, re.ASCII):
            raise TopologyError(
                f"A {node.kind} cannot be named {node.name[:40]!r}. Names are unique single words; memory is hostN, "
                "a NUMA node numaN, and the switch fabric nvswitch."
            )
        kinds[node.name] = node.kind
    connections = [_oriented(each, index, kinds) for index, each in enumerate(layout.connections) if each.lanes != 0]
    joined: set[frozenset[str]] = set()
    above: dict[str, str] = {}
    for each in connections:
        if frozenset(each.ends) in joined:
            raise TopologyError(f"Two links join {each.ends[0]} and {each.ends[1]}. Keep one.")
        joined.add(frozenset(each.ends))
        if each.medium in (*TREE_MEDIA, Medium.MEMORY) and above.setdefault(*each.ends) != each.ends[1]:
            raise TopologyError(f"{each.ends[0]} hangs below both {above[each.ends[0]]} and {each.ends[1]}. Keep one.")

    chains = {name: _chain(name, above, kinds) for name, kind in kinds.items() if kind != NodeKind.NVSWITCH}
    for each in connections:
        gpu, far = each.ends
        if kinds[gpu] == _GPU and kinds[far] == NodeKind.NUMA_NODE and far not in chains[gpu]:
            raise TopologyError(f"{gpu} is linked to {far}, but its CPU is {chains[gpu][-2]}.")
    for name, kind in kinds.items():
        if kind == NodeKind.NUMA_NODE and [kinds[b] for b in above if above[b] == name].count(NodeKind.MEMORY) != 1:
            raise TopologyError(f"{name} needs one link to its memory.")
    for two in combinations((name for name, kind in kinds.items() if kind == NodeKind.SOCKET), 2):
        if frozenset(two) not in joined:
            raise TopologyError(f"No link joins {two[0]} and {two[1]}. Every pair of sockets needs one.")
    return replace(layout, connections=tuple(connections))


def _oriented(connection: Connection, index: int, kinds: dict[str, str]) -> Connection:
    first, second = connection.ends
    for end in connection.ends:
        if end not in kinds:
            raise TopologyError(f"links[{index}] ends at {end[:40]!r}, which is neither in gpus nor in nodes.")
    for ends in ((first, second), (second, first)):
        if first != second and (kinds[ends[0]], kinds[ends[1]]) in _JOINS[connection.medium]:
            return replace(connection, ends=ends)
    raise TopologyError(f"links[{index}]: {connection.medium} cannot join {first} and {second}.")


def _chain(name: str, above: dict[str, str], kinds: dict[str, str]) -> list[str]:
    chain = [name]
    while kinds[chain[-1]] != NodeKind.SOCKET:
        if chain[-1] not in above or len(chain) > _MAX_HOPS:
            raise TopologyError(
                f"The links from {name} upward do not reach a socket: they stop or loop at {chain[-1]}."
            )
        chain.append(above[chain[-1]])
    return chain
