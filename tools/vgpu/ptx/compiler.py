"""Run the C++ compiler on a translated module."""

import platform
import tempfile
from pathlib import Path

from .. import cache
from .parser import parse
from .translator import translate

_HERE = Path(__file__).parent
_ABI = _HERE.parent / "native" / "kernel" / "abi.h"
# Contraction would fuse a multiplication and an addition that the PTX rounds separately.
_FLAGS = ("-std=c++20", "-O1", "-w", "-pipe", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing")
_NO_RUNTIME = ("-fno-rtti", "-nodefaultlibs", "-lm", "-lc", "-lgcc")


def kernel_cache() -> Path:
    """The folder for modules compiled by this version of the translator."""
    key = cache.digest(platform.machine(), _ABI, *sorted(_HERE.glob("*.py")), *sorted(_HERE.glob("*.h")))
    return cache.root() / f"kernels-{key}"


def compile_module(ptx: str, library: Path) -> None:
    source = translate(parse(ptx))
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        output = Path(scratch, library.name)
        includes = (f"-I{_HERE}", f"-I{_ABI.parent}")
        cache.run_tool("g++", *_FLAGS, *includes, "-xc++", "-", "-o", output, *_NO_RUNTIME, stdin=source)
        output.replace(library)
