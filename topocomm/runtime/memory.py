"""Arrays of our own on a rank's device, for benchmarks."""

from typing import Any

import numpy as np

from topocomm.errors import DeviceError
from topocomm.runtime.cuda import api
from topocomm.text import format_size


def place(values: np.ndarray[Any, Any], device: int | None) -> Any:
    if device is None:
        return values
    cupy = api.cupy()
    with api.guarded("filling an array"), cupy.cuda.Device(device):
        try:
            array = cupy.empty(values.shape, values.dtype)
        except cupy.cuda.memory.OutOfMemoryError:
            raise DeviceError(f"cuda:{device} has no room for another {format_size(values.nbytes)}.") from None
        array.set(values)
    return array


def fetch(array: Any) -> np.ndarray[Any, Any]:
    if isinstance(array, np.ndarray):
        return array
    with api.guarded("reading a result"), array.device:
        values: np.ndarray[Any, Any] = array.get()
    return values
