"""One tree of a plan."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from topocomm.collectives import Collective

Edge = tuple[int, int]
# Each GPU but the root, with the GPU above it.
Parents = Mapping[int, int]


@dataclass(frozen=True, slots=True)
class Tree:
    """Carries `share` of the message up the `reduce` edges to `root`, then down the `broadcast` edges."""

    root: int
    share: float
    reduce: tuple[Edge, ...]
    broadcast: tuple[Edge, ...]

    @classmethod
    def of(cls, root: int, parents: Parents, collective: Collective, share: float = 1.0) -> "Tree":
        up = tuple(sorted(parents.items())) if collective.reduces else ()
        down = tuple(sorted((above, gpu) for gpu, above in parents.items())) if collective.broadcasts else ()
        return cls(root, share, up, down)

    @property
    def edges(self) -> tuple[Edge, ...]:
        return self.reduce + self.broadcast

    @property
    def senders(self) -> dict[int, list[int]]:
        """For each GPU, those that reduce into it."""
        return _grouped((target, source) for source, target in self.reduce)

    @property
    def receivers(self) -> dict[int, list[int]]:
        """For each GPU, those that it passes the result to."""
        return _grouped(self.broadcast)

    @property
    def depth(self) -> int:
        return max(_height(self.senders, self.root), _height(self.receivers, self.root))


def _grouped(edges: Iterable[Edge]) -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for above, below in edges:
        children.setdefault(above, []).append(below)
    return children


def _height(children: Mapping[int, list[int]], node: int) -> int:
    return max((1 + _height(children, child) for child in children.get(node, ())), default=0)
