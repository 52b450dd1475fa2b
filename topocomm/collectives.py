"""Internal: the collectives, which every stage from planning to the engines names."""

from enum import StrEnum


class Collective(StrEnum):
    ALL_REDUCE = "all_reduce"
    REDUCE = "reduce"
    BROADCAST = "broadcast"

    @property
    def reduces(self) -> bool:
        return self is not Collective.BROADCAST

    @property
    def broadcasts(self) -> bool:
        return self is not Collective.REDUCE

    @property
    def rooted(self) -> bool:
        return self is not Collective.ALL_REDUCE
