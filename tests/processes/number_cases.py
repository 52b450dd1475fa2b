"""Calls on numbers that are the same on the host, on GPUs and across machines. They need three ranks."""

import numpy as np
import pytest

from tests.support.cases import placed
from tests.support.values import assert_same_bits, left_to_right, noise
from topocomm import MismatchError


def assert_same_number(actual, expected):
    assert (type(actual), actual) == (type(expected), expected)


def numbers_keep_their_kind(comm):
    rank = comm.rank
    for values, op, expected in [
        ([1, 20, 300], "sum", 321),
        ([1, 2, 4], "avg", 7 / 3),
        ([2**62, 2**63, -5], "prod", -5 * 2**125),
        ([0.5, -1.5, 0.25], "min", -1.5),
        ([1j, 2, 3.5], "sum", 5.5 + 1j),
        ([False, True, True], "sum", 2),
        ([False, True, False], "max", True),
        ([True, True, False], "min", False),
        ([1, 0.5, np.float32(2)], "sum", 3.5),
        ([np.int64(-1), np.uint64(2**64 - 1), True], "sum", 2**64 - 1),
        ([np.int8(100), np.int8(100), np.int8(-90)], "sum", np.int8(110)),
    ]:
        assert_same_number(comm.all_reduce(values[rank], op), expected)
        assert_same_number(comm.reduce(values[rank], op, root=1), expected if rank == 1 else values[rank])
    values = noise(3, (), np.float32)
    assert_same_number(comm.all_reduce(values[rank][()]), left_to_right(values)[()])
    assert_same_number(comm.broadcast([None, 0, np.float16(1.5)][rank], root=2), np.float16(1.5))
    assert_same_bits(comm.all_gather(10 + rank), [10, 11, 12])
    gathered = comm.gather(np.float32(rank), root=1)
    assert gathered is None if rank != 1 else (gathered.dtype, gathered.tolist()) == (np.float32, [0, 1, 2])
    assert_same_number(comm.scatter([7, 2.5, True] if rank == 2 else None, root=2), [7, 2.5, True][rank])
    out = np.zeros(()) if rank else None
    assert comm.all_reduce(np.float64(rank + 1), out=out) == 6
    assert out is None or out == 6
    works = [comm.all_reduce(rank + step, async_op=True) for step in range(3)]
    assert [work.wait() for work in reversed(works)] == [9, 6, 3]
    assert all(work.is_completed() for work in works)


def bad_numbers_are_refused_by_all(comm):
    rank = comm.rank
    with pytest.raises(OverflowError, match="reduce: The sum does not fit int32"):
        comm.reduce(np.int32(2**30 + rank))
    with pytest.raises(OverflowError, match=f"float64 cannot hold {2**60 + 1}"):
        comm.all_gather([2**60 + 1, 0.5, 1][rank])
    with pytest.raises(MismatchError if rank else OverflowError, match="has 301 bits"):
        comm.all_reduce(1 if rank else 2**300)
    with pytest.raises(MismatchError, match="rank 2 passed op=max"):
        comm.all_reduce(1.0, "max" if rank == 2 else "sum")
    with pytest.raises(MismatchError, match="rank 0 passed root=1"):
        comm.broadcast(1.0, root=int(rank == 0))
    with pytest.raises(MismatchError, match="To receive an array, pass one"):
        comm.broadcast(None if rank else placed(comm, np.zeros(4)))
    with pytest.raises(MismatchError, match="rank 1 passed the type uint8, but ranks 0 and 2 passed the type number"):
        comm.all_gather(placed(comm, np.zeros(32, np.uint8)) if rank == 1 else 1)
    with pytest.raises(MismatchError, match="rank 0 passed the type number, but ranks 1 and 2 passed the type float32"):
        comm.all_reduce(placed(comm, np.ones((), np.float32)) if rank else np.float32(1))
    with pytest.raises(ValueError, match="The root passed 2 numbers"):
        comm.scatter(None if rank else [1, 2])
    assert comm.all_reduce(rank) == 3
