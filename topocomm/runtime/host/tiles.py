"""Writes the tables that native/tiles.h describes."""

from array import array

from topocomm.runtime import _native
from topocomm.runtime.arithmetic import Arithmetic
from topocomm.runtime.engine import Message
from topocomm.schedule.program import Buffer, Program, Step
from topocomm.schedule.tiling import spans


def loop_for(arithmetic: Arithmetic) -> object:
    return _native.find_loop(_native.instruction_sets()[0], f"{arithmetic.scalar}_{arithmetic.combine}")


def write(program: Program, message: Message) -> "_native._Tiles":
    by_chunk: list[list[Step]] = [[] for _ in program.chunks]
    for step in program.steps:
        by_chunk[step.chunk].append(step)
    chunks, operands, steps, numbers, weights = array("q"), array("q"), array("q"), array("q"), array("f")
    arithmetic = message.arithmetic
    for span, own in zip(spans(program, message.counts, message.itemsize), by_chunk, strict=True):
        slots = dict.fromkeys(slot for step in own for slot in (*step.sources, *step.targets))
        number = {slot: position for position, slot in enumerate(slots)}
        chunks.extend((span.length, len(operands) // 3, len(slots), len(steps) // 4, len(own)))
        for owner, buffer, _ in slots:
            place = (-1, 0) if buffer is Buffer.SCRATCH else (buffer * program.ranks + owner, span[buffer])
            operands.extend((*place, buffer is not Buffer.INPUT))
        for step in own:
            steps.extend((len(numbers), len(step.sources), len(step.targets), arithmetic.divisor(step, program.ranks)))
            numbers.extend(number[slot] for slot in (*step.sources, *step.targets))
            weights.extend([*arithmetic.weights(step), *[0] * len(step.targets)])
    loop = loop_for(arithmetic)
    return bytes(chunks), bytes(operands), bytes(steps), bytes(numbers), bytes(weights), loop, message.itemsize


class Scratch:
    """Room for the tiles of some threads."""

    _CACHE_LINE = 64

    def __init__(self, threads: int) -> None:
        self._memory = bytearray(threads * _native.SCRATCH_BYTES_PER_THREAD + self._CACHE_LINE)
        self.address = -(-_native.address_of(self._memory) // self._CACHE_LINE) * self._CACHE_LINE
