"""What the stand-in driver runs for a module that is not in the cache: python -m tools.vgpu.ptx PTX LIBRARY."""

import sys
from pathlib import Path

from ..errors import VgpuError
from .compiler import compile_module

if __name__ == "__main__":
    try:
        compile_module(Path(sys.argv[1]).read_text(errors="replace"), Path(sys.argv[2]))
    except VgpuError as error:
        sys.exit(str(error))
