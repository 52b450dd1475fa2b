"""What a CUDA engine owns: an arena and a block for each rank, streams, events and peer access."""

from collections.abc import Callable, Sequence

from topocomm import settings
from topocomm.errors import DeviceError
from topocomm.runtime.cuda import api
from topocomm.runtime.cuda.kernels import BLOCK_BYTES
from topocomm.schedule.program import Lane
from topocomm.text import format_size

ARENA_BYTES = 128 << 20

_OUT_OF_MEMORY, _PEER_ACCESS_ALREADY_ENABLED = 2, 704
# Each means that this pair cannot have peer access: unsupported, not mappable, or a ninth peer.
_PEER_ACCESS_REFUSED = (101, 205, 217, 711)


class Resources:
    def __init__(self, devices: Sequence[int], may_access: Callable[[int, int], bool], arena_bytes: int) -> None:
        self.devices = tuple(devices)
        self.arena_bytes = arena_bytes
        self.arenas: list[int] = []
        self._runtime = api.cupy().cuda.runtime
        self._may_access = may_access
        self._streams: dict[Lane | None, tuple[int, int]] = {}
        self._events: list[tuple[int, int]] = []
        self._connected: set[tuple[int, int]] = set()
        for device in devices:
            self._runtime.setDevice(device)
            try:
                self.arenas.append(self._runtime.malloc(arena_bytes + BLOCK_BYTES))
            except self._runtime.CUDARuntimeError as error:
                self.release()
                if error.status != _OUT_OF_MEMORY:
                    raise
                raise DeviceError(
                    f"cuda:{device} has no room for a rank's {format_size(arena_bytes)} of scratch. "
                    "Create the communicator before memory pools fill the GPU, or free their unused blocks."
                ) from None

    def block(self, rank: int) -> int:
        return self.arenas[rank] + self.arena_bytes

    def stream(self, lane: Lane | None) -> int:
        """A lane's stream, or for None the one that graphs are launched on."""
        if lane not in self._streams:
            device = self.devices[0 if lane is None else lane.rank]
            self._runtime.setDevice(device)
            self._streams[lane] = (device, self._runtime.streamCreateWithFlags(self._runtime.streamNonBlocking))
        return self._streams[lane][1]

    def event(self, device: int) -> int:
        self._runtime.setDevice(device)
        event: int = self._runtime.eventCreateWithFlags(self._runtime.eventDisableTiming)
        self._events.append((device, event))
        return event

    def connect(self, lane: Lane) -> None:
        """Enables peer access for a planned pair only, since a GPU may have just eight peers.

        Without it the driver takes the copy through host memory, which is slower and just as right.
        """
        ends = (self.devices[lane.rank], self.devices[lane.peer])
        if ends[0] == ends[1] or ends in self._connected or not self._may_access(*lane):
            return
        for device, peer in (ends, ends[::-1]):
            self._connected.add((device, peer))
            self._runtime.setDevice(device)
            try:
                self._runtime.deviceEnablePeerAccess(peer)
            except self._runtime.CUDARuntimeError as error:
                if error.status in _PEER_ACCESS_REFUSED:
                    message = "cuda:%d cannot access cuda:%d (%s), so their copies go through host memory"
                    settings.logger().warning(message, device, peer, error)
                    return
                if error.status != _PEER_ACCESS_ALREADY_ENABLED:
                    raise

    def release(self) -> None:
        """Peer access stays on: the rest of the process may have come to rely on it."""
        for destroy, owned in (
            (self._runtime.eventDestroy, self._events),
            (self._runtime.streamDestroy, self._streams.values()),
            (self._runtime.free, zip(self.devices, self.arenas, strict=False)),
        ):
            for device, handle in owned:
                self._runtime.setDevice(device)
                destroy(handle)
        self.arenas, self._streams, self._events = [], {}, []
