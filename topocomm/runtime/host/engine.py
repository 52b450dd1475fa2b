"""Runs programs on host memory, for ranks that share this process."""

import os
from array import array
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from topocomm.errors import ArgumentError, CollectiveTimeoutError
from topocomm.runtime import _native, arrays
from topocomm.runtime.arrays import View
from topocomm.runtime.engine import Message
from topocomm.runtime.regions import regions_of
from topocomm.schedule.program import Buffer, Program, Reduce, Slot, Step

# A few threads saturate a socket's memory. Below this much work for each, waking one costs more than it saves.
_MAX_THREADS = 16
_BYTES_PER_THREAD = 1 << 20
_CACHE_LINE = 64


@dataclass(frozen=True, slots=True)
class Prepared:
    tables: "_native._Tables"
    threads: int


class HostCall:
    def __init__(self, future: Future[None]) -> None:
        self._future = future

    def is_done(self) -> bool:
        return self._future.done()

    def wait(self, timeout: float, stream: object = None) -> None:
        if not wait([self._future], timeout).done:
            raise CollectiveTimeoutError(f"A collective on host memory is still running after {timeout:g} s.")
        self._future.result()


class HostEngine:
    def __init__(self, ranks: int, timeout: float, instruction_set: str | None = None) -> None:
        self._no_streams = (None,) * ranks
        self._timeout = timeout
        self._instruction_set = instruction_set or _native.instruction_sets()[0]
        self._threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
        self.scratch = np.empty(self._threads * _native.SCRATCH_BYTES_PER_THREAD + _CACHE_LINE, np.uint8)
        self._scratch_address = -(-_native.address_of(self.scratch) // _CACHE_LINE) * _CACHE_LINE
        self._background: ThreadPoolExecutor | None = None
        self._background_pid = 0
        self._latest: HostCall | None = None

    def streams(self, arrays: Sequence[object], chosen: object) -> Sequence[None]:
        if chosen is not None:
            raise ArgumentError("stream= is for GPUs, and this communicator's ranks are on the host. Leave it out.")
        return self._no_streams

    def view(self, array: object, rank: int, stream: int | None) -> View:
        return arrays.from_numpy(array) if type(array) is np.ndarray else arrays.from_foreign(array)

    def prepare(self, program: Program, message: Message) -> Prepared:
        """Writes the tables that native/tiles.h describes."""
        by_chunk: defaultdict[int, list[Step]] = defaultdict(list)
        for step in program.steps:
            by_chunk[step.chunk].append(step)
        chunks, operands, steps, sources, weights = array("q"), array("q"), array("q"), array("q"), array("f")
        arithmetic = message.arithmetic
        for chunk, span in enumerate(program.spans(message.count, message.itemsize)):
            slots = dict.fromkeys(slot for step in by_chunk[chunk] for slot in (*step.sources, step.target))
            number = {slot: position for position, slot in enumerate(slots)}
            chunks.extend((len(span), len(operands) // 3, len(slots), len(steps) // 4, len(by_chunk[chunk])))
            for slot in slots:
                operands.extend((_array_index(slot, program.ranks), span.start, slot.buffer is not Buffer.INPUT))
            for step in by_chunk[chunk]:
                divisor = arithmetic.divisor(step, program.ranks) if isinstance(step, Reduce) else 1
                steps.extend((number[step.target], len(sources), len(step.sources), divisor))
                sources.extend(number[slot] for slot in step.sources)
                weights.extend(arithmetic.weights(step) if isinstance(step, Reduce) else [1])
        loop = _native.find_loop(self._instruction_set, f"{arithmetic.scalar}_{arithmetic.combine}")
        work = message.count * message.itemsize * program.ranks
        return Prepared(
            (bytes(chunks), bytes(operands), bytes(steps), bytes(sources), bytes(weights), loop, message.itemsize),
            threads=max(1, min(self._threads, work // _BYTES_PER_THREAD)),
        )

    def start(
        self,
        windows: Sequence[tuple[Prepared, int]],
        views: Sequence[View | None],
        streams: Sequence[int | None],
        blocking: bool,
    ) -> HostCall | None:
        ((prepared, _),) = windows
        regions = regions_of(views)
        if blocking:
            if self._latest is not None:
                self.synchronize(self._timeout)
            _native.run(prepared.tables, regions, self._scratch_address, prepared.threads)
            return None

        def run(_kept_alive: object) -> None:
            _native.run(prepared.tables, regions, self._scratch_address, prepared.threads)

        # A forked child has the executor but not its thread.
        if self._background is None or self._background_pid != os.getpid():
            self._background, self._background_pid = ThreadPoolExecutor(1, "topocomm"), os.getpid()
        self._latest = HostCall(self._background.submit(run, views))
        return self._latest

    def synchronize(self, timeout: float) -> None:
        if self._latest is not None and self._background_pid == os.getpid():
            self._latest.wait(timeout)
        self._latest = None

    def close(self, timeout: float) -> None:
        try:
            self.synchronize(timeout)
        finally:
            if self._background is not None:
                self._background.shutdown(wait=False)


def _array_index(slot: Slot, ranks: int) -> int:
    return -1 if slot.buffer is Buffer.SCRATCH else slot.buffer * ranks + slot.rank
