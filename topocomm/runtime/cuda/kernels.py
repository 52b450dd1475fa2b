"""Compiles the sources in core/kernels, and launches those kernels that Python needs."""

import ctypes
from importlib.resources import files
from typing import Any

from topocomm.core.structs import c
from topocomm.runtime.arithmetic import Arithmetic
from topocomm.runtime.cuda import api
from topocomm.runtime.cuda.compiler import machine_code
from topocomm.runtime.cuda.resources import Resources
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
    return ("--std=c++17", "-ftz=true", *(f"-D{name}={value}" for name, value in defines.items()))


class Kernels:
    """One arithmetic's kernels, loaded on one device. Launch them with that device current."""

    def __init__(self, device: int, arithmetic: Arithmetic, itemsize: int, resources: Resources) -> None:
        self._device, self._flags = device, options(arithmetic, itemsize)
        self._short: dict[ShortProgram, int] = {}
        # The driver call takes a bare stream handle, and skips RawKernel's inspection of each argument.
        self._launch = api.cupy().cuda.driver.launchKernel
        names = (*_NAMES, "run" if arithmetic.wire_number else "run_low_latency")
        self._run, self._hand_over, self._write, self._move, self._combine, self._low_latency = resources.kernels(
            device, machine_code(device, source(), self._flags), names
        )

    def launch(self, is_low_latency: bool = False) -> Any:
        """A `Launch` of these kernels, for the C core."""
        return c.Launch(self._low_latency if is_low_latency else self._run, self._write, self._move, self._hand_over)

    def short(self, program: ShortProgram, resources: Resources) -> int:
        """The kernel of a short program."""
        if program not in self._short:
            code = machine_code(self._device, source(program), self._flags)
            (self._short[program],) = resources.kernels(self._device, code, ["run_short"])
        return self._short[program]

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


# No lock guards this. A load may wait for its GPU, whose kernels may wait for the thread of another GPU.
_loaded: dict[tuple[int, Arithmetic, int], Kernels] = {}


def load(device: int, arithmetic: Arithmetic, itemsize: int, resources: Resources | None = None) -> Kernels:
    """They are loaded once, and kept for the life of the process."""
    if (key := (device, arithmetic, itemsize)) not in _loaded:
        _loaded.setdefault(key, Kernels(*key, resources or Resources()))
    return _loaded[key]
