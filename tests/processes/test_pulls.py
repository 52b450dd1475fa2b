"""Large data that only moves is read from the peers' own arrays, or else goes through scratch, with the same result."""

import ctypes
import os

import numpy as np
import pytest

import topocomm
from tests.support.ranks import on_ranks, raised
from tests.support.values import assert_same_bits, noise

COUNT, CALLS = 100_003, 11
_PR_SET_DUMPABLE = 4


def moving(hindrance):
    with topocomm.init("cpu") as comm:
        own, size = comm.rank, comm.size
        if hindrance == "forbidden":
            ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
        for seed in range(CALLS):
            inputs = noise(size, (size, COUNT), "float32", seed=seed)
            mine = np.repeat(inputs[own], 2, 1)[:, ::2] if hindrance == "strided" and own else inputs[own]
            assert_same_bits(comm.all_to_all(mine), np.stack([each[own] for each in inputs]))
            assert_same_bits(comm.all_gather(mine), np.concatenate(inputs))
            assert_same_bits(comm.scatter(mine, root=seed % size), inputs[seed % size][own : own + 1])
            if (whole := comm.gather(mine, root=1)) is not None:
                assert_same_bits(whole, np.concatenate(inputs))
            # One rank's call is of a size that may be pulled, and they must stay in step afterwards.
            assert "MismatchError" in raised(comm.all_gather, mine if own else mine[:1, :9])
    return True


def without_privileges(hindrance):
    if hindrance == "forbidden" and not os.getuid():
        # Root may read any process, but not once it has given up its capabilities.
        assert not ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
    return moving(hindrance)


@pytest.mark.parametrize("hindrance", [None, "strided", "forbidden"])
def test_every_way_gives_the_same_values(hindrance):
    assert on_ranks(without_privileges, 3, hindrance) == [True] * 3
