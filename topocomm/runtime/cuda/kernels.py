"""Compiles kernels.cu and launches its kernels."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from topocomm.errors import DeviceError
from topocomm.runtime.arithmetic import Arithmetic
from topocomm.runtime.cuda import api
from topocomm.runtime.regions import MAX_AXES, Region

# These follow the structures in kernels.cu.
IN_BLOCK = 0xFFFFFFFE
_MAX_SOURCES = 64
_ARRAY_BYTES = 8 * (3 + 2 * MAX_AXES)
BLOCK_BYTES = 2 * _ARRAY_BYTES
_STEP = struct.Struct(f"QQqqIII4x{_MAX_SOURCES}I{_MAX_SOURCES}f")

_THREADS = 256
_BLOCKS_PER_MULTIPROCESSOR = 4
_MULTIPROCESSOR_COUNT = 16  # cudaDevAttrMultiProcessorCount


def source() -> str:
    return files(__package__).joinpath("kernels.cu").read_text()


def options(arithmetic: Arithmetic, itemsize: int) -> tuple[str, ...]:
    defines = {"ITEM_BYTES": itemsize, "SCALAR": arithmetic.scalar, "COMBINE": f"op_{arithmetic.combine}"}
    return ("--std=c++17", *(f"-D{name}={value}" for name, value in defines.items()))


class Kernels:
    """One arithmetic's kernels, loaded on one device. Launch them with that device current."""

    def __init__(self, device: int, arithmetic: Arithmetic, itemsize: int) -> None:
        cupy = api.cupy()
        cupy.cuda.runtime.setDevice(device)
        self._itemsize = itemsize
        self._launch_kernel = cupy.cuda.driver.launchKernel
        multiprocessors = cupy.cuda.runtime.deviceGetAttribute(_MULTIPROCESSOR_COUNT, device)
        self._most_blocks = _BLOCKS_PER_MULTIPROCESSOR * multiprocessors
        module = cupy.RawModule(code=source(), options=options(arithmetic, itemsize))
        try:
            self._reduce, self._move, self._describe = (
                module.get_function(name).kernel for name in ("reduce", "move", "describe")
            )
        except (cupy.cuda.compiler.CompileException, cupy.cuda.nvrtc.NVRTCError) as error:
            raise DeviceError(
                f"The kernels do not compile for {api.device_name(device)}: {error}\n"
                "A P100 or V100 needs the cuda12 extra, as CUDA 13 has dropped them."
            ) from error

    def step(
        self,
        stream: int,
        block: int,
        arena: int,
        span: range,
        target: int,
        sources: Sequence[int],
        weights: Sequence[float] = (),
        divisor: int = 1,
    ) -> None:
        """Reduces the sources into the target, or moves the only one there."""
        padded = (*sources, *[0] * (_MAX_SOURCES - len(sources)), *weights, *[0] * (_MAX_SOURCES - len(weights)))
        parameters = _STEP.pack(block, arena, span.start, len(span), target, len(sources), divisor, *padded)
        blocks = min(-(-len(span) * self._itemsize // (16 * _THREADS)), self._most_blocks)
        self._launch(self._reduce if len(sources) > 1 else self._move, blocks, _THREADS, stream, parameters)

    def describe(self, stream: int, block: int, regions: Sequence[Region], first: int) -> None:
        """Points a rank's block at its input and output."""
        words = b"".join(
            struct.pack(f"Qqq{len(axes)}q", address, first, len(axes) // 2, *axes).ljust(_ARRAY_BYTES, b"\0")
            for address, axes in regions
        )
        self._launch(self._describe, 1, 32, stream, struct.pack("Q", block), words)

    def _launch(self, kernel: Any, blocks: int, threads: int, stream: int, *parameters: bytes) -> None:
        # The driver call takes a bare stream handle, and skips RawKernel's inspection of each argument.
        pointers = (ctypes.c_char_p * len(parameters))(*parameters)
        self._launch_kernel(kernel.ptr, blocks, 1, 1, threads, 1, 1, 0, stream, ctypes.addressof(pointers), 0)


@cache
def load(device: int, arithmetic: Arithmetic, itemsize: int) -> Kernels:
    """Kept for the life of the process, because graphs in flight refer to them."""
    return Kernels(device, arithmetic, itemsize)
