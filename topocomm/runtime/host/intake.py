"""Takes in arrays in host memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from topocomm.errors import ArgumentError
from topocomm.runtime import arrays
from topocomm.runtime.arithmetic import DType
from topocomm.runtime.arrays import View


class HostIntake:
    def __init__(self, ranks: int) -> None:
        self.devices: Sequence[int | None] = (None,) * ranks
        self._no_streams = (0,) * ranks

    def streams(self, arrays: Sequence[object], chosen: object) -> Sequence[int]:
        if chosen is not None:
            raise ArgumentError("stream= is for GPUs, and this communicator's ranks are on the host. Leave it out.")
        return self._no_streams

    def are_captured(self, streams: Sequence[int]) -> bool:
        return False

    def view(self, array: object, rank: int, stream: int) -> View:
        return arrays.from_numpy(array) if type(array) is np.ndarray else arrays.from_foreign(array)

    def allocate(self, like: Any, shape: tuple[int, ...], dtype: DType, rank: int, stream: int) -> object:
        return like.new_empty(shape) if arrays.is_tensor(like) else np.empty(shape, dtype)
