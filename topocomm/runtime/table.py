"""Writes the tables that native/table.h describes, which tell a CPU or a GPU's kernel its lane's work."""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from topocomm.runtime.engine import Message
from topocomm.schedule.program import Buffer, Lane, Program, Slot, Step
from topocomm.schedule.tiling import Tiling

_HEADER, _STEP, _OPERAND, _WAIT, _POST = map(struct.Struct, ("2q11i4x", "2q2i2hi", "QI2hif", "Q3i2h", "Q2i"))
_WARM = 1


class Pause(NamedTuple):
    """A wait in plain numbers, between owners. See `Wait` in native/table.h."""

    waiter: int
    other: int
    first: int
    end: int
    lag: int
    calls_back: int = 0


def rounds_of(program: Program, owner: int, pieces: int) -> range:
    stages = [step.stage for step in program.lanes.get(Lane(owner, owner), ())]
    return range(min(stages), max(stages) + pieces) if stages else range(0)


def pauses_of(program: Program, pieces: int) -> list[Pause]:
    """A short pipeline never reuses its scratch, so it drops those waits."""
    return [
        Pause(wait.lane.owner, wait.other.owner, wait.first, wait.last + pieces, wait.lag)
        for wait in program.waits
        if wait.first < wait.last + pieces
    ]


def _runs(pauses: Iterable[Pause]) -> list[tuple[int, int]]:
    """The numbers of finished rounds that these wait for, as (first, last)."""
    runs: list[tuple[int, int]] = []
    for first, last in sorted((pause.first + 1 - pause.lag, pause.end - pause.lag) for pause in pauses):
        if runs and first <= runs[-1][1] + 1:
            first, last = runs[-1][0], max(last, runs.pop()[1])
        runs.append((first, last))
    return runs


class TableWriter(NamedTuple):
    program: Program
    tiling: Tiling
    message: Message
    # The address of an owner's scratch for even calls, and how much further that for odd ones is.
    scratch: Callable[[int], int]
    half: int
    # The number by which the reader of the table knows an array.
    array: Callable[[Slot], int]
    # For CPUs: slots on top of others, slots that trade places each time, and whether outputs are streamed.
    overlays: Mapping[Slot, Slot] = MappingProxyType({})
    twins: Mapping[Slot, Slot] = MappingProxyType({})
    streams_outputs: bool = False

    def write(self, owner: int, pauses: Sequence[Pause] = (), flag: Callable[[int, int], int] | None = None) -> bytes:
        """`flag(poster, waiter)` is an address. Without it, each lane has one flag that all the others read."""
        tiling, steps, operands = self.tiling, list[bytes](), list[bytes]()
        # The latest stage first: it reads what the others have just written.
        for step in sorted(self.program.lanes.get(Lane(owner, owner), ()), key=lambda step: -step.stage):
            if length := tiling.spans[step.chunk].length:
                sizes = (
                    len(step.sources),
                    len(step.targets),
                    self.message.arithmetic.divisor(step, self.program.ranks),
                )
                steps.append(_STEP.pack(length, tiling.slices[step.chunk], step.stage, len(operands), *sizes))
                weights = [*self.message.arithmetic.weights(step), *[0] * len(step.targets)]
                for slot, weight in zip((*step.sources, *step.targets), weights, strict=True):
                    operands.append(_OPERAND.pack(*self._operand(step, slot), weight))
        own = [pause for pause in pauses if pause.waiter == owner]
        waits = [
            _WAIT.pack(flag(p.other, owner) if flag else 0, p.first, p.end, p.lag, p.calls_back, p.other) for p in own
        ]
        theirs = [pause for pause in pauses if pause.other == owner]
        posts = [
            _POST.pack(flag(owner, waiter), first, last)
            for waiter in dict.fromkeys(pause.waiter for pause in theirs)
            for first, last in _runs(pause for pause in theirs if pause.waiter == waiter)
            if flag
        ]
        rounds = rounds_of(self.program, owner, tiling.pieces)
        header = _HEADER.pack(
            self.half,
            self._output_length(owner),
            self.array(Slot(owner, Buffer.OUTPUT, 0)),
            tiling.pieces,
            self.program.ring,
            tiling.channels,
            rounds.start,
            max([rounds.stop, *(pause.end for pause in own)]),
            max([pause.end - pause.lag for pause in theirs], default=0),
            *(len(steps), len(operands), len(waits), len(posts)),
        )
        return b"".join([header, *steps, *operands, *waits, *posts])

    def _output_length(self, owner: int) -> int:
        segments = zip(self.program.segments, self.message.counts, strict=True)
        return sum(count for segment, count in segments if segment.target in (None, owner))

    def _operand(self, step: Step, slot: Slot) -> tuple[int, int, int, int, int]:
        if slot.buffer is not Buffer.SCRATCH:
            is_streamed = self.streams_outputs and slot.buffer is Buffer.OUTPUT
            return self.tiling.spans[step.chunk][slot.buffer], 0, 0, self.array(slot), is_streamed
        slot = self.overlays.get(slot, slot)
        own, twins = (
            self.scratch(each.owner) + self.tiling.offsets[each] for each in (slot, self.twins.get(slot, slot))
        )
        return (
            own,
            self.tiling.strides[slot.owner],
            self.program.writers[slot].stage,
            -1,
            _WARM if slot in self.overlays.values() else twins - own,
        )
