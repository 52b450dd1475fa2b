"""Routes each call of a process group to topocomm's communicator for its device, or to the original back end.

A method that returns None leaves the call to the original back end. Every rank must decide that alike, so it goes only
by what they have in common: the operation, the op, the type and the kind of device.
"""

import os
import sys
import threading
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
from topocomm.integrations.pytorch.gpu import GpuGroup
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

_STARTED = (HostGroup, GpuGroup)
SEVERAL = "it has several tensors for one rank"


class Router:
    """The base of `Backend`. It starts and closes the group's communicators, and runs barriers and sends itself.

    `global_ranks` are the group's ranks in the job. The profiler calls the back end `title`, or else as the original.
    """

    def __init__(
        self, group: Any, store: Any, job: Job, global_ranks: Sequence[int], devices: frozenset[str], title: str | None
    ) -> None:
        originals = {each.type: group._get_backend(each) for each in group._device_types}
        originals = {kind: getattr(each, "wrapped_pg", each) for kind, each in originals.items()}
        self.group, self._title, self._pid = group, title, os.getpid()
        self.originals = {kind: "nccl" if "nccl" in each.name() else each.name() for kind, each in originals.items()}
        self.served = frozenset(
            kind for kind in devices & originals.keys() if kind == "cpu" or torch.cuda.is_available()
        )
        self.timeouts = Timeouts({kind: originals[kind] for kind in self.served})
        label = f"group {group.group_name[:8]}" + f" ({group.group_desc})" * (group.group_desc != "undefined")
        key, store, has_nccl = (
            f"{job.name}/{group.group_name}",
            dist.PrefixStore("topocomm", store),
            "nccl" in self.originals.values(),
        )
        self._members = members = GroupRanks(key, label, store, group.rank(), global_ranks, has_nccl, job)
        self._operations, self._fallbacks = Operations(members.rank, len(global_ranks)), Fallbacks(members)
        # Each is a reason once it is known that the original must serve, or an error if starting has failed.
        self._groups: dict[Any, HostGroup | GpuGroup | str | TopocommError] = {}
        self._host_sends: sends.HostSends | None = None
        self._gpu_sends, self._to_self, self._starting = sends.GpuSends(members), sends.SendsToSelf(), threading.Lock()
        # Of a block that is coalesced: each call's place in the order of launching, and what starts it.
        self._batch: list[tuple[tuple[int, int], Callable[[], Work]]] | None = None
        self._is_original_coalescing = self._has_fallen_back_to_gloo = False
        hook.at_exit.append(self._close_at_exit)
        # gloo connects when its group is made, so that no call waits for that. NCCL does in the first call.
        try:
            if (
                "cpu" in self.served
                and isinstance(host := self.group_on(CPU), HostGroup)
                and members.machine_count == 1
            ):
                self._host_sends = sends.HostSends(members, host.world, partial(self.timeouts.seconds, "cpu"))
        except TopocommError as error:
            raise for_torch(error) from error

    def for_subgroup(self, part: Any, ranks: Sequence[int]) -> Self:
        """For a group that has been split from this one."""
        global_ranks = [self._members.global_ranks[rank] for rank in ranks]
        return type(self)(part, part.get_group_store(), self._members.job, global_ranks, self.served, self._title)

    def all_reduce_directly(self, tensor: Any, op: Any, seconds: float) -> bool:
        """The usual case of a blocking `all_reduce`, in few steps. False, with nothing done, in any other case."""
        how, group = reduction_of(op, tensor.dtype), self._groups.get(CPU if tensor.is_cpu else tensor.device)
        kind = "cpu" if tensor.is_cpu else "cuda"
        if isinstance(how, str) or how.op == "avg" or self._batch is not None or kind not in self.served:
            return False
        if not isinstance(group, _STARTED):
            return False
        operation = Operation(base.ALL_REDUCE, how, own := [tensor], own)
        group.run([operation], own, seconds if seconds > 0 else self.timeouts.seconds(kind), False)
        return True

    def barrier(
        self, tensor: Any, _: Any, device_ids: list[int], is_async: bool = True, timeout: int = -1
    ) -> Work | None:
        """Waits for the other ranks' hosts and, as NCCL's does, for this rank's GPU."""
        kind = tensor.device.type
        if isinstance(host := self.group_on(CPU), str):
            return self._fall_back("barrier", (), kind, host)
        assert isinstance(host, HostGroup)
        seconds, gloo_barrier = self.timeouts.seconds(kind, timeout), None
        if kind == "cpu" and self._has_fallen_back_to_gloo:
            # Only gloo's own barrier waits for gloo's calls.
            (options := dist.BarrierOptions()).timeout = timedelta(seconds=seconds)
            self._has_fallen_back_to_gloo, gloo_barrier = False, self.group._get_backend(CPU).barrier(options)
        ends = (
            [torch.cuda.current_stream().record_event()]
            if "cuda" in self.served and torch.cuda.is_initialized()
            else []
        )
        gpus = [each for each in self._groups.values() if isinstance(each, GpuGroup)]
        ends += [each.end_of_asynchronous_calls() for each in gpus]

        def wait_for_earlier_calls() -> None:
            if gloo_barrier:
                gloo_barrier.wait()
            for end in ends:
                end.synchronize()
            for gpu in gpus:
                gpu.group.check_failure()

        return self._profiled("barrier", kind, (), partial(host.barrier, wait_for_earlier_calls, seconds, is_async))

    def monitored_barrier(self, tensor: Any, _: Any, device_ids: list[int], timeout: int, wait_all_ranks: bool) -> None:
        if isinstance(host := self._groups.get(CPU), HostGroup):
            host.drain()
        self._fall_back("monitored_barrier", (), "cpu", "only gloo has it")

    def send(self, tensors: Tensors, _: Any, peer: int, tag: int) -> Work | None:
        return self._transfer("send", tensors, peer, tag)

    def recv(self, tensors: Tensors, _: Any, peer: int, tag: int) -> Work | None:
        return self._transfer("recv", tensors, peer, tag)

    def recv_from_anyone(self, tensors: Tensors, _: Any, tag: int) -> Work | None:
        if why := self._obstacle_to_transfer(tensors, tag) or (tensors[0].is_cuda and "it is from any rank"):
            return self._fall_back("recv", tensors, tensors[0].device.type, why)
        assert self._host_sends is not None
        return self._profiled("recvAnySource", "cpu", tensors, partial(self._host_sends.from_anyone, tensors[0]))

    def start_coalescing(self, original: Callable[[Any], None], device: Any) -> None:
        self._is_original_coalescing = self.originals.get(device.type) != "gloo" or device.type not in self.served
        if self._is_original_coalescing:
            original(device)
        self._batch = []

    def end_coalescing(self, original: Callable[[Any], Any], device: Any) -> Any:
        """Launches the calls on GPUs. Sends go in one order on all ranks, so one work queue cannot deadlock."""
        batch, self._batch = self._batch or [], None
        theirs = original(device) if self._is_original_coalescing else None
        ours = [start() for _, start in sorted(batch, key=lambda each: each[0])]
        return CoalescedWork([*ours, *filter(None, [theirs])]) if ours or not self._is_original_coalescing else theirs

    def group_on(self, device: Any) -> HostGroup | GpuGroup | str:
        """The group for a device, or why there is none. The first call for a device waits for all the ranks."""
        if (found := self._groups.get(device)) is None:
            with self._starting:
                found = self._groups[device] = self._groups.get(device) or self._start(device)
        if isinstance(found, TopocommError):
            raise found
        return found

    def close(self, wait: bool) -> None:
        if os.getpid() != self._pid or self._close_at_exit not in hook.at_exit:
            return
        hook.at_exit.remove(self._close_at_exit)
        # First, as callbacks may still send.
        closings = [host.drain] if wait and isinstance(host := self._groups.get(CPU), HostGroup) else []
        closings += [self._host_sends.close] if self._host_sends else []
        # In the same order on every rank, as closing on GPUs waits for the peers to.
        for each in self._groups.values():
            if isinstance(each, HostGroup | GpuGroup):
                closings.append(partial((each if isinstance(each, HostGroup) else each.world).close, wait))
        closings += [partial(world.close, wait) for _, world in sorted(self._gpu_sends.worlds.items())]
        for close in (*closings, self._fallbacks.close):
            try:
                close()
            except TopocommError as error:
                config.logger().error("%s", error)
        work.release_finished()

    def _close_at_exit(self) -> None:
        self.close(wait=not hasattr(sys, "last_value"))

    def _start(self, device: Any) -> HostGroup | GpuGroup | str | TopocommError:
        # Ranks number their GPUs differently, but take them into use in the same order.
        purpose = f"{device.type} {sum(each.type == device.type for each in self._groups)}"
        try:
            world = self._members.start(
                purpose, device, self.timeouts.seconds(device.type if device.type in self.served else "cuda")
            )
        except TopocommError as error:
            return error
        if isinstance(world, str):
            return world
        return HostGroup(world) if device.type == "cpu" else GpuGroup(world, world.group, device)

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
        nccl_copies: bool = False,
    ) -> Work | None:
        """Makes a collective's `operations`, or leaves it to the original back end.

        `gloo_copies` and `nccl_copies` say that the original writes the outputs by copying, which autograd notices.
        """
        first = inputs[0] if inputs else outputs[0]
        kind = "cpu" if first.is_cpu else "cuda"
        if isinstance(operations, str):
            # Also for a blocking call, since another rank may make the same call asynchronously.
            self._has_fallen_back_to_gloo |= self.originals[kind] == "gloo"
            return self._fall_back(name, inputs, kind, operations)
        if isinstance(group := self.group_on(CPU if kind == "cpu" else first.device), str):
            return self._fall_back(name, inputs, kind, group)
        if gloo_copies and (nccl_copies or self.originals[kind] == "gloo"):
            torch._C._increment_version(outputs)
        seconds = self.timeouts.seconds(kind, timeout)
        if self._batch is None and not profiling.is_on():
            return group.run(operations, outputs, seconds, is_async)
        if self._batch is not None and isinstance(group, GpuGroup):
            return self._add_to_batch(name, inputs, (-1, -1), *group.prepare(operations, outputs, seconds), is_async)
        return self._profiled(name, kind, inputs, partial(group.run, operations, outputs, seconds, is_async))

    def _transfer(self, name: str, tensors: Tensors, peer: int, tag: int) -> Work | None:
        tensor, rank, is_send = tensors[0], self._members.rank, name == "send"
        kind = tensor.device.type
        if why := self._obstacle_to_transfer(tensors, tag):
            return self._fall_back(name, tensors, kind, why)
        ends = (rank, peer) if is_send else (peer, rank)
        if checked_root(peer, len(self._members.global_ranks), "The peer") == rank:
            if self.originals[kind] == "gloo":
                return self._fall_back(name, tensors, kind, "it is to the same rank")
            self._to_self.start(tensor, is_send)
            return COMPLETED
        if self._host_sends and kind == "cpu":
            return self._profiled(name, kind, tensors, partial(self._host_sends.start, tensor, *ends))
        seconds, operations = self.timeouts.seconds(kind), [sends.transfer(tensor, is_send)]
        if self._batch is not None:
            # As with NCCL, all the ranks take part in a batch that is their group's first call.
            self.group_on(tensor.device)
        whole = self._groups.get(tensor.device)
        found = self._gpu_sends.direction(
            peer, is_send, tensor.device, whole if isinstance(whole, GpuGroup | str) else None, seconds
        )
        if isinstance(found, str):
            return self._fall_back(name, tensors, kind, found)
        if self._batch is not None:
            return self._add_to_batch(name, tensors, ends, *found.prepare(operations, tensors, seconds), True)
        return self._profiled(name, kind, tensors, partial(found.run, operations, tensors, seconds, True))

    def _obstacle_to_transfer(self, tensors: Tensors, tag: int) -> str | None:
        """NCCL ignores tags, and needs all of a batch for itself."""
        if len(tensors) != 1:
            return SEVERAL
        if self._members.machine_count > 1:
            return "the group is on several machines"
        if tensors[0].is_cuda:
            return None
        return "it has a tag" if tag else None if self._host_sends else "topocomm did not start"

    def _add_to_batch(
        self,
        name: str,
        inputs: Tensors,
        place: tuple[int, int],
        started: Work,
        launch: Callable[[], None],
        is_async: bool,
    ) -> Work:
        def start() -> Work:
            launch()
            return started

        assert self._batch is not None
        self._batch.append((place, partial(self._profiled, name, "cuda", inputs, start)))
        return started if is_async else COMPLETED

    def _profiled(self, name: str, kind: str, inputs: Tensors, start: Callable[[], Work]) -> Work:
        """Starts a call, as an event if the profiler is on, and as part of the batch if there is one."""
        end = profiling.begin(f"{self._title or self.originals[kind]}:{name}", inputs) if profiling.is_on() else None
        started = COMPLETED
        try:
            started = start()
        finally:
            if end:
                started.when_done_on_host(end)
        if self._batch is not None:
            self._batch.append(((-1, -1), lambda: started))
        return started

    def _fall_back(self, name: str, tensors: Tensors, kind: str, why: str) -> Work | None:
        """Notes a call that the original is to make."""
        self._fallbacks.add(name, tensors, self.originals[kind], why)
        return None
