"""A process group's calls on the CUDA tensors of one device. Each is launched from the caller's thread."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from topocomm.group.group import Group
from topocomm.group.world import World
from topocomm.integrations.pytorch.operations import Operation
from topocomm.integrations.pytorch.tensors import StagingBuffers, Tensors
from topocomm.integrations.pytorch.work import COMPLETED, StreamWork, Work, hold
from topocomm.runtime.cuda import api


class GpuGroup:
    """The ranks of a world, or the two ends of one direction of its sends."""

    def __init__(self, world: World, group: Group, device: Any) -> None:
        self.world, self.group, self.device, self._staging = world, group, device, StagingBuffers(device)
        # Not from torch's pool, whose streams come round again: two calls on one stream could wait for each other.
        self._side = torch.cuda.ExternalStream(group.side_stream, device)
        # While a graph is captured, the C core still uses that one for work outside the graph.
        cupy = api.cupy()
        with cupy.cuda.Device(device.index):
            self._owner = cupy.cuda.Stream(non_blocking=True)
        self._side_in_graphs, self._turn = torch.cuda.ExternalStream(self._owner.ptr, device), threading.RLock()

    def run(self, operations: Sequence[Operation], results: Tensors, seconds: float, is_async: bool) -> Work:
        if is_async:
            work, launch = self.prepare(operations, results, seconds)
            launch()
            return work
        for each in operations:
            if not each.is_direct:
                each.allocate(self._staging)
        self._launch(operations, torch._C._cuda_getCurrentRawStream(self.device.index), seconds)
        return COMPLETED

    def prepare(
        self, operations: Sequence[Operation], results: Tensors, seconds: float
    ) -> tuple[Work, Callable[[], None]]:
        """An asynchronous call's work, and what launches it behind all that is on the current stream by then."""
        for each in operations:
            each.keep_memory()
            each.allocate(self._staging)
        # NCCL leaves a collective's tensors to the caller's care, but guards those of sends.
        is_pair = self.group is not self.world.group
        guarded = [tensor for each in operations for tensor in (*each.scratch, *(each.inputs if is_pair else ()))]
        is_captured = torch.cuda.is_current_stream_capturing()
        side = self._side_in_graphs if is_captured else self._side
        work = StreamWork(results, side, self.group.check_failure, is_captured)

        def launch() -> None:
            with self._turn:
                side.wait_stream(torch.cuda.current_stream(self.device))
                self._launch(operations, side.cuda_stream, seconds)
                work.launched(operations, guarded)

        return hold(work), launch

    def end_of_asynchronous_calls(self) -> Any:
        """An event."""
        return self._side.record_event()

    def _launch(self, operations: Sequence[Operation], stream: int, seconds: float) -> None:
        with self._turn:
            self.world.set_timeout(seconds)
            for each in operations:
                each.run(self.group, self._staging, stream)
