"""The GPUs of a group's local ranks, with what the C core needs to launch on each."""

import ctypes
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from topocomm.core.structs import array_of, c, point
from topocomm.runtime.cuda import api
from topocomm.runtime.cuda.resources import Resources

_TABLE_BLOCK_BYTES = 256 << 10


def most_channels(devices: Sequence[int]) -> int:
    """Blocks wait for each other, and a multiprocessor holds only one. It is 0 if a GPU cannot hold one for each rank.

    Half of the GPU stays free. Otherwise two communicators could each fill another GPU, and wait for each other.
    """
    fitting = min(api.multiprocessors(device) // ranks for device, ranks in Counter(devices).items())
    return min(int(c.MAX_CHANNELS), fitting // 2 or fitting)


def _launch_attributes(device: int) -> int:
    """As `Gpu` in core/dispatch.h has it. Both need Hopper, and dependent launch in graphs needs CUDA 12.3."""
    if api.compute_capability(device) < 90:
        return 0
    return 1 if api.cupy().cuda.runtime.driverGetVersion() < 12030 else 2


class Gpus:
    """`devices` has each local rank's CUDA ordinal. Ranks that share a GPU share its launches."""

    def __init__(self, resources: Resources, devices: Mapping[int, int], config: Any) -> None:
        """It enters them in `config`, a `GroupConfig`."""
        self.resources, self.devices = resources, devices
        self.ordinals = list(dict.fromkeys(devices.values()))
        self.ranks = [[rank for rank, device in devices.items() if device == each] for each in self.ordinals]
        self.gpu_of = array_of(ctypes.c_int, map(self.ordinals.index, devices.values()))
        self._free_tables = dict.fromkeys(self.ordinals, (0, 0))
        with api.guarded("setting up"):
            self.native = array_of(c.Gpu, map(partial(self._set_up, size=config.size), self.ordinals, self.ranks))
        config.gpu_count = len(self.ordinals)
        point(config, gpus=self.native, gpu_of=self.gpu_of)

    def table_memory(self, device: int, nbytes: int) -> int:
        """Device memory that lasts as long as the group, as graphs may refer to it. Size classes are few."""
        start, end = self._free_tables[device]
        if start + nbytes > end:
            start = self.resources.memory(device, length := max(nbytes, _TABLE_BLOCK_BYTES))
            end = start + length
        self._free_tables[device] = start + nbytes, end
        return start

    def spoil_replays(self) -> None:
        """Marks the ranks as failed, so that any later kernel spoils its outputs and waits for nobody."""
        for gpu in self.native:
            for rank in range(gpu.rank_count):
                failed = gpu.states + rank * ctypes.sizeof(c.KernelState) + c.KernelState.failed.offset
                self.resources.fill(gpu.ordinal, failed, 1, c.KernelState.failed.size)

    def _set_up(self, device: int, ranks: Sequence[int], size: int) -> object:
        state_bytes, strided_bytes = len(ranks) * ctypes.sizeof(c.KernelState), 2 * len(ranks) * ctypes.sizeof(c.Array)
        # Only ranks of one machine have tables.
        most = min(size, c.MAX_RANKS)
        word_bytes = 8 * 3 * most + most**2 * ctypes.sizeof(c.Segment)
        states = self.resources.memory(device, state_bytes + strided_bytes + word_bytes, zeroed=state_bytes)
        return c.Gpu(
            context=self.resources.context(device),
            side_stream=self.resources.stream(device),
            states=states,
            strided=states + state_bytes,
            spilled_words=states + state_bytes + strided_bytes,
            ordinal=device,
            rank_count=len(ranks),
            launch_attributes=_launch_attributes(device),
        )
