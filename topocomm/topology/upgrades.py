"""A machine as it would be with more hardware."""

from collections.abc import Iterable
from dataclasses import replace

from topocomm.errors import TopologyError
from topocomm.topology.assumptions import Hints, complete
from topocomm.topology.builder import check_gpu_count
from topocomm.topology.layout import NVSWITCH, Connection, Gpu, Medium, Pair, gpu_node, pair
from topocomm.topology.machine import Topology, graph_of, layout_of
from topocomm.topology.products import bridge_lanes


def with_more_gpus(topology: Topology, count: int) -> Topology:
    """The machine with more cards. Each is like one that is there, and on the same PCIe switch or host bridge."""
    layout, graph = layout_of(topology), graph_of(topology)
    check_gpu_count(len(layout.gpus) + count)
    gpus, connections, peer_access = list(layout.gpus), list(layout.connections), dict(layout.peer_access)
    twin_of = {gpu.id: gpu.id for gpu in gpus}
    over_pcie = any(allowed for two, allowed in peer_access.items() if not graph.lanes(*two))
    for number in range(count):
        # Spread out over the machine.
        twin = layout.gpus[number * len(layout.gpus) // count]
        new = Gpu(max(twin_of) + 1, twin.name, twin.model)
        copied = [each for each in layout.connections if each.ends[0] == twin.node]
        copied = [each for each in copied if each.medium is Medium.PCIE or NVSWITCH in each.ends]
        connections += [replace(each, ends=(new.node, each.ends[1])) for each in copied]
        for other, its_twin in twin_of.items():
            is_local = graph.socket(its_twin) == graph.socket(twin.id)
            is_like_theirs = its_twin != twin.id and (len(copied) > 1 or not graph.lanes(its_twin, twin.id))
            guess = len(copied) > 1 or (over_pcie and is_local)
            peer_access[pair(other, new.id)] = layout.peer_access[pair(its_twin, twin.id)] if is_like_theirs else guess
        gpus.append(new)
        twin_of[new.id] = twin.id
    note = {"new_gpus": "Each added GPU has a slot like that of an old one, on the same PCIe switch or host bridge."}
    changed = replace(layout, gpus=tuple(gpus), connections=tuple(connections), peer_access=peer_access)
    return Topology(replace(changed, assumptions={**layout.assumptions, **note})) if count else topology


def with_bridges(topology: Topology, pairs: Iterable[Pair]) -> Topology:
    """The machine with NVLink bridges. A bridge takes all the lanes of its two GPUs."""
    layout = layout_of(topology)
    for one, other in pairs:
        lanes = min(bridge_lanes(gpu) for gpu in layout_of(topology.select([one, other])).gpus)
        ends = (gpu_node(min(one, other)), gpu_node(max(one, other)))
        if not lanes:
            raise TopologyError(
                f"GPUs {one} and {other} have no NVLink to bridge. If they do, name them with --gpu-model."
            )
        if any(each.medium is Medium.NVLINK and set(each.ends) & set(ends) for each in layout.connections):
            raise TopologyError(f"GPU {one} or {other} has NVLink already, and a bridge needs all of a GPU's lanes.")
        connections = (*layout.connections, Connection(ends, Medium.NVLINK, lanes))
        layout = replace(layout, connections=connections, peer_access={**layout.peer_access, pair(one, other): True})
    return Topology(complete(layout, Hints()))
