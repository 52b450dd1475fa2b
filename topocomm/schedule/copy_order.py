"""How the copy engine issues a program, as core/src/copy_engine.h describes: the copies it joins, and its calls."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache, reduce
from operator import or_

from topocomm.schedule.program import Buffer, Program, Step
from topocomm.schedule.staging import COPY_LAG

# A call on any engine: the stream's id, the event after the call, and a look at the events of earlier calls.
_CALLS_AROUND = 5


def joined_copies(program: Program) -> list[list[Step]]:
    """The copies, in groups that are issued as one, such as the terms that a rank fetches for one sum.

    A group's slots lie side by side at both ends. Only kernels and copies can follow such a layout, and not CPUs.
    """
    on_cpus = {slot for step in program.steps if step.worker < 0 for slot in (*step.sources, *step.targets)}
    groups = defaultdict[object, list[Step]](list)
    for step in (each for each in program.steps if each.is_dma):
        source, _ = ends = step.sources[0], step.targets[0]
        is_free = all(slot.buffer is Buffer.SCRATCH and slot not in on_cpus for slot in ends)
        # Only fetches of slots with one reader, so that no slot is in two groups.
        may_join = is_free and source.owner < 0 and program.read_slots[source] == 1
        groups[(step.worker, step.stage, step.chunk, source.owner) if may_join else step].append(step)
    return list(groups.values())


def _union(rounds: Iterable[int]) -> int:
    return reduce(or_, rounds, 0)


class DriverCalls:
    """Counts the calls of the driver that a rank makes for a program. A set of rounds is the bits of a number."""

    def __init__(self, program: Program) -> None:
        self._program, self.most = program, cache(self._most)
        self._streams = {rank: defaultdict[int, list[Step]](list) for rank in program.workers if rank >= 0}
        for step, *_ in joined_copies(program):
            self._streams[step.worker][step.stream].append(step)

    @property
    def copies_on_busiest_stream(self) -> int:
        """For each piece."""
        return max((len(steps) for streams in self._streams.values() for steps in streams.values()), default=0)

    def _most(self, pieces: int) -> int:
        return max(self.of_rank(rank, pieces) for rank in self._streams)

    def of_rank(self, rank: int, pieces: int) -> int:
        program, every = self._program, (1 << pieces) - 1
        # The pieces whose scratch has been used before, and those whose scratch will be used again.
        reusing, reused = every >> program.ring << program.ring, every >> program.ring
        calls, recorded = _CALLS_AROUND, 0
        for steps in self._streams[rank].values():
            used = _union(every << step.stage for step in steps)
            held = _union(
                (reusing if step.sources[0].buffer is Buffer.INPUT else every) << step.stage for step in steps
            )
            awaited = _union(
                (every if step.targets[0] in program.read_slots else reused) << step.stage for step in steps
            )
            held, awaited = held | used & -used, awaited | 1 << used.bit_length() - 1
            calls += len(steps) * pieces + held.bit_count() + 2 * awaited.bit_count()
            recorded |= held
        arithmetic = _union(every << step.stage for step in program.workers[rank] if not step.is_dma)
        # The first hand-over, and then those that wait or post. The last one has a round to itself.
        hand_overs = 1
        for wait in program.waits:
            if rank in (wait.worker, wait.other) and (rounds := wait.last + pieces - wait.first) > 0:
                hand_overs |= (1 << rounds) - 1 << wait.first + (COPY_LAG - wait.lag) * (rank == wait.other)
        return calls + recorded.bit_count() + arithmetic.bit_count() + hand_overs.bit_count() + 1
