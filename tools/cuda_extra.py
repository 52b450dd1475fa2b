"""Prints the extra that this machine's GPUs need, `cuda12` or `cuda13`, or nothing if they need none."""

from importlib.util import find_spec

import pynvml

# CUDA 13 needs driver 580, and compiles for nothing older than Turing.
_CUDA_13, _TURING = 13000, (7, 5)


def extra() -> str:
    if find_spec("cupy"):
        return ""  # Two builds of CuPy in one environment overwrite each other.
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        capabilities = [pynvml.nvmlDeviceGetCudaComputeCapability(handle) for handle in handles]
        driver = pynvml.nvmlSystemGetCudaDriverVersion()
    except pynvml.NVMLError:
        return ""
    if not capabilities:
        return ""
    return "cuda13" if driver >= _CUDA_13 and min(capabilities) >= _TURING else "cuda12"


if __name__ == "__main__":
    print(extra())
