"""The memory that ranks on GPUs share: device memory, across processes through CUDA IPC, and pinned host memory."""

import ctypes
import mmap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from topocomm.bootstrap.shared_state import SharedState, whole_pages
from topocomm.core.structs import c
from topocomm.errors import DeviceError
from topocomm.polling import poll
from topocomm.runtime.cuda import api
from topocomm.runtime.cuda.heap import DeviceHeap
from topocomm.runtime.cuda.resources import Resources
from topocomm.runtime.cuda.scratch_layout import FLAG_BYTES, LowLatencyBuffers, Pinned, ScratchLayout
from topocomm.schedule import staging

# For `send` and `recv`, a GPU has scratch for each sender, and the host for each pair without peer access.
_ALL_PAIRS_BYTES, _MOST_PAIR_BYTES, _STAGED_PAIR_BYTES = 16 << 20, 2 << 20, 512 << 10
_TOKEN_SCRATCH_BYTES = 64 << 10
_PARTING_SECONDS = 10.0


class _HostPart:
    """Flags, and scratch in each NUMA node. `hosts` are the owners by which programs know those: -1 for node 0."""

    def __init__(self, ranks: int, hosts: Sequence[int], half: int, extra_bytes: int = 0) -> None:
        """`extra_bytes` follow each host's scratch."""
        self._flag_bytes = whole_pages((ranks + len(hosts)) ** 2 * FLAG_BYTES)
        self._hosts, self._scratch_bytes = hosts, whole_pages(2 * half + extra_bytes)
        self.nbytes = self._flag_bytes + len(hosts) * self._scratch_bytes

    def pin(self, resources: Resources, device: int, address: int) -> tuple[dict[int, Pinned], Pinned]:
        """Takes `nbytes` of untouched memory. Returns each host's scratch, and the flags."""
        offsets = {host: self._flag_bytes + index * self._scratch_bytes for index, host in enumerate(self._hosts)}
        for host, offset in offsets.items():
            # A preference only: a container may forbid it, and a saved topology may name nodes that do not exist.
            resources.prefer_node(address + offset, self._scratch_bytes, -1 - host)
        whole = Pinned(address, resources.pin(device, address, self.nbytes))
        return {host: whole.plus(offset) for host, offset in offsets.items()}, whole


class GpuMemory:
    """The scratch and flags of a world on GPUs. Make it before the state is mapped, then `allocate`, then `open`."""

    def __init__(
        self,
        state: SharedState,
        devices: Mapping[int, int],
        size: int,
        hosts: Sequence[int],
        resources: Resources,
        only_nccl: bool,
        has_sends: bool,
    ) -> None:
        self._state, self._devices, self._size, self._device = state, devices, size, next(iter(devices.values()))
        self._half = _TOKEN_SCRATCH_BYTES if only_nccl else staging.GPU_SCRATCH_BYTES
        self.resources, senders = resources, size * has_sends
        self._buffer_bytes = _TOKEN_SCRATCH_BYTES if only_nccl else staging.LOW_LATENCY_BUFFER_BYTES
        low_latency_bytes = c.LOW_LATENCY_BUFFERS * self._buffer_bytes
        self._host_half = self._half * staging.HOST_SCRATCH_FACTOR
        self._host_part = _HostPart(size, hosts, self._host_half, low_latency_bytes)
        self._host_offset = state.reserve(self._host_part.nbytes)
        self._staged_pair_bytes = _HostPart(2, [-1], _STAGED_PAIR_BYTES).nbytes
        self._pairs_offset = state.reserve(senders**2 * self._staged_pair_bytes)
        self._handles_offset = state.reserve(senders * c.MAX_HEAP_BLOCKS * c.HANDLE_BYTES)
        self._pair_half = min(_MOST_PAIR_BYTES, _ALL_PAIRS_BYTES // size // mmap.PAGESIZE * mmap.PAGESIZE)
        # Each rank's device memory: the flags of all the ranks, those of its pairs, and its low-latency buffers. These
        # start as zeros. Then comes the scratch of all the ranks, and that of its pairs.
        self._flag_bytes = (size + 4 * senders) * FLAG_BYTES
        self._zeroed_bytes = self._flag_bytes + low_latency_bytes
        self._device_bytes = self._zeroed_bytes + 2 * (self._half + senders * self._pair_half)
        self._bases = [0] * size

    def allocate(self) -> bytes:
        """Returns the handle by which other processes open this one's memory, if they can."""
        state = self._state
        for rank, device in self._devices.items():
            self._bases[rank] = self.resources.memory(device, self._device_bytes, zeroed=self._zeroed_bytes)
        state.native.abort_on_gpus = self.resources.pin(self._device, state.address, mmap.PAGESIZE)
        self._host_memory = self._host_part.pin(self.resources, self._device, state.address + self._host_offset)
        return self._export(self._bases[state.process])

    def open(self, rank: int, handle: bytes) -> str | None:
        """Returns why it cannot be done, if so."""
        if not handle:
            return "CUDA IPC is missing"
        try:
            self._bases[rank] = self.resources.open(self._device, handle)
        except api.failures() as error:
            return str(error)
        return None

    def base_of(self, rank: int) -> int:
        return self._bases[rank]

    def adopt(self, rank: int, device: int, base: int) -> str | None:
        """Like `open`, for a rank in the same address space, whose memory is at `base` on that device."""
        try:
            self.resources.enable_peer(self._device, device)
        except api.DriverError as error:
            return str(error)
        self._bases[rank] = base
        return None

    def layout(self) -> ScratchLayout:
        scratch = [base and base + self._zeroed_bytes for base in self._bases]
        buffers = {rank: base and base + self._flag_bytes for rank, base in enumerate(self._bases)}
        buffers |= {host: each.on_gpus + 2 * self._host_half for host, each in self._host_memory[0].items()}
        low_latency = LowLatencyBuffers(self._buffer_bytes, buffers)
        return ScratchLayout(self._half, scratch, self._bases, *self._host_memory, low_latency)

    def pair_layout(self, sender: int, receiver: int, host: int | None) -> ScratchLayout:
        """`host` stages the data if the two have no peer access."""
        size, bases = self._size, self._bases
        if host is not None:
            address = self._state.address + self._pairs_offset + (sender * size + receiver) * self._staged_pair_bytes
            pinned = _HostPart(2, [host], _STAGED_PAIR_BYTES).pin(self.resources, self._device, address)
            return ScratchLayout(_STAGED_PAIR_BYTES, [0, 0], [0, 0], *pinned)
        inbox = bases[receiver] + self._zeroed_bytes + 2 * (self._half + sender * self._pair_half)
        rows = [
            bases[sender] + (size + 4 * receiver) * FLAG_BYTES,
            bases[receiver] + (size + 4 * sender + 2) * FLAG_BYTES,
        ]
        return ScratchLayout(self._pair_half, [0, inbox], rows, {}, Pinned(0, 0))

    def heaps(self, add_block: Callable[[int, int], None]) -> list[DeviceHeap]:
        """For each local rank. `add_block` is given the address and the size of each new block."""
        by_device = {each: DeviceHeap(each, partial(self._publish, add_block)) for each in self._devices.values()}
        return [by_device[each] for each in self._devices.values()]

    def open_block(self, rank: int, block: int) -> int:
        """The address in this process of a block of a peer's heap."""
        with api.guarded("opening a peer's array"):
            return self.resources.open(
                self._device, ctypes.string_at(self._handle_address(rank, block), c.HANDLE_BYTES)
            )

    def close(self, timeout: float) -> bool:
        """Memory must outlive its use by graphs and peers. False if it does not come free soon: try again later."""
        state, processes = self._state, range(self._state.process_count)
        has_graphs = state.has_graphs
        with api.guarded("closing"):
            if not has_graphs:
                self.resources.close_imports()
            state.declare(c.KEPT if has_graphs else c.CLOSED)
            # Also with graphs, as a replay from now on would fail the calls that a peer has yet to finish.
            poll(
                lambda: all(state.has_left(each) or state.has_stayed(each) for each in processes),
                min(timeout, _PARTING_SECONDS),
            )
            if not all(map(state.has_left, processes)):
                return False
            self.resources.release()
        return True

    def _export(self, address: int) -> bytes:
        """Empty if no other process could open it. CUDA IPC is missing on some systems, such as WSL2."""
        with suppress(*api.failures()):
            if self._state.process_count > 1:
                return self.resources.export(self._device, address)
        return b""

    def _handle_address(self, rank: int, block: int) -> int:
        return int(self._state.address + self._handles_offset + (rank * c.MAX_HEAP_BLOCKS + block) * c.HANDLE_BYTES)

    def _publish(self, add_block: Callable[[int, int], None], block: int, address: int, nbytes: int) -> None:
        # Blocks grow by a quarter each, so these reach past any GPU's memory.
        if block == c.MAX_HEAP_BLOCKS:
            raise DeviceError("empty has used up its blocks of device memory. Drop some of its arrays.")
        if handle := self._export(address):
            ctypes.memmove(self._handle_address(self._state.process, block), handle, c.HANDLE_BYTES)
        add_block(address, nbytes)
