"""The parts of the check, the most valuable first."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import NamedTuple

from tools import vgpu
from topocomm.runtime.cuda import nccl

_PYTHON = (sys.executable, "-m")
_MOST_PROCESSES = 4
# These need only pytest and Hypothesis. Other files import packages that may be missing.
_TESTS = (
    "tests/communicator",
    "tests/processes/test_gpus.py",
    "tests/processes/test_copy_engine.py",
    "tests/runtime/test_cuda_ordering.py",
)


class Part(NamedTuple):
    title: str
    seconds: float
    command: Sequence[str]
    # Why it cannot run here, if so.
    obstacle: str | None = None
    environment: Mapping[str, str] = {}


def _missing(*modules: str) -> str | None:
    return next((f"{name} is not installed" for name in modules if not find_spec(name)), None)


def parts(gpus: int, is_quick: bool) -> list[Part]:
    # Virtual GPUs move about a thousandth of what real ones do.
    small = is_quick or vgpu.is_active()
    launch = (*_PYTHON, "topocomm", "launch", "-n", str(max(2, min(gpus, _MOST_PROCESSES))), "--")
    collectives = (*_PYTHON, "tools.gpu_check.collectives", "--sizes", "8,64K" if small else "8,64K,1M,32M")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    memcheck = (sanitizer or "", "--error-exitcode", "1", "--report-api-errors", "no")
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    few = ("--rounds", "2", "--calls", "2") * small
    sweep = ("--all-paths", "--seconds", "30", *("--sizes", "1K,16K", "--rounds", "1") * small)
    tests = ("-q", "--tb=short", "-p", "no:cacheprovider", "-m", "any_gpu and not full", *("-k", "graphs") * is_quick)
    run, client = (*_PYTHON, "topocomm", "run", "--"), (*_PYTHON, "tools.gpu_check.nccl_library")
    no_nccl, on_one_gpu = None if nccl.version() else "NCCL is not installed", {}
    no_ranks = "NCCL before 2.30 needs two GPUs" if gpus < 2 and (nccl.version() or 0) < 23000 else None
    if gpus < 2:
        on_one_gpu["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
    return [
        Part("The machine", 20, (*_PYTHON, "topocomm", "topo")),
        Part("The default path in one process", 90, collectives),
        Part("The default path with a process for each rank", 90, (*launch, *collectives)),
        Part("The NCCL library with one rank", 40, (*run, *client), no_nccl),
        Part("The NCCL library, as measured", 90, (*run, *launch, *client), no_nccl or no_ranks, on_one_gpu),
        Part(
            "The NCCL library, with topocomm's kernels",
            90,
            (*run, *launch, *client),
            no_nccl or no_ranks,
            on_one_gpu | {"TOPOCOMM_ALGORITHM": "direct"},
        ),
        Part("doctor", 90, (*_PYTHON, "topocomm", "doctor")),
        Part(
            "The short kernel and the copy engine, in graphs",
            90,
            (*_PYTHON, "bench.replays", *few, *("--large", "256K", "--most-ranks", "2") * small),
        ),
        Part("The model's constants", 60, (*_PYTHON, "bench.one_gpu", *few, *("--size", "256K") * small)),
        Part(
            "Kernels, DMA, the CPU and each wire through host memory",
            90,
            (*_PYTHON, "bench.through_host", *("--sizes", "16K,128K", "--rounds", "1") * small),
        ),
        Part("The CPU's reducing loop", 30, (*_PYTHON, "bench.reducer", *("--size", "1M") * small)),
        Part("The host's time for a call", 40, (*_PYTHON, "bench.launch_overhead", *few)),
        Part("PyTorch", 90, (*launch, *_PYTHON, "tests.pytorch.every_operation"), _missing("torch"), {"TOPOCOMM": "1"}),
        Part("Against NCCL", 60, (*_PYTHON, "bench.sweep", *sweep), "NCCL needs two GPUs" if gpus < 2 else None),
        Part(
            "Each protocol against NCCL, in graphs",
            90,
            (*launch, *_PYTHON, "bench.protocols", *few, *("--sizes", "1K,16K") * small),
            "NCCL needs two GPUs" if gpus < 2 else None,
        ),
        # It runs one kernel at a time, so all the ranks share a GPU, and with it a kernel.
        Part(
            "compute-sanitizer",
            90,
            (*memcheck, *_PYTHON, "tools.gpu_check.collectives", "--sizes", "8,64K"),
            None if sanitizer else "it is not installed",
            {"CUDA_VISIBLE_DEVICES": first_gpu, "TOPOCOMM_PROBE": "0"},
        ),
        Part("The tests", 400, (*_PYTHON, "pytest", *tests, *_TESTS), _missing("pytest", "hypothesis")),
    ]
