"""Under mpirun: makes random calls through topocomm and through mpi4py, and compares the results."""

import math
import random

import numpy as np
from mpi4py import MPI

import topocomm
from tests.support.values import COLLECTIVES, assert_same_bits, call_of, uneven_case

WORLD = MPI.COMM_WORLD
OPS = {"sum": MPI.SUM, "min": MPI.MIN, "max": MPI.MAX, "prod": MPI.PROD}
# MPI has no 16-bit floats.
DTYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8", "c8", "c16"]


def small_numbers(ranks, shape, dtype, seed):
    """No order of reduction rounds these, and no MPI saturates them."""
    return list(np.random.default_rng(seed).integers(1, 3, (ranks, *shape)).astype(dtype))


def by_mpi(collective, own, op, root, counts):
    rank, row = WORLD.rank, math.prod(own.shape[1:])

    def rows(count):
        return np.zeros((count, *own.shape[1:]), own.dtype)

    def sized(array, lengths):
        return [array, [length * row for length in lengths]]

    if collective == "all_reduce":
        WORLD.Allreduce(own, result := own.copy(), op)
    elif collective == "reduce":
        WORLD.Reduce(own, result := own.copy(), op, root)
    elif collective == "broadcast":
        WORLD.Bcast(result := own.copy(), root)
    elif collective == "all_gather":
        WORLD.Allgatherv(own, sized(result := rows(sum(counts)), counts))
    elif collective == "gather":
        WORLD.Gatherv(own, sized(result := rows(sum(counts)), counts), root)
        return result if rank == root else None
    elif collective == "scatter":
        WORLD.Scatterv(sized(own, counts), result := rows(counts[rank]), root)
    elif collective == "reduce_scatter":
        WORLD.Reduce_scatter(own, result := rows(counts[rank]), [length * row for length in counts], op)
    else:
        incoming = [each[rank] for each in counts]
        WORLD.Alltoallv(sized(own, counts[rank]), sized(result := rows(sum(incoming)), incoming))
    return result


def main():
    chooser = random.Random(WORLD.size)
    with topocomm.init("cpu", timeout=100) as comm:
        assert (comm.rank, comm.size) == (WORLD.rank, WORLD.size)
        for seed, collective in enumerate(COLLECTIVES * 25):
            dtype, root = np.dtype(chooser.choice(DTYPES)), chooser.randrange(comm.size)
            op = chooser.choice(["sum", "prod"] if dtype.kind == "c" else list(OPS))
            row_shape = tuple(chooser.randint(1, 5) for _ in range(chooser.randint(0, 2)))
            inputs, counts = uneven_case(
                collective, comm.size, chooser.choice([2, 50, 9000]), row_shape, dtype, seed, small_numbers
            )
            own_counts = counts[comm.rank] if collective == "all_to_all" else counts
            ours = getattr(comm, collective)(inputs[comm.rank].copy(), **call_of(collective, op, root, own_counts))
            theirs = by_mpi(collective, inputs[comm.rank], OPS[op], root, counts)
            if theirs is None:
                assert ours is None
            else:
                assert_same_bits(ours, theirs)
        comm.barrier()
        if comm.rank == 0:
            print("agreed")


if __name__ == "__main__":
    main()
