"""Chooses a plan for a collective and a message size."""

import operator

import networkx as nx
import numpy as np

from topocomm.collectives import Collective
from topocomm.errors import ArgumentError, ArgumentTypeError
from topocomm.planning import backtrack, kernighan_lin, multiroot, network
from topocomm.planning.plan import Plan
from topocomm.planning.tree import Tree
from topocomm.text import check_choice
from topocomm.topology.machine import Topology

_SEARCHES: dict[str, multiroot.Search] = {"backtrack": backtrack.search, "kl": kernighan_lin.search}
ALGORITHMS = ("auto", "tree", *sorted(_SEARCHES, reverse=True))
LINKS = ("all", "nvlink")
# More trees from one root than this add steps and no bandwidth.
_MAX_ROOTED_TREES = 8


class Planner:
    """Searches once for each collective and root, and picks among the results for each size."""

    def __init__(self, topology: Topology, algorithm: str, links: str = "all") -> None:
        check_choice("algorithm", algorithm, ALGORITHMS)
        check_choice("set of links", links, LINKS)
        self._topology, self._links = topology, links
        self._searches = [algorithm] if algorithm in _SEARCHES else list(_SEARCHES)
        self._network = network.nvlink_only(topology) if links == "nvlink" else network.nvlink_first(topology)
        self._found: dict[tuple[str, Collective, int | None, bool], tuple[Tree, ...]] = {}

    def plan(self, collective: Collective, root: int | None, nbytes: int | None) -> Plan:
        """`root` is a GPU's id, or None for all-reduce. Without a size, the plan with the most bandwidth."""

        def candidate(search: str, single: bool) -> Plan:
            key = (search, collective, root, single)
            if key not in self._found:
                self._found[key] = (self._shallow_tree if single else self._forest)(search, collective, root)
            return Plan(self._topology, collective, search, self._links, nbytes, self._found[key], self._network)

        if nbytes is None:
            plans = [candidate(search, single=False) for search in self._searches]
            return max(plans, key=lambda plan: float(f"{plan.bandwidth:.6g}"))
        plans = [candidate(search, single) for single in (True, False) for search in self._searches]
        return min(plans, key=lambda plan: float(f"{plan.pipeline[0]:.6g}"))

    def _forest(self, search: str, collective: Collective, root: int | None) -> tuple[Tree, ...]:
        gpus = self._network.gpus
        roots = gpus if root is None else [root] * min(len(gpus), _MAX_ROOTED_TREES)
        return multiroot.forest(self._network, collective, roots, _SEARCHES[search])

    def _shallow_tree(self, search: str, collective: Collective, root: int | None) -> tuple[Tree, ...]:
        """Latency is all that counts for a small message: start at the centre, and go as few hops as the search can."""
        links = self._network
        reach = {gpu: max(hops.values()) for gpu, hops in nx.all_pairs_shortest_path_length(links.graph)}
        weights = multiroot.edge_weights(links, collective, np.zeros(len(links.links)))
        centres = [gpu for gpu in links.gpus if reach[gpu] == min(reach.values())] if root is None else [root]
        trees = [
            Tree.of(
                top,
                backtrack.search(links, top, weights, limit=reach[top])
                if search == "backtrack"
                else kernighan_lin.search(links, top, weights, kernighan_lin.SHALLOW),
                collective,
            )
            for top in centres[:_MAX_ROOTED_TREES]
        ]
        return (min(trees, key=lambda tree: (tree.depth, -links.bandwidth([tree]))),)


def plan(
    topology: Topology,
    algorithm: str = "tree",
    links: str = "all",
    nbytes: int | None = None,
    *,
    collective: str = "all_reduce",
    root: int = 0,
) -> Plan:
    """The trees for one collective on this machine. `nbytes=None` plans for large messages.

    `links` is `all` or `nvlink`. `root` is a rank, that is a position among the topology's GPUs.
    """
    if not isinstance(topology, Topology):
        raise ArgumentTypeError(f"plan needs a Topology, not {topology!r}. Get one from Topology.load.")
    check_choice("collective", collective, tuple(Collective))
    if nbytes is not None and not 0 <= whole_number("nbytes", nbytes) < 2**63:
        raise ArgumentError(f"nbytes is {nbytes}. Give the size of the message in bytes, or None.")
    root_gpu = topology.gpus[checked_root(root, len(topology.gpus))]
    kind = Collective(collective)
    size = None if nbytes is None else int(nbytes)
    return Planner(topology, algorithm, links).plan(kind, root_gpu if kind.rooted else None, size)


def whole_number(name: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} is {value!r}. It must be an integer.") from None


def checked_root(root: int, ranks: int) -> int:
    if not 0 <= (rank := whole_number("root", root)) < ranks:
        raise ArgumentError(f"root is {root}, but the ranks are 0 to {ranks - 1}. A root is a rank, not a GPU's id.")
    return rank
