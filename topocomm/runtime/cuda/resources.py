"""What a communicator holds from CUDA, so that all of it is given back together."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from topocomm.errors import DeviceError
from topocomm.runtime.cuda import api
from topocomm.text import format_size

_OUT_OF_MEMORY, _PEER_ACCESS_ALREADY_ENABLED = 2, 704
# Each means that this pair cannot have peer access: unsupported, not mappable, or a ninth peer.
_PEER_ACCESS_REFUSED = (101, 205, 217, 711)
# Drivers differ in how they report a lack of locked memory: an invalid value, no memory, or an error of the system.
_PINNING_REFUSED = (1, 2, 304)
_PORTABLE_AND_MAPPED = 1 | 2


class PeerAccessRefusedError(DeviceError):
    """CUDA has refused to let these two ranks' GPUs access each other. The selector plans again, without that pair."""

    def __init__(self, ranks: tuple[int, int], text: str) -> None:
        super().__init__(text)
        self.ranks = ranks


class Resources:
    """Memory, streams and events. Every method may change the current device."""

    def __init__(self) -> None:
        self._runtime = api.cupy().cuda.runtime
        self._held: list[tuple[int, Callable[[int], object], int]] = []
        self._imported: list[tuple[int, int]] = []
        self._connected: set[tuple[int, int]] = set()

    def memory(self, device: int, nbytes: int, zeroed: int = 0) -> int:
        """The first `zeroed` bytes are 0 when this returns."""
        self._runtime.setDevice(device)
        try:
            address = self._hold(device, self._runtime.free, self._runtime.malloc(nbytes))
        except self._runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            raise DeviceError(
                f"cuda:{device} has no room for another {format_size(nbytes)}. "
                "Create the communicator before memory pools fill the GPU, or free their unused blocks."
            ) from None
        if zeroed:
            self.fill(device, address, 0, zeroed)
        return address

    def fill(self, device: int, address: int, byte: int, nbytes: int) -> None:
        """On a stream of its own, so as not to wait for the caller's work. It is done when this returns."""
        self._runtime.setDevice(device)
        stream = self._runtime.streamCreateWithFlags(self._runtime.streamNonBlocking)
        self._runtime.memsetAsync(address, byte, nbytes, stream)
        self._runtime.streamSynchronize(stream)
        self._runtime.streamDestroy(stream)

    def pin(self, device: int, address: int, nbytes: int) -> int:
        """Returns the address by which GPUs know this host memory."""
        self._runtime.setDevice(device)
        try:
            self._runtime.hostRegister(address, nbytes, _PORTABLE_AND_MAPPED)
        except self._runtime.CUDARuntimeError as error:
            if error.status not in _PINNING_REFUSED:
                raise
            raise DeviceError(
                f"{format_size(nbytes)} of host memory cannot be locked for the GPUs ({error}). Raise `ulimit -l`, or "
                "give a container --ulimit memlock=-1."
            ) from None
        self._hold(device, self._runtime.hostUnregister, address)
        return int(self._runtime.pointerGetAttributes(address).devicePointer)

    def stream(self, device: int) -> int:
        self._runtime.setDevice(device)
        stream = self._runtime.streamCreateWithFlags(self._runtime.streamNonBlocking)
        return self._hold(device, self._runtime.streamDestroy, stream)

    def event(self, device: int) -> int:
        self._runtime.setDevice(device)
        event = self._runtime.eventCreateWithFlags(self._runtime.eventDisableTiming)
        return self._hold(device, self._runtime.eventDestroy, event)

    def open(self, device: int, handle: bytes) -> int:
        """Another process's memory. CUDA enables peer access to it."""
        self._runtime.setDevice(device)
        self._imported.append((device, self._runtime.ipcOpenMemHandle(handle)))
        return self._imported[-1][1]

    def connect(self, devices: Mapping[int, int], pairs: Iterable[tuple[int, int]]) -> None:
        """Enables peer access from one local rank to another, for planned pairs only, as a GPU may have eight peers."""
        for one, other in sorted(pairs):
            ends = devices.get(one, -1), devices.get(other, -1)
            if -1 not in ends and ends[0] != ends[1] and ends not in self._connected:
                self._runtime.setDevice(ends[0])
                try:
                    self._runtime.deviceEnablePeerAccess(ends[1])
                except self._runtime.CUDARuntimeError as error:
                    if error.status in _PEER_ACCESS_REFUSED:
                        text = f"cuda:{ends[0]} cannot access cuda:{ends[1]} ({error})"
                        raise PeerAccessRefusedError((one, other), text) from None
                    if error.status != _PEER_ACCESS_ALREADY_ENABLED:
                        raise
                self._connected.add(ends)

    def close_imports(self) -> None:
        while self._imported:
            device, address = self._imported.pop()
            self._runtime.setDevice(device)
            # It fails if the exporter has died, and then there is nothing left to close.
            with suppress(*api.failures()):
                self._runtime.ipcCloseMemHandle(address)

    def release(self) -> None:
        """Peer access stays on: the rest of the process may have come to rely on it."""
        self.close_imports()
        while self._held:
            device, destroy, handle = self._held.pop()
            self._runtime.setDevice(device)
            destroy(handle)

    def _hold(self, device: int, destroy: Callable[[int], object], handle: int) -> int:
        self._held.append((device, destroy, handle))
        return handle
