"""Loads CuPy on demand, and turns its failures into errors that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from topocomm.errors import DeviceError

_WITHOUT_GPUS = "To run on host memory instead, pass --device cpu, or devices=['cpu'] * n in Python."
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


def can_access(device: int, peer: int) -> bool:
    return bool(cupy().cuda.runtime.deviceCanAccessPeer(device, peer))


def device_of(address: int) -> int | None:
    """The GPU that holds an address, or None for host memory."""
    attributes = cupy().cuda.runtime.pointerGetAttributes(address)
    return int(attributes.device) if attributes.type in _MEMORY_ON_DEVICE else None


@contextmanager
def guarded(action: str) -> Iterator[None]:
    """Gives the caller its current device back, and reports CUDA's failures as ours."""
    runtime = cupy().cuda.runtime
    try:
        current = runtime.getDevice()
        try:
            yield
        finally:
            runtime.setDevice(current)
    except failures() as error:
        raise DeviceError(f"CUDA failed while {action}: {error}") from error
