"""Compiles topocomm's kernel for real GPUs, which takes NVRTC but no GPU, and says what the compiler made of it."""

import ctypes
import importlib.util
import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from topocomm.runtime.arithmetic import Arithmetic
from topocomm.runtime.cuda import kernels
from topocomm.runtime.cuda.short_kernel import ShortProgram

# CUDA 13 has dropped the first two.
ARCHITECTURES = (60, 70, 80, 86, 89, 90, 100, 120)
_OLDEST_IN_CUDA_13 = 75


@dataclass(frozen=True)
class Cubin:
    image: bytes
    ptx: str
    registers: int
    # Spills, and arrays that did not fit in registers.
    local_bytes: int

    @cached_property
    def disassembly(self) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(self.image)
            return subprocess.run(
                [_find("cu13/bin/nvdisasm"), "-c", file.name], capture_output=True, text=True, check=True
            ).stdout

    def instructions(self, kernel: str) -> list[str]:
        """One kernel's SASS, with that of the functions that it calls. Labels are among them, and end in a colon."""
        section = self.disassembly.partition(f"\n.text.{kernel}:")[2].partition(".section")[0]
        found = re.findall(r"^(\.L\w+:)|/\*[0-9a-f]{4,}\*/\s+\{?\s*([^;]+?)\s*[;}]", section, re.MULTILINE)
        return [label or " ".join(instruction.split()) for label, instruction in found]

    def before_first_send(self, kernel: str) -> list[str]:
        """The instructions of a low-latency kernel that stand before its first store of data to a peer."""
        code = [each for each in self.instructions(kernel) if not each.endswith(":")]
        loaded = next(index for index, each in enumerate(code) if "LDG.E.128" in each)
        return code[: next(index for index in range(loaded, len(code)) if "STG.E.128.STRONG.SYS" in code[index])]


def _find(pattern: str) -> Path:
    spec = importlib.util.find_spec("nvidia")
    folders = (spec and spec.submodule_search_locations) or ()
    return next(path for folder in folders for path in sorted(Path(folder).glob(pattern)))


@cache
def _nvrtc(folder: str) -> ctypes.CDLL:
    # NVRTC opens this by name.
    ctypes.CDLL(str(_find(f"{folder}/lib/libnvrtc-builtins.so.*")))
    return ctypes.CDLL(str(_find(f"{folder}/lib/libnvrtc.so.*")))


def compile_kernel(
    architecture: int, arithmetic: Arithmetic, itemsize: int, short: ShortProgram | None = None
) -> Cubin:
    nvrtc, program = _nvrtc("cu13" if architecture >= _OLDEST_IN_CUDA_13 else "cuda_nvrtc"), ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    flags = [*kernels.options(arithmetic, itemsize), f"-arch=sm_{architecture}", "--ptxas-options=-v"]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), kernels.source(short).encode(), b"topocomm.cu", 0, None, None)
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*map(str.encode, flags)))
        log = fetch("ProgramLog").decode()
        registers = [int(each) for each in re.findall(r"Used (\d+) registers", log)]
        if status or not registers:
            raise RuntimeError(log)
        local_bytes = sum(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)))
        return Cubin(fetch("CUBIN"), fetch("PTX").decode(), max(registers), local_bytes)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
