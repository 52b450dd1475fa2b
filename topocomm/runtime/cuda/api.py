"""Loads CuPy on demand, and turns its failures into errors that say what to do."""

from functools import cache
from typing import Any, NamedTuple

from topocomm.core import _native
from topocomm.errors import DeviceError

_RELAXED = 2  # cudaStreamCaptureModeRelaxed
_MULTIPROCESSOR_COUNT = 16  # cudaDevAttrMultiProcessorCount
_MEMORY_ON_DEVICE = (2, 3)  # cudaMemoryTypeDevice and cudaMemoryTypeManaged


class DriverError(DeviceError):
    """CUDA has refused one of the C core's orders."""

    def __init__(self, status: int, name: str) -> None:
        super().__init__(name)
        self.status = status


@cache
def cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        problem = "CuPy is not installed" if error.name == "cupy" else f"CuPy does not load ({str(error).strip()})"
        raise DeviceError(
            f'{problem}. In the topocomm checkout, run pip install ".[cuda13]", or ".[cuda12]" for a P100, a V100 or '
            "a driver before 580."
        ) from None
    return cupy


def failures() -> tuple[type[Exception], ...]:
    cuda = cupy().cuda
    return cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError, DriverError


def device_count() -> int:
    runtime = cupy().cuda.runtime
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        raise DeviceError(
            f"CUDA finds no GPU ({error}). Install the NVIDIA driver, and check CUDA_VISIBLE_DEVICES."
        ) from None


def bus_id(device: int) -> str:
    return str(cupy().cuda.runtime.deviceGetPCIBusId(device))


def device_name(device: int) -> str:
    return str(cupy().cuda.runtime.getDeviceProperties(device)["name"].decode(errors="replace"))


def multiprocessors(device: int) -> int:
    return int(cupy().cuda.runtime.deviceGetAttribute(_MULTIPROCESSOR_COUNT, device))


def compute_capability(device: int) -> int:
    return int(cupy().cuda.Device(device).compute_capability)


def can_access(device: int, peer: int) -> bool:
    return bool(cupy().cuda.runtime.deviceCanAccessPeer(device, peer))


def device_of(address: int) -> int | None:
    """The GPU that holds an address, or None for host memory."""
    attributes = cupy().cuda.runtime.pointerGetAttributes(address)
    return int(attributes.device) if attributes.type in _MEMORY_ON_DEVICE else None


def order_streams(earlier: int, later: int) -> None:
    """Makes a stream of the current device wait for all that is on another."""
    if earlier != later:
        cuda = cupy().cuda
        cuda.runtime.eventRecord((event := cuda.Event(disable_timing=True)).ptr, earlier)
        cuda.runtime.streamWaitEvent(later, event.ptr)


class _Handle(NamedTuple):
    stream: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream


def stream_of(handle: int) -> Any:
    """CuPy's stream for a handle of the current device."""
    streams = cupy().cuda.Stream
    return streams.from_external(_Handle(handle)) if handle else streams.null


class guarded:
    """A block of CUDA calls, on `device` if that is given. It reports CUDA's failures as ours.

    It gives the caller its current device back. Its calls never end a stream capture, in this thread or another.
    """

    __slots__ = ("_action", "_before", "_device", "_mode")

    def __init__(self, action: str, device: int | None = None) -> None:
        self._action, self._device = action, device

    def __enter__(self) -> None:
        try:
            # This also starts CUDA, which the driver's calls need.
            cupy().cuda.runtime.getDevice()
            self._before = cupy().cuda.driver.ctxGetCurrent()
            if self._device is not None:
                cupy().cuda.runtime.setDevice(self._device)
        except failures() as error:
            raise DeviceError(f"CUDA failed while {self._action}: {error}") from error
        self._mode = _native.exchange_capture_mode(_RELAXED)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _native.exchange_capture_mode(self._mode)
        try:
            # Not by `setDevice`: a thread with no context has device 0 in name only, and that would make one there.
            cupy().cuda.driver.ctxSetCurrent(self._before)
        except failures() as another:
            error = error or another
        if error is not None and isinstance(error, failures()):
            raise DeviceError(f"CUDA failed while {self._action}: {error}") from error
