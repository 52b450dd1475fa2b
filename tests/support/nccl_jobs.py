"""Jobs of NCCL programs, with topocomm in front."""

import numpy as np

from tests.support.nccl import group
from tests.support.ranks import on_ranks
from tests.support.values import assert_same_bits, whole_numbers
from tools import vgpu

# With this, topocomm takes every call that it can make, though nothing has been measured.
OURS = {"TOPOCOMM_ALGORITHM": "direct", "TOPOCOMM_PROBE": "0"}


def job(function, ranks, *arguments, env=OURS, machine="dgx1-v100", **keywords):
    return on_ranks(function, ranks, *arguments, env={"TOPOCOMM": "1", **env}, machine=machine, **keywords)


def reached_nccl():
    """The collectives that this process's NCCL has been given."""
    names = ("AllReduce", "Reduce", "ReduceScatter", "AllGather", "Broadcast")
    return sum(vgpu.calls()[f"nccl{name}"] for name in names)


def check_sum(comms, count=1000, seed=0):
    """One thread makes an all-reduce for these ranks of a communicator."""
    inputs = whole_numbers(comms[0].size, count, seed=seed)
    arrays = [comm.array(inputs[comm.rank]) for comm in comms]
    with group():
        for comm, array in zip(comms, arrays, strict=True):
            comm.all_reduce(array)
    for comm, array in zip(comms, arrays, strict=True):
        assert_same_bits(comm.ready().values(array), np.sum(inputs, 0))


def check_shift(comms, count=1000):
    """Each rank sends to the next, in one group with an all-reduce."""
    size, inputs = comms[0].size, whole_numbers(comms[0].size, count)
    arrays = [[comm.array(inputs[comm.rank]) for _ in range(3)] for comm in comms]
    with group():
        for comm, (sent, received, total) in zip(comms, arrays, strict=True):
            comm.call("Send", sent, None, count, (comm.rank + 1) % size)
            comm.all_reduce(total)
            comm.call("Recv", None, received, count, (comm.rank - 1) % size)
    for comm, (_, received, total) in zip(comms, arrays, strict=True):
        assert_same_bits([comm.values(received), comm.values(total)], [inputs[comm.rank - 1], np.sum(inputs, 0)])
