"""`Communicator`: one process drives every rank."""

import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from topocomm import settings
from topocomm.collectives import Collective
from topocomm.communicator import checks
from topocomm.communicator.devices import Device, seat
from topocomm.communicator.prepared import PreparedCalls
from topocomm.communicator.work import Work, checked_timeout
from topocomm.errors import ArgumentError, CollectiveTimeoutError, DeviceError, TopocommError
from topocomm.planning.planner import ALGORITHMS, Planner, checked_root
from topocomm.runtime import arithmetic
from topocomm.runtime.cuda.engine import CudaEngine
from topocomm.runtime.cuda.resources import ARENA_BYTES
from topocomm.runtime.engine import Engine, Message
from topocomm.runtime.host.engine import HostEngine
from topocomm.text import check_choice, listing
from topocomm.topology.machine import Topology, layout_of
from topocomm.topology.sources import Source

# Nobody can hear an error from a finaliser, so it must not wait long either.
_FINALISER_TIMEOUT_SECONDS = 10.0


class Communicator:
    """Collectives over several GPUs, or over arrays in host memory. Each takes a list with one array for each rank.

    `devices` holds CUDA ordinals, which may repeat, or "cpu" for every rank; the default is all visible GPUs.
    `topology` is a `Topology`, a preset or a file; the default is this machine. `deterministic=True` gives the bits
    of combining the ranks from left to right. `timeout`, in seconds, limits every wait. Arguments that are left out
    come from the TOPOCOMM_* variables.

    A collective works in place unless `out` is given, and returns `out` or else `arrays`; with `async_op=True` it
    returns a `Work`. On GPUs it is ordered on the current streams, or on `stream`, and does not wait for the GPUs.
    Threads may share a communicator: their calls take turns.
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
    ) -> None:
        log = settings.logger()
        algorithm = settings.algorithm() if algorithm is None else algorithm
        check_choice("algorithm", algorithm, ALGORITHMS)
        self._deterministic = settings.deterministic() if deterministic is None else bool(deterministic)
        self._timeout = settings.timeout() if timeout is None else checked_timeout(timeout)
        self._seating = seating = seat(devices, settings.topology() if topology is None else topology)
        self._ordinals: Sequence[int | None] = seating.ordinals or (None,) * len(seating.gpus)
        planner = Planner(seating.topology, algorithm)
        for warning in layout_of(seating.topology).warnings:
            log.warning("%s", warning)
        log.info("%s as GPUs %s of %s", listing(self.devices), listing(seating.gpus), seating.topology.name)

        self._engine: Engine
        if seating.ordinals is None:
            self._engine, arena_bytes = HostEngine(self.size, self._timeout), None
        else:
            self._engine, arena_bytes = CudaEngine(seating.ordinals, seating.may_access), ARENA_BYTES
        self._prepared = PreparedCalls(planner, seating, self._engine, self._deterministic, arena_bytes)
        self._lock = threading.RLock()
        self._failure: TopocommError | None = None
        self._closed = False

    @property
    def size(self) -> int:
        """The number of ranks."""
        return len(self._ordinals)

    @property
    def devices(self) -> tuple[str, ...]:
        """Each rank's device: `cpu` or `cuda:N`."""
        return tuple("cpu" if ordinal is None else f"cuda:{ordinal}" for ordinal in self._ordinals)

    @property
    def topology(self) -> Topology:
        """The GPUs and links that the plans are made for."""
        return self._seating.topology

    def all_reduce(
        self, arrays: Sequence[Any], op: str = "sum", *, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Gives every rank the `sum`, `avg`, `min`, `max` or `prod` of all the arrays, with the same bits."""
        return self._call(Collective.ALL_REDUCE, arrays, op, None, out, stream, async_op)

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
        return self._call(Collective.REDUCE, arrays, op, checked_root(root, self.size), out, stream, async_op)

    def broadcast(
        self, arrays: Sequence[Any], root: int = 0, *, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Gives every rank a copy of the root's array."""
        return self._call(Collective.BROADCAST, arrays, "sum", checked_root(root, self.size), out, stream, async_op)

    def synchronize(self) -> None:
        """Waits until every call so far has finished, and raises what went wrong on the GPUs."""
        with self._lock:
            self._check_usable()
            try:
                self._engine.synchronize(self._timeout)
            except (CollectiveTimeoutError, DeviceError) as error:
                self._failure = error
                raise

    def close(self) -> None:
        """Waits for every call so far, and frees the scratch memory. Closing again does nothing."""
        self._close(self._timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def __del__(self) -> None:
        if not self._closed and not sys.is_finalizing():
            with suppress(TopocommError):
                self._close(min(self._timeout, _FINALISER_TIMEOUT_SECONDS))

    def __repr__(self) -> str:
        return f"<Communicator of {', '.join(self.devices)}{' (closed)' if self._closed else ''}>"

    def _close(self, timeout: float) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._prepared.clear()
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
        self, collective: Collective, arrays: object, op: str, root: int | None, out: Any, stream: Any, async_op: bool
    ) -> Any:
        engine = self._engine
        with self._lock:
            self._check_usable()
            inputs = checks.one_for_each_rank(collective, "arrays", arrays, len(self._ordinals))
            streams = engine.streams(inputs, stream)
            views = checks.take_in(engine, collective, root, inputs, out, streams, self._ordinals)
            first = views[0]
            assert first is not None
            how = arithmetic.choose(first.dtype, op, self._deterministic) if collective.reduces else arithmetic.COPYING
            pending = None
            if count := first.size:
                windows = self._prepared.get(collective, root, Message(count, first.dtype.itemsize, how))
                try:
                    pending = engine.start(windows, views, streams, blocking=not async_op)
                except (CollectiveTimeoutError, DeviceError) as error:
                    self._failure = error
                    raise
        result = arrays if out is None else out
        return Work(pending, result, self._timeout, self._lock) if async_op else result
