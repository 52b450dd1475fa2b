"""Build the stand-ins for libcuda, libcudart, libnccl and libnvidia-ml from native/."""

import platform
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import cache, headers

NATIVE = Path(__file__).with_name("native")
CORE = "libvgpu.so"
RUNTIME = "libcudart.so.13"
NCCL = "libnccl.so.2"
# These share one state, so each is an empty library that depends on the core.
_EMPTY = ("libcuda.so.1", RUNTIME, "libnvidia-ml.so.1")
STAND_INS = (NCCL, *_EMPTY)

# Header, return type, and that type's code for "not supported".
_APIS = (
    ("cuda.h", "CUresult", 801),
    ("cuda_runtime_api.h", "cudaError_t", 801),
    ("cuda_profiler_api.h", "cudaError_t", 801),
    ("nvml.h", "nvmlReturn_t", 3),
)
_NCCL_API = ("nccl.h", "ncclResult_t", 3)
_ERROR_ENUMS = {
    "driver": ("cuda.h", "cudaError_enum"),
    "runtime": ("driver_types.h", "cudaError"),
    "nvml": ("nvml.h", "nvmlReturn_enum"),
}
# A fortified longjmp refuses to change stacks, which is how fibers switch.
_FLAGS = ("-std=c++20", "-O2", "-Wall", "-Wextra", "-U_FORTIFY_SOURCE", "-fno-semantic-interposition", "-pthread")


def libraries() -> Path:
    """The folder of the stand-in libraries."""
    sources = sorted(path for path in NATIVE.rglob("*") if path.is_file())
    sources += sorted(NATIVE.parent.glob("ptx/*.h"))  # NCCL reduces with the same arithmetic as kernels.
    included = [headers.find(header) for header, _, _ in (*_APIS, _NCCL_API)]
    key = cache.digest(platform.machine(), Path(__file__), *sources, *included)
    return cache.folder(f"libraries-{key}", _build)


def link_empty_library(path: Path, *flags: str | Path) -> None:
    cache.run_tool(
        "g++", "-shared", "-xc", "-", "-xnone", "-o", path, f"-Wl,-soname,{path.name},--no-as-needed", *flags
    )


def _build(folder: Path) -> None:
    for api, (header, enum) in _ERROR_ENUMS.items():
        rows = (f'{{{code}, "{name}"}},\n' for name, code in headers.error_codes(header, enum).items())
        (folder / f"{api}_errors.inc").write_text("".join(rows))
    sources = sorted(NATIVE.rglob("*.cpp"))
    of_nccl = [path for path in sources if path.parent.name == "nccl"]
    with ThreadPoolExecutor() as pool:
        core = pool.submit(_compile, folder / "core.o", [path for path in sources if path not in of_nccl], _APIS)
        nccl = pool.submit(_compile, folder / "nccl.o", of_nccl, [_NCCL_API])
    link = ("g++", "-shared", "-pthread", "-Wl,-Bsymbolic,-z,nodelete,-z,defs,-rpath,$ORIGIN")
    cache.run_tool(*link, f"-Wl,-soname,{CORE}", "-o", folder / CORE, *core.result(), "-ldl")
    # NCCL's symbols stay out of the core, which is loaded first, so that another library can stand in front of them.
    cache.run_tool(*link, f"-Wl,-soname,{NCCL}", "-o", folder / NCCL, *nccl.result(), folder / CORE)
    for name in _EMPTY:
        # CuPy loads the wheel's NCCL by its path unless one is loaded already, so the runtime brings this one along.
        needed = [folder / CORE, folder / NCCL] if name == RUNTIME else [folder / CORE]
        # A program that was linked to the real runtime asks for a version of that library's own name.
        link_empty_library(folder / name, *needed, "-Wl,--default-symver,-rpath,$ORIGIN")


def _compile(output: Path, sources: list[Path], apis: Iterable[tuple[str, str, int]]) -> tuple[Path, Path]:
    """The objects of one library."""
    stubs, folder = output.with_suffix(".stubs.o"), output.parent
    cache.run_tool("g++", "-c", "-fPIC", "-xc", "-", "-o", stubs, stdin=_stubs(apis))
    # One translation unit: parsing the standard library once is most of the saving.
    unit = "".join(f'#include "{path}"\n' for path in sources)
    includes = (headers.include_flag(), *headers.nccl_flags(), f"-I{NATIVE}", f"-I{NATIVE}/kernel", f"-I{folder}")
    cache.run_tool("g++", *_FLAGS, *includes, "-c", "-fPIC", "-xc++", "-", "-o", output, stdin=unit)
    return output, stubs


def _stubs(apis: Iterable[tuple[str, str, int]]) -> str:
    """A weak definition of every public function, so that those which native/ lacks fail loudly."""
    lines = ["void vgpu_not_modelled(const char *);"]
    for header, returning, code in apis:
        for name in headers.functions(header, returning):
            lines.append(f'__attribute__((weak)) int {name}(void) {{ vgpu_not_modelled("{name}"); return {code}; }}')
    return "\n".join(dict.fromkeys(lines))
