"""Records a program as one CUDA graph: a stream for each lane, and an event for each wait."""

import weakref
from collections import defaultdict
from contextlib import suppress

from topocomm.runtime.cuda import api, kernels
from topocomm.runtime.cuda.resources import Resources
from topocomm.runtime.engine import Message
from topocomm.schedule.program import CHUNK_ALIGNMENT, Buffer, Program, Reduce, Slot, Step


class Graph:
    """An instantiated graph. CUDA lets launches in flight finish when it is destroyed."""

    def __init__(self, handle: int, rank_kernels: list[kernels.Kernels]) -> None:
        self.handle = handle
        self.kernels = rank_kernels
        self.destroy = weakref.finalize(self, _destroy, handle)
        self.destroy.atexit = False


def _destroy(handle: int) -> None:
    with suppress(*api.failures()):  # A context that is lost has taken its graphs with it.
        api.cupy().cuda.runtime.graphExecDestroy(handle)


class Capturer:
    """Launches of one engine's graphs never overlap, which satisfies every wait on the call before."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._runtime = api.cupy().cuda.runtime
        self._spare_events: defaultdict[int, list[int]] = defaultdict(list)

    def capture(self, program: Program, message: Message) -> Graph:
        runtime, resources = self._runtime, self._resources
        recording = _Recording(program, message, resources)
        for lane in dict.fromkeys(program.lanes):
            resources.connect(lane)
        origin = resources.stream(None)
        streams = {lane: resources.stream(lane) for lane in program.lanes}
        used: list[tuple[int, int]] = []

        def mark(rank: int, stream: int) -> int:
            device = resources.devices[rank]
            event = self._spare_events[device].pop() if self._spare_events[device] else resources.event(device)
            used.append((device, event))
            runtime.setDevice(device)
            runtime.eventRecord(event, stream)
            return event

        runtime.setDevice(resources.devices[0])
        runtime.streamBeginCapture(origin, runtime.streamCaptureModeRelaxed)
        try:
            fork = mark(0, origin)
            for stream in streams.values():
                runtime.streamWaitEvent(stream, fork)
            awaited = {index for waits in program.waits for index in waits}
            finished: dict[int, int] = {}
            for index, (step, lane) in enumerate(zip(program.steps, program.lanes, strict=True)):
                runtime.setDevice(resources.devices[lane.rank])
                for earlier in program.waits[index]:
                    runtime.streamWaitEvent(streams[lane], finished[earlier])
                recording.issue(step, streams[lane])
                if index in awaited:
                    finished[index] = mark(lane.rank, streams[lane])
            for lane, stream in streams.items():
                runtime.streamWaitEvent(origin, mark(lane.rank, stream))
        except BaseException:
            # Even after Ctrl-C the streams must leave capture, or every later call would vanish into it.
            with suppress(RuntimeError):
                runtime.graphDestroy(runtime.streamEndCapture(origin))
            raise
        finally:
            for device, event in used:
                self._spare_events[device].append(event)
        runtime.setDevice(resources.devices[0])
        template = runtime.streamEndCapture(origin)
        try:
            return Graph(runtime.graphInstantiate(template), recording.kernels)
        finally:
            runtime.graphDestroy(template)


class _Recording:
    """Turns steps into CUDA calls. Copies between ranks touch only arenas, so the graph outlives any arrays."""

    def __init__(self, program: Program, message: Message, resources: Resources) -> None:
        self._program, self._message, self._resources = program, message, resources
        self._runtime = api.cupy().cuda.runtime
        self._spans = program.spans(message.count, message.itemsize)
        longest = max(map(len, self._spans)) * message.itemsize
        self._slot_bytes = -(-longest // CHUNK_ALIGNMENT) * CHUNK_ALIGNMENT
        if program.scratch_slots * self._slot_bytes > resources.arena_bytes:
            raise ValueError("the program does not fit the arena")
        # Before capture begins: loading a module may synchronise the device.
        self.kernels = [kernels.load(device, message.arithmetic, message.itemsize) for device in resources.devices]

    def issue(self, step: Step, stream: int) -> None:
        span, rank, resources = self._spans[step.chunk], step.target.rank, self._resources
        if not span:
            return
        if step.sources[0].rank != rank:
            # cudaMemcpyPeerAsync cannot be captured, but this can, and takes the same path.
            source, target = (
                resources.arenas[slot.rank] + self._operand(slot) for slot in (*step.sources, step.target)
            )
            nbytes = len(span) * self._message.itemsize
            self._runtime.memcpyAsync(target, source, nbytes, self._runtime.memcpyDefault, stream)
            return
        arithmetic = self._message.arithmetic
        self.kernels[rank].step(
            stream,
            resources.block(rank),
            resources.arenas[rank],
            span,
            self._operand(step.target),
            [self._operand(slot) for slot in step.sources],
            arithmetic.weights(step) if isinstance(step, Reduce) else (),
            arithmetic.divisor(step, self._program.ranks) if isinstance(step, Reduce) else 1,
        )

    def _operand(self, slot: Slot) -> int:
        return slot.number * self._slot_bytes if slot.buffer is Buffer.SCRATCH else kernels.IN_BLOCK + slot.buffer
