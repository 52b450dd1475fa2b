"""The executor of both engines on GPUs. It writes a program's tables, for kernels, copy engines and proxy threads.

The fused engine runs a rank's whole program as one kernel. The copy engine is described in core/src/copy_engine.h.
"""

import ctypes
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from topocomm.core.structs import array_of, c, point, pointers_to
from topocomm.runtime.cuda import api, kernels, low_latency, scratch_layout
from topocomm.runtime.cuda.gpus import Gpus
from topocomm.runtime.cuda.scratch_layout import ScratchLayout
from topocomm.runtime.cuda.short_kernel import short_program
from topocomm.runtime.executor import CallKey, Executor, Prepared, Schedule
from topocomm.runtime.table import TableWriter, steps_of
from topocomm.runtime.tiling import tile
from topocomm.schedule.program import Buffer, Program
from topocomm.schedule.staging import Staging


class GpuExecutor(Executor):
    """`leaders` has each host's first rank. The process of that rank has the threads that reduce for the host."""

    # Arrays that peers address need a wait on the way in and one on the way out. Below this, a copy costs less.
    zero_copy_bytes = 64 << 10

    def __init__(
        self,
        gpus: Gpus,
        layout: ScratchLayout,
        leaders: Mapping[int, int],
        most_channels: int,
        global_ranks: Sequence[int],
        is_pair: bool = False,
    ) -> None:
        self._gpus, self._layout, self._leaders = gpus, layout, leaders
        self._most_channels, self._global_ranks, self._is_pair = most_channels, global_ranks, is_pair

    def start(self, key: CallKey) -> None:
        with api.guarded("loading the kernels"):
            for device in self._gpus.ordinals:
                kernels.load(device, key.arithmetic, key.dtype.itemsize, self._gpus.resources)

    def can_run(self, program: Program) -> bool:
        return program.staging is not Staging.LOW_LATENCY or low_latency.can_run(
            program, max(map(len, self._gpus.ranks))
        )

    def prepare(self, key: CallKey, schedule: Schedule | None) -> Prepared:
        assert schedule is not None
        with api.guarded("preparing a collective"):
            prepared = self._prepare(key, schedule.program, schedule)
            point(prepared, zero_copy=schedule.zero_copy and self._prepare(key, schedule.zero_copy, schedule))
        return prepared

    def _prepare(self, key: CallKey, program: Program, schedule: Schedule) -> Prepared:
        gpus, layout, linked = self._gpus, self._layout, program.linked_ranks
        gpus.resources.connect(gpus.devices, linked)
        blocks, waits = min(schedule.blocks, self._most_channels), scratch_layout.kernel_waits(program, self._leaders)
        if is_low_latency := program.staging is Staging.LOW_LATENCY:
            writer = low_latency.writer(program, key.arithmetic, layout.low_latency)
        else:
            # A copy's addresses cannot depend on the number of the call, which only the GPU knows.
            half, room = (0, 2 * layout.half) if program.staging is Staging.COPY else (layout.half, layout.half)
            tiling = tile(program, key.longest_bytes, schedule.pieces, blocks, room, key.slice_bytes)
            writer = TableWriter(program, tiling, key.arithmetic, layout.scratch_of, half)
        requests = {rank: layout.request(host) for host, rank in self._leaders.items() if steps_of(program, host)}

        def table(numbered: TableWriter, rank: int) -> bytes:
            if is_low_latency:
                return low_latency.table(numbered, rank, layout, self._global_ranks)
            # Two ranks may each send to the other first, so a sender does not wait for its receiver to start.
            is_sender = self._is_pair and rank == 0
            return numbered.write(
                rank,
                waits,
                partial(layout.flag, linked=linked),
                self._name,
                layout.handshakes(rank, linked, self._global_ranks),
                request=requests.get(rank, 0),
                late_handshake=layout.handshake_on_host(rank),
                shakes_hands_first=is_sender or scratch_layout.shakes_hands_first(program, rank),
                is_sender=is_sender,
            )

        def launch(device: int, ranks: Sequence[int]) -> Any:
            arrays, segments = _operands_of(program, ranks)
            numbered = writer._replace(
                array=lambda slot: arrays.index(slot.buffer * program.ranks + slot.owner), segment=segments.index
            )
            tables = [table(numbered, rank) for rank in ranks]
            table_bytes = max(map(len, tables))
            made = (loaded := kernels.load(device, key.arithmetic, key.dtype.itemsize)).launch(is_low_latency)
            if short := is_low_latency and short_program(program, key.arithmetic, len(ranks)):
                made.run_short = loaded.short(short, gpus.resources)
            made.table_bytes, made.array_count, made.segment_count = table_bytes, len(arrays), len(segments)
            made.device_tables = gpus.table_memory(device, len(ranks) * table_bytes)
            point(
                made,
                tables=b"".join(each.ljust(table_bytes, b"\0") for each in tables),
                arrays=array_of(ctypes.c_int, arrays),
                segments=array_of(ctypes.c_int, segments),
            )
            return made

        on_cpu = writer._replace(scratch=partial(layout.scratch_of, on_cpu=True), array=lambda slot: 0)
        flag_on_cpu = partial(layout.flag, linked=linked, on_cpu=True)
        proxy_tables = [
            ctypes.create_string_buffer(on_cpu.write(host, waits, flag_on_cpu)) if steps_of(program, host) else None
            for host, rank in self._leaders.items()
            if rank in gpus.devices
        ]
        launches = [launch(*each) for each in zip(gpus.ordinals, gpus.ranks, strict=True)]
        geometry = {name: getattr(writer.tiling, name) for name in ("pieces", "channels", "slice_limit")}
        kind, loop = c.COPIES if program.staging is Staging.COPY else c.KERNEL, key.arithmetic.loop_name
        prepared = Prepared.of(kind, key, loop=gpus.resources.loop(loop), **geometry)
        prepared.low_latency_blocks = blocks * is_low_latency
        addresses = pointers_to(proxy_tables) if any(proxy_tables) else None
        point(prepared, launches=array_of(c.Launch, launches), proxy_tables=addresses)
        return prepared

    def _name(self, owner: int) -> int:
        return owner if owner < 0 else self._global_ranks[owner]


def _operands_of(program: Program, ranks: Sequence[int]) -> tuple[list[int], list[int]]:
    """The arrays that these ranks have or touch, and the segments that they work on."""
    steps = [step for rank in ranks for step in steps_of(program, rank)]
    slots = (slot for step in steps for slot in (*step.sources, *step.targets) if slot.buffer is not Buffer.SCRATCH)
    arrays = {(slot.buffer, slot.owner) for slot in slots} | {(Buffer.OUTPUT, rank) for rank in ranks}
    segments = {program.chunks[step.chunk].segment for step in steps}
    return sorted(buffer * program.ranks + rank for buffer, rank in arrays), sorted(segments)
