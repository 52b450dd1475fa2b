"""All-reduce of eight arrays in one process, against NumPy's add-then-copy."""

import tracemalloc
from functools import partial

import numpy as np
from numpy.typing import NDArray

import topocomm
from bench.timing import interleaved, machine

RANKS = 8
MIB = 1 << 20


def add_then_copy(arrays: list[NDArray[np.float32]]) -> None:
    """NumPy at its best: in place, with no temporary."""
    for other in arrays[1:]:
        np.add(arrays[0], other, out=arrays[0])
    for other in arrays[1:]:
        np.copyto(other, arrays[0])


def refill(arrays: list[NDArray[np.float32]]) -> None:
    for rank, array in enumerate(arrays):
        array.fill(rank)


def scratch_bytes(topology: str | None, arrays: list[NDArray[np.float32]]) -> int:
    """The peak of what a communicator allocates. Its scratch is a NumPy array, so tracemalloc sees it."""
    tracemalloc.start()
    with topocomm.Communicator(["cpu"] * RANKS, topology=topology) as communicator:
        communicator.all_reduce(arrays)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def main() -> None:
    print(f"Measured on {machine()}: float32 sum of {RANKS} arrays, in place, medians of interleaved rounds")
    topologies = {"no topology": None, "dgx1-v100 plan": "dgx1-v100"}
    communicators = {name: topocomm.Communicator(["cpu"] * RANKS, topology=each) for name, each in topologies.items()}
    for nbytes, rounds in ((4 * MIB, 200), (64 * MIB, 20)):
        arrays = [np.empty(nbytes // 4, np.float32) for _ in range(RANKS)]
        rivals = {name: partial(each.all_reduce, arrays) for name, each in communicators.items()}
        seconds = interleaved({"NumPy": partial(add_then_copy, arrays), **rivals}, rounds, 1, partial(refill, arrays))
        print(f"{nbytes // MIB:3d} MiB  {'NumPy':15}{seconds['NumPy'] * 1e3:8.2f} ms")
        for name, topology in topologies.items():
            speed_up, scratch = seconds["NumPy"] / seconds[name], scratch_bytes(topology, arrays) / MIB
            print(f"{'':9}{name:15}{seconds[name] * 1e3:8.2f} ms  {speed_up:.2f}x NumPy  {scratch:.1f} MiB of scratch")


if __name__ == "__main__":
    main()
