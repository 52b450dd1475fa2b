"""A process group's collectives on CPU tensors."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from topocomm.group.world import World
from topocomm.integrations.pytorch.operations import Operation
from topocomm.integrations.pytorch.tensors import Tensors
from topocomm.integrations.pytorch.work import COMPLETED, HostWork, Work, hold
from topocomm.integrations.pytorch.work_queue import WorkQueue

CPU = torch.device("cpu")


class HostGroup:
    """An asynchronous call goes to the C core's thread if it can, since that never waits for the GIL."""

    def __init__(self, world: World) -> None:
        self.world, self._group, self.queue = world, world.group, WorkQueue()

    def run(self, operations: Sequence[Operation], results: Tensors, seconds: float, is_async: bool) -> Work:
        queue = self.queue
        if not is_async and not queue.length:
            with queue.lock:
                self._make(operations, seconds)
            return COMPLETED
        queue.timeout = seconds
        for each in operations:
            each.keep_memory()
        results = [each if each.is_sparse else each.detach() for each in results]
        if not is_async or queue.length or len(operations) != 1 or not operations[0].is_direct:
            return self.submit(partial(self._make, operations, seconds), results, is_async)
        with queue.lock:
            self.world.set_timeout(seconds)
            pending = operations[0].run(self._group, is_async=True)
        return hold(HostWork(pending, results, operations, queue))

    def barrier(self, before: Callable[[], None], seconds: float, is_async: bool) -> Work:
        def task() -> None:
            before()
            self.world.set_timeout(seconds)
            self._group.barrier()

        self.queue.timeout = seconds
        if is_async or self.queue.length:
            return self.submit(task, (), is_async)
        with self.queue.lock:
            task()
        return COMPLETED

    def submit(self, task: Callable[[], None], results: Tensors, is_async: bool) -> Work:
        pending = self.queue.submit(task)
        if is_async:
            return hold(HostWork(pending, results, None, self.queue))
        pending.wait()
        return COMPLETED

    def drain(self) -> None:
        """Waits for the calls so far."""
        self.queue.drain()
        self._group.progress.wait_for_launches()

    def close(self, wait: bool) -> None:
        try:
            self.queue.drain() if wait else self.world.interrupt()
        finally:
            self.queue.stop()
            self.world.close(wait)

    def _make(self, operations: Sequence[Operation], seconds: float) -> None:
        self.world.set_timeout(seconds)
        for each in operations:
            if not each.is_direct:
                # Its inputs may be what the core's thread is still to write.
                self._group.progress.wait_for_launches()
                each.allocate()
            each.run(self._group)
