"""The executor for host arrays that this process can all address. core/src/tiles.h describes its method."""

import os
from collections import defaultdict
from typing import Any

from topocomm.core import _native
from topocomm.core.structs import c, point
from topocomm.runtime import table
from topocomm.runtime.arithmetic import Arithmetic
from topocomm.runtime.executor import CallKey, Executor, Prepared, Schedule
from topocomm.runtime.tiling import chunk_ends
from topocomm.schedule.program import Buffer, Program, Slot

# A few threads saturate a socket's memory. Below this much work for each, waking one costs more than it saves.
_MAX_THREADS = 16
_BYTES_PER_THREAD = 1 << 20


def loop_for(arithmetic: Arithmetic) -> int:
    return _native.find_loop(_native.instruction_sets()[0], arithmetic.loop_name)


class TileExecutor(Executor):
    """Each of a schedule's pieces gets a thread."""

    def prepare(self, key: CallKey, schedule: Schedule | None) -> Prepared:
        assert schedule is not None
        threads = schedule.pieces or key.size_class * schedule.program.ranks // _BYTES_PER_THREAD
        return tiled(key, schedule.program, max(1, min(len(os.sched_getaffinity(0)), _MAX_THREADS, threads)))


def tiled(key: CallKey, program: Program, threads: int = 1) -> Prepared:
    steps = sorted(program.steps, key=lambda step: step.chunk)
    tiles: dict[Slot, int] = {}
    used: defaultdict[int, int] = defaultdict(int)
    for slot, step in program.writers.items():
        if slot.buffer is Buffer.SCRATCH:
            tiles[slot], used[step.chunk] = used[step.chunk], used[step.chunk] + 1

    def operand(slot: Slot) -> Any:
        array = 0 if slot in tiles else slot.buffer * program.ranks + slot.owner
        return c.Operand(tiles.get(slot, 0), buffer=slot.buffer, array=array)

    parts = table.steps_and_operands(program, steps, chunk_ends(program), key.arithmetic, lambda index: index, operand)
    prepared = Prepared.of(c.TILES, key, channels=threads, loop=loop_for(key.arithmetic))
    point(prepared, table=table.packed({"wire": key.arithmetic.wire_number}, *parts))
    return prepared
