"""The host memory that GPUs share: an abort word, flags, and scratch in each NUMA node."""

import mmap
from collections.abc import Sequence

from topocomm.runtime import _native
from topocomm.runtime.cuda.resources import Resources
from topocomm.runtime.cuda.wiring import FLAG_BYTES, Pinned


def whole_pages(nbytes: int) -> int:
    return -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE


class HostMemory:
    """`hosts` are the owners by which programs know NUMA nodes: -1 for node 0, and so on."""

    def __init__(self, ranks: int, hosts: Sequence[int], room: int) -> None:
        self._flag_bytes = whole_pages((ranks + len(hosts)) ** 2 * FLAG_BYTES)
        self._hosts, self._scratch_bytes = hosts, whole_pages(2 * room)
        self.nbytes = self._flag_bytes + len(hosts) * self._scratch_bytes

    def pin(self, resources: Resources, device: int, address: int) -> tuple[Pinned, dict[int, Pinned]]:
        """Takes `nbytes` of untouched memory. Returns the flags, and each host's scratch."""
        offsets = {host: self._flag_bytes + index * self._scratch_bytes for index, host in enumerate(self._hosts)}
        for host, offset in offsets.items():
            # A preference only: a container may forbid it, and a saved topology may name nodes that do not exist.
            _native.prefer_numa_node(address + offset, self._scratch_bytes, -1 - host)
        whole = Pinned(address, resources.pin(device, address, self.nbytes))
        return whole, {host: whole.plus(offset) for host, offset in offsets.items()}
