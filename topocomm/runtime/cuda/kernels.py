"""Compiles the sources in core/kernels, and launches those kernels that Python needs."""

import ctypes
import threading
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib.resources import files
from typing import Any

from topocomm.core.structs import c
from topocomm.errors import DeviceError
from topocomm.runtime.arithmetic import Arithmetic
from topocomm.runtime.cuda import api
from topocomm.runtime.cuda.short_kernel import ShortProgram

_MOST_MOVING_BLOCKS, _ITEMS_PER_BLOCK = 1024, 4096
_HEADERS = ("arithmetic", "arrays", "flags", "handshake", "steps", "narrow", "lines")
_NAMES = ("run", "hand_over", "write", "move", "combine")


def source(short: ShortProgram | None = None) -> str:
    """That of a short program's kernel, or else that of all the others."""
    kernels = ("short",) if short else ("run", "hand_over", "low_latency", "utilities")
    names = ("table.h", *(f"kernels/{name}.cuh" for name in _HEADERS), *(f"kernels/{name}.cu" for name in kernels))
    return (short.defines if short else "") + "\n".join(
        files("topocomm.core").joinpath(name).read_text() for name in names
    )


def options(arithmetic: Arithmetic, itemsize: int) -> tuple[str, ...]:
    defines = {"ITEM_BYTES": itemsize, "SCALAR": arithmetic.scalar, "COMBINE": f"op_{arithmetic.combine}"}
    defines["WIRE"] = arithmetic.wire_number
    return ("--std=c++17", *(f"-D{name}={value}" for name, value in defines.items()))


def _compiled(device: int, code: str, flags: tuple[str, ...], names: Iterable[str]) -> list[Any]:
    """Loads these kernels. Each keeps its module alive."""
    cupy = api.cupy()
    cupy.cuda.runtime.setDevice(device)
    module = cupy.RawModule(code=code, options=flags)
    try:
        return [module.get_function(name).kernel for name in names]
    except (cupy.cuda.compiler.CompileException, cupy.cuda.nvrtc.NVRTCError) as error:
        raise DeviceError(
            f"The kernels do not compile for {api.device_name(device)}: {error}\n"
            "A P100 or V100 needs the cuda12 extra, as CUDA 13 has dropped them."
        ) from error


class Kernels:
    """One arithmetic's kernels, loaded on one device. Launch them with that device current."""

    def __init__(self, device: int, arithmetic: Arithmetic, itemsize: int) -> None:
        self._compile = partial(_compiled, device, flags=options(arithmetic, itemsize))
        self._short: dict[ShortProgram, Any] = {}
        # The driver call takes a bare stream handle, and skips RawKernel's inspection of each argument.
        self._launch = api.cupy().cuda.driver.launchKernel
        names = (*_NAMES, "run" if arithmetic.wire_number else "run_low_latency")
        self._functions = self._compile(source(), names=names)
        self._run, self._hand_over, self._write, self._move, self._combine, self._low_latency = (
            each.ptr for each in self._functions
        )

    def launch(self, is_low_latency: bool = False) -> Any:
        """A `Launch` of these kernels, for the C core."""
        return c.Launch(self._low_latency if is_low_latency else self._run, self._write, self._move, self._hand_over)

    def short(self, program: ShortProgram, may_load: Callable[[], bool]) -> int | None:
        """The kernel of a short program. None if that would have to be loaded, and may not be."""
        with _loading:
            if program not in self._short and may_load():
                (self._short[program],) = self._compile(source(program), names=["run_short"])
        return self._short[program].ptr if program in self._short else None

    def write(self, stream: int, address: int, data: bytes) -> None:
        """Puts whole words into device memory, in stream order."""
        for start in range(0, len(data), step := 8 * c.WRITTEN_WORDS):
            arguments = c.WriteArguments(address + start, len(part := data[start : start + step]) // 8)
            ctypes.memmove(arguments.words, part, len(part))
            self._start(self._write, 1, 64, stream, arguments)

    def move(self, stream: int, source: int, target: int, count: int) -> None:
        """Copies items between two handles."""
        self._over_items(self._move, stream, count, c.MoveArguments(source, target, count))

    def combine(
        self, stream: int, rows: int, target: int, weights: int, count: int, row_count: int, divisor: int
    ) -> None:
        """`count` is the scalars in a row."""
        self._over_items(
            self._combine, stream, count, c.CombineArguments(rows, target, weights, count, row_count, divisor)
        )

    def combine_narrow(self, stream: int, arguments: Any) -> None:
        """For kernels with a narrow wire. It takes `NarrowArguments`."""
        self._over_items(self._combine, stream, arguments.count, arguments)

    def _over_items(self, function: int, stream: int, count: int, arguments: Any) -> None:
        self._start(function, min(_MOST_MOVING_BLOCKS, 1 + count // _ITEMS_PER_BLOCK), 256, stream, arguments)

    def _start(self, function: int, blocks: int, threads: int, stream: int, arguments: Any) -> None:
        pointer = ctypes.c_void_p(ctypes.addressof(arguments))
        self._launch(function, blocks, 1, 1, threads, 1, 1, 0, stream, ctypes.addressof(pointer), 0)


_loaded = cache(Kernels)
# NVRTC fails if two threads make its first call together.
_loading = threading.Lock()


def load(device: int, arithmetic: Arithmetic, itemsize: int) -> Kernels:
    """Kept for the life of the process, because launches and graphs in flight refer to them."""
    with _loading:
        return _loaded(device, arithmetic, itemsize)


def load_on_all(devices: Iterable[int], arithmetic: Arithmetic, itemsize: int) -> None:
    with api.guarded("loading the kernels"):
        for device in devices:
            load(device, arithmetic, itemsize)
