"""Where the scratch and the flags of some ranks are, and who waits for whom at the ends of a call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from topocomm.core.structs import c
from topocomm.runtime.table import FlagWait, flag_waits, rounds_of, steps_of
from topocomm.schedule.program import Buffer, Program

# A row of flags has one for each channel, and then a grain for the handshake.
_CHANNEL_BYTES: int = 8 * c.MAX_CHANNELS
FLAG_BYTES: int = _CHANNEL_BYTES + c.GRAIN_BYTES


class Pinned(NamedTuple):
    """Host memory, by the CPU's address and by the GPUs'."""

    on_cpu: int
    on_gpus: int

    def plus(self, offset: int) -> "Pinned":
        return Pinned(self.on_cpu + offset, self.on_gpus + offset)


class LowLatencyBuffers(NamedTuple):
    """The size of a low-latency buffer, and the address of each owner's first. Nothing else is ever written there."""

    nbytes: int
    addresses: Mapping[int, int]


# For sends, which never use that protocol.
_NONE = LowLatencyBuffers(0, {})


@dataclass(frozen=True)
class ScratchLayout:
    """The addresses that a group's tables refer to.

    A rank's flags are a row for each poster. Those in host memory are such rows for every waiter, hosts included.
    """

    # Even and odd calls have this much scratch each.
    half: int
    # By rank; 0 where this process has no access.
    scratch: Sequence[int]
    flags: Sequence[int]
    host_scratch: Mapping[int, Pinned]
    host_flags: Pinned
    low_latency: LowLatencyBuffers = _NONE

    def scratch_of(self, owner: int, on_cpu: bool = False) -> int:
        return self.scratch[owner] if owner >= 0 else self.host_scratch[owner][not on_cpu]

    def flag(self, poster: int, waiter: int, linked: set[tuple[int, int]], on_cpu: bool = False) -> int:
        """Polling is cheapest in the waiter's own memory, but only ranks that exchange data have access to that."""
        if (poster, waiter) in linked:
            return self.flags[waiter] + poster * FLAG_BYTES
        owners = [*range(len(self.scratch)), *self.host_scratch]
        return self.host_flags[not on_cpu] + (owners.index(waiter) * len(owners) + owners.index(poster)) * FLAG_BYTES

    def request(self, host: int, on_cpu: bool = False) -> int:
        """The word in which a host's threads are asked for work. It is the host's flag to itself, otherwise unused."""
        return self.flag(host, host, set(), on_cpu)

    def handshakes(self, rank: int, linked: set[tuple[int, int]], global_ranks: Sequence[int]) -> list[Any]:
        """A rank's `Handshake` with each of the others."""

        def place(poster: int, waiter: int) -> int:
            is_linked = (poster, waiter) in linked
            return self.flag(poster, waiter, linked) + _CHANNEL_BYTES if is_linked else self.handshake_on_host(poster)

        others = (other for other in range(len(self.scratch)) if other != rank)
        return [c.Handshake(place(rank, other), place(other, rank), global_ranks[other]) for other in others]

    def handshake_on_host(self, rank: int) -> int:
        """Where a rank posts for all those with which it exchanges no data. It is 0 for a pair with no host memory."""
        return self.host_flags.on_gpus and self.flag(rank, rank, set()) + _CHANNEL_BYTES


def shakes_hands_first(program: Program, rank: int) -> bool:
    """Whether a rank must know that the others are in the same call before its first round.

    It must if it touches their arrays, or if it would otherwise wait for a flag that another call never posts.
    """
    first = rounds_of(program, rank)[0].fixed
    slots = (slot for step in steps_of(program, rank) for slot in (*step.sources, *step.targets))
    touches_arrays = any(slot.buffer is not Buffer.SCRATCH and slot.owner != rank for slot in slots)
    return touches_arrays or any(wait.worker == rank and wait.first <= first for wait in program.waits)


def kernel_waits(program: Program, leaders: Mapping[int, int]) -> list[FlagWait]:
    """The program's waits, and those on the way out. `leaders` has the rank that asks each host's threads.

    A rank must not end while others still use its arrays or read its scratch, nor a leader while its threads work.
    """
    awaited_at_end: dict[tuple[int, int], None] = {}
    for step in program.steps:
        worker = step.worker
        if worker < 0:
            awaited_at_end[leaders[worker], worker] = None
        arrays = (slot for slot in step.targets if slot.buffer is not Buffer.SCRATCH)
        for owner in (slot.owner for slot in (*step.sources, *arrays) if 0 <= slot.owner != worker):
            awaited_at_end[owner, worker] = None
    return [
        *flag_waits(program),
        *(
            FlagWait(waiter, other, last, last.plus(1), last.fixed + 1 - rounds_of(program, other)[1].fixed)
            for waiter, other in awaited_at_end
            # A round later than its last, so that it has posted that one before it waits.
            for last in [rounds_of(program, waiter)[1].plus(1)]
        ),
    ]
