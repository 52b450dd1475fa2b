"""Several trees that avoid each other's links, and so together use them all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from topocomm.collectives import Collective
from topocomm.planning.network import Network, Vector
from topocomm.planning.shares import Packing
from topocomm.planning.tree import Edge, Parents, Tree

Search = Callable[[Network, int, Mapping[Edge, float]], Parents]

# Each use multiplies the weight of the narrowest link by this, and costs a wider link less in proportion.
LINK_USAGE_PENALTY = 0.7
# No tree gets less than this part of an even share, so that every root takes part in the reduction.
_LEAST_SHARE = 0.1


def edge_weights(network: Network, collective: Collective, uses: Vector) -> dict[Edge, float]:
    """The worth of hanging one GPU below another, keyed by (above, below): the bandwidth of its links in series."""
    narrowest = network.capacity.min(initial=np.inf)
    width = network.capacity / narrowest
    costs = network.costs(LINK_USAGE_PENALTY ** (-uses / width) / width)
    # Rounding keeps ties as ties, whatever order the sums were made in.
    return {
        (above, below): float(f"{1 / (collective.reduces * costs[below, above] + collective.broadcasts * cost):.9g}")
        for (above, below), cost in costs.items()
    }


def forest(network: Network, collective: Collective, roots: Sequence[int], search: Search) -> tuple[Tree, ...]:
    """One tree for each of `roots`. Early trees cannot see later ones, so each is searched again among the rest."""
    trees: dict[int, Tree] = {}
    uses = np.zeros(len(network.links))
    rounds = []
    for _ in range(3 if len(roots) <= 16 else 1):
        before = dict(trees)
        for position, root in enumerate(roots):
            if position in trees:
                uses -= network.crossings(trees[position].edges)
            trees[position] = Tree.of(root, search(network, root, edge_weights(network, collective, uses)), collective)
            uses += network.crossings(trees[position].edges)
        if trees == before:
            break
        rounds.append(_shared_out(network, list(dict.fromkeys(trees.values()))))
    return max(rounds, key=lambda found: _rounded(network.bandwidth(found)))


def _rounded(bandwidth: float) -> float:
    return float(f"{bandwidth:.6g}")


def _shared_out(network: Network, trees: Sequence[Tree]) -> tuple[Tree, ...]:
    """Even shares, unless uneven ones are faster."""
    even = tuple(replace(tree, share=1 / len(trees)) for tree in trees)
    if len(trees) == 1:
        return even
    packing = Packing(network)
    for tree in trees:
        packing.add(tree, least_rate=_LEAST_SHARE * network.bandwidth(even) / len(trees))
    rates, _ = packing.solve()
    uneven = tuple(replace(tree, share=float(rate / rates.sum())) for tree, rate in zip(trees, rates, strict=True))
    return max(even, uneven, key=lambda found: _rounded(network.bandwidth(found)))
