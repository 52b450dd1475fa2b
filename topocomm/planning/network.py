"""The part of a topology that a search may use: pairs of GPUs, and the links that each transfer crosses."""

from collections.abc import Iterable, Mapping
from itertools import permutations

import networkx as nx
import numpy as np
from numpy.typing import NDArray

from topocomm.errors import TopologyError
from topocomm.planning.tree import Edge, Tree
from topocomm.text import listing, ranges
from topocomm.topology.graph import Route
from topocomm.topology.layout import Link, pair
from topocomm.topology.machine import Topology, graph_of, layout_of

Vector = NDArray[np.float64]


class Network:
    def __init__(self, gpus: Iterable[int], routes: Mapping[Edge, Route]) -> None:
        self.gpus = tuple(sorted(gpus))
        self.routes = routes
        self.links: tuple[Link, ...] = tuple(dict.fromkeys(link for route in routes.values() for link in route))
        self.capacity: Vector = np.array([link.bytes_per_second for link in self.links])
        position = {link: index for index, link in enumerate(self.links)}
        self._row = {edge: row for row, edge in enumerate(routes)}
        self._crossings = np.zeros((len(routes), len(self.links)))
        for edge, route in routes.items():
            for link in route:
                self._crossings[self._row[edge], position[link]] += 1
        self.graph: nx.Graph[int] = nx.Graph()
        self.graph.add_nodes_from(self.gpus)
        self.graph.add_edges_from(routes)

    def crossings(self, edges: Iterable[Edge]) -> Vector:
        """How many of these transfers cross each link."""
        total: Vector = self._crossings[[self._row[edge] for edge in edges]].sum(axis=0)
        return total

    def load(self, trees: Iterable[Tree]) -> Vector:
        """The bytes on each link for one byte of message."""
        return sum((tree.share * self.crossings(tree.edges) for tree in trees), np.zeros(len(self.links)))

    def bandwidth(self, trees: Iterable[Tree]) -> float:
        """Bytes of message per second, which the busiest link sets. Infinite for one GPU."""
        busiest = float((self.load(trees) / self.capacity).max(initial=0))
        return 1 / busiest if busiest else float("inf")

    def costs(self, prices: Vector) -> dict[Edge, float]:
        """What each transfer pays, given the price of crossing each link."""
        return dict(zip(self.routes, (self._crossings * prices).sum(axis=1).tolist(), strict=True))


def _nvlink_pairs(topology: Topology) -> set[Edge]:
    graph, peer_access = graph_of(topology), layout_of(topology).peer_access
    return {two for two in permutations(topology.gpus, 2) if graph.lanes(*two) and peer_access[pair(*two)]}


def _network(topology: Topology, pairs: Iterable[Edge]) -> Network:
    return Network(topology.gpus, {two: graph_of(topology).route(*two) for two in sorted(pairs)})


def all_links(topology: Topology) -> Network:
    return _network(topology, permutations(topology.gpus, 2))


def nvlink_only(topology: Topology) -> Network:
    islands = graph_of(topology).nvlink_islands()
    if len(islands) > 1:
        raise TopologyError(
            f"NVLink does not connect these GPUs: it leaves the groups {listing(f'[{ranges(i)}]' for i in islands)}. "
            "Use links='all' (--links all) to cross PCIe."
        )
    return _network(topology, _nvlink_pairs(topology))


def nvlink_first(topology: Topology) -> Network:
    """NVLink inside each island, and PCIe from one island to another."""
    island_of = {gpu: number for number, island in enumerate(graph_of(topology).nvlink_islands()) for gpu in island}
    crossing = {(one, other) for one, other in permutations(topology.gpus, 2) if island_of[one] != island_of[other]}
    return _network(topology, _nvlink_pairs(topology) | crossing)
