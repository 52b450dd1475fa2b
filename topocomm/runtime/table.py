"""Writes the tables that core/table.h describes, which tell a CPU or a GPU's kernel its part of a program."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from topocomm.core.structs import c
from topocomm.runtime.arithmetic import Arithmetic
from topocomm.runtime.tiling import Tiling
from topocomm.schedule.program import Buffer, Program, Slot, Step
from topocomm.schedule.staging import Staging

_WARM = 1


class Round(NamedTuple):
    """The number of a round: `fixed`, plus the call's pieces if `per_piece` is 1."""

    fixed: int
    per_piece: int = 0

    def plus(self, rounds: int) -> "Round":
        return Round(self.fixed + rounds, self.per_piece)


class FlagWait(NamedTuple):
    """A wait between two owners, as `Wait` in core/table.h has it."""

    waiter: int
    other: int
    first: Round
    end: Round
    lag: int


def steps_of(program: Program, owner: int) -> list[Step]:
    return program.workers.get(owner, [])


def rounds_of(program: Program, owner: int) -> tuple[Round, Round]:
    """An owner's first round, and the one after its last."""
    stages = [step.stage for step in steps_of(program, owner)] or [0]
    return Round(min(stages)), Round(max(stages), 1)


def flag_waits(program: Program) -> list[FlagWait]:
    return [
        FlagWait(wait.worker, wait.other, Round(wait.first), Round(wait.last, 1), wait.lag) for wait in program.waits
    ]


def packed(header: Mapping[str, Any], *parts: Sequence[Any]) -> bytes:
    """A table of these steps, operands, waits, posts and handshakes."""
    names = ("step_count", "operand_count", "wait_count", "post_count", "handshake_count")
    counts = dict(zip(names, map(len, parts), strict=False))
    counts["step_count"] -= header.get("dma_count", 0)
    return b"".join([bytes(c.Table(**header, **counts)), *(bytes(each) for part in parts for each in part)])


def steps_and_operands(
    program: Program,
    steps: Iterable[Step],
    ends: Sequence[tuple[int, int]],
    arithmetic: Arithmetic,
    segment: Callable[[int], int],
    operand: Callable[[Slot], Any],
) -> tuple[list[Any], list[Any]]:
    """`segment` gives the number by which the table's reader knows a segment, and `operand` a slot's `Operand`."""
    records, operands = [], list[Any]()
    for step in steps:
        sizes = (len(step.sources), len(step.targets), arithmetic.divisor(step, program.ranks))
        number, position = segment(program.chunks[step.chunk].segment), _position(program, step)
        records.append(c.Step(number, *ends[step.chunk], step.stage, position, len(operands), *sizes))
        records[-1].is_read_later = step.is_dma and step.targets[0] in program.read_slots
        for slot, weight in zip(step.sources, arithmetic.weights(step), strict=True):
            operands.append(operand(slot))
            operands[-1].weight = weight
        operands += map(operand, step.targets)
    return records, operands


def _position(program: Program, step: Step) -> int:
    """See `Step` in core/table.h."""
    if step.is_dma:
        return step.stream
    # In an all_to_all a rank has one row and one column of the segments, and both should be numbered in sequence.
    source, target = program.segments[program.chunks[step.chunk].segment]
    return step.chunk if source is None or target is None else (source + target) % program.ranks


class TableWriter(NamedTuple):
    """Writes the table of a worker that runs rounds."""

    program: Program
    tiling: Tiling
    arithmetic: Arithmetic
    # The address of an owner's scratch for even calls, and how much further that for odd ones is.
    scratch: Callable[[int], int]
    half: int
    # The numbers by which the reader of the table knows an array and a segment.
    array: Callable[[Slot], int] = lambda slot: slot.buffer
    segment: Callable[[int], int] = lambda index: index
    # For CPUs: slots on top of others, and slots that trade places each time.
    overlays: Mapping[Slot, Slot] = MappingProxyType({})
    twins: Mapping[Slot, Slot] = MappingProxyType({})
    # Orders the steps of a stage.
    tie_break: Callable[[Step], Any] = lambda step: 0

    def write(
        self,
        owner: int,
        waits: Sequence[FlagWait] = (),
        flag: Callable[[int, int], int] = lambda poster, waiter: 0,
        name: Callable[[int], int] = lambda owner: owner,
        handshakes: Sequence[Any] = (),
        **fields: Any,
    ) -> bytes:
        """`flag(poster, waiter)` is an address, and `name` the number by which a wait knows the awaited owner."""
        own = [each for each in waits if each.waiter == owner]
        wanted: dict[tuple[int, int, int], tuple[Round, Round]] = {}
        for each in (each for each in waits if each.other == owner):
            first, last = each.first.plus(1 - each.lag), each.end.plus(-each.lag)
            before = wanted.get(kind := (flag(owner, each.waiter), first.per_piece, last.per_piece), (first, last))
            wanted[kind] = min(before[0], first), max(before[1], last)
        first, end = rounds_of(self.program, owner)
        return self.packed(
            owner,
            self.operand,
            [c.Wait(flag(w.other, owner), w.first, w.end, w.lag, name(w.other)) for w in own],
            [c.Post(address, *rounds) for (address, _, _), rounds in wanted.items()],
            handshakes,
            first_round=first.fixed,
            end_round=max([end, *(each.end for each in own if each.end.per_piece)]),
            **fields,
        )

    def packed(self, owner: int, operand: Callable[[Slot], Any], *flags: Sequence[Any], **fields: Any) -> bytes:
        """The owner's steps, with these waits, posts and handshakes, and these further fields of the header."""
        program, steps = self.program, steps_of(self.program, owner)
        if writes_to_one_peer := program.staging in (Staging.ONE_PEER, Staging.COPY):
            # Each rank starts with its next neighbour, so that no two write to the same peer either.
            steps = sorted(steps, key=lambda step: (step.targets[-1].owner - owner) % program.ranks)
        # The latest stage first: it reads what the others have just written.
        steps = sorted(steps, key=lambda step: (step.is_dma, -step.stage, self.tie_break(step)))
        output = self.array(Slot(owner, Buffer.OUTPUT, 0))
        header = {"half": self.half, "output": output, "ring": program.ring, "writes_to_one_peer": writes_to_one_peer}
        header |= {"wire": self.arithmetic.wire_number, "dma_count": sum(step.is_dma for step in steps)}
        records = steps_and_operands(program, steps, self.tiling.ends, self.arithmetic, self.segment, operand)
        return packed(header | fields, *records, *flags)

    def operand(self, slot: Slot) -> Any:
        if slot.buffer is not Buffer.SCRATCH:
            return c.Operand(buffer=slot.buffer, array=self.array(slot))
        slot = self.overlays.get(slot, slot)
        if slot in self.tiling.packed:
            first, position = self.tiling.packed[slot]
            place, stage = self.scratch(slot.owner) + self.tiling.offsets[first], self.program.writers[first].stage
            return c.Operand(place, self.tiling.strides[slot.owner], stage, slot.buffer, swap=position)
        own, twins = (
            self.scratch(each.owner) + self.tiling.offsets[each] for each in (slot, self.twins.get(slot, slot))
        )
        swap = _WARM if slot in self.overlays.values() else twins - own
        return c.Operand(own, self.tiling.strides[slot.owner], self.program.writers[slot].stage, slot.buffer, swap=swap)
