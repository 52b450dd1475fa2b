"""Runs programs on GPUs as peer copies and reduce kernels, replayed from a CUDA graph."""

import weakref
from collections.abc import Callable, Sequence

from topocomm.errors import ArgumentError
from topocomm.runtime import arrays
from topocomm.runtime.arrays import View
from topocomm.runtime.cuda import api, streams
from topocomm.runtime.cuda.capture import Capturer, Graph
from topocomm.runtime.cuda.flights import Flight, Flights
from topocomm.runtime.cuda.resources import ARENA_BYTES, Resources
from topocomm.runtime.engine import Message
from topocomm.runtime.regions import Region, regions_of
from topocomm.schedule.program import Lane, Program

_LEGACY_STREAMS = (0, 1)


class CudaCall:
    def __init__(self, engine: "CudaEngine", flight: Flight, inputs: Sequence[object]) -> None:
        self._engine, self._flight, self._inputs = engine, flight, inputs

    def is_done(self) -> bool:
        if self._flight.event is not None:
            self._engine.flights.retire()
        return self._flight.event is None

    def wait(self, timeout: float, stream: object) -> None:
        if self._flight.event is not None:
            with api.guarded("ordering the caller's streams"):
                self._engine.order_after(self._flight, self._engine.streams(self._inputs, stream))


class CudaEngine:
    def __init__(
        self, devices: Sequence[int], may_access: Callable[[int, int], bool], arena_bytes: int = ARENA_BYTES
    ) -> None:
        """`may_access` says whether two ranks are meant to have peer access."""
        self._cupy = api.cupy()
        self._runtime = self._cupy.cuda.runtime
        self._devices = tuple(devices)
        self._graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self._described: list[tuple[Region, Region, int] | None] = [None] * len(devices)
        with api.guarded("setting up"):
            self._resources = resources = Resources(devices, may_access, arena_bytes)
            self._capturer = Capturer(resources)
            self.flights = Flights(resources)
            self._launch_stream = resources.stream(None)
            self._side_streams = [resources.stream(Lane(rank, rank)) for rank in range(len(devices))]
            self._markers = {device: resources.event(device) for device in devices}

    def streams(self, arrays: Sequence[object], chosen: object) -> list[int]:
        return streams.resolve(arrays, chosen, self._devices)

    def view(self, array: object, rank: int, stream: int | None) -> View:
        if isinstance(array, self._cupy.ndarray):
            return arrays.from_cupy(array)
        # PyTorch exports only tensors of the current device.
        with api.guarded("reading an array"):
            self._runtime.setDevice(self._devices[rank])
            return arrays.from_foreign(array, stream)

    def prepare(self, program: Program, message: Message) -> Graph:
        with api.guarded("capturing a graph"):
            graph = self._capturer.capture(program, message)
        self._graphs.add(graph)
        return graph

    def start(
        self,
        windows: Sequence[tuple[Graph, int]],
        views: Sequence[View | None],
        streams: Sequence[int | None],
        blocking: bool,
    ) -> CudaCall | None:
        runtime, ranks = self._runtime, len(self._devices)
        regions = regions_of(views)
        present = [view for view in views if view is not None]
        callers = [stream or 0 for stream in streams]
        producers = [(view.device or 0, view.producer_stream) for view in present if view.producer_stream]
        queues = dict.fromkeys([*zip(self._devices, callers, strict=True), *producers])
        with api.guarded("starting a collective"):
            if any(stream not in _LEGACY_STREAMS and runtime.streamIsCapturing(stream) for _, stream in queues):
                raise ArgumentError("A stream is being captured. Call the collective outside your CUDA graph.")
            self.flights.retire()
            for device, stream in queues:
                self._launch_after(device, stream)
            for graph, first in windows:
                for rank in range(ranks):
                    self._describe(graph, rank, (regions[rank], regions[ranks + rank], first))
                runtime.setDevice(self._devices[0])
                runtime.graphLaunch(graph.handle, self._launch_stream)
                flight = self.flights.depart(present)
            if blocking:
                self.order_after(flight, callers)
                return None
        inputs = [view and view.array for view in views[:ranks]]
        return CudaCall(self, flight, inputs)

    def order_after(self, flight: Flight, callers: Sequence[int]) -> None:
        for device, stream in dict.fromkeys(zip(self._devices, callers, strict=True)):
            self._runtime.setDevice(device)
            self._runtime.streamWaitEvent(stream, flight.event)

    def _launch_after(self, device: int, stream: int) -> None:
        self._runtime.setDevice(device)
        self._runtime.eventRecord(self._markers[device], stream)
        self._runtime.streamWaitEvent(self._launch_stream, self._markers[device])

    def _describe(self, graph: Graph, rank: int, wanted: tuple[Region, Region, int]) -> None:
        """Rewrites a rank's block if its arrays have changed, once the last graph has stopped reading it."""
        if self._described[rank] == wanted:
            return
        self._described[rank] = None
        stream = self._side_streams[rank]
        self._runtime.setDevice(self._devices[rank])
        if (latest := self.flights.latest_event) is not None:
            self._runtime.streamWaitEvent(stream, latest)
        graph.kernels[rank].describe(stream, self._resources.block(rank), wanted[:2], wanted[2])
        self._launch_after(self._devices[rank], stream)
        self._described[rank] = wanted

    def synchronize(self, timeout: float) -> None:
        self.flights.drain(timeout)

    def close(self, timeout: float) -> None:
        """If the GPUs hang, this raises and frees nothing: freeing memory would wait for them for ever."""
        self.flights.drain(timeout)
        with api.guarded("closing"):
            for graph in list(self._graphs):
                graph.destroy()
            self._resources.release()
