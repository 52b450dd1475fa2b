"""Where the ranks are, and so which of them stand for the GPUs of a plan."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from topocomm.collectives import Segment
from topocomm.planning.plan import Plan
from topocomm.planning.tree import Tree
from topocomm.topology.layout import is_host
from topocomm.topology.machine import Topology, graph_of


@dataclass(frozen=True)
class Placement:
    """The GPU of a topology that each rank is: `gpus[rank]`. Several ranks may share one. `root` is a rank."""

    topology: Topology
    gpus: tuple[int, ...]
    root: int | None = None
    # The ranks are on the host and no machine was named, so the topology is only a stand-in.
    is_one_memory: bool = False

    @classmethod
    def of(cls, plan: Plan) -> "Placement":
        gpus, root = plan.topology.gpus, plan.demand.root
        return cls(plan.topology, gpus, None if root is None else gpus.index(root))

    @property
    def hosts(self) -> list[int]:
        """The NUMA nodes that a plan may use, as owners."""
        hosts = {self.host(rank) for rank in range(len(self.gpus))} if len(self.topology.gpus) > 1 else ()
        return sorted(hosts, reverse=True)

    def node(self, owner: int) -> int:
        """The GPU or host of a slot's owner."""
        return owner if is_host(owner) else self.gpus[owner]

    def is_direct(self, owner: int, other: int) -> bool:
        one, two = self.node(owner), self.node(other)
        return one == two or graph_of(self.topology).is_direct(one, two)

    def is_over_pcie(self, owner: int, other: int) -> bool:
        """Whether data between the two takes a GPU's one link to the host."""
        one, two = self.node(owner), self.node(other)
        return is_host(min(one, two)) or (one != two and not graph_of(self.topology).lanes(one, two))

    def host(self, rank: int) -> int:
        return graph_of(self.topology).nearest_host(self.gpus[rank])

    def trees(self, plan: Plan) -> Iterator[tuple[int, Tree]]:
        """The plan's trees over ranks, each with its segment's index and with its share of that segment."""
        by_segment: dict[Segment, list[Tree]] = {}
        for tree in plan.trees:
            by_segment.setdefault(tree.segment, []).append(tree)
        first_rank = {gpu: self.gpus.index(gpu) for gpu in self.gpus}
        for index, segment in enumerate(plan.collective.segments(range(len(self.gpus)), self.root)):
            named = {self.gpus[rank]: rank for rank in reversed(segment) if rank is not None}
            for tree in by_segment[Segment(*(None if rank is None else self.gpus[rank] for rank in segment))]:
                yield index, self._over_ranks(tree, segment, first_rank | named, tree.share / plan.demand.segment_share)

    def _over_ranks(self, tree: Tree, segment: Segment, leader: Mapping[int, int], share: float) -> Tree:
        """The tree over ranks. One rank stands for each GPU, and the others on that GPU hang below it."""
        followers = [(rank, leader[gpu]) for rank, gpu in enumerate(self.gpus) if leader[gpu] != rank]
        up = [(leader.get(one, one), leader.get(other, other)) for one, other in tree.reduce]
        down = [(leader.get(one, one), leader.get(other, other)) for one, other in tree.broadcast]
        up += [edge for edge in followers if segment.source is None]
        down += [(above, rank) for rank, above in followers if segment.target in (None, rank)]
        return Tree(segment, leader.get(tree.root, tree.root), share, tuple(up), tuple(down), tree.unreduced)
