"""The world of ranks on several machines. Each machine's ranks have a world of their own inside it."""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from topocomm import errors
from topocomm.bootstrap import launch_env
from topocomm.bootstrap.base import Bootstrap
from topocomm.bootstrap.network import NetworkBootstrap
from topocomm.bootstrap.unix import UnixBootstrap
from topocomm.config import Config, Reach
from topocomm.errors import ArgumentError, TopocommError
from topocomm.group.group import Group, Members
from topocomm.group.trace import Trace
from topocomm.group.world import World
from topocomm.health.check import LONGEST_SECONDS
from topocomm.runtime.arithmetic import DType
from topocomm.runtime.cuda import api
from topocomm.runtime.cuda.gpus import Gpus
from topocomm.runtime.cuda.resources import Resources
from topocomm.runtime.executor import NETWORK
from topocomm.runtime.net.executor import ClusterExecutor, RemotePairExecutor
from topocomm.runtime.net.routes import Machines
from topocomm.setup import machine, survey
from topocomm.setup.machine import MachineWorld
from topocomm.text import ranges
from topocomm.topology.layout import MAX_GPUS
from topocomm.topology.machine import Topology
from topocomm.topology.sources import Source
from topocomm.tuning.selector import Paths, Selector

# A rank that waits for the network must give up before those that wait for it do, as it knows the cause.
_GRACE_SECONDS = 1.0

# Given the bootstrap of the ranks on its machine, all of which call it.
DeviceOf = Callable[[Bootstrap], int | None]


def join(
    network: NetworkBootstrap,
    key: str,
    device_of: DeviceOf,
    topology: Topology | Source | None,
    config: Config,
    check_alive: Callable[[], None] = lambda: None,
) -> World:
    """If one machine cannot set up, every rank raises its error. If there is only one, the network is closed."""
    with ExitStack() as undo:
        undo.callback(network.close, has_failed=True)
        names = network.all_gather(launch_env.machine())
        machines = Machines(names)
        if (most := max(map(len, machines.ranks))) > MAX_GPUS:
            raise ArgumentError(f"A machine has {most} ranks. The most is {MAX_GPUS}.")
        beside, key = machines.beside(network.rank), f"{key}/{hashlib.sha256(names[network.rank].encode()).hexdigest()}"
        rank, in_job = beside.index(network.rank), [network.global_ranks[each] for each in beside]
        on_machine = UnixBootstrap(key, rank, len(beside), config.timeout, in_job, check_alive)
        if len(machines.ranks) == 1:
            network.close(has_failed=False)
            undo.pop_all()
            with on_machine:
                return machine.join(on_machine, [device_of(on_machine)], topology, config)
        # The cluster compares the calls and traces them.
        inner = replace(config, timeout=config.timeout + _GRACE_SECONDS, trace_folder=None)
        inner = replace(inner, has_mailboxes=False, reach=Reach.MACHINE if config.reach is Reach.JOB else config.reach)
        problem, choices = None, {}
        try:
            with on_machine:
                hosts = local = machine.join(on_machine, [device := device_of(on_machine)], topology, inner)
                undo.callback(local.close, wait=False)
                if device is not None:
                    on_host = replace(inner, algorithm="auto")
                    hosts = machine.join(on_machine, [None], None, on_host)
                    undo.callback(hosts.close, wait=False)
            choices = {
                "device": "cpu" if device is None else "cuda",
                "deterministic": config.deterministic,
                "wire": config.wire,
            }
        except TopocommError as error:
            problem = [type(error).__name__, f"On the machine of ranks {ranges(in_job)}: {error}"]
        # One machine may have to test and measure its GPUs, while another has that in its cache.
        with network.extended(
            (LONGEST_SECONDS * config.probes + config.tune_budget) * (choices.get("device") == "cuda")
        ):
            heard = network.all_gather([problem, choices, secrets.token_hex(8)])
        for kind, text in filter(None, (problem for problem, *_ in heard)):
            raise getattr(errors, kind, TopocommError)(text)
        survey.check_alike(network, [choices for _, choices, _ in heard])
        trace, name = None, network.global_ranks[network.rank]
        if config.trace_folder:
            # The machine's sends are traced with the rest.
            trace = local.trace = machine.trace_of(config, name, device, heard[0][2], network.global_ranks)
        world = ClusterWorld(network, machines, local, hosts, config, trace)
        undo.pop_all()
        return world


def on_this_machine(world: World) -> MachineWorld:
    found = world._local if isinstance(world, ClusterWorld) else world
    assert isinstance(found, MachineWorld)
    return found


class ClusterWorld(World):
    """`local` has the ranks of this machine, and `hosts` has them on the host. Those are one if the ranks are."""

    def __init__(
        self,
        network: NetworkBootstrap,
        machines: Machines,
        local: MachineWorld,
        hosts: MachineWorld,
        config: Config,
        trace: Trace | None,
    ) -> None:
        super().__init__(config, hosts.state, trace)
        self._network, self._local, self._hosts, self._beside = network, local, hosts, machines.beside(network.rank)
        self.machine_group, self._device = local.group, next(iter(local.group.devices.values()))
        self._resources = None if self._device is None else Resources()
        calls = (local.group.dispatcher.call, hosts.group.dispatcher.call)
        executor = ClusterExecutor(network, self._device, machines, *calls, config.deterministic)
        self.group = self._group(range(network.size), executor)

    def pair(self, sender: int, receiver: int) -> Group:
        if sender in self._beside and receiver in self._beside:
            return self._local.pair(self._beside.index(sender), self._beside.index(receiver))
        return super().pair(sender, receiver)

    def fail(self, error: TopocommError) -> TopocommError:
        """Tells the ranks of this machine through their memory, and the others by closing the connections."""
        failure = self._hosts.fail(self._local.fail(error))
        self._network.close(has_failed=True)
        return failure

    def _apply_timeout(self, seconds: float) -> None:
        self._network.timeout = seconds
        for each in (self._hosts, self._local):
            each.set_timeout(seconds + _GRACE_SECONDS)

    def synchronize(self) -> None:
        super().synchronize()
        self._local.synchronize()

    def split(self, ranks: Sequence[int] | None, key: str) -> World | None:
        if (network := self._network.split(ranks, key.rpartition("/splits/")[2])) is None or ranks is None:
            return None
        here = [self._beside.index(rank) for rank in ranks if rank in self._beside]
        config, topology = self.config.for_split(self._network.timeout), self._local.topology_of(here)
        return join(network, key, lambda _: self._device, topology, config, lambda: self.state.check_alive(here))

    def empty(self, shape: tuple[int, ...], dtype: DType) -> list[Any]:
        return self._local.empty(shape, dtype)

    def _new_pair(self, sender: int, receiver: int) -> Group:
        return self._group((sender, receiver), RemotePairExecutor(self._network, self._device, sender, receiver))

    def _group(self, ranks: Sequence[int], executor: ClusterExecutor | RemotePairExecutor) -> Group:
        rank, inner = ranks.index(self._network.rank), self._local.group
        global_ranks = [self._network.global_ranks[each] for each in ranks]
        native = machine.native_config(self.state, self.trace, len(ranks), [rank], self.config.label)
        if self._resources:
            Gpus(self._resources, {rank: self._device or 0}, native)
        if isinstance(executor, RemotePairExecutor):
            machine.name_as_pair(native, *global_ranks)
        paths = Paths((NETWORK,), "the ranks are on several machines")
        selector = Selector(inner.selector.programs, {NETWORK: executor}, paths, "auto")
        members = Members(
            native,
            self.state,
            global_ranks,
            inner.members.buffers,
            self.config.deterministic,
            self.fail,
            executor.all_gather,
        )
        return Group(members, selector)

    def _release(self, has_stopped: bool) -> None:
        self._network.close(has_failed=self.state.failure is not None)
        # The inner world closes the trace that they share.
        self.trace = None
        for each in dict.fromkeys([self._local, self._hosts]):
            each.close(wait=False)
        if has_stopped and self._resources:
            with api.guarded("closing"):
                self._resources.release()
