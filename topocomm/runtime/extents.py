"""Hands out parts of a range of memory, and takes each back when its lease is dropped."""

from collections import deque
from collections.abc import Callable


class Lease:
    def __init__(self, start: int, stop: int, was_used: bool, end: Callable[[int, int], None]) -> None:
        self.start, self.stop, self.was_used, self._end = start, stop, was_used, end

    def __del__(self) -> None:
        self._end(self.start, self.stop)


class Extents:
    def __init__(self, nbytes: int, alignment: int, on_return: Callable[[int, int], None] | None = None) -> None:
        self._alignment, self._on_return = alignment, on_return
        self._free = [(0, nbytes)]
        self._untouched_from = 0
        # The garbage collector may drop a lease in the middle of `take`, so returns only queue up.
        self._returned: deque[tuple[int, int]] = deque()

    def take(self, nbytes: int) -> Lease | None:
        """The first part that fits."""
        self._merge()
        nbytes = -(-nbytes // self._alignment) * self._alignment
        for index, (start, stop) in enumerate(self._free):
            if stop - start >= nbytes:
                self._free[index : index + 1] = [(start + nbytes, stop)] if stop - start > nbytes else []
                was_used, self._untouched_from = start < self._untouched_from, max(self._untouched_from, start + nbytes)
                return Lease(start, start + nbytes, was_used, self._give_back)
        return None

    def _give_back(self, start: int, stop: int) -> None:
        if self._on_return:
            self._on_return(start, stop)
        self._returned.append((start, stop))

    def _merge(self) -> None:
        merged: list[tuple[int, int]] = []
        for start, stop in sorted(self._free + [self._returned.pop() for _ in range(len(self._returned))]):
            merged.append((merged.pop()[0] if merged and merged[-1][1] == start else start, stop))
        self._free = merged
