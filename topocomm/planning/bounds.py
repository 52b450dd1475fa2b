"""The most that any mix of trees can carry over a network."""

import math
from collections.abc import Mapping, Sequence

import networkx as nx

from topocomm.collectives import Collective
from topocomm.planning.network import Network
from topocomm.planning.shares import Packing
from topocomm.planning.tree import Edge, Parents, Tree

_MAX_ROUNDS = 300


def tree_bound(network: Network, collective: Collective, start: Sequence[Tree]) -> float:
    """An upper bound in bytes per second, which is tight unless the rounds run out.

    Put any price on each link. Every byte pays at least the cost of the cheapest tree, so no plan is faster than the
    worth of all links divided by that cost. Column generation finds the prices that make this smallest.
    """
    if len(network.gpus) == 1:
        return math.inf
    packing, bound = Packing(network), _degree_bound(network, collective)
    for tree in start:
        packing.add(tree)
    for _ in range(_MAX_ROUNDS):
        rates, prices = packing.solve()
        if rates.sum() >= bound * (1 - 1e-6):
            break
        costs = network.costs(prices)
        cheapest = _cheapest(network, collective, start[0].root, costs)
        if (cost := sum(costs[edge] for edge in cheapest.edges)) > 0:
            bound = min(bound, float(network.capacity @ prices) / cost)
        packing.add(cheapest)
    return bound


def _degree_bound(network: Network, collective: Collective) -> float:
    """Every transfer leaves some GPU, and a tree makes one for each GPU but the root, on the way up and down."""
    exits = {route[0] for route in network.routes.values()}
    transfers = (len(network.gpus) - 1) * (collective.reduces + collective.broadcasts)
    return sum(link.bytes_per_second for link in exits) / transfers


def _cheapest(network: Network, collective: Collective, root: int, costs: Mapping[Edge, float]) -> Tree:
    parents: Parents
    if collective.rooted:
        directed: nx.DiGraph[int] = nx.DiGraph()
        directed.add_weighted_edges_from(
            (above, below, costs[(below, above) if collective.reduces else (above, below)])
            for above, below in costs
            if below != root
        )
        parents = {below: above for above, below in nx.minimum_spanning_arborescence(directed).edges}
    else:
        # Links are as fast in one direction as in the other, so nothing is gained by a different tree back.
        graph: nx.Graph[int] = nx.Graph()
        graph.add_weighted_edges_from((one, other, cost + costs[other, one]) for (one, other), cost in costs.items())
        parents = dict(nx.bfs_predecessors(nx.minimum_spanning_tree(graph), root))
    return Tree.of(root, parents, collective)
