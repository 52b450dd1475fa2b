"""`Topology`: the public view of a machine."""

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from topocomm import config
from topocomm.errors import TopologyError
from topocomm.text import counted, listing
from topocomm.topology import document, sources
from topocomm.topology.assumptions import Hints, complete
from topocomm.topology.builder import bus_id
from topocomm.topology.graph import Graph
from topocomm.topology.layout import Layout, Medium, Pair, pair


class Topology:
    """The GPUs of one machine and the links between them. Immutable; obtain one from `load`."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    @classmethod
    def load(
        cls,
        source: sources.Source | None = None,
        *,
        gpu_model: str | None = None,
        nvlink_speed: float | None = None,
        pcie_generation: int | None = None,
        fabric: str | None = None,
        peer_access: str | None = None,
        pcie_width: int | Sequence[int] | None = None,
    ) -> "Topology":
        """This machine's visible GPUs, through NVML; or a preset, a saved file's path, or `-` for standard input.

        The keywords override the source, and replace what would be assumed: `nvlink_speed` is the GB/s of one lane in
        one direction, `fabric` is `switch` or `mesh`, and `peer_access` is `all`, `socket`, `nvlink` or `none`.
        `pcie_width` is the lanes of every slot, or of each GPU's.
        """
        hints = Hints(gpu_model, nvlink_speed, pcie_generation, fabric, peer_access, pcie_width)
        return visible_part(discover(hints)) if source is None else cls(complete(sources.read(source), hints))

    @property
    def name(self) -> str:
        return self._layout.name

    @property
    def gpus(self) -> tuple[int, ...]:
        """The GPUs' ids, which are nvidia-smi's indices."""
        return tuple(gpu.id for gpu in self._layout.gpus)

    def select(self, gpus: Iterable[int]) -> "Topology":
        """The machine as a job on these GPUs sees it, in this order. The GPUs keep their ids."""
        by_id = {gpu.id: gpu for gpu in self._layout.gpus}
        try:
            chosen = [operator.index(gpu) for gpu in gpus]
        except TypeError:
            raise TopologyError(f"Select GPUs with a list of ids, such as [0, 1], not {gpus!r}.") from None
        if not chosen:
            raise TopologyError("Select at least one GPU.")
        for gpu in chosen:
            if gpu not in by_id:
                raise TopologyError(f"{self.name} has no GPU {gpu}. Its GPUs are {listing(by_id)}.")
            if chosen.count(gpu) > 1:
                raise TopologyError(f"GPU {gpu} is selected twice. Name each GPU once.")

        layout = self._layout
        kept = {node for gpu in chosen for node in self._graph.ancestors(by_id[gpu].node)}
        kept |= {each.ends[0] for each in layout.connections if each.medium is Medium.MEMORY and each.ends[1] in kept}
        kept |= {
            each.ends[1]
            for each in layout.connections
            if each.medium is Medium.NVLINK and each.ends[0] in kept and each.ends[1] in self._graph.kinds
        }
        selected = replace(
            layout,
            gpus=tuple(by_id[gpu] for gpu in chosen),
            nodes=tuple(node for node in layout.nodes if node.name in kept),
            connections=tuple(each for each in layout.connections if kept.issuperset(each.ends)),
            peer_access={two: value for two, value in layout.peer_access.items() if set(two) <= set(chosen)},
            labels={two: label for two, label in layout.labels.items() if set(two) <= set(chosen)},
        )
        return Topology(selected)

    def to_dict(self) -> dict[str, Any]:
        """The JSON of `topocomm topo`."""
        return document.write(self._layout)

    def _repr_svg_(self) -> str:
        """The drawing that a notebook shows."""
        from topocomm.topology.drawing import picture

        return picture.machine(self._layout, self._graph)

    @cached_property
    def _graph(self) -> Graph:
        return Graph(self._layout)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Topology) and self._layout == other._layout

    def __hash__(self) -> int:
        return hash((self._layout.gpus, self._layout.connections))

    def __repr__(self) -> str:
        return f"<Topology {self.name!r}: {counted(len(self.gpus), 'GPU')}>"


def discover(hints: Hints) -> Topology:
    """Every GPU that NVML shows, whatever CUDA_VISIBLE_DEVICES says."""
    from topocomm.topology.readers import nvml

    layout = nvml.read()
    if config.peer_access_disabled():
        hints = replace(hints, peer_access="none")
        layout = replace(layout, warnings=(*layout.warnings, "NCCL_P2P_DISABLE switches peer access off."))
    machine = Topology(complete(layout, hints))
    if (limited := within_p2p_level(machine, level := config.p2p_level())) == machine:
        return machine
    warning = f"NCCL_P2P_LEVEL={level} takes peer access from some pairs."
    return Topology(replace(limited._layout, warnings=(*limited._layout.warnings, warning)))


def without_peer_access(machine: Topology, pairs: Iterable[Pair]) -> Topology:
    return with_peer_access(machine, dict.fromkeys((pair(*each) for each in pairs), False))


def with_peer_access(machine: Topology, verdicts: Mapping[Pair, bool]) -> Topology:
    return Topology(replace(machine._layout, peer_access={**machine._layout.peer_access, **verdicts}))


def within_p2p_level(machine: Topology, level: str | None) -> Topology:
    """Without peer access between GPUs that are further apart than one of `config.P2P_LEVELS`."""
    allowed = config.P2P_LEVELS[: config.P2P_LEVELS.index(level or "SYS") + 1]
    return without_peer_access(machine, (two for two, own in p2p_levels(machine).items() if own not in allowed))


def p2p_levels(machine: Topology) -> dict[Pair, str]:
    """For each pair, the least of `config.P2P_LEVELS` that gives it peer access."""
    graph = machine._graph

    def level_of(two: Pair) -> str:
        if graph.lanes(*two) or all(map(graph.cpu_link, two)):
            return "NVL"
        # NCCL does not tell the host bridges of one NUMA node apart.
        return graph.distance(*two).name.replace("NODE", "PHB")

    return {two: level_of(two) for two in machine._layout.peer_access}


def from_dict(saved: dict[str, Any]) -> Topology:
    return Topology(complete(sources.parse(json.dumps(saved), ""), Hints()))


def visible_part(machine: Topology) -> Topology:
    if not config.hides_gpus():
        return machine
    from topocomm.topology.visibility import visible_bus_ids

    layout, addresses = machine._layout, visible_bus_ids()
    if addresses == []:
        raise TopologyError("CUDA_VISIBLE_DEVICES hides every GPU. Unset it, or pass --topology (topology= in Python).")
    if visible := [gpu.id for gpu in layout.gpus if gpu.bus_id and gpu.bus_id in map(bus_id, addresses or ())]:
        return machine.select(visible)
    warning = "CUDA does not say which GPUs CUDA_VISIBLE_DEVICES leaves, so all are shown."
    return Topology(replace(layout, warnings=(*layout.warnings, warning)))


def layout_of(topology: Topology) -> Layout:
    """A topology's layout. This and `graph_of` are functions so that they stay out of the public interface."""
    return topology._layout


def graph_of(topology: Topology) -> Graph:
    return topology._graph
