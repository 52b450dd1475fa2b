"""Internal: the collectives, which every stage from planning to the engines names."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple


class Segment(NamedTuple):
    """A part of a message. A `source` of None is every member, combined; a `target` of None is every member."""

    source: int | None
    target: int | None


class Collective(StrEnum):
    ALL_REDUCE = "all_reduce"
    REDUCE = "reduce"
    BROADCAST = "broadcast"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"
    GATHER = "gather"
    SCATTER = "scatter"

    def segments(self, members: Sequence[int], root: int | None) -> tuple[Segment, ...]:
        """This is the whole definition of each collective. Arrays hold their segments in this order."""
        every, only_root = [None], [root]
        ends: dict[Collective, tuple[Sequence[int | None], Sequence[int | None]]] = {
            Collective.ALL_REDUCE: (every, every),
            Collective.REDUCE: (every, only_root),
            Collective.BROADCAST: (only_root, every),
            Collective.ALL_GATHER: (members, every),
            Collective.REDUCE_SCATTER: (every, members),
            Collective.ALL_TO_ALL: (members, members),
            Collective.GATHER: (members, only_root),
            Collective.SCATTER: (only_root, members),
        }
        sources, targets = ends[self]
        return tuple(Segment(source, target) for source in sources for target in targets)

    @property
    def reduces(self) -> bool:
        return self in (Collective.ALL_REDUCE, Collective.REDUCE, Collective.REDUCE_SCATTER)

    @property
    def rooted(self) -> bool:
        return self in (Collective.REDUCE, Collective.BROADCAST, Collective.GATHER, Collective.SCATTER)

    @property
    def concatenates(self) -> bool:
        """Whether an output holds a segment from each member."""
        return self in (Collective.ALL_GATHER, Collective.GATHER, Collective.ALL_TO_ALL)

    @property
    def splits(self) -> bool:
        """Whether an input holds a segment for each member."""
        return self in (Collective.REDUCE_SCATTER, Collective.SCATTER, Collective.ALL_TO_ALL)

    def parts(self, members: int) -> int:
        """The segments in a message, which is a member's largest array, as in nccl-tests."""
        return members if self.concatenates or self.splits else 1

    def sends(self, member: int, root: int | None) -> bool:
        return member == root or self not in (Collective.BROADCAST, Collective.SCATTER)

    def receives(self, member: int, root: int | None) -> bool:
        return member == root or self not in (Collective.REDUCE, Collective.GATHER)
