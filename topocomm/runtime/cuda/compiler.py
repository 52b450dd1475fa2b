"""Compiles kernels with NVRTC, and keeps the machine code beside CuPy's. It needs no context on a GPU."""

import hashlib
import os
import threading
from contextlib import suppress
from pathlib import Path

from topocomm import config
from topocomm.errors import DeviceError
from topocomm.files import replace_file
from topocomm.runtime.cuda import api

# NVRTC fails if two threads make its first call together.
_compiling = threading.Lock()


def machine_code(device: int, source: str, flags: tuple[str, ...]) -> bytes:
    cuda = api.cupy().cuda
    with _compiling:
        architecture = min(api.compute_capability(device), max(cuda.nvrtc.getSupportedArchs()))
        key = repr((source, flags, architecture, cuda.nvrtc.getVersion(), config.variable("CUPY_COMPILE_WITH_PTX")))
        folder = os.path.expanduser(config.variable("CUPY_CACHE_DIR") or "~/.cupy/kernel_cache")
        path = Path(folder, f"topocomm-{_digest(key.encode()).hex()}")
        with suppress(OSError):
            digest, code = (stored := path.read_bytes())[:32], stored[32:]
            if digest == _digest(code):
                return code
        try:
            code = cuda.compiler.compile_using_nvrtc(source, flags, str(architecture), cache_in_memory=True)[0]
        except (cuda.compiler.CompileException, cuda.nvrtc.NVRTCError) as error:
            raise DeviceError(
                f"The kernels do not compile for {api.device_name(device)}: {error}\n"
                "A P100 or V100 needs the cuda12 extra, as CUDA 13 has dropped them."
            ) from error
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, _digest(code) + code)
        return bytes(code)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
