"""Give this process virtual GPUs, and ask what it has done with them."""

import atexit
import ctypes
import importlib
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from . import build, faults, journal, launcher, relink, session
from .errors import VgpuError
from .machine import Machine, load
from .options import Options

# In the order of Work::Kind in native/streams.h.
_NODE_KINDS = ("other", "kernel", "copy", "memset", "host function", "event wait", "event record")


class Node(NamedTuple):
    """A node of a graph. Only a kernel has a name. The dependencies are places in the graph's list of nodes."""

    kind: str
    name: str
    dependencies: list[int]


class Launch(NamedTuple):
    """A kernel's name, and the attributes that it was launched with."""

    kernel: str
    is_remote: bool = False
    is_dependent: bool = False


@dataclass
class _State:
    core: ctypes.CDLL | None = None
    activated: Machine | None = None
    folder: Path | None = None
    # Resetting moves this mark instead of the counters, so the launcher's report stays complete.
    baseline: journal.Counters | None = None
    earlier_launches: Counter[Launch] = field(default_factory=Counter)


_state = _State()


def has_real_gpu() -> bool:
    """Whether this computer has an NVIDIA GPU. It loads no library, so virtual GPUs can still be activated."""
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/libcuda.so.1").exists()


def is_active() -> bool:
    """Whether this process has virtual GPUs, from `activate` or from the launcher."""
    return _state.activated is not None or session.VARIABLE in os.environ


def activate(machine: str | Path) -> None:
    """Give this process, but not the programs it starts, a machine's GPUs. Under the launcher this does nothing."""
    if session.VARIABLE in os.environ:
        return
    chosen = faults.apply(load(machine))
    if _state.activated is not None:
        if chosen != _state.activated:
            raise VgpuError("this process already has another virtual machine; use the launcher for a second one")
        return
    if relink.PACKAGE in sys.modules or getattr(sys.modules.get("pynvml"), "nvmlLib", None):
        raise VgpuError("activate the virtual GPUs before CuPy is imported or NVML is initialised")

    libraries, overlay = build.libraries(), relink.overlay()
    folder = Path(tempfile.mkdtemp(prefix="vgpu-"))
    session.create(folder, chosen, Options())
    # Once loaded, a library is found by its name, with no search path for a child to inherit.
    for name in build.STAND_INS:
        ctypes.CDLL(str(libraries / name))
    _state.activated, _state.folder = chosen, folder
    _core().vgpu_attach(bytes(folder))
    atexit.register(_close, folder, os.getpid())
    os.environ.update(session.cupy_environment())
    # The package remembers where it was found. The path must not keep it: multiprocessing hands that to children.
    sys.path.insert(0, str(overlay))
    importlib.import_module(relink.PACKAGE)
    sys.path.remove(str(overlay))


@contextmanager
def inherited_by_children() -> Iterator[None]:
    """Programs that are started within this block get the GPUs that `activate` gave this process."""
    if _state.folder is None:
        yield
        return
    # The module path too, as some programs hand theirs on in place of PYTHONPATH.
    path = [str(relink.overlay()), *sys.path]
    with patch.dict(os.environ, launcher.environment_for(_state.folder, Options())), patch.object(sys, "path", path):
        yield


def take_problems() -> list[str]:
    """This process's races and misuses since the last call. Taken problems do not fail the launcher."""
    problems: bytes = _core().vgpu_take_problems()
    return problems.decode(errors="replace").splitlines()


def calls() -> Counter[str]:
    """How often each CUDA entry point has been called."""
    return _counters().calls - (_state.baseline or journal.Counters()).calls


def link_bytes() -> dict[tuple[str, str], int]:
    """The bytes sent over each directed link that carried any. GPUs are numbered as by NVML."""
    return dict(_counters().link_bytes - (_state.baseline or journal.Counters()).link_bytes)


def launches() -> Counter[Launch]:
    """How often each kernel has been launched or captured. Replays are not counted."""
    return _all_launches() - _state.earlier_launches


def nodes_of(graph: Any) -> list[Node]:
    """The nodes of CuPy's graph, or of the graph with this handle, in the order in which they were made."""
    lines: bytes | None = _core().vgpu_nodes_of(ctypes.c_void_p(getattr(graph, "graph", graph)))
    if lines is None:
        raise VgpuError("the graph was destroyed, or never created")
    nodes = []
    for line in lines.decode().splitlines():
        number, name, *dependencies = line.split("\t")
        kind = _NODE_KINDS[int(number)]
        nodes.append(Node(kind, name.split()[-1] if kind == "kernel" else "", sorted(map(int, dependencies))))
    return nodes


def take_largest_grid() -> int:
    """The most blocks of any launch since the last call."""
    return int(_core().vgpu_take_largest_grid())


def reset_counters() -> None:
    _state.baseline, _state.earlier_launches = _counters(), _all_launches()


def reseed(seed: int) -> None:
    """Start this process's random schedule of operations and blocks again from a seed."""
    _core().vgpu_reseed(ctypes.c_uint64(seed))


def allocated_bytes(device: int) -> int:
    """The bytes that this process holds from cudaMalloc on a CUDA device, CuPy's pool included."""
    count: int = _core().vgpu_allocated_bytes(device)
    if count < 0:
        raise VgpuError(f"there is no CUDA device {device}")
    return count


def _counters() -> journal.Counters:
    return journal.read_counters([Path(os.fsdecode(_core().vgpu_settled_counters()))])


def _all_launches() -> Counter[Launch]:
    counts: Counter[Launch] = Counter()
    for line in _core().vgpu_launches().decode().splitlines():
        kernel, remote, dependent, count = line.split("\t")
        counts[Launch(kernel, remote == "1", dependent == "1")] += int(count)
    return counts


def _core() -> ctypes.CDLL:
    if not is_active():
        raise VgpuError("this process has no virtual GPUs: call activate(), or use the launcher")
    if _state.core is None:
        _state.core = ctypes.CDLL(build.CORE)
        _state.core.vgpu_take_problems.restype = ctypes.c_char_p
        _state.core.vgpu_settled_counters.restype = ctypes.c_char_p
        _state.core.vgpu_launches.restype = ctypes.c_char_p
        _state.core.vgpu_nodes_of.restype = ctypes.c_char_p
        _state.core.vgpu_allocated_bytes.restype = ctypes.c_int64
    return _state.core


def _close(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        for problem in take_problems():
            print(f"vgpu: {problem}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
