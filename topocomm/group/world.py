"""`World`: a communicator's group of all ranks, with its groups for sends, its heap, and the way to close them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from topocomm.bootstrap.shared_state import SharedState, gpus_stalled
from topocomm.config import Config
from topocomm.core.structs import c
from topocomm.errors import PeerLostError, TopocommError
from topocomm.group.group import Group
from topocomm.group.trace import Trace
from topocomm.polling import poll
from topocomm.runtime.arithmetic import DType
from topocomm.runtime.copies import Copier
from topocomm.topology.machine import Topology

# What a peer, or a kernel that hangs, may still use for as long as this process lives.
ABANDONED: list[object] = []


class World(ABC):
    """The ranks are on one machine (machine.py) or on several (cluster.py)."""

    group: Group
    # The ranks on this machine, which plans and tuning are about.
    machine_group: Group
    # Makes a rank's sends to itself.
    copier: Copier | None = None
    # The address of the memory for core/src/mailbox.h, if it has that.
    mailboxes = 0

    def __init__(self, config: Config, state: SharedState, trace: Trace | None) -> None:
        self.config, self.state, self.trace, self._pid = config, state, trace, os.getpid()
        self._timeout = config.timeout
        self._pairs: dict[tuple[int, int], Group] = {}

    @property
    def groups(self) -> list[Group]:
        return [self.group, *self._pairs.values()]

    @property
    def topology(self) -> Topology:
        """The GPUs and links of this machine that the plans are made for."""
        return self.machine_group.selector.programs.placement.topology

    @property
    def obstacle_to_nccl(self) -> str | None:
        return self.machine_group.selector.paths.no_nccl

    def pair(self, sender: int, receiver: int) -> Group:
        """The group in which the sender, as its rank 0, broadcasts to the receiver."""
        if (sender, receiver) not in self._pairs:
            try:
                self._pairs[sender, receiver] = self._new_pair(sender, receiver)
            except TopocommError as error:
                # The peer sets its end up by itself, and would wait for this one.
                self.state.has_raised = True
                raise self.fail(type(error)(f"Rank {self.state.global_ranks[self.state.process]}: {error}")) from None
        return self._pairs[sender, receiver]

    def fail(self, error: TopocommError) -> TopocommError:
        """Fails the communicator on every rank. Returns the first failure, which may be another rank's."""
        return self.state.fail(error)

    def set_timeout(self, seconds: float) -> None:
        """For the calls that are made from now on."""
        if seconds != self._timeout:
            self._timeout = seconds
            self._apply_timeout(seconds)

    def _apply_timeout(self, seconds: float) -> None:
        self.state.set_timeout(seconds)

    def share_launch_order(self, wider: SharedState) -> None:
        """`wider` has at least this machine's ranks. Only launches on GPUs need an order."""
        if None not in self.group.devices.values():
            self.machine_group.members.state.share_launch_order(wider)

    def synchronize(self) -> None:
        for group in self.groups:
            group.synchronize()
        if self.copier and not poll(self.copier.is_idle, self._timeout):
            raise self.fail(gpus_stalled(self._timeout))

    def close(self, wait: bool) -> None:
        """Without `wait` it ends whatever still runs. A failure that the caller has heard of is not raised again."""
        dispatcher = self.group.dispatcher
        if not dispatcher.is_open or (os.getpid() != self._pid and not self._survives_fork()):
            return
        dispatcher.take_turn()
        try:
            # On the host, a failure that no call has raised has harmed no call of this rank.
            is_harmless = None in self.group.devices.values() and self.state.failure and not dispatcher.first_failed
            if wait and not self.state.has_raised and not self.state.was_interrupted and not is_harmless:
                self.synchronize()
        finally:
            try:
                self._leave()
            finally:
                dispatcher.end_turn()

    @abstractmethod
    def split(self, ranks: Sequence[int] | None, key: str) -> "World | None":
        """Every rank calls it, with the ranks of its part and a name for that, or with None."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType) -> list[Any]:
        """An array for each local rank."""

    @abstractmethod
    def _new_pair(self, sender: int, receiver: int) -> Group: ...

    @abstractmethod
    def _release(self, has_stopped: bool) -> None:
        """Frees the rest, once the groups are closed. Some of their calls may never end, unless it `has_stopped`."""

    def _survives_fork(self) -> bool:
        return bool(self.group.members.native.takes_lists) and None in self.group.devices.values()

    def leave_unfinished(self, group: Group) -> None:
        name = self.state.global_ranks[self.state.process]
        group.members.fail(PeerLostError(f"Rank {name} left with calls unfinished. Their outputs are undefined."))

    def _leave(self) -> None:
        groups = [group for group in self.groups if group.dispatcher.is_open]
        for group in groups:
            if not group.dispatcher.is_idle():
                self.leave_unfinished(group)
        self.state.declare(c.CLOSING)
        try:
            self._release(all([group.progress.close() for group in groups]))  # noqa: C419 - each is closed.
        finally:
            if self.trace:
                self.trace.close()
