"""Proves that a program computes its collective. It shares no code with the passes that wrote the program."""

import math
from collections import defaultdict

from topocomm.errors import TopocommError
from topocomm.schedule.program import Buffer, Lane, Program, Reduce, Slot

# What a slot holds: the chunk, the ranks whose terms are in it, and whether they were combined in a single step.
_Value = tuple[int, tuple[int, ...], bool]


class VerificationError(TopocommError):
    """A program is wrong. That is a bug in topocomm, caught before any data was touched."""


def verify(program: Program) -> None:
    if not all(share > 0 for share in program.shares) or not math.isclose(sum(program.shares), 1):
        raise VerificationError("The chunks do not add up to the message.")
    if not len(program.steps) == len(program.lanes) == len(program.waits) == len(program.carried):
        raise VerificationError("Some steps have no lane or no list of waits.")
    for in_place in (False, True):
        _check_results(program, in_place)
    _check_order(program)


def _place(slot: Slot, in_place: bool) -> tuple[int, int, int]:
    rank, buffer, number = slot
    return rank, Buffer.INPUT if in_place and buffer is Buffer.OUTPUT else buffer, number


def _check_results(program: Program, in_place: bool) -> None:
    """Runs the steps in order on symbols. Scratch starts out undefined, so no call can depend on the one before."""
    ranks, chunks = range(program.ranks), range(len(program.shares))
    receivers = ranks if program.collective.broadcasts else [program.root]
    memory: dict[tuple[int, int, int], _Value] = {
        (rank, Buffer.INPUT, chunk): (chunk, (rank,), True) for rank in ranks for chunk in chunks
    }
    for index, step in enumerate(program.steps):
        for slot in (*step.sources, step.target):
            if slot.rank not in ranks or (slot.buffer is not Buffer.SCRATCH and slot.number != step.chunk):
                raise VerificationError(f"Step {index} reaches outside its chunk, to {slot}.")
        if step.target.buffer is Buffer.INPUT or (
            step.target.buffer is Buffer.OUTPUT and step.target.rank not in receivers
        ):
            raise VerificationError(f"Step {index} overwrites {step.target}, which is not a result.")
        values = []
        for slot in step.sources:
            value = memory.get(_place(slot, in_place))
            if value is None or value[0] != step.chunk:
                raise VerificationError(f"Step {index} reads {slot}, which does not hold chunk {step.chunk}.")
            values.append(value)
        if isinstance(step, Reduce):
            if step.terms != tuple(len(terms) for _, terms, _ in values):
                raise VerificationError(f"Step {index} miscounts its terms, so an average would be wrong.")
            combined = tuple(rank for _, terms, _ in values for rank in terms)
            values = [(step.chunk, combined, len(combined) == len(values))]
        memory[_place(step.target, in_place)] = values[0]

    expected = tuple(ranks) if program.collective.reduces else (program.root,)
    for chunk in chunks:
        results = {
            memory.get(_place(Slot(rank, Buffer.OUTPUT, chunk), in_place)) for rank in ranks if rank in receivers
        }
        for result in results:
            if result is None or tuple(sorted(result[1])) != expected:
                raise VerificationError(f"Chunk {chunk} ends with the terms {result and result[1]}, not {expected}.")
            if program.deterministic and result != (chunk, expected, True):
                raise VerificationError(f"Chunk {chunk} is not combined in one step, from left to right.")
        if len(results) != 1:
            raise VerificationError(f"The ranks add up chunk {chunk} in different orders, so their bits may differ.")


def _check_order(program: Program) -> None:
    """Checks two calls back to back: whatever touches the same memory as a write is ordered with it."""
    count = len(program.steps)
    done_before: list[int] = []
    last_in_lane: dict[Lane, int] = {}
    writes: defaultdict[tuple[int, int, int], int] = defaultdict(int)
    reads: defaultdict[tuple[int, int, int], int] = defaultdict(int)
    for call in (0, 1):
        for index, step in enumerate(program.steps):
            if not all(0 <= other < index for other in program.waits[index]):
                raise VerificationError(f"Step {index} waits for a later step, so it could deadlock.")
            predecessors = [call * count + other for other in program.waits[index]]
            predecessors += program.carried[index] if call else ()
            if program.lanes[index] in last_in_lane:
                predecessors.append(last_in_lane[program.lanes[index]])
            ordered = 0
            for other in predecessors:
                ordered |= done_before[other] | 1 << other

            sources, target = [_place(slot, True) for slot in step.sources], _place(step.target, True)
            rivals = writes[target] | reads[target]
            for place in sources:
                rivals |= writes[place]
            if unordered := rivals & ~ordered:
                rival_call, rival = divmod(unordered.bit_length() - 1, count)
                when = " of the call before" if rival_call < call else ""
                raise VerificationError(f"Step {index} races with step {rival}{when}.")

            this = len(done_before)
            for place in sources:
                reads[place] |= 1 << this
            writes[target] |= 1 << this
            last_in_lane[program.lanes[index]] = this
            done_before.append(ordered)
