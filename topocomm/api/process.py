"""`init` and `ProcessCommunicator`: one process for each rank."""

import atexit
import itertools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import TracebackType
from typing import Any, Literal, Unpack, overload

from topocomm import config, devices
from topocomm.api.base import (
    device_name,
)
from topocomm.api.batch import Batch
from topocomm.api.process_collectives import ProcessCollectives
from topocomm.api.signatures import (
    Array,
    Async,
    Blocking,
    Either,
)
from topocomm.api.transfers import Transfers
from topocomm.bootstrap import launch_env
from topocomm.bootstrap.base import Bootstrap, waiting_for
from topocomm.bootstrap.network import network_of
from topocomm.bootstrap.unix import UnixBootstrap
from topocomm.config import Config
from topocomm.devices import Device
from topocomm.errors import ArgumentError, TopocommError
from topocomm.group import mistakes
from topocomm.group.arguments import shape_and_type
from topocomm.group.work import CompositeWork, Work
from topocomm.group.world import World
from topocomm.setup import cluster, machine
from topocomm.text import whole_number
from topocomm.topology.layout import MAX_GPUS
from topocomm.topology.machine import Topology
from topocomm.topology.sources import Source

_inits = itertools.count()


def init(
    device: Device | None = None,
    *,
    topology: Topology | Source | None = None,
    algorithm: str | None = None,
    deterministic: bool | None = None,
    timeout: float | None = None,
    engine: str | None = None,
    max_blocks: int | None = None,
    wire: str | None = None,
) -> "ProcessCommunicator":
    """Joins the other ranks of a job that torchrun, mpirun, srun or `topocomm launch` started. All must call it.

    `device` is "cpu", a CUDA ordinal, or "cuda" for the GPU of the local rank; the default is that GPU if there is one.
    The other arguments are those of `Communicator`. Without a launcher, the process is the only rank.
    """
    chosen = Config.read(
        algorithm=algorithm,
        deterministic=deterministic,
        timeout=timeout,
        engine=engine,
        max_blocks=max_blocks,
        wire=wire,
    )
    return init_with(chosen, device, config.topology() if topology is None else topology)


def init_with(
    chosen: Config, device: Device | None, topology: Topology | Source | None, job: launch_env.Job | None = None
) -> "ProcessCommunicator":
    """For the rest of the package, which has settings that are not public."""
    job = job or launch_env.current() or launch_env.alone()
    key, device_of = f"{job.key}/{next(_inits)}", partial(_device_of, device, job.local_rank)
    with ExitStack() as stack:
        with waiting_for(job, chosen.timeout):
            if (network := network_of(job, key, chosen.timeout)) is None:
                if job.size > MAX_GPUS:
                    raise ArgumentError(f"With {job.origin}, one machine has {job.size} ranks. The most is {MAX_GPUS}.")
                bootstrap = stack.enter_context(UnixBootstrap(key, job.rank, job.size, chosen.timeout))
        if network is None:
            world: World = machine.join(bootstrap, [device_of(bootstrap)], topology, chosen)
        else:
            world = cluster.join(network, key, device_of, topology, chosen)
    return ProcessCommunicator(world, key)


def _device_of(device: Device | None, local_rank: int | None, on_machine: Bootstrap) -> int | None:
    """The launcher's local ranks count only if they give each rank a GPU of its own. In pods all may be 0."""
    own = None if local_rank is None else devices.of_local_rank(device, local_rank)
    are_distinct = len(set(on_machine.all_gather(own)) - {None}) == on_machine.size
    return own if are_distinct else devices.of_local_rank(device, on_machine.rank)


class ProcessCommunicator(ProcessCollectives):
    """Collectives among processes, each of which passes its own array. Get one from `topocomm.init`.

    Every rank must make the same calls in the same order, and each call checks that. A collective returns `out` if that
    is given; otherwise it works in place, or allocates a result of another shape. A number gives a number back. With
    `async_op=True` it returns a `Work`. On GPUs it is ordered on the current stream, or on `stream`, and waits for the
    other hosts but never for a GPU. One thread at a time may use it, and no forked child.
    """

    def __init__(self, world: World, key: str, closes_at_exit: bool = True) -> None:
        self._attach(world)
        self._key, self._splits = key, itertools.count()
        ((self._rank, self._ordinal),) = world.group.devices.items()
        self._size, self._collectives = self.size, self._dispatcher
        self._transfers = Transfers(world, self._rank)
        self._sends: Transfers | Batch = self._transfers
        if closes_at_exit:
            atexit.register(self._close_at_exit)

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def device(self) -> str:
        """`cpu` or `cuda:N`."""
        return device_name(self._ordinal)

    @property
    def ordinal(self) -> int | None:
        """The CUDA ordinal of this rank's GPU, or None on the host. `init` does not select that GPU for you."""
        return self._ordinal

    @overload
    def send(self, array: Array, dst: int, **rest: Unpack[Blocking]) -> Array: ...
    @overload
    def send(self, array: Array, dst: int, **rest: Unpack[Async]) -> Work[Array]: ...
    @overload
    def send(self, array: Array, dst: int, **rest: Unpack[Either]) -> Array | Work[Array]: ...
    def send(self, array: Any, dst: int, *, stream: Any = None, async_op: bool = False) -> Any:
        """Waits for `dst` to call `recv`. For two ranks to send to each other first, use `sendrecv` or `group`.

        A send to this rank itself keeps a copy until its `recv`.
        """
        return self._sends.start(array, self._peer(dst, "dst"), True, stream, async_op)

    @overload
    def recv(self, array: Array, src: int, **rest: Unpack[Blocking]) -> Array: ...
    @overload
    def recv(self, array: Array, src: int, **rest: Unpack[Async]) -> Work[Array]: ...
    @overload
    def recv(self, array: Array, src: int, **rest: Unpack[Either]) -> Array | Work[Array]: ...
    def recv(self, array: Any, src: int, *, stream: Any = None, async_op: bool = False) -> Any:
        """Fills the array with the next one that `src` sends to this rank."""
        return self._sends.start(array, self._peer(src, "src"), False, stream, async_op)

    @overload
    def sendrecv(
        self, outgoing: Any, dst: int | None, incoming: Array, src: int | None, **rest: Unpack[Blocking]
    ) -> Array: ...
    @overload
    def sendrecv(
        self, outgoing: Any, dst: int | None, incoming: Array, src: int | None, **rest: Unpack[Async]
    ) -> Work[Array]: ...
    @overload
    def sendrecv(
        self, outgoing: Any, dst: int | None, incoming: Array, src: int | None, **rest: Unpack[Either]
    ) -> Array | Work[Array]: ...
    def sendrecv(
        self,
        outgoing: Any,
        dst: int | None,
        incoming: Any,
        src: int | None,
        *,
        stream: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Sends `outgoing` to `dst` while it fills `incoming` from `src`, and returns `incoming`.

        Either rank may be this one, or None to leave that half out. The two arrays may be the same.
        """
        halves = [(outgoing, dst, "dst"), (incoming, src, "src")]
        checked = [(array, self._peer(peer, name), name == "dst") for array, peer, name in halves if peer is not None]
        with self.group():
            parts = [self._sends.start(*each, stream, async_op) for each in checked]
        return CompositeWork(parts, lambda: incoming) if async_op else incoming

    @contextmanager
    def group(self) -> Iterator[None]:
        """The calls in this block start together at its end, so its sends and receives may come in any order.

        Collectives still need the same order on every rank. The block's end waits as its calls would have, so use
        their results only after it. Groups may nest: the outermost starts the calls.
        """
        with self._dispatcher:
            if isinstance(self._collectives, Batch):
                yield
                return
            self._collectives = self._sends = batch = Batch(self._dispatcher, self._transfers, self._rank, self.size)
            try:
                yield
            except BaseException:
                batch.abandon()
                raise
            finally:
                self._collectives, self._sends = self._dispatcher, self._transfers
            batch.finish()

    def synchronize(self) -> None:
        """Waits until this process's calls have finished, and raises what went wrong in them."""
        with self._dispatcher:
            self._launch_batch()
            super().synchronize()

    @overload
    def barrier(self, *, async_op: Literal[False] = ...) -> None: ...
    @overload
    def barrier(self, *, async_op: Literal[True]) -> Work[None]: ...
    @overload
    def barrier(self, *, async_op: bool) -> Work[None] | None: ...
    def barrier(self, *, async_op: bool = False) -> Work[None] | None:
        """Waits until every rank's host is here. It does not wait for the GPUs: `synchronize` does."""
        self._launch_batch()
        return self._world.group.barrier(async_op)

    def split(self, color: int | None, key: int = 0) -> "ProcessCommunicator | None":
        """A new communicator of the ranks with this `color`, in the order of their `key`. None joins none."""

        def numbers() -> list[int]:
            own = [color is not None, 0 if color is None else whole_number("color", color), whole_number("key", key)]
            if not all(-(2**63) <= each < 2**63 for each in own):
                raise ArgumentError(f"color is {color} and key is {key}. Each must fit 64 bits.")
            return own

        with self._dispatcher:
            self._launch_batch()
            chosen = self._world.group.all_gather(self._world.group.checked("split", numbers), "split")
            own = chosen[self._rank]
            name = f"{self._key}/splits/{next(self._splits)}/{own[1]}"
            ranks = sorted((r for r in range(self.size) if chosen[r][:2] == own[:2]), key=lambda r: chosen[r][2])
            world = self._world.split(None if color is None else ranks, name)
        if world is None:
            return None
        world.share_launch_order(self._world.machine_group.members.state)
        return ProcessCommunicator(world, name)

    def empty(self, shape: Any, dtype: Any = "float32") -> Any:
        """An array that the peers address directly. A call in which all the arrays are such skips a copy."""
        with self._dispatcher:
            return self._world.empty(*shape_and_type(shape, dtype))[0]

    def close(self) -> None:
        """Waits for this rank's calls, and leaves. Closing again does nothing."""
        self._close(wait=True)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._close(wait=error is None)

    def __repr__(self) -> str:
        return f"<ProcessCommunicator: rank {self._rank} of {self.size} on {self.device}>"

    def _peer(self, rank: int, name: str) -> int:
        return rank if type(rank) is int and 0 <= rank < self._size else mistakes.checked_peer(rank, self._size, name)

    def _launch_batch(self) -> None:
        """A call that cannot be put off to the end of a group starts those before it, to keep their order."""
        if isinstance(self._collectives, Batch):
            with self._dispatcher:
                self._collectives.launch()

    def _close(self, wait: bool) -> None:
        try:
            self._world.close(wait)
        finally:
            if not self._dispatcher.is_open:
                atexit.unregister(self._close_at_exit)

    def _close_at_exit(self) -> None:
        try:
            self._close(wait=not hasattr(sys, "last_value"))
        except TopocommError as error:
            config.logger().warning("%s", error)
