"""Routes each call of a process group to topocomm's communicator, or to the original back end.

A method that returns None leaves the call to the original back end. Every rank must decide that alike, so it goes only
by what they have in common: the operation, the op and the type.
"""

import os
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, Self

import torch
import torch.distributed as dist

from topocomm import config
from topocomm.api import base
from topocomm.errors import TopocommError
from topocomm.integrations.pytorch import hook, profiling, sends, work
from topocomm.integrations.pytorch.errors import for_torch
from topocomm.integrations.pytorch.fallbacks import Fallbacks
from topocomm.integrations.pytorch.host import CPU, HostGroup
from topocomm.integrations.pytorch.job import Job
from topocomm.integrations.pytorch.members import GroupRanks
from topocomm.integrations.pytorch.operations import (
    Operation,
    Operations,
    reduction_of,
)
from topocomm.integrations.pytorch.tensors import Tensors
from topocomm.integrations.pytorch.timeouts import Timeouts
from topocomm.integrations.pytorch.work import COMPLETED, CoalescedWork, Work
from topocomm.text import checked_root

# The operations of a call, or the reason why the original back end must make it.
OperationsOrReason = Sequence[Operation] | str

SEVERAL = "it has several tensors for one rank"


class Router:
    """The base of `Backend`. It starts and closes the group's communicator, and runs barriers and sends itself.

    `global_ranks` are the group's ranks in the job. The profiler calls the back end `title`, or else as the original.
    """

    def __init__(self, group: Any, store: Any, job: Job, global_ranks: Sequence[int], title: str | None) -> None:
        original = getattr(gloo := group._get_backend(CPU), "wrapped_pg", gloo)
        self.group, self._title, self._pid, self._original = group, title, os.getpid(), original.name()
        self.timeouts = Timeouts(original)
        label = f"group {group.group_name[:8]}" + f" ({group.group_desc})" * (group.group_desc != "undefined")
        key, store = f"{job.name}/{group.group_name}", dist.PrefixStore("topocomm", store)
        self._members = members = GroupRanks(key, label, store, group.rank(), global_ranks, job)
        self._operations, self._fallbacks = Operations(members.rank, len(global_ranks)), Fallbacks(members)
        # Or the reason why the original must serve.
        self._host: HostGroup | str = "topocomm did not start"
        self._sends: sends.HostSends | None = None
        # The calls of a block that is coalesced.
        self._batch: list[Work] | None = None
        self._has_fallen_back = False
        hook.at_exit.append(self._close_at_exit)
        # gloo connects when its group is made, so that no call waits for that.
        try:
            world = members.start(self.timeouts.seconds())
            self._host = world if isinstance(world, str) else HostGroup(world)
            if not isinstance(world, str) and members.machine_count == 1:
                self._sends = sends.HostSends(members, world, self.timeouts.seconds)
        except TopocommError as error:
            raise for_torch(error) from error

    def for_subgroup(self, part: Any, ranks: Sequence[int]) -> Self:
        """For a group that has been split from this one."""
        global_ranks = [self._members.global_ranks[rank] for rank in ranks]
        return type(self)(part, part.get_group_store(), self._members.job, global_ranks, self._title)

    def all_reduce_directly(self, tensor: Any, op: Any, seconds: float) -> bool:
        """The usual case of a blocking `all_reduce`, in few steps. False, with nothing done, in any other case."""
        how, host = reduction_of(op, tensor.dtype), self._host
        if isinstance(how, str) or how.op == "avg" or self._batch is not None or isinstance(host, str):
            return False
        operation = Operation(base.ALL_REDUCE, how, own := [tensor], own)
        host.run([operation], own, seconds if seconds > 0 else self.timeouts.seconds(), False)
        return True

    def barrier(
        self, tensor: Any, _: Any, device_ids: list[int], is_async: bool = True, timeout: int = -1
    ) -> Work | None:
        if isinstance(host := self._host, str):
            return self._fall_back("barrier", (), host)
        seconds, gloo_barrier = self.timeouts.seconds(timeout), None
        if self._has_fallen_back:
            # Only gloo's own barrier waits for gloo's calls.
            (options := dist.BarrierOptions()).timeout = timedelta(seconds=seconds)
            self._has_fallen_back, gloo_barrier = False, self.group._get_backend(CPU).barrier(options)
        wait_for_gloo = gloo_barrier.wait if gloo_barrier else lambda: None
        return self._profiled("barrier", (), partial(host.barrier, wait_for_gloo, seconds, is_async))

    def monitored_barrier(self, tensor: Any, _: Any, device_ids: list[int], timeout: int, wait_all_ranks: bool) -> None:
        if isinstance(self._host, HostGroup):
            self._host.drain()
        self._fall_back("monitored_barrier", (), "only gloo has it")

    def note_other_device(self) -> None:
        """For a call on tensors that are not on the CPU, which gloo may be making."""
        self._has_fallen_back = True

    def send(self, tensors: Tensors, _: Any, peer: int, tag: int) -> Work | None:
        return self._transfer("send", tensors, peer, tag)

    def recv(self, tensors: Tensors, _: Any, peer: int, tag: int) -> Work | None:
        return self._transfer("recv", tensors, peer, tag)

    def recv_from_anyone(self, tensors: Tensors, _: Any, tag: int) -> Work | None:
        if why := self._obstacle_to_transfer(tensors, tag):
            return self._fall_back("recv", tensors, why)
        assert self._sends is not None
        return self._profiled("recvAnySource", tensors, partial(self._sends.from_anyone, tensors[0]))

    def start_coalescing(self, original: Callable[[Any], None], device: Any) -> None:
        if device.type != "cpu":
            return original(device)
        self._batch = []
        return None

    def end_coalescing(self, original: Callable[[Any], Any], device: Any) -> Any:
        batch, self._batch = self._batch, None
        return original(device) if device.type != "cpu" else CoalescedWork(batch or [])

    def close(self, wait: bool) -> None:
        if os.getpid() != self._pid or self._close_at_exit not in hook.at_exit:
            return
        hook.at_exit.remove(self._close_at_exit)
        host = self._host if isinstance(self._host, HostGroup) else None
        # First, as callbacks may still send.
        closings = [host.drain] if host and wait else []
        closings += [self._sends.close] if self._sends else []
        closings += [partial(host.close, wait)] if host else []
        for close in (*closings, self._fallbacks.close):
            try:
                close()
            except TopocommError as error:
                config.logger().error("%s", error)
        work.release_finished()

    def _close_at_exit(self) -> None:
        self.close(wait=not hasattr(sys, "last_value"))

    def _run(
        self,
        name: str,
        operations: OperationsOrReason,
        inputs: Tensors,
        outputs: Tensors,
        is_async: bool,
        timeout: int,
        *,
        gloo_copies: bool = False,
    ) -> Work | None:
        """Makes a collective's `operations`, or leaves it to the original back end.

        `gloo_copies` says that the original writes the outputs by copying, which autograd notices.
        """
        if isinstance(operations, str):
            # Also for a blocking call, since another rank may make the same call asynchronously.
            self._has_fallen_back = True
            return self._fall_back(name, inputs, operations)
        if isinstance(host := self._host, str):
            return self._fall_back(name, inputs, host)
        if gloo_copies:
            torch._C._increment_version(outputs)
        seconds = self.timeouts.seconds(timeout)
        if self._batch is None and not profiling.is_on():
            return host.run(operations, outputs, seconds, is_async)
        return self._profiled(name, inputs, partial(host.run, operations, outputs, seconds, is_async))

    def _transfer(self, name: str, tensors: Tensors, peer: int, tag: int) -> Work | None:
        rank = self._members.rank
        if why := self._obstacle_to_transfer(tensors, tag):
            return self._fall_back(name, tensors, why)
        if checked_root(peer, len(self._members.global_ranks), "The peer") == rank:
            return self._fall_back(name, tensors, "it is to the same rank")
        assert self._sends is not None
        ends = (rank, peer) if name == "send" else (peer, rank)
        return self._profiled(name, tensors, partial(self._sends.start, tensors[0], *ends))

    def _obstacle_to_transfer(self, tensors: Tensors, tag: int) -> str | None:
        if len(tensors) != 1:
            return SEVERAL
        if self._members.machine_count > 1:
            return "the group is on several machines"
        return "it has a tag" if tag else None if self._sends else "topocomm did not start"

    def _profiled(self, name: str, inputs: Tensors, start: Callable[[], Work]) -> Work:
        """Starts a call, as an event if the profiler is on, and as part of the batch if there is one."""
        end = profiling.begin(f"{self._title or self._original}:{name}", inputs) if profiling.is_on() else None
        started = COMPLETED
        try:
            started = start()
        finally:
            if end:
                started.when_done_on_host(end)
        if self._batch is not None:
            self._batch.append(started)
        return started

    def _fall_back(self, name: str, tensors: Tensors, why: str) -> Work | None:
        """Notes a call that the original is to make."""
        self._fallbacks.add(name, tensors, self._original, why)
        return None
