"""Compiles the back end in native/ for the torch that is installed, once for all the processes of a machine."""

import fcntl
import hashlib
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch

from topocomm import config
from topocomm.errors import TopocommError
from topocomm.files import replace_file
from topocomm.polling import poll

LONGEST_SECONDS = 600.0
_SOURCES, _CORE = Path(__file__).with_name("native"), Path(__file__).parents[2] / "core"
_TORCH = Path(torch.__file__).parent
_REMEDY = "It needs Python's headers, and g++ 11 or later (or set CXX). `topocomm build` shows all the errors."


class BuildError(TopocommError):
    """`output` is all that the compiler has said."""

    output = ""


def library() -> Path:
    """It goes into the Python environment if that can be written, so that an image has it for every user."""
    folders, name = (Path(sysconfig.get_path("data"), "lib", "topocomm"), config.cache_folder() / "torch"), _name()
    for folder in folders:
        if os.path.exists(folder / name):
            return folder / name
    for folder in folders:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            return _build_once(folder / name)
        except OSError as error:
            problem = error.strerror
    raise BuildError(
        f"The back end cannot be written to {folder}: {problem}. Set TOPOCOMM_CACHE_DIR to another folder."
    )


def _flags() -> list[str]:
    minor, abi = torch.__version__.split(".")[1], int(torch.compiled_with_cxx11_abi())
    definitions = ("-DNDEBUG", f"-DTORCH_MINOR={minor}", f"-D_GLIBCXX_USE_CXX11_ABI={abi}")
    # An older pybind11 shares its classes only with modules that name the same compiler.
    names = (f"PYBIND11_{each}" for each in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI"))
    tags = [f'-D{name}="{tag}"' for name in names if (tag := getattr(torch._C, f"_{name}", None))]
    # It uses a few of torch's private members, which the compiler still checks. Each use says why.
    options = ("-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-access-control", "-pthread")
    return [*options, *definitions, *tags]


def _name() -> str:
    digest = hashlib.sha256(repr((_flags(), torch.version.git_version, sysconfig.get_config_var("SOABI"))).encode())
    for each in (*sorted(_SOURCES.iterdir()), *(_CORE / f"{name}.h" for name in ("interface", "dispatch", "table"))):
        digest.update(each.read_bytes())
    return f"torch-{torch.__version__}-{digest.hexdigest()[:16]}.so"


def _build_once(path: Path) -> Path:
    """The file of the lock holds the last failure, so that the ranks which have waited for it need not repeat it."""
    came = time.time()
    with path.with_suffix(".lock").open("a+") as lock:

        def take_lock() -> bool:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            return False

        if not poll(take_lock, LONGEST_SECONDS):
            raise BuildError(f"Another process has been building the back end for {LONGEST_SECONDS:g} s.")
        if path.exists():
            return path
        lock.seek(0)
        if (failure := lock.read()) and os.fstat(lock.fileno()).st_mtime > came:
            raise BuildError(failure)
        lock.truncate(0)
        try:
            _compile(path)
        except BuildError as error:
            lock.write(str(error))
            raise
    return path


def _compile(path: Path) -> None:
    compiler = shlex.split(config.variable("CXX") or "c++")
    files = ("-isystem", _TORCH / "include", "-isystem", sysconfig.get_path("include"), _SOURCES / "module.cpp")
    libraries = ("-L", _TORCH / "lib", "-ltorch_cpu", "-lc10")
    print(f"topocomm: building its back end for torch {torch.__version__}. That is done once.", file=sys.stderr)
    try:
        with tempfile.TemporaryDirectory() as folder:
            command = [*compiler, *_flags(), *map(str, (*files, "-o", built := Path(folder, path.name), *libraries))]
            subprocess.run(command, check=True, capture_output=True, errors="replace", timeout=LONGEST_SECONDS)
            replace_file(path, built.read_bytes())
    except (OSError, subprocess.TimeoutExpired) as error:
        why = error.strerror if isinstance(error, OSError) else "It took too long"
        raise BuildError(f"The back end cannot be built with {compiler[0]}: {why}. {_REMEDY}") from None
    except subprocess.CalledProcessError as error:
        first = next((line for line in error.stderr.splitlines() if "error" in line), "it has failed")
        failure = BuildError(f"The back end cannot be built with {compiler[0]}: {first[-300:]}. {_REMEDY}")
        failure.output = error.stderr
        raise failure from None
