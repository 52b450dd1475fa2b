"""The NCCL executor. This starts NCCL's communicators; the C core makes the calls, and gives them a deadline."""

import ctypes
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np

from topocomm import config
from topocomm.bootstrap.base import Bootstrap
from topocomm.core.structs import array_of, c, point
from topocomm.errors import DeviceError
from topocomm.polling import poll
from topocomm.runtime.arithmetic import COPYING
from topocomm.runtime.cuda import api, kernels
from topocomm.runtime.cuda.gpus import Gpus
from topocomm.runtime.executor import CallKey, Executor, Prepared, Schedule
from topocomm.runtime.regions import Region
from topocomm.text import format_size

_POLL_SECONDS = 0.1
_LONGEST_START_SECONDS, _HANG_SECONDS = 120.0, 10.0
_TESTED_WORDS = 16 << 10
# ncclDataType_t and ncclRedOp_t.
_TYPES = {"i8": 0, "u8": 1, "i32": 2, "u32": 3, "i64": 4, "u64": 5, "f16": 6, "f32": 7, "f64": 8, "bf16": 9}
_OPS, _AVERAGE = {"sum": 0, "prod": 1, "max": 2, "min": 3}, 4


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class _RealNccl(ctypes.CDLL):
    """Its functions are NCCL's own, also where topocomm's library stands in front of those."""

    def __getitem__(self, name: str) -> Any:
        look_up = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)(("dlsym", ctypes.CDLL(None)))
        return self._FuncPtr(look_up(self._handle, name.encode()))


@cache
def _library() -> Any:
    """The NCCL of the program that this process helps, or else CuPy's, if any.

    Through ctypes, because CuPy holds the GIL while NCCL starts.
    """
    try:
        if path := config.variable(config.PROGRAMS_NCCL):
            return _RealNccl(path)
        api.cupy()
        from cupy.cuda import nccl

        return _RealNccl("libnccl.so.2") if nccl.available and nccl.get_version() else None
    except (DeviceError, ImportError, OSError, RuntimeError):
        return None


def version() -> int | None:
    found = ctypes.c_int()
    return found.value if _library() and not _library().ncclGetVersion(ctypes.byref(found)) else None


class NcclExecutor(Executor):
    """Each rank needs a GPU of its own."""

    def __init__(self, gpus: Gpus, size: int, timeout: float) -> None:
        self._gpus, self._size = gpus, size
        # By the position of an array among those of a call: memory for strided ones in graphs, and its bytes.
        self._for_graphs: dict[int, tuple[int, int]] = {}
        self._seconds = min(timeout / 2, _LONGEST_START_SECONDS)

    def unsupported(self, key: CallKey) -> str | None:
        scalar, combine, *_ = key.arithmetic
        if scalar not in _TYPES:
            return "NCCL lacks this type"
        if combine.endswith("mean"):
            return "NCCL's 16-bit average can underflow"
        if combine in ("min", "max") and "f" in scalar:
            return f"NCCL's {combine} drops NaN"
        return None

    def connect(self, bootstrap: Bootstrap, tests_links: bool) -> str | None:
        """Starts NCCL on all the ranks. Returns on all why it has not started, if so."""
        identity, makes_identity = _UniqueId(), bootstrap.rank == 0 and bootstrap.size > 1
        is_made = not makes_identity or not _library().ncclGetUniqueId(ctypes.byref(identity))
        if (shared := bootstrap.all_gather(bytes(identity).hex() if is_made else None)[0]) is None:
            return "it did not start (it found no network interface)"
        handles, problem = self._connect(_UniqueId.from_buffer_copy(bytes.fromhex(shared)), bootstrap.check_peers)
        for gpu, handle in zip(self._gpus.native, handles, strict=False):
            gpu.nccl = handle
        if problem := next(filter(None, bootstrap.all_gather(problem)), None):
            problem = f"it did not start ({problem})"
        elif tests_links and not all(bootstrap.all_gather(self._exchanges_correctly())):
            problem = "it uses a link that has failed its test, as this program had started it before"
        if problem:
            self.abort()
        return problem

    def abort(self) -> None:
        """Ends the communicators that the C core has not."""
        for gpu in (each for each in self._gpus.native if each.nccl):
            _library().ncclCommAbort(ctypes.c_void_p(gpu.nccl))
            gpu.nccl = None

    def prepare(self, key: CallKey, schedule: Schedule | None) -> Prepared:
        scalar, combine, divides, _ = key.arithmetic
        op = _AVERAGE if divides or combine == "mean" else _OPS[combine]
        prepared = Prepared.of(c.NCCL, key, nccl_type=_TYPES[scalar], nccl_op=op)
        prepared.nccl_scalars = 8 * key.dtype.itemsize // int(scalar.lstrip("biuf"))
        point(prepared, launches=(launches := array_of(c.Launch, (c.Launch() for _ in self._gpus.ordinals))))
        prepared.stage = partial(self._stage, launches, key)
        return prepared

    def _connect(self, identity: _UniqueId, check_peers: Callable[[], None]) -> tuple[list[int], str | None]:
        """This process's communicators, or why there are none."""
        library, ordinals, rank, status = _library(), self._gpus.ordinals, next(iter(self._gpus.devices)), list[int]()
        handles = (ctypes.c_void_p * len(ordinals))()

        def connect() -> None:
            with api.guarded("starting NCCL", ordinals[0]):
                if len(ordinals) == self._size:
                    status.append(library.ncclCommInitAll(handles, self._size, array_of(ctypes.c_int, ordinals)))
                else:
                    status.append(library.ncclCommInitRank(handles, self._size, identity, rank))

        # In a thread, because NCCL waits for ever for a rank that has died.
        (thread := threading.Thread(target=connect, name="topocomm NCCL", daemon=True)).start()
        deadline = time.monotonic() + self._seconds
        while thread.is_alive() and time.monotonic() < deadline:
            thread.join(_POLL_SECONDS)
            check_peers()
        if status == [0]:
            return list(handles), None
        describe: Callable[[int], bytes] = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int)(
            ("ncclGetErrorString", library)
        )
        return [], f"{describe(status[0]).decode() if status else f'no answer in {self._seconds:g} s'} on rank {rank}"

    def _exchanges_correctly(self) -> bool:
        """Every rank sends to every other. Nothing else can tell whether NCCL had read its variables before."""
        cupy, library, size, made = api.cupy(), _library(), self._size, list[Any]()
        words = np.arange(size * size * _TESTED_WORDS, dtype=np.int32).reshape(size, size, -1)
        for rank, ordinal in self._gpus.devices.items():
            with api.guarded("testing NCCL", ordinal):
                made.append((cupy.asarray(words[rank]), cupy.asarray(-words[rank])))
                cupy.cuda.get_current_stream().synchronize()
        library.ncclGroupStart()
        for gpu, arrays in zip(self._gpus.native, made, strict=True):
            for peer, (call, array) in product(
                range(size), zip((library.ncclSend, library.ncclRecv), arrays, strict=True)
            ):
                address, comm, stream = map(ctypes.c_void_p, (array[peer].data.ptr, gpu.nccl, gpu.side_stream))
                call(address, ctypes.c_size_t(_TESTED_WORDS), _TYPES["i32"], peer, comm, stream)
        streams = [api.stream_of(gpu.side_stream) for gpu in self._gpus.native]
        if library.ncclGroupEnd() or not poll(lambda: all(each.done for each in streams), _HANG_SECONDS):
            self.abort()
            return False
        return all((got.get() == words[:, rank]).all() for rank, (_, got) in zip(self._gpus.devices, made, strict=True))

    def _stage(
        self, launches: Any, key: CallKey, regions: list[Region], streams: Sequence[int]
    ) -> tuple[list[Region], object]:
        """NCCL takes no strides. The other ranks' arrays may have none, so such a rank cannot choose another path."""
        cuda, ranks, itemsize = api.cupy().cuda, len(streams), key.dtype.itemsize
        staging, memory = dict[Region, int](), list[Any]()
        for position, region in enumerate(regions):
            if not region.axes or region in staging:
                continue
            device = self._gpus.ordinals[position % ranks]
            with api.guarded("staging an array", device):
                # Now, as loading a kernel may wait for the GPU, and later NCCL's will be waiting there.
                launches[position % ranks] = kernels.load(device, COPYING, itemsize).launch()
                nbytes = region.length * itemsize
                if key.is_captured:
                    staging[region] = self._memory_for_graphs(position, device, nbytes)
                    continue
                try:
                    memory.append(cuda.alloc(nbytes))
                except cuda.memory.OutOfMemoryError:
                    raise DeviceError(
                        f"cuda:{device} has no room for {format_size(nbytes)}, to give NCCL a strided array."
                    ) from None
                # The pool may have taken that memory from an array that the current stream is still using.
                api.order_streams(cuda.get_current_stream().ptr, streams[position % ranks])
            staging[region] = memory[-1].ptr
        return [each._replace(staging=staging.get(each, 0)) for each in regions], memory

    def _memory_for_graphs(self, position: int, device: int, nbytes: int) -> int:
        """It lasts as long as the group, whose calls run one after another and so can share it."""
        if nbytes > self._for_graphs.get(position, (0, 0))[1]:
            length = 1 << (nbytes - 1).bit_length()
            self._for_graphs[position] = self._gpus.resources.memory(device, length), length
        return self._for_graphs[position][0]
