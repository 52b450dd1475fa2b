"""The sends and receives of a process group whose ranks are on one machine."""

import mmap
import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np

from topocomm.api import base
from topocomm.errors import CollectiveTimeoutError, PeerLostError, StillRunningError, TopocommError
from topocomm.group.group import Group
from topocomm.group.world import World
from topocomm.integrations.pytorch.dynamo import untraced
from topocomm.integrations.pytorch.errors import for_torch
from topocomm.integrations.pytorch.members import GroupRanks
from topocomm.integrations.pytorch.operations import COPY, Operation
from topocomm.integrations.pytorch.work import HostWork, Pending, Work, hold
from topocomm.integrations.pytorch.work_queue import WorkQueue

_POLL_SECONDS = 2e-4


def transfer(tensor: Any, is_send: bool) -> Operation:
    """A send is a broadcast in a group of two."""
    tensors = [tensor]
    return Operation(base.BROADCAST, COPY, tensors, () if is_send else tensors, 0)


class TransferWork(HostWork):
    """As with gloo, only a wait has a deadline, and passing that ends the transfer. `give_up` gets the seconds."""

    def __init__(
        self,
        pending: Pending,
        tensor: Any,
        queue: WorkQueue,
        seconds: Callable[[], float],
        give_up: Callable[[float], TopocommError],
    ) -> None:
        super().__init__(pending, [tensor], None, queue)
        self._seconds, self._give_up = seconds, give_up

    @untraced
    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else self._seconds()
        try:
            self._pending.wait(seconds)
        except Exception as error:
            self._error = self._error or for_torch(
                self._give_up(seconds) if isinstance(error, StillRunningError) else error
            )
        if self._error:
            raise self._error
        return bool(super().wait())


class _Direction:
    """The sends from one rank to another, so that none holds up a receive."""

    def __init__(self, group: Group) -> None:
        self.group, self.queue = group, WorkQueue()

    def give_up(self, seconds: float) -> TopocommError:
        members, is_sender = self.group.members, 0 in self.group.devices
        name, missing = ("send", "receive") if is_sender else ("recv", "send")
        text = f"{name}: rank {members.global_ranks[is_sender]} did not {missing} within {seconds:g} s."
        return members.fail(CollectiveTimeoutError(f"{text} {members.state.last_calls()}"))


class HostSends:
    """`seconds` gives the group's time-out."""

    def __init__(self, members: GroupRanks, world: World, seconds: Callable[[], float]) -> None:
        self._rank, self._world, self._seconds = members.rank, world, seconds
        # The sends that each rank has begun to each, and the receives that this one has begun, for `from_anyone`.
        self._sent, self._received = _shared_counts(members, seconds()), np.zeros(len(members.global_ranks), np.uint64)
        self._directions: dict[tuple[int, int], _Direction] = {}
        self._lock, self._anyone, self._is_closed = threading.RLock(), WorkQueue(), False

    def start(self, tensor: Any, sender: int, receiver: int) -> TransferWork:
        operation = transfer(tensor := tensor.detach(), sender == self._rank)
        with self._lock:
            if (direction := self._directions.get((sender, receiver))) is None:
                direction = self._directions[sender, receiver] = _Direction(self._world.pair(sender, receiver))

            def task() -> None:
                direction.group.progress.wait_for_launches()
                operation.allocate()
                operation.run(direction.group)

            if operation.is_direct and not direction.queue.length:
                pending = operation.run(direction.group, is_async=True)
            else:
                pending = direction.queue.submit(task)
            if sender == self._rank:
                self._sent[sender, receiver] += 1
            else:
                self._received[sender] += 1
        work = TransferWork(pending, tensor, direction.queue, self._seconds, direction.give_up)
        work.sender = sender
        hold(work)
        return work

    def from_anyone(self, tensor: Any) -> Work:
        chosen, given_up = list[TransferWork](), threading.Event()

        def task() -> None:
            while not chosen:
                with self._lock:
                    if given_up.is_set() or self._is_closed:
                        return
                    if senders := np.flatnonzero(self._sent[:, self._rank] > self._received).tolist():
                        chosen.append(self.start(tensor, min(senders, key=self._received.__getitem__), self._rank))
                    elif not any(map(self._is_present, range(len(self._received)))):
                        raise PeerLostError("recv: all the other ranks have ended.")
                time.sleep(0 if chosen else _POLL_SECONDS)
            work.sender = chosen[0].sender
            chosen[0].wait()

        def give_up(seconds: float) -> TopocommError:
            given_up.set()
            return CollectiveTimeoutError(
                f"recv: no rank has sent anything within {seconds:g} s. {self._world.state.last_calls()}"
            )

        with self._lock:
            work = TransferWork(self._anyone.submit(task), tensor, self._anyone, self._seconds, give_up)
        return hold(work)

    def close(self) -> None:
        self._is_closed = True
        for direction in self._directions.values():
            if direction.queue.length:
                self._world.leave_unfinished(direction.group)
            direction.queue.stop()
        self._anyone.stop()

    def _is_present(self, rank: int) -> bool:
        """Whether another rank may yet send. One that has ended may have sent just before."""
        return rank != self._rank and (
            self._world.state.is_alive(rank) or self._sent[rank, self._rank] > self._received[rank]
        )


def _shared_counts(members: GroupRanks, seconds: float) -> np.ndarray[Any, Any]:
    size = len(members.global_ranks)
    with members.bootstrap("counts of sends", seconds) as bootstrap:
        (file,) = bootstrap.share_files(1)
        try:
            os.ftruncate(file, 8 * size * size)
            memory = mmap.mmap(file, 0)
        finally:
            os.close(file)
        bootstrap.all_gather(None)
    return np.ndarray((size, size), np.uint64, memory)
