"""A closed-form model of a pipelined collective. It picks between one tree and many, and the size of a chunk."""

from collections.abc import Mapping, Sequence

from topocomm.planning.network import Network
from topocomm.planning.tree import Edge, Tree

# Assumed, not measured: what a copy or kernel holds its stream for, and what each adds to launching a graph.
STEP_SECONDS = 2e-6
ISSUE_SECONDS = 0.5e-6
_ROUNDS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)


def transfer_seconds(network: Network, edge: Edge, nbytes: float) -> float:
    route = network.routes[edge]
    latency = sum(link.latency_seconds for link in route)
    return STEP_SECONDS + latency + nbytes / min(link.bytes_per_second for link in route)


def pipeline(network: Network, trees: Sequence[Tree], nbytes: int) -> tuple[float, int]:
    """The modelled seconds, and the number of chunks in each tree that achieves them."""
    wire = nbytes / network.bandwidth(trees)
    # Each transfer comes with one kernel, which packs, reduces or unpacks it.
    steps = sum(2 * len(tree.edges) + 1 for tree in trees)

    def seconds(rounds: int) -> float:
        first_chunk = max(_traversal(network, tree, nbytes * tree.share / rounds) for tree in trees)
        return max(first_chunk + wire * (1 - 1 / rounds), wire) + ISSUE_SECONDS * steps * rounds

    return min((seconds(rounds), rounds) for rounds in _ROUNDS)


def _traversal(network: Network, tree: Tree, nbytes: float) -> float:
    """The time for one chunk to go up and down a tree on idle links."""

    def longest(children: Mapping[int, list[int]], node: int, upward: bool) -> float:
        return STEP_SECONDS + max(
            (
                transfer_seconds(network, (child, node) if upward else (node, child), nbytes)
                + longest(children, child, upward)
                for child in children.get(node, ())
            ),
            default=0,
        )

    return longest(tree.senders, tree.root, upward=True) + longest(tree.receivers, tree.root, upward=False)
