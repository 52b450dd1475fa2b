"""Memory that grows without being copied: a process's own, or a part of a file that several share."""

import ctypes
import mmap
import weakref

from topocomm.core import _native
from topocomm.text import format_size

_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
# Linux's numbers, for which not every build of Python has a name.
_PUNCH_HOLE, _MADV_HUGEPAGE, _MADV_NOHUGEPAGE = 3, 14, 15
# Random rows miss the TLB far less on huge pages. Linux keeps them whole in a mapping whose size is a multiple of them.
_HUGE_PAGE_BYTES, _HUGE_FROM_BYTES = 2 << 20, 4 << 20

# Each has this much of a shared file, which is sparse.
SPAN_BYTES = 1 << 40


class GrowableMapping:
    """A mapping that starts as zeros, and takes memory only where it is written. It needs no descriptor of its own.

    One that `is_sparse` will have gaps that are never written, so it takes no huge pages.
    """

    def __init__(self, file: int = -1, number: int = 0, is_sparse: bool = False) -> None:
        self._file, self._offset, self._is_sparse = file, number * SPAN_BYTES, is_sparse
        self._mapping = (ctypes.c_uint64 * 2)()
        weakref.finalize(self, _unmap, self._mapping).atexit = False

    def reach(self, nbytes: int) -> int:
        """The address, which holds until it has to grow again."""
        address, mapped = self._mapping
        if nbytes <= mapped and address:
            return int(address)
        wanted = max(nbytes, mapped * 3 // 2, 1)
        page = _HUGE_PAGE_BYTES if wanted >= _HUGE_FROM_BYTES else mmap.PAGESIZE
        size = -(-wanted // page) * page
        if size > SPAN_BYTES:
            raise MemoryError(f"There is no room for {format_size(size)}: the most is {format_size(SPAN_BYTES)}.")
        try:
            _native.remap(ctypes.addressof(self._mapping), size, self._file, self._offset)
        except OSError as error:
            raise MemoryError(f"There is no room for {format_size(size)}: {error.strerror}.") from None
        address = self._mapping[0]
        if size >= _HUGE_FROM_BYTES:
            _libc.madvise(address, size, _MADV_NOHUGEPAGE if self._is_sparse else _MADV_HUGEPAGE)
        return int(address)

    def zero(self, start: int = 0, end: int = SPAN_BYTES) -> None:
        """Sets these bytes to zero, and gives back the memory of whole pages, in every process."""
        if self._file >= 0:
            if start < end and _libc.fallocate(self._file, _PUNCH_HOLE, self._offset + start, end - start):
                raise OSError(ctypes.get_errno(), "shared memory could not be cleared")
            return
        address, end = self._mapping[0], min(end, self._mapping[1])
        if start >= end:
            return
        first = min(end, start + -start % mmap.PAGESIZE)
        last = max(first, end - end % mmap.PAGESIZE)
        ctypes.memset(address + start, 0, first - start)
        ctypes.memset(address + last, 0, end - last)
        if first < last and _libc.madvise(address + first, last - first, mmap.MADV_DONTNEED):
            ctypes.memset(address + first, 0, last - first)


def _unmap(mapping: "ctypes.Array[ctypes.c_uint64]") -> None:
    _native.remap(ctypes.addressof(mapping), 0, -1, 0)
