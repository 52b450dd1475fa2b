"""Records a program as one CUDA graph: a stream for each lane, and an event for each round that is waited for."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from topocomm.runtime.cuda import api
from topocomm.runtime.cuda.resources import Resources
from topocomm.runtime.table import TableWriter
from topocomm.schedule.program import Lane, Program, Slot, Step, Wait


class Graph:
    """An instantiated graph, and what it refers to. CUDA lets launches in flight finish when it is destroyed."""

    def __init__(self, handle: int, kept: object) -> None:
        self.handle, self._kept = handle, kept
        self.destroy = weakref.finalize(self, _destroy, handle)
        self.destroy.atexit = False


def _destroy(handle: int) -> None:
    with suppress(*api.failures()):  # A context that is lost has taken its graphs with it.
        api.cupy().cuda.runtime.graphExecDestroy(handle)


class Capturer:
    def __init__(self, resources: Resources, devices: Sequence[int]) -> None:
        self._resources, self._devices = resources, devices
        self._runtime = api.cupy().cuda.runtime
        self.origin = resources.stream(devices[0])
        self._streams: dict[Lane, int] = {}
        self._spare_events: defaultdict[int, list[int]] = defaultdict(list)

    def device(self, lane: Lane) -> int:
        return self._devices[lane.owner if lane.owner >= 0 else lane.peer]

    def stream(self, lane: Lane) -> int:
        if lane not in self._streams:
            self._streams[lane] = self._resources.stream(self.device(lane))
        return self._streams[lane]

    def capture(self, writer: TableWriter, launch: Callable[[int, int, int], None]) -> int:
        """`launch(rank, round, stream)` starts a rank's kernel for one round."""
        runtime, streams = self._runtime, {lane: self.stream(lane) for lane in writer.program.lanes}
        used: list[tuple[int, int]] = []

        def mark(device: int, stream: int) -> int:
            event = self._spare_events[device].pop() if self._spare_events[device] else self._resources.event(device)
            used.append((device, event))
            runtime.setDevice(device)
            runtime.eventRecord(event, stream)
            return event

        runtime.setDevice(self._devices[0])
        runtime.streamBeginCapture(self.origin, runtime.streamCaptureModeRelaxed)
        try:
            fork = mark(self._devices[0], self.origin)
            for stream in streams.values():
                runtime.streamWaitEvent(stream, fork)
            # For each lane and round, the end of its latest work.
            finished: dict[Lane, list[int]] = {lane: [] for lane in streams}
            for number, lane, steps, waits in _turns(writer):
                if not steps:
                    finished[lane].append(finished[lane][-1] if number else fork)
                    continue
                runtime.setDevice(self.device(lane))
                for event in dict.fromkeys(finished[wait.other][number - wait.lag] for wait in waits):
                    runtime.streamWaitEvent(streams[lane], event)
                if lane.only_copies:
                    # cudaMemcpyPeerAsync cannot be captured, but this can, and takes the same path.
                    for source, target, nbytes in _copies(writer, steps, number):
                        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, streams[lane])
                else:
                    launch(lane.owner, number, streams[lane])
                finished[lane].append(mark(self.device(lane), streams[lane]))
            for lane, stream in streams.items():
                runtime.streamWaitEvent(self.origin, mark(self.device(lane), stream))
        except BaseException:
            # Even after Ctrl-C the streams must leave capture, or every later call would vanish into it.
            with suppress(RuntimeError):
                runtime.graphDestroy(runtime.streamEndCapture(self.origin))
            raise
        finally:
            for device, event in used:
                self._spare_events[device].append(event)
        runtime.setDevice(self._devices[0])
        template = runtime.streamEndCapture(self.origin)
        try:
            return int(runtime.graphInstantiate(template))
        finally:
            runtime.graphDestroy(template)


def _turns(writer: TableWriter) -> Iterator[tuple[int, Lane, list[Step], list[Wait]]]:
    """Each round of each lane, with the steps that have data in it and the waits that hold for it."""
    program: Program = writer.program
    waits: defaultdict[Lane, list[Wait]] = defaultdict(list)
    for wait in program.waits:
        waits[wait.lane].append(wait)
    pieces = writer.tiling.pieces
    for number in range(pieces + program.stages - 1):
        for lane, steps in program.lanes.items():
            active = [step for step in steps if _piece_bytes(writer, step, number) > 0]
            yield number, lane, active, [wait for wait in waits[lane] if wait.first <= number < wait.last + pieces]


def _piece_bytes(writer: TableWriter, step: Step, number: int) -> int:
    tiling, piece = writer.tiling, number - step.stage
    length = tiling.slices[step.chunk] * tiling.channels
    return min(length, tiling.spans[step.chunk].length - piece * length) * writer.message.itemsize * (piece >= 0)


def _copies(writer: TableWriter, steps: Sequence[Step], number: int) -> list[tuple[int, int, int]]:
    """(source, target, bytes). Neighbours are joined, so a full round is one copy."""
    program, tiling = writer.program, writer.tiling

    def address(slot: Slot, step: Step) -> int:
        copy = (number - step.stage + program.writers[slot].stage) % program.ring
        return writer.scratch(slot.owner) + copy * tiling.strides[slot.owner] + tiling.offsets[slot]

    copies: list[tuple[int, int, int]] = []
    for step in steps:
        source, target = address(step.sources[0], step), address(step.targets[0], step)
        before = copies[-1][2] if copies else 0
        if not copies or copies[-1][:2] != (source - before, target - before):
            before = 0
            copies.append((source, target, 0))
        copies[-1] = (source - before, target - before, before + _piece_bytes(writer, step, number))
    return copies
