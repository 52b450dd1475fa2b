"""Loads CuPy on demand, and turns its failures into errors that say what to do."""

from functools import cache
from typing import Any

from topocomm.errors import DeviceError

_WITHOUT_GPUS = "To run on host memory instead, pass --device cpu, or devices=['cpu'] * n in Python."
_MULTIPROCESSOR_COUNT = 16  # cudaDevAttrMultiProcessorCount
_MEMORY_ON_DEVICE = (2, 3)  # cudaMemoryTypeDevice and cudaMemoryTypeManaged


@cache
def cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        problem = "CuPy is not installed" if error.name == "cupy" else f"CuPy does not load ({str(error).strip()})"
        raise DeviceError(
            f'{problem}. In the topocomm checkout, run pip install ".[cuda13]", or ".[cuda12]" for a P100, a V100 or '
            f"a driver before 580. {_WITHOUT_GPUS}"
        ) from None
    return cupy


def failures() -> tuple[type[Exception], ...]:
    cuda = cupy().cuda
    return cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError


def device_count() -> int:
    runtime = cupy().cuda.runtime
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        raise DeviceError(
            f"CUDA finds no GPU ({error}). Install the NVIDIA driver, and check CUDA_VISIBLE_DEVICES. {_WITHOUT_GPUS}"
        ) from None


def bus_id(device: int) -> str:
    return str(cupy().cuda.runtime.deviceGetPCIBusId(device))


def device_name(device: int) -> str:
    return str(cupy().cuda.runtime.getDeviceProperties(device)["name"].decode(errors="replace"))


def multiprocessors(device: int) -> int:
    return int(cupy().cuda.runtime.deviceGetAttribute(_MULTIPROCESSOR_COUNT, device))


def can_access(device: int, peer: int) -> bool:
    return bool(cupy().cuda.runtime.deviceCanAccessPeer(device, peer))


def device_of(address: int) -> int | None:
    """The GPU that holds an address, or None for host memory."""
    attributes = cupy().cuda.runtime.pointerGetAttributes(address)
    return int(attributes.device) if attributes.type in _MEMORY_ON_DEVICE else None


class guarded:
    """Gives the caller its current device back, and reports CUDA's failures as ours."""

    __slots__ = ("_action", "_device")

    def __init__(self, action: str) -> None:
        self._action = action

    def __enter__(self) -> None:
        try:
            self._device = cupy().cuda.runtime.getDevice()
        except failures() as error:
            raise DeviceError(f"CUDA failed while {self._action}: {error}") from error

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            cupy().cuda.runtime.setDevice(self._device)
        except failures() as another:
            error = error or another
        if error is not None and isinstance(error, failures()):
            raise DeviceError(f"CUDA failed while {self._action}: {error}") from error
