"""Writes the tables of the low-latency kernel, whose protocol core/kernels/lines.cuh describes."""

from collections.abc import Sequence
from ctypes import sizeof
from typing import Any

from topocomm.core.structs import c
from topocomm.runtime.arithmetic import Arithmetic
from topocomm.runtime.cuda.scratch_layout import LowLatencyBuffers, ScratchLayout
from topocomm.runtime.cuda.short_kernel import Shape
from topocomm.runtime.table import TableWriter
from topocomm.runtime.tiling import tile
from topocomm.schedule.program import Buffer, Program, Slot


def can_run(program: Program, ranks_on_one_gpu: int) -> bool:
    """Whether the longest table is sure to fit in shared memory, with the words of a launch."""
    steps = max(map(len, program.workers.values()))
    operands = max(sum(len(each.sources) + len(each.targets) for each in own) for own in program.workers.values())
    segments = min(len(program.segments), steps * ranks_on_one_gpu)
    records = {c.Table: 1, c.Step: steps, c.Operand: operands, c.Handshake: program.ranks}
    nbytes = sum(sizeof(kind) * count for kind, count in {**records, c.Segment: segments}.items())
    return bool(nbytes + 3 * 8 * ranks_on_one_gpu <= c.MOST_SHARED_BYTES)


def writer(program: Program, arithmetic: Arithmetic, buffers: LowLatencyBuffers) -> TableWriter:
    """Its slots are as long as a buffer allows, so that uneven counts seldom need a second launch."""
    data_bytes = buffers.nbytes // 2
    tiling = tile(program, data_bytes, 1, 1, data_bytes, lambda grains: grains * c.GRAIN_BYTES)
    return TableWriter(program, tiling, arithmetic, buffers.addresses.__getitem__, buffers.nbytes, tie_break=Shape.of)


def table(writer: TableWriter, rank: int, layout: ScratchLayout, global_ranks: Sequence[int]) -> bytes:
    """`global_ranks` are the numbers by which errors know the ranks."""
    program, hosts = writer.program, list(layout.host_scratch)

    def operand(slot: Slot) -> Any:
        if slot.buffer is not Buffer.SCRATCH:
            return writer.operand(slot)
        place = writer.scratch(slot.owner) + 2 * writer.tiling.offsets[slot]
        return c.Operand(place, buffer=slot.buffer, swap=global_ranks[program.writers[slot].worker])

    buffers = writer.scratch(rank), writer.scratch(hosts[rank]) if rank < len(hosts) else 0
    handshakes, on_host = layout.handshakes(rank, program.linked_ranks, global_ranks), layout.handshake_on_host(rank)
    return writer.packed(rank, operand, (), (), handshakes, buffers=buffers, late_handshake=on_host)
