"""What both public communicators have, besides their collectives."""

from typing import Self

from topocomm.collectives import Collective
from topocomm.config import EXACT
from topocomm.errors import ArgumentError
from topocomm.group.world import World
from topocomm.runtime.executor import CODES
from topocomm.text import check_choice, checked_root, whole_number
from topocomm.topology.machine import Topology
from topocomm.tuning.candidates import Subject
from topocomm.tuning.explanation import Explanation
from topocomm.tuning.selector import key_of_sum

# Globals, because looking up a member of an enum takes a tenth of a small call's time.
ALL_REDUCE, REDUCE, BROADCAST = CODES[Collective.ALL_REDUCE], CODES[Collective.REDUCE], CODES[Collective.BROADCAST]
ALL_GATHER, GATHER, ALL_TO_ALL = CODES[Collective.ALL_GATHER], CODES[Collective.GATHER], CODES[Collective.ALL_TO_ALL]
REDUCE_SCATTER, SCATTER = CODES[Collective.REDUCE_SCATTER], CODES[Collective.SCATTER]


class BaseCommunicator:
    def _attach(self, world: World) -> None:
        self._world, self._dispatcher = world, world.group.dispatcher

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._world.group.size

    @property
    def topology(self) -> Topology:
        """The GPUs and links that the plans are made for."""
        return self._world.topology

    def explain(self, nbytes: int, collective: str = "all_reduce", *, root: int = 0) -> Explanation:
        """The path that a float32 call of this size takes, why, and the times of all the candidates."""
        world = self._world
        check_choice("collective", collective, tuple(Collective))
        if not 0 <= (nbytes := whole_number("nbytes", nbytes)) < 2**63:
            raise ArgumentError(f"nbytes is {nbytes}. Give the size of a rank's largest array in bytes.")
        kind, root = Collective(collective), checked_root(root, world.machine_group.size)
        subject, wire = Subject(kind, nbytes, root if kind.rooted else None), world.config.wire
        is_narrowed = world.group is not world.machine_group and wire != EXACT and key_of_sum(subject).allows(wire)
        notes = [f"That is inside this machine. Between machines it travels as {wire}."] * is_narrowed
        return Explanation(world.machine_group.selector, subject, notes)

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
