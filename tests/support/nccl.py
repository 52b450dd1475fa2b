"""A client that knows only NCCL, and finds it by name, as vLLM and JAX do."""

import ctypes
import os
import secrets
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np

from topocomm.polling import poll

TYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16")
OPS = ("sum", "prod", "max", "min", "avg")
SYSTEM_ERROR, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS = 2, 4, 5, 6, 7
_UNDEFINED = -(2**31)
address = ctypes.c_void_p


class NcclError(Exception):
    pass


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Config(ctypes.Structure):
    """ncclConfig_t as NCCL 2.18 has it."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("blocking", ctypes.c_int),
        ("others", ctypes.c_int * 3),
        ("network", ctypes.c_char_p),
        ("split_share", ctypes.c_int),
    )


@cache
def library():
    import cupy  # noqa: F401 - it finds the wheel's NCCL.
    from cupy.cuda import nccl  # noqa: F401

    (found := ctypes.CDLL("libnccl.so.2")).ncclGetLastError.restype = ctypes.c_char_p
    return found


def checked(result):
    if result not in (0, IN_PROGRESS):
        raise NcclError(result, library().ncclGetLastError(None).decode())
    return result


@contextmanager
def group():
    checked(library().ncclGroupStart())
    try:
        yield
    finally:
        checked(library().ncclGroupEnd())


def new_id():
    checked(library().ncclGetUniqueId(ctypes.byref(identity := UniqueId())))
    return identity


class Comm:
    """One rank, with a stream of its own."""

    def __init__(self, handle, device):
        import cupy

        self.handle, self.device = handle, cupy.cuda.Device(device)
        with self.device:
            self.stream = cupy.cuda.Stream(non_blocking=True)

    @classmethod
    def create(cls, identity, size, rank, device, blocks=True):
        comm = cls(address(), device)
        comm.device.use()
        config = Config(ctypes.sizeof(Config), 0xCAFEBEEF, 21800, blocks, (_UNDEFINED,) * 3, None, _UNDEFINED)
        checked(library().ncclCommInitRankConfig(ctypes.byref(comm.handle), size, identity, rank, ctypes.byref(config)))
        return comm

    @classmethod
    def for_all(cls, devices):
        handles = (address * len(devices))()
        checked(library().ncclCommInitAll(handles, len(devices), (ctypes.c_int * len(devices))(*devices)))
        return [cls(address(handle), device) for handle, device in zip(handles, devices, strict=True)]

    @property
    def rank(self):
        return self._number("ncclCommUserRank")

    @property
    def size(self):
        return self._number("ncclCommCount")

    @property
    def state(self):
        return self._number("ncclCommGetAsyncError")

    def ready(self):
        assert poll(lambda: self.handle and self.state != IN_PROGRESS, 200)
        checked(self.state)
        return self

    def failure(self):
        """Waits for one, and gives its code and its text."""
        assert poll(lambda: self.state, 60)
        return [self.state, library().ncclGetLastError(self.handle).decode()]

    def split(self, color, key=0):
        child = Comm(address(), self.device.id)
        checked(library().ncclCommSplit(self.handle, color, key, ctypes.byref(child.handle), None))
        return child

    def array(self, values):
        import cupy

        with self.device:
            (array := cupy.empty(values.shape, values.dtype)).set(np.ascontiguousarray(values), self.stream)
        return array

    def values(self, array):
        with self.device:
            return array.get(self.stream)

    def call(self, name, source, target, count, *op_and_root):
        """Of a send or a receive, one array is None."""
        arrays = [each for each in (source, target) if each is not None]
        numbers = (OPS.index(each) if isinstance(each, str) else each for each in op_and_root)
        pointers, kind = [address(each.data.ptr) for each in arrays], TYPES.index(arrays[0].dtype.name)
        function = getattr(library(), f"nccl{name}")
        checked(function(*pointers, ctypes.c_size_t(count), kind, *numbers, self.handle, address(self.stream.ptr)))

    def all_reduce(self, array, op="sum"):
        self.call("AllReduce", array, array, array.size, op)
        return array

    def destroy(self):
        checked(library().ncclCommDestroy(self.handle))

    def abort(self):
        checked(library().ncclCommAbort(self.handle))

    def _number(self, function):
        checked(getattr(library(), function)(self.handle, ctypes.byref(number := ctypes.c_int())))
        return number.value


def _note(name):
    return Path(os.environ["TOPOCOMM_CACHE_DIR"], f"{os.environ['TOPOCOMM_JOB']}-{name}")


def tell(name, data=b""):
    """Leaves a note for the job's other ranks."""
    (draft := _note(secrets.token_hex(8))).parent.mkdir(parents=True, exist_ok=True)
    draft.write_bytes(data)
    draft.replace(_note(name))


def hear(name):
    deadline = time.monotonic() + 120
    while not _note(name).exists():
        assert time.monotonic() < deadline, f"nobody has said {name}"
        time.sleep(0.002)
    return _note(name).read_bytes()


def meet(name):
    tell(f"{name}{os.environ['RANK']}")
    for other in range(int(os.environ["WORLD_SIZE"])):
        hear(f"{name}{other}")


def join(name="id", blocks=True):
    """The communicator of a job with a process for each rank. With too few GPUs, ranks share them."""
    import cupy

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if rank == 0:
        tell(name, bytes(new_id()))
    device = rank % cupy.cuda.runtime.getDeviceCount()
    return Comm.create(UniqueId.from_buffer_copy(hear(name)), size, rank, device, blocks)


def helper_pid():
    """Of this rank's helper, which has its environment."""
    marks = [f"\0{name}={os.environ[name]}\0".encode() for name in ("TOPOCOMM_JOB", "RANK")]
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if b"nccl/__main__.py" in (folder / "cmdline").read_bytes():
                variables = b"\0" + (folder / "environ").read_bytes()
                if all(each in variables for each in marks):
                    return int(folder.name)
    return None
