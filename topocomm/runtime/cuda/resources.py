"""What a communicator holds from CUDA, so that all of it is given back together."""

import ctypes
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from topocomm.core import _native
from topocomm.core.structs import c
from topocomm.errors import DeviceError
from topocomm.runtime.cuda.api import DriverError
from topocomm.text import format_size

_OUT_OF_MEMORY, _PEER_ACCESS_ALREADY_ENABLED = 2, 704
# Each means that this pair cannot have peer access: unsupported, not mappable, or a ninth peer.
_PEER_ACCESS_REFUSED = (101, 205, 217, 711)
# Drivers differ in how they report a lack of locked memory: an invalid value, no memory, or an error of the system.
_PINNING_REFUSED = (1, 2, 304)

# Has an `Order` of core/resources.h carried out, with its data, by the process that makes the calls.
CarryOut = Callable[[Any, bytes], None]


class PeerAccessRefusedError(DeviceError):
    """CUDA has refused to let these two ranks' GPUs access each other. The selector plans again, without that pair."""

    def __init__(self, ranks: tuple[int, int], text: str) -> None:
        super().__init__(text)
        self.ranks = ranks


def _in_this_process(order: Any, data: bytes) -> None:
    _native.carry_out(ctypes.addressof(order), data)


class Resources:
    """Memory, streams and kernels. Their addresses are those of the process that makes the calls."""

    def __init__(self, carry_out: CarryOut = _in_this_process) -> None:
        self._carry_out = carry_out
        # Each is the order that gives it back.
        self._held: list[tuple[int, int, int]] = []
        self._imported: list[tuple[int, int]] = []
        self._connected: set[tuple[int, int]] = set()

    def context(self, device: int) -> int:
        return self._result(c.GET_CONTEXT, device)

    def memory(self, device: int, nbytes: int, zeroed: int = 0) -> int:
        """The first `zeroed` bytes are 0 when this returns."""
        try:
            address = self._hold(c.FREE, device, self._result(c.ALLOCATE, device, bytes=nbytes))
        except DriverError as error:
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
        self._result(c.FILL, device, address=address, bytes=nbytes, number=byte)

    def prefer_node(self, address: int, nbytes: int, node: int) -> None:
        self._result(c.PREFER_NODE, 0, address=address, bytes=nbytes, number=node)

    def pin(self, device: int, address: int, nbytes: int) -> int:
        """Returns the address by which GPUs know this host memory."""
        try:
            on_gpus = self._result(c.PIN, device, address=address, bytes=nbytes)
        except DriverError as error:
            if error.status not in _PINNING_REFUSED:
                raise
            raise DeviceError(
                f"{format_size(nbytes)} of host memory cannot be locked for the GPUs ({error}). Raise `ulimit -l`, or "
                "give a container --ulimit memlock=-1."
            ) from None
        self._hold(c.UNPIN, device, address)
        return on_gpus

    def stream(self, device: int) -> int:
        return self._hold(c.DESTROY_STREAM, device, self._result(c.CREATE_STREAM, device))

    def export(self, device: int, address: int) -> bytes:
        """The handle by which another process opens this memory."""
        return bytes(self._order(c.EXPORT, device, address=address).text)

    def open(self, device: int, handle: bytes) -> int:
        """Another process's memory. CUDA enables peer access to it."""
        self._imported.append((device, self._result(c.IMPORT, device, handle)))
        return self._imported[-1][1]

    def enable_peer(self, device: int, peer: int) -> None:
        if device != peer and (device, peer) not in self._connected:
            try:
                self._result(c.ENABLE_PEER, device, number=peer)
            except DriverError as error:
                if error.status != _PEER_ACCESS_ALREADY_ENABLED:
                    raise
            self._connected.add((device, peer))

    def connect(self, devices: Mapping[int, int], pairs: Iterable[tuple[int, int]]) -> None:
        """Enables peer access from one local rank to another, for planned pairs only, as a GPU may have eight peers."""
        for one, other in sorted(two for two in pairs if devices.keys() >= set(two)):
            try:
                self.enable_peer(devices[one], devices[other])
            except DriverError as error:
                if error.status not in _PEER_ACCESS_REFUSED:
                    raise
                text = f"cuda:{devices[one]} cannot access cuda:{devices[other]} ({error})"
                raise PeerAccessRefusedError((one, other), text) from None

    def kernels(self, device: int, code: bytes, names: Iterable[str]) -> list[int]:
        """They are never unloaded, because launches and graphs in flight refer to them."""
        module = self._result(c.LOAD_MODULE, device, code)
        return [self._result(c.GET_FUNCTION, device, name.encode(), address=module) for name in names]

    def loop(self, name: str) -> int:
        """One of the CPU's reduction loops."""
        return self._result(c.FIND_LOOP, 0, name.encode())

    def close_imports(self) -> None:
        while self._imported:
            device, address = self._imported.pop()
            # It fails if the exporter has died, and then there is nothing left to close.
            with suppress(DriverError):
                self._result(c.END_IMPORT, device, address=address)

    def release(self) -> None:
        """Peer access stays on: the rest of the process may have come to rely on it."""
        self.close_imports()
        while self._held:
            action, device, address = self._held.pop()
            self._result(action, device, address=address)

    def _hold(self, action: int, device: int, address: int) -> int:
        self._held.append((action, device, address))
        return address

    def _result(self, action: int, device: int, data: bytes = b"", **fields: int) -> int:
        return int(self._order(action, device, data, **fields).result)

    def _order(self, action: int, device: int, data: bytes = b"", **fields: int) -> Any:
        self._carry_out(order := c.Order(action, device, **fields), data)
        if order.status:
            raise DriverError(order.status, ctypes.string_at(order.text).decode())
        return order
