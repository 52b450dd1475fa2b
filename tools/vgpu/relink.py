"""Make CuPy call the stand-in runtime.

CuPy's wheel has cudart linked in statically, where nothing can replace it. So the one module that wraps cudart is
rebuilt from CuPy's source against a shared library, and put in a mirror of its package that shadows the wheel's.
"""

import importlib.metadata
import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from . import build, cache, headers
from .errors import VgpuError

PACKAGE = "cupy_backends"
_MODULE = f"{PACKAGE}/cuda/api/runtime"
_BINARY = _MODULE + sysconfig.get_config_var("EXT_SUFFIX")
_CYTHON_CONSTANTS = "CUPY_USE_CUDA_PYTHON=False,CUPY_CUDA_VERSION=13000,CUPY_HIP_VERSION=0"


def overlay(*, with_nccl: bool = True) -> Path:
    """A folder to put ahead of the installed CuPy on the module search path."""
    try:
        wheel = importlib.metadata.distribution("cupy-cuda13x")
    except importlib.metadata.PackageNotFoundError:
        raise VgpuError(f"CuPy is not installed; {headers.INSTALL_HINT}") from None
    installed = Path(str(wheel.locate_file(PACKAGE)))
    key = cache.digest(wheel.version, _BINARY, Path(__file__), headers.find("cuda_runtime_api.h"))

    def mirror(folder: Path) -> None:
        module = cache.folder(f"cupy-runtime-{key}", lambda output: _compile(wheel.version, output / "runtime.so"))
        skipped = shutil.ignore_patterns("__pycache__", Path(_BINARY).name)
        shutil.copytree(installed, folder / PACKAGE, copy_function=os.symlink, ignore=skipped)
        shutil.copy(module / "runtime.so", folder / _BINARY)
        if not with_nccl:
            (binding,) = (folder / PACKAGE).glob("cuda/libs/nccl.*.so")
            binding.unlink()
            binding.with_name("nccl.py").write_text(f'raise ImportError("{build.NCCL} is not installed")')

    return cache.folder(f"overlay-{cache.digest(key, str(installed), str(with_nccl))}", mirror)


def _compile(version: str, output: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source = _fetch_source(version, Path(scratch))
        cython = (sys.executable, "-m", "cython", "-3", "--cplus", "-I.", "-E", _CYTHON_CONSTANTS)
        cache.run_tool(*cython, f"{_MODULE}.pyx", cwd=source)
        # Only the library's name is recorded, so the module outlives any change to the stand-ins.
        runtime = Path(scratch, build.RUNTIME)
        build.link_empty_library(runtime)
        flags = ("-O1", "-w", "-shared", "-fPIC", headers.include_flag(), f"-I{sysconfig.get_path('include')}")
        cache.run_tool("g++", *flags, source / f"{_MODULE}.cpp", "-Wl,--no-as-needed", runtime, "-o", output)


def _fetch_source(version: str, folder: Path) -> Path:
    download = (sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "cupy", f"cupy=={version}")
    # pip runs CuPy's set-up to read its metadata, which otherwise looks for a CUDA toolkit.
    cache.run_tool(*download, cwd=folder, env={"CUPY_INSTALL_USE_STUB": "1"})
    cache.run_tool("tar", "xzf", f"cupy-{version}.tar.gz", f"cupy-{version}/{PACKAGE}", cwd=folder)
    return folder / f"cupy-{version}"
