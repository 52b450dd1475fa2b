"""What both public communicators have, besides their collectives."""

from typing import Self

from topocomm.collectives import Collective
from topocomm.config import EXACT
from topocomm.group.mistakes import Advising
from topocomm.group.world import World
from topocomm.runtime.executor import CODES
from topocomm.topology.machine import Topology
from topocomm.tuning.explanation import Explanation, explain

# Globals, because looking up a member of an enum takes a tenth of a small call's time.
ALL_REDUCE, REDUCE, BROADCAST = CODES[Collective.ALL_REDUCE], CODES[Collective.REDUCE], CODES[Collective.BROADCAST]
ALL_GATHER, GATHER, ALL_TO_ALL = CODES[Collective.ALL_GATHER], CODES[Collective.GATHER], CODES[Collective.ALL_TO_ALL]
REDUCE_SCATTER, SCATTER = CODES[Collective.REDUCE_SCATTER], CODES[Collective.SCATTER]


class BaseCommunicator(Advising):
    def _attach(self, world: World) -> None:
        self._world, self._dispatcher = world, world.group.dispatcher

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._world.group.size

    @property
    def topology(self) -> Topology:
        """The GPUs and links that the plans are made for."""
        return self._world.machine_group.selector.programs.placement.topology

    def explain(self, nbytes: int, collective: str = "all_reduce", *, root: int = 0) -> Explanation:
        """The path that a float32 call of this size takes, why, and the times of all the candidates."""
        world = self._world
        wire_between_machines = EXACT if world.group is world.machine_group else world.config.wire
        return explain(world.machine_group.tuner, nbytes, collective, root, wire_between_machines)

    def synchronize(self) -> None:
        """Waits until this process's calls have finished, and raises what went wrong in them."""
        with self._dispatcher:
            self._world.synchronize()

    def __enter__(self) -> Self:
        return self


def world_of(communicator: BaseCommunicator) -> World:
    """For the rest of the package."""
    return communicator._world


def device_name(ordinal: int | None) -> str:
    return "cpu" if ordinal is None else f"cuda:{ordinal}"
