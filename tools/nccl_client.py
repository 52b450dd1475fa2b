"""Calls NCCL by name, as vLLM does, for the hardware check and the benchmarks."""

import ctypes
from functools import cache
from typing import Any

import cupy
import numpy as np

from topocomm import ProcessCommunicator


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


@cache
def library() -> Any:
    # CuPy finds the one in NVIDIA's wheel.
    from cupy.cuda import nccl

    nccl.get_version()
    (found := ctypes.CDLL("libnccl.so.2")).ncclGetLastError.restype = ctypes.c_char_p
    return found


def address_of(name: str) -> ctypes.c_void_p:
    return ctypes.cast(library()[name], ctypes.c_void_p)


def real_function(name: str) -> ctypes.c_void_p:
    """NCCL's own, even with topocomm in front."""
    look_up = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)(("dlsym", ctypes.CDLL(None)))
    return ctypes.c_void_p(look_up(library()._handle, name.encode()))


def call(name: str, *arguments: object) -> None:
    if status := library()[name](*arguments):
        raise RuntimeError(f"{name} gave {status}: {library().ncclGetLastError(None).decode()}")


def join(hosts: ProcessCommunicator) -> ctypes.c_void_p:
    """A communicator of these ranks, whose GPU it makes current. With too few GPUs, ranks share them."""
    cupy.cuda.Device(hosts.rank % cupy.cuda.runtime.getDeviceCount()).use()
    identity, comm = _UniqueId(), ctypes.c_void_p()
    if hosts.rank == 0:
        call("ncclGetUniqueId", ctypes.byref(identity))
    hosts.broadcast(np.frombuffer(memoryview(identity), np.uint8), root=0)
    call("ncclCommInitRank", ctypes.byref(comm), hosts.size, identity, hosts.rank)
    return comm
