"""`Communicator`: one process drives every rank."""

import sys
import threading
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from types import TracebackType
from typing import Any, Self

import numpy as np

from topocomm import settings
from topocomm.collectives import Collective
from topocomm.communicator import lists
from topocomm.communicator.devices import Device, seat
from topocomm.communicator.options import Options, shape_and_type
from topocomm.communicator.programs import Programs, Recent
from topocomm.communicator.requests import Reception, Request, named
from topocomm.communicator.trace import Trace
from topocomm.communicator.work import Work
from topocomm.errors import (
    ArgumentError,
    ArgumentTypeError,
    CollectiveTimeoutError,
    DeviceError,
    MismatchError,
    TopocommError,
)
from topocomm.runtime.cuda.copying import CopyEngine
from topocomm.runtime.cuda.fused import ZERO_COPY_BYTES
from topocomm.runtime.cuda.heap import DeviceHeap
from topocomm.runtime.cuda.intake import CudaIntake
from topocomm.runtime.cuda.local import LocalFusedEngine, most_channels
from topocomm.runtime.cuda.repeats import Repeats
from topocomm.runtime.cuda.resources import PeerAccessRefusedError
from topocomm.runtime.engine import Engine, Intake, Message, Pending
from topocomm.runtime.host.engine import HostEngine
from topocomm.runtime.host.intake import HostIntake
from topocomm.schedule.transport import Transport
from topocomm.text import check_choice, checked_root
from topocomm.topology.machine import Topology
from topocomm.topology.sources import Source

ENGINES = ("auto", "fused", "copy")
# Nobody can hear an error from a finaliser, so it must not wait long either.
_FINALISER_TIMEOUT_SECONDS = 10.0
_NO_TRACE = nullcontext()


class Communicator:
    """Collectives over several GPUs, or over arrays in host memory. Each takes a list with one array for each rank.

    `devices` holds CUDA ordinals, which may repeat, or "cpu" for every rank; the default is all visible GPUs.
    `topology` is a `Topology`, a preset or a file; the default is this machine. `deterministic=True` gives the bits
    of combining the ranks from left to right. `timeout`, in seconds, limits every wait. On GPUs, `engine` is `fused`
    for one kernel on each, or `copy` for copy engines. Arguments that are left out come from the TOPOCOMM_* variables.

    A collective returns `out` if that is given; otherwise it works in place, or allocates a result of another shape.
    With `async_op=True` it returns a `Work`. On GPUs it is ordered on the current streams, or on `stream`, and does not
    wait for the GPUs. Threads may share a communicator: their calls take turns.
    """

    _closed = True

    def __init__(
        self,
        devices: Sequence[Device] | None = None,
        *,
        topology: Topology | Source | None = None,
        algorithm: str | None = None,
        deterministic: bool | None = None,
        timeout: float | None = None,
        engine: str | None = None,
    ) -> None:
        self._options = options = Options.of(algorithm, deterministic, timeout)
        engine = settings.engine() if engine is None else engine
        check_choice("engine", engine, ENGINES)
        self._seating = seating = seat(devices, settings.topology() if topology is None else topology)
        seating.announce()
        self._programs = Programs(seating, options.algorithm, options.deterministic)
        self._prepared: Recent[Any] = Recent()
        self._heaps: dict[int, DeviceHeap] = {}
        self._lock = threading.RLock()
        self._failure: TopocommError | None = None

        ordinals, ranks = seating.ordinals, range(len(seating.gpus))
        intake: Intake = HostIntake(len(ranks)) if ordinals is None else CudaIntake(ordinals)
        self._reception = Reception(intake, ranks, ranks, len(ranks), options.deterministic)
        self._trace = Trace.if_wanted(0, on_gpus=ordinals is not None)
        self._engine: Engine
        self._repeats: Repeats | None = None
        if ordinals is None:
            self._engine, self._transport = HostEngine(options.timeout), Transport.SHARED
        elif engine != "copy" and most_channels(ordinals):
            self._engine = fused = LocalFusedEngine(ordinals, seating.hosts, intake, options.timeout)
            self._transport, self._repeats = Transport.PUSH, None if self._trace else Repeats(fused, fused.abort)
        elif engine == "fused":
            raise ArgumentError(
                "A GPU has fewer multiprocessors than ranks, so it cannot hold them. Use engine='copy'."
            )
        else:
            self._engine, self._transport = CopyEngine(ordinals, seating.hosts, intake), Transport.COPY
        self._closed = False

    @property
    def size(self) -> int:
        """The number of ranks."""
        return len(self._seating.gpus)

    @property
    def devices(self) -> tuple[str, ...]:
        """Each rank's device: `cpu` or `cuda:N`."""
        return tuple("cpu" if ordinal is None else f"cuda:{ordinal}" for ordinal in self._reception.intake.devices)

    @property
    def topology(self) -> Topology:
        """The GPUs and links that the plans are made for."""
        return self._seating.topology

    def all_reduce(
        self, arrays: Sequence[Any], op: str = "sum", *, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Gives every rank the `sum`, `avg`, `min`, `max` or `prod` of all the arrays, with the same bits."""
        return self._call(Collective.ALL_REDUCE, arrays, op, None, None, out, stream, async_op)

    def reduce(
        self,
        arrays: Sequence[Any],
        op: str = "sum",
        *,
        root: int = 0,
        out: Any = None,
        stream: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Gives only `root` the result. `out` is the root's array, or a list whose other entries are ignored."""
        return self._call(Collective.REDUCE, arrays, op, root, None, out, stream, async_op)

    def broadcast(
        self, arrays: Sequence[Any], root: int = 0, *, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Gives every rank a copy of the root's array."""
        return self._call(Collective.BROADCAST, arrays, "sum", root, None, out, stream, async_op)

    def all_gather(
        self, arrays: Sequence[Any], *, counts: Any = None, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Gives every rank all the arrays, concatenated on axis 0."""
        return self._call(Collective.ALL_GATHER, arrays, "sum", None, counts, out, stream, async_op)

    def gather(
        self,
        arrays: Sequence[Any],
        root: int = 0,
        *,
        counts: Any = None,
        out: Any = None,
        stream: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Gives only `root` the concatenation: the other entries of the result are None. `out` is as for `reduce`."""
        return self._call(Collective.GATHER, arrays, "sum", root, counts, out, stream, async_op)

    def reduce_scatter(
        self,
        arrays: Sequence[Any],
        op: str = "sum",
        *,
        counts: Any = None,
        out: Any = None,
        stream: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Reduces the arrays, and gives each rank its rows of the result: as many as `counts` says, or an even part."""
        return self._call(Collective.REDUCE_SCATTER, arrays, op, None, counts, out, stream, async_op)

    def scatter(
        self,
        arrays: Any,
        root: int = 0,
        *,
        counts: Any = None,
        out: Any = None,
        stream: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Gives each rank its rows of the root's array. `arrays` is that, or a list whose other entries are ignored."""
        return self._call(Collective.SCATTER, arrays, "sum", root, counts, out, stream, async_op)

    def all_to_all(
        self, arrays: Sequence[Any], *, counts: Any = None, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Splits each array among the ranks, which concatenate what they get. Rank i sends j `counts[i][j]` rows."""
        return self._call(Collective.ALL_TO_ALL, arrays, "sum", None, counts, out, stream, async_op)

    def barrier(self, *, async_op: bool = False) -> Work | None:
        """All the ranks are here already, so this only waits for the calls so far."""
        self.synchronize()
        return Work(None, None, self._options.timeout, self._lock) if async_op else None

    def empty(self, shape: Any, dtype: Any = "float32") -> list[Any]:
        """An array for each rank, which peers address directly: a call on such arrays skips a copy through scratch."""
        shape, dtype = shape_and_type(shape, dtype)
        with self._lock:
            self._check_usable()
            if self._seating.ordinals is None:
                return [np.empty(shape, dtype) for _ in range(self.size)]
            if self._repeats and not self._heaps:
                self._repeats.clear()
            return [
                self._heaps.setdefault(each, DeviceHeap(each)).empty(shape, dtype) for each in self._seating.ordinals
            ]

    def synchronize(self) -> None:
        """Waits until every call so far has finished, and raises what went wrong on the GPUs."""
        with self._lock:
            self._check_usable()
            try:
                self._engine.synchronize(self._options.timeout)
            except (CollectiveTimeoutError, DeviceError) as error:
                self._failure = error
                raise

    def close(self) -> None:
        """Waits for every call so far, and frees the scratch memory. Closing again does nothing."""
        self._close(self._options.timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def __del__(self) -> None:
        if not self._closed and not sys.is_finalizing():
            with suppress(TopocommError):
                self._close(min(self._options.timeout, _FINALISER_TIMEOUT_SECONDS))

    def __repr__(self) -> str:
        return f"<Communicator of {', '.join(self.devices)}{' (closed)' if self._closed else ''}>"

    def _close(self, timeout: float) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._prepared.clear()
            self._repeats = None
            self._heaps.clear()
            if self._trace:
                self._trace.close()
            if self._failure is None:
                self._engine.close(timeout)
                return
            # The caller has heard of the failure already. Free what can be freed without waiting again.
            with suppress(TopocommError):
                self._engine.close(0)

    def _check_usable(self) -> None:
        if self._closed:
            raise ArgumentError("The communicator is closed. Create a new one.")
        if self._failure is not None:
            raise type(self._failure)(f"The communicator failed earlier, and stays failed. {self._failure}")

    def _call(
        self,
        collective: Collective,
        arrays: Any,
        op: str,
        root: int | None,
        counts: Any,
        out: Any,
        stream: Any,
        async_op: bool,
    ) -> Any:
        outputs, name = arrays if out is None else out, (collective, op, root)
        is_plain = stream is counts is None and not async_op and type(op) is str and (root is None or type(root) is int)
        is_plain = (
            is_plain
            and type(arrays) is list is type(outputs)
            and len(arrays) == len(outputs) == len(self._seating.gpus)
        )
        with self._lock:
            if is_plain and self._repeats and not self._failure and self._repeats.repeat(name, arrays, outputs):
                return outputs
            self._check_usable()
            try:
                root = checked_root(root, self.size) if collective.rooted else None  # type: ignore[arg-type]
                request, streams = lists.request(self._reception, collective, arrays, op, root, counts, out, stream)
            except (ArgumentError, ArgumentTypeError, MismatchError) as error:
                raise named(collective, error) from None
            changes_shape = collective.splits or collective.concatenates
            pending = None
            if any(request.message.counts):
                with self._trace.span(collective, request.message.nbytes) if self._trace else _NO_TRACE:
                    pending, prepared = self._start(request, streams, blocking=not async_op)
                if is_plain and self._repeats and prepared and request.is_repeatable(out is not None):
                    self._repeats.remember(name, arrays, outputs, request.views, prepared, not changes_shape)
        result = request.results if changes_shape and out is None else outputs
        return Work(pending, result, self._options.timeout, self._lock) if async_op else result

    def _start(self, request: Request, streams: Sequence[int], blocking: bool) -> tuple[Pending | None, Any]:
        """Also returns what was prepared, if it suits any arrays of these shapes."""
        message, views, regions, _ = request
        transport, captured = self._transport, self._reception.intake.are_captured(streams)
        if captured and transport is Transport.COPY:
            raise ArgumentError(
                "A stream is being captured, and the copy engine is a graph itself. Use engine='fused'."
            )
        may_skip_copy = bool(self._heaps) and transport is Transport.PUSH and message.nbytes >= ZERO_COPY_BYTES
        if may_skip_copy and self._are_addressable(request):
            transport = Transport.ZERO_COPY
        key = (message, transport, captured)
        prepared = self._prepared.get(key, lambda: self._prepare(*key))
        try:
            pending = self._engine.start(prepared, views, regions, streams, blocking, captured)
        except (CollectiveTimeoutError, DeviceError) as error:
            self._failure = error
            raise
        return pending, None if captured or may_skip_copy else prepared

    def _are_addressable(self, request: Request) -> bool:
        return all(
            view.dense and self._heaps[view.device or 0].find(view.address)
            for view in request.views
            if view and view.size
        )

    def _prepare(self, message: Message, transport: Transport, captured: bool) -> Any:
        while True:
            _, program, pieces = self._programs.choose(message, transport, captured)
            try:
                return self._engine.prepare(program, message, pieces)
            except PeerAccessRefusedError as error:
                settings.logger().warning("%s, so their data goes through host memory.", error)
                self._seating = self._seating.without_access(error.devices)
                self._programs = Programs(self._seating, self._options.algorithm, self._options.deterministic)
