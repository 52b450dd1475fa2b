"""Proves that a program computes its collective. It shares no code with the passes that wrote the program.

Two calls never race, whatever their programs: each engine keeps them apart, as docs/developers/design.md explains.
"""

import math
from collections import defaultdict

from topocomm.errors import TopocommError
from topocomm.schedule.program import Buffer, Program, Slot, Step, Wait
from topocomm.schedule.staging import COPY_LAG, Staging

# What a slot holds: the ranks whose terms are in it, and the order in which they were combined, as nested tuples.
_Value = tuple[tuple[int, ...], object]


class VerificationError(TopocommError):
    """A program is wrong. That is a bug in topocomm, caught before any data was touched."""


def verify(program: Program) -> None:
    covered = [0.0] * len(program.segments)
    for segment, share in program.chunks:
        covered[segment] += share if share > 0 else math.nan
    if not all(math.isclose(total, 1) for total in covered):
        raise VerificationError("The chunks do not add up to the message.")
    by_chunk: list[list[Step]] = [[] for _ in program.chunks]
    for step in program.steps:
        by_chunk[step.chunk].append(step)
    scratch = [slot for step in program.steps for slot in step.targets if slot.buffer is Buffer.SCRATCH]
    if len(set(scratch)) < len(scratch):
        raise VerificationError("Two steps write to the same scratch.")
    # With the copy engine, a CPU hands each round over at once.
    if any(
        wait.lag < (1 if wait.other < 0 and program.staging is Staging.COPY else program.staging.lag)
        for wait in program.waits
    ):
        raise VerificationError("A worker waits for a round that is not handed over yet, so it could deadlock.")
    if program.staging.on_gpus and not program.has_handshake:
        raise VerificationError("A rank could end the call before another has started it, and overwrite unread data.")
    order = _Order(program)
    for chunk, steps in enumerate(by_chunk):
        for in_place in (False, True):
            _check_results(program, chunk, steps, in_place)
        if program.staging is Staging.LOW_LATENCY:
            _check_low_latency(program, steps)
        elif program.staging is not Staging.SHARED:
            order.check(steps)


def _place(slot: Slot, in_place: bool) -> tuple[int, int, int]:
    owner, buffer, number = slot
    return owner, Buffer.INPUT if in_place and buffer is Buffer.OUTPUT else buffer, number


def _check_results(program: Program, chunk: int, steps: list[Step], in_place: bool) -> None:
    """Runs the steps in order on symbols. Scratch starts out undefined, so no piece can depend on another."""
    source, target = program.segments[program.chunks[chunk].segment]
    senders = tuple(range(program.ranks)) if source is None else (source,)
    receivers = range(program.ranks) if target is None else (target,)
    memory: dict[tuple[int, int, int], _Value] = {(rank, Buffer.INPUT, chunk): ((rank,), rank) for rank in senders}
    for step in steps:
        values = [memory.get(_place(slot, in_place)) for slot in step.sources]
        if not (held := [value for value in values if value]) or len(held) < len(values):
            raise VerificationError(f"{step} reads a slot that holds nothing.")
        if len(held) > 1:
            if step.terms != tuple(len(terms) for terms, _ in held):
                raise VerificationError(f"{step} miscounts its terms, so an average would be wrong.")
            held = [(tuple(rank for terms, _ in held for rank in terms), tuple(order for _, order in held))]
        if program.is_narrow and _narrows(step):
            held = [(held[0][0], ("narrowed", held[0][1]))]
        if step.is_dma and (len(step.sources) + len(step.targets) > 2 or (program.is_narrow and _touches_array(step))):
            raise VerificationError(f"{step} is more than a copy, which is all that a copy engine can do.")
        for slot in step.targets:
            is_result = slot.buffer is Buffer.OUTPUT and slot.number == chunk and slot.owner in receivers
            if slot.buffer is not Buffer.SCRATCH and not is_result:
                raise VerificationError(f"{step} overwrites {slot}, which is not a result.")
            memory[_place(slot, in_place)] = held[0]

    results = {memory.get(_place(Slot(rank, Buffer.OUTPUT, chunk), in_place)) for rank in receivers}
    for result in results:
        if result is None or tuple(sorted(result[0])) != senders:
            raise VerificationError(f"Chunk {chunk} ends with the terms {result and result[0]}, not {senders}.")
        if program.deterministic and len(senders) > 1 and result[1] != senders:
            raise VerificationError(f"Chunk {chunk} is not combined in one step, from left to right.")
    if len(results) != 1:
        raise VerificationError(
            f"The ranks add up chunk {chunk} in different orders or precisions, so their bits may differ."
        )


def _touches_array(step: Step) -> bool:
    return any(slot.buffer is not Buffer.SCRATCH for slot in (*step.sources, *step.targets))


def _narrows(step: Step) -> bool:
    """Whether it rounds its result. What it only passes on from scratch is narrow already."""
    is_new = len(step.sources) > 1 or step.sources[0].buffer is not Buffer.SCRATCH
    return is_new and any(slot.buffer is Buffer.SCRATCH for slot in step.targets)


def _check_low_latency(program: Program, steps: list[Step]) -> None:
    """Checks one chunk's steps, which only two things order: the flags in scratch, and each worker's stages."""
    writer = {slot: step for step in steps for slot in step.targets}
    for step in steps:
        rank = step.worker
        if rank < 0 or step.is_dma:
            raise VerificationError(f"{step} is not a kernel's, and nothing else reads or writes flags in data.")
        for slot in (*step.sources, *step.targets):
            if slot.buffer is not Buffer.SCRATCH and slot.owner != rank:
                raise VerificationError(f"{step} races with the owner of {slot}, which has no flags.")
        if sum(slot.buffer is not Buffer.SCRATCH for slot in step.sources) > 1:
            raise VerificationError(
                f"{step} reads several arrays, and a kernel holds one beside the sources that it polls."
            )
        for slot in step.sources:
            in_place = writer.get(slot._replace(buffer=Buffer.OUTPUT)) if slot.buffer is Buffer.INPUT else None
            if slot in writer and writer[slot].stage >= step.stage:
                raise VerificationError(f"{step} waits for {writer[slot]}, which is not earlier, so it could deadlock.")
            if in_place and in_place is not step and in_place.stage <= step.stage:
                raise VerificationError(f"{in_place} races with {step}, whose memory it overwrites.")


class _Order:
    def __init__(self, program: Program) -> None:
        self._ring = program.ring
        self._waits: defaultdict[tuple[int, int], list[Wait]] = defaultdict(list)
        for wait in program.waits:
            self._waits[wait.worker, wait.other].append(wait)

    def _follows(self, later: Step, earlier: Step, pieces_on: int = 0) -> bool:
        """Whether `later` starts each piece only after `earlier` has finished the one `pieces_on` before it."""
        gap = later.stage + pieces_on - earlier.stage
        if later.worker == earlier.worker:
            # A copy follows its round's arithmetic, and may run on for some rounds.
            return gap >= (COPY_LAG if earlier.is_dma else 0 if later.is_dma else 1)
        return any(
            wait.lag <= gap and wait.first <= later.stage + pieces_on and wait.last >= later.stage
            for wait in self._waits[later.worker, earlier.worker]
        )

    def check(self, steps: list[Step]) -> None:
        """Checks that all that touches a write's memory is ordered with it: for one piece, and as scratch is reused."""
        done_before: list[int] = []
        writer: dict[tuple[int, int, int], int] = {}
        readers: defaultdict[tuple[int, int, int], list[int]] = defaultdict(list)
        for index, step in enumerate(steps):
            sources, targets = ([_place(slot, True) for slot in slots] for slots in (step.sources, step.targets))
            ordered = 0
            for place in sources:
                if place in writer:
                    producer = steps[writer[place]]
                    if not self._follows(step, producer):
                        raise VerificationError(f"{step} races with {producer}, which it reads from.")
                    if place[1] is Buffer.SCRATCH and not self._follows(producer, step, self._ring):
                        raise VerificationError(f"{step} races with a later piece of {producer}.")
                    ordered |= done_before[writer[place]] | 1 << writer[place]
            for place in targets:
                for rival in [*readers.pop(place, ()), *([writer[place]] if place in writer else [])]:
                    if not ordered >> rival & 1 and not self._follows(step, steps[rival]):
                        raise VerificationError(f"{step} races with {steps[rival]}, whose memory it overwrites.")
                writer[place] = index
            for place in sources:
                readers[place].append(index)
            done_before.append(ordered)
