"""The world of ranks on one machine, whether one process has them all or each has its own."""

import ctypes
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from topocomm.bootstrap.base import Bootstrap
from topocomm.bootstrap.shared_state import SharedState
from topocomm.bootstrap.unix import UnixBootstrap
from topocomm.config import Config, logger
from topocomm.core import _native
from topocomm.core.structs import array_of, c, point
from topocomm.errors import DeviceError, TopocommError
from topocomm.group import description, replays
from topocomm.group.group import Group, Members
from topocomm.group.trace import Trace
from topocomm.group.world import ABANDONED, World
from topocomm.runtime.arithmetic import DType
from topocomm.runtime.buffers import Buffers
from topocomm.runtime.cuda import api
from topocomm.runtime.cuda.buffers import GpuBuffers
from topocomm.runtime.cuda.engines import GpuExecutor
from topocomm.runtime.cuda.gpus import Gpus
from topocomm.runtime.cuda.nccl import NcclExecutor
from topocomm.runtime.cuda.resources import Resources
from topocomm.runtime.cuda.shared_memory import GpuMemory
from topocomm.runtime.executor import FUSED, HOST, NCCL, Executor
from topocomm.runtime.host import rounds
from topocomm.runtime.host.heap import HostHeap
from topocomm.runtime.host.tiles import TileExecutor
from topocomm.schedule.placement import Placement
from topocomm.schedule.staging import Staging
from topocomm.setup import measuring, survey
from topocomm.setup.gpus import GpuRanks
from topocomm.setup.survey import Setup
from topocomm.topology.machine import Topology
from topocomm.topology.sources import Source
from topocomm.tuning import nccl_settings
from topocomm.tuning.programs import Options, Programs
from topocomm.tuning.selector import Paths, Selector

_PAIR_CHANNELS = 8


def join(
    bootstrap: Bootstrap,
    ordinals: Sequence[int | None],
    topology: Topology | Source | None,
    config: Config,
    takes_lists: bool = False,
) -> "MachineWorld":
    """`ordinals` are those of this process's ranks, or None for the host."""
    return build(bootstrap, survey.survey(bootstrap, ordinals, topology, config), takes_lists)


def build(bootstrap: Bootstrap, found: Setup, takes_lists: bool) -> "MachineWorld":
    return (HostWorld if found.ordinals[0] is None else GpuWorld)(bootstrap, found, takes_lists)


def native_config(state: SharedState, trace: Trace | None, size: int, local: Sequence[int], label: str) -> Any:
    """The part of a `GroupConfig` that every group has."""
    native = c.GroupConfig(size=size, first_local=local[0], local_count=len(local))
    native.label = label.encode()[: c.LABEL_BYTES - 1]
    point(native, state=state.native, trace=trace and trace.native)
    return native


def trace_of(config: Config, rank: int, device: int | None, token: str, ranks: Sequence[int]) -> Trace:
    group = {"id": token, "name": config.label, "ranks": list(ranks)}
    return Trace(config.trace_folder or "", rank, device is not None, group)


def name_as_pair(native: Any, sender: int, receiver: int) -> None:
    """`sender` and `receiver` are ranks in the job."""
    # Two ranks must be able to send to each other first, so an asynchronous send cannot wait for its receiver.
    native.queues_gpu_calls = True
    suffix = f" from rank {sender} to rank {receiver}"
    point(native, name=description.padded("recv" if native.first_local else "send"), name_suffix=suffix.encode())


class MachineWorld(World):
    """Its subclasses add the memory and the executors, for the host and for GPUs."""

    staging: Staging

    def __init__(self, bootstrap: Bootstrap, found: Setup, takes_lists: bool) -> None:
        self.setup, self._placement = found, found.placement
        self._size, self._has_peers = len(found.placement.gpus), bootstrap.size > 1
        self._global_ranks = (
            bootstrap.global_ranks
            if self._has_peers
            else [bootstrap.global_ranks[0] + rank for rank in range(self._size)]
        )
        self._local = {bootstrap.rank + position: each for position, each in enumerate(found.ordinals)}
        config, state = found.config, SharedState(bootstrap)
        state.set_timeout(config.timeout)
        super().__init__(config, state, None)
        try:
            if config.trace_folder:
                self.trace = trace_of(
                    config, self._global_ranks[state.process], found.ordinals[0], found.token, self._global_ranks
                )
            self._offset = state.reserve(2 * self._size * self._half(is_pair=False) * self._has_peers)
            self._pairs_offset = state.reserve(4 * self._size**2 * self._half(is_pair=True) * self._has_peers)
            self._map(bootstrap)
            self.setup = replace(found, placement=self._placement)
            # Only after this exchange is it certain that every process holds its lock, and so looks alive.
            self.entry, results = survey.stored_results(bootstrap, self.setup)
            results = measuring.at_start(bootstrap, self.setup, self.entry, results)
            native = self._native(range(self._size), self._offset)
            native.takes_lists = takes_lists
            programs = Programs(self._placement, config.deterministic, self.staging, config.search, self._options())
            nccl, executors = found.paths.nccl_options.winner(results), self._executors(native, None)
            selector = Selector(programs, executors, found.paths, config.algorithm, results, nccl)
            self._start_nccl(bootstrap, selector)
            self.group = self.machine_group = Group(self._members(native, self._global_ranks), selector)
            if NCCL in executors and not selector.paths.no_nccl and not self.group.dispatcher.watch_nccl():
                raise DeviceError("NCCL cannot be used, as no thread could be started to keep its deadline.")
        except BaseException:
            self._release(has_stopped=not self._has_peers)
            raise

    def topology_of(self, ranks: Sequence[int]) -> Topology | None:
        placement = self.group.selector.programs.placement
        gpus = dict.fromkeys(placement.gpus[rank] for rank in ranks)
        return None if placement.is_one_memory else placement.topology.select(gpus)

    def split(self, ranks: Sequence[int] | None, key: str) -> World | None:
        if ranks is None:
            return None
        state, config = self.state, self.config.for_split(self.state.native.timeout)
        rank, global_ranks = ranks.index(state.process), [state.global_ranks[each] for each in ranks]
        with UnixBootstrap(
            key, rank, len(ranks), config.timeout, global_ranks, lambda: state.check_alive(ranks)
        ) as bootstrap:
            return join(bootstrap, self.setup.ordinals, self.topology_of(ranks), config)

    def _new_pair(self, sender: int, receiver: int) -> Group:
        gpus = self._placement.gpus[sender], self._placement.gpus[receiver]
        global_ranks = self._global_ranks[sender], self._global_ranks[receiver]
        offset = self._pairs_offset + 4 * (sender * self._size + receiver) * self._half(is_pair=True)
        native = self._native((sender, receiver), offset)
        name_as_pair(native, *global_ranks)
        placement = Placement(self._placement.topology.select(dict.fromkeys(gpus)), gpus)
        executors = self._executors(native, (sender, receiver))
        selector = Selector(
            Programs(placement, False, self.staging, options=Options(Staging.PUSH)),
            executors,
            Paths(tuple(executors), "it makes no sends"),
            "direct",
        )
        return Group(self._members(native, global_ranks), selector)

    def _native(self, ranks: Sequence[int], offset: int) -> Any:
        """For the group of these ranks, whose call headers are at that offset."""
        native = native_config(
            self.state, self.trace, len(ranks), [ranks.index(each) for each in self._local], self.config.label
        )
        if self._has_peers:
            native.call_headers, native.half = self.state.address + offset, self._half(is_pair=offset != self._offset)
            native.is_crowded = self.setup.is_crowded
            point(native, processes=array_of(ctypes.c_int, ranks))
        return native

    def _members(self, native: Any, global_ranks: Sequence[int]) -> Members:
        return Members(
            native, self.state, global_ranks, Buffers(len(self._local)), self.config.deterministic, self.fail
        )

    def _release(self, has_stopped: bool) -> None:
        self.state.close()

    def _half(self, is_pair: bool) -> int:
        """The bytes of a rank's call header, with its scratch on the host."""
        return int(c.CALL_HEADER_BYTES)

    def _map(self, bootstrap: Bootstrap) -> None:
        self.state.map()

    def _start_nccl(self, bootstrap: Bootstrap, selector: Selector) -> None:
        pass

    def _options(self) -> Options:
        return Options(wire=self.config.wire)

    def _executors(self, native: Any, pair: tuple[int, int] | None) -> Mapping[str, Executor]:
        """Also completes the group's configuration."""
        raise NotImplementedError


class HostWorld(MachineWorld):
    _heap: HostHeap | None = None

    def __init__(self, bootstrap: Bootstrap, found: Setup, takes_lists: bool) -> None:
        self.staging = Staging.HOST_PULL if bootstrap.size > 1 else Staging.SHARED
        super().__init__(bootstrap, found, takes_lists)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> list[Any]:
        if not self._has_peers:
            return [np.empty(shape, dtype) for _ in self._local]
        if self._heap is None:
            self._heap = HostHeap(self.state, self.setup.memory_bytes)
            self.group.dispatcher.add_block(self._heap.address, self._heap.nbytes)
        return [self._heap.empty(shape, dtype)]

    def _map(self, bootstrap: Bootstrap) -> None:
        offset = self.state.reserve(_native.mailbox_bytes(self._size) * self.config.has_mailboxes)
        super()._map(bootstrap)
        self.mailboxes = self.state.address + offset if self.config.has_mailboxes else 0

    def _half(self, is_pair: bool) -> int:
        return int(c.CALL_HEADER_BYTES) + (rounds.PAIR_SCRATCH_BYTES if is_pair else rounds.SCRATCH_BYTES)

    def _executors(self, native: Any, pair: tuple[int, int] | None) -> Mapping[str, Executor]:
        if self._has_peers:
            return {HOST: rounds.RoundExecutor(native.call_headers, native.half, native.first_local)}
        return {HOST: TileExecutor()}

    def _release(self, has_stopped: bool) -> None:
        if has_stopped:
            self._heap = None
        super()._release(has_stopped)


class GpuWorld(MachineWorld):
    staging = Staging.PUSH
    _memory: GpuMemory | None = None
    _nccl: NcclExecutor | None = None
    _heaps: Sequence[Any] = ()

    def empty(self, shape: tuple[int, ...], dtype: DType) -> list[Any]:
        assert self._memory is not None
        self._heaps = self._heaps or self._memory.heaps(self.group.dispatcher.add_block)
        return [heap.empty(shape, dtype) for heap in self._heaps]

    def _map(self, bootstrap: Bootstrap) -> None:
        replays.free_leftovers()
        self._gpus, ordinals = list[Gpus](), {rank: ordinal or 0 for rank, ordinal in self._local.items()}
        self._ranks = ranks = GpuRanks(
            bootstrap, self.setup, self.state, ordinals, self._global_ranks, Resources(), has_sends=self._has_peers
        )
        self._memory = ranks.memory
        self.state.map()
        ranks.connect(bootstrap)
        self._placement = ranks.placement

    def _options(self) -> Options:
        return self._ranks.options

    def _executors(self, native: Any, pair: tuple[int, int] | None) -> Mapping[str, Executor]:
        ranks, placement = self._ranks, self._placement
        local = dict(enumerate(ranks.ordinals.values(), native.first_local))
        self._gpus.append(gpus := Gpus(ranks.memory.resources, local, native))
        native.orders_replays = self.config.orders_replays
        if not pair:
            native.is_watched, self._nccl = self._has_peers, NcclExecutor(gpus, self._size, self.config.timeout)
            return {**ranks.engines(gpus, native), NCCL: self._nccl}
        with api.guarded("setting up"):
            layout = ranks.memory.pair_layout(*pair, None if placement.is_direct(*pair) else placement.host(pair[1]))
        # Several of these may run at once, and must all be resident.
        channels = max(1, min(_PAIR_CHANNELS, ranks.channels // 2))
        names = [self._global_ranks[each] for each in pair]
        return {FUSED: GpuExecutor(gpus, layout, {}, channels, names, is_pair=True)}

    def _start_nccl(self, bootstrap: Bootstrap, selector: Selector) -> None:
        """Now, as no call may wait for the other hosts, or start it during a capture."""
        assert self._nccl is not None
        no_nccl, options = selector.paths.no_nccl, selector.paths.nccl_options
        if not no_nccl and nccl_settings.was_wrong(selector.results, selector.nccl):
            no_nccl = nccl_settings.WAS_WRONG
        if not no_nccl or (options.safe and selector.nccl.variant):
            # Even if only the job's own NCCL calls will have them.
            nccl_settings.apply(selector.nccl)
        no_nccl = no_nccl or self._nccl.connect(bootstrap, tests_links=bool(options.safe))
        if no_nccl != selector.paths.no_nccl and bootstrap.rank == 0:
            logger().warning("NCCL is not used: %s.", no_nccl)
        selector.paths = replace(selector.paths, no_nccl=no_nccl)

    def _members(self, native: Any, global_ranks: Sequence[int]) -> Members:
        assert self._memory is not None
        buffers = GpuBuffers(list(self._ranks.ordinals.values()))
        return replace(super()._members(native, global_ranks), buffers=buffers, open_block=self._memory.open_block)

    def _release(self, has_stopped: bool) -> None:
        """If the GPUs hang, nothing is freed: that would wait for them for ever."""
        if self._memory is None:
            return super()._release(has_stopped)
        with suppress(TopocommError):
            if has_stopped and hasattr(self.state, "address"):
                with api.guarded("closing"):
                    for gpus in self._gpus if self.state.has_graphs else ():
                        gpus.spoil_replays()
                replays.free_leftovers()
                if not self._free(self.config.timeout):
                    replays.free_later(partial(self._free, 0))
                return None
        ABANDONED.append(self)
        return super()._release(has_stopped)

    def _free(self, seconds: float) -> bool:
        """False if a graph or a peer may still use the memory after so long."""
        assert self._memory is not None
        if self._nccl and not self.state.has_graphs:
            self._nccl.abort()
        if is_freed := self._memory.close(seconds):
            self._heaps = []
            self.state.close()
        return is_freed
