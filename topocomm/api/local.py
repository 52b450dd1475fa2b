"""`Communicator`: one process drives every rank."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, Literal, overload

from topocomm import config
from topocomm.api.base import (
    device_name,
)
from topocomm.api.local_collectives import LocalCollectives
from topocomm.bootstrap import launch_env
from topocomm.bootstrap.base import SingleProcess
from topocomm.config import Config, Reach
from topocomm.devices import Device, parse_devices
from topocomm.errors import TopocommError
from topocomm.group import replays
from topocomm.group.arguments import shape_and_type
from topocomm.group.work import Work
from topocomm.group.world import World
from topocomm.setup import machine
from topocomm.topology.machine import Topology
from topocomm.topology.sources import Source

# Nobody can hear an error from a finaliser, so it must not wait long either.
_FINALISER_TIMEOUT_SECONDS = 10.0


class Communicator(LocalCollectives):
    """Collectives over several GPUs, or over arrays in host memory. Each takes a list with one array for each rank.

    `devices` holds CUDA ordinals, which may repeat, or "cpu" for every rank; the default is all visible GPUs.
    `topology` is a `Topology`, a preset or a file; the default is this machine. `deterministic=True` gives the bits
    of combining the ranks from left to right. `timeout`, in seconds, limits every wait. On GPUs, `engine` is `fused`
    for one kernel on each, `copy` for copy engines, or `auto`, which also allows NCCL. Arguments that are left out
    come from the TOPOCOMM_* variables.

    A collective returns `out` if that is given; otherwise it works in place, or allocates a result of another shape.
    A list of numbers gives a new list. With `async_op=True` it returns a `Work`. On GPUs it is ordered on the current
    streams, or on `stream`, and does not wait for the GPUs. Threads may share a communicator: their calls take turns.
    """

    def __init__(
        self,
        devices: Sequence[Device] | None = None,
        *,
        topology: Topology | Source | None = None,
        algorithm: str | None = None,
        deterministic: bool | None = None,
        timeout: float | None = None,
        engine: str | None = None,
        max_blocks: int | None = None,
        wire: str | None = None,
    ) -> None:
        chosen = Config.read(
            algorithm=algorithm,
            deterministic=deterministic,
            timeout=timeout,
            engine=engine,
            max_blocks=max_blocks,
            wire=wire,
        )
        self._open(devices, config.topology() if topology is None else topology, chosen)

    def _open(self, devices: Sequence[Device] | None, topology: Topology | Source | None, chosen: Config) -> None:
        ordinals = parse_devices(devices)
        chosen = replace(chosen, reach=Reach.SOME_RANKS) if launch_env.has_other_ranks() else chosen
        self._attach(machine.join(SingleProcess(chosen.timeout), ordinals, topology, chosen, takes_lists=True))

    @property
    def devices(self) -> tuple[str, ...]:
        """Each rank's device: `cpu` or `cuda:N`."""
        return tuple(map(device_name, self._world.group.devices.values()))

    @property
    def ordinals(self) -> tuple[int | None, ...]:
        """Each rank's CUDA ordinal, or None on the host."""
        return tuple(self._world.group.devices.values())

    def group(self) -> AbstractContextManager[None]:
        """As `ProcessCommunicator.group`. No call here waits for another rank's, so each starts at once."""
        return nullcontext()

    @overload
    def barrier(self, *, async_op: Literal[False] = ...) -> None: ...
    @overload
    def barrier(self, *, async_op: Literal[True]) -> Work[None]: ...
    @overload
    def barrier(self, *, async_op: bool) -> Work[None] | None: ...
    def barrier(self, *, async_op: bool = False) -> Work[None] | None:
        """All the ranks are here already, so this only waits for the calls so far."""
        self.synchronize()
        return Work(self._world.group.progress, 0, None, ()) if async_op else None

    def empty(self, shape: Any, dtype: Any = "float32") -> list[Any]:
        """An array for each rank, which peers address directly: a call on such arrays skips a copy through scratch."""
        with self._dispatcher:
            return self._world.empty(*shape_and_type(shape, dtype))

    def close(self) -> None:
        """Waits for every call so far, and frees the scratch memory. Closing again does nothing."""
        self._world.close(wait=True)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_world") and not sys.is_finalizing() and not _close_if_unused(self._world):
            replays.free_later(partial(_close_if_unused, self._world))

    def __repr__(self) -> str:
        return f"<Communicator of {', '.join(self.devices)}{'' if self._dispatcher.is_open else ' (closed)'}>"


def _close_if_unused(world: World) -> bool:
    """A graph may outlive a communicator that was dropped, and must go on working."""
    if world.state.has_graphs and world.group.dispatcher.is_open:
        return False
    world.set_timeout(min(world.config.timeout, _FINALISER_TIMEOUT_SECONDS))
    with suppress(TopocommError):
        world.close(wait=True)
    return True


def with_config(devices: Sequence[Device], topology: Topology | Source | None, chosen: Config) -> Communicator:
    """For the rest of the package, which has settings that are not public."""
    communicator = Communicator.__new__(Communicator)
    communicator._open(devices, topology, chosen)
    return communicator
