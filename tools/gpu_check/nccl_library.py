"""An NCCL program for `topocomm run`, alone or under a launcher. It checks sums and gathers, eagerly and in a graph."""

import ctypes

import cupy
import numpy as np

import topocomm
from tools.nccl_client import address_of, call, join, real_function

_FLOAT32, _SUM = 7, 0


def _count_wrong(comm: ctypes.c_void_p, rank: int, size: int, count: int) -> int:
    stream, pattern = cupy.cuda.Stream(non_blocking=True), np.arange(count, dtype=np.float32) % 251
    own, gathered = cupy.empty(count, np.float32), cupy.empty((size, count), np.float32)
    source, target, on = map(ctypes.c_void_p, (own.data.ptr, gathered.data.ptr, stream.ptr))

    def calls() -> None:
        call("ncclAllGather", source, target, ctypes.c_size_t(count), _FLOAT32, comm, on)
        call("ncclAllReduce", source, source, ctypes.c_size_t(count), _FLOAT32, _SUM, comm, on)

    graph, wrong = None, 0
    for step in range(4):
        expected = np.stack([pattern * (each + 1) + step for each in range(size)])
        own.set(expected[rank], stream)
        graph.launch(stream) if graph else calls()
        wrong += int((own.get(stream) != expected.sum(0)).sum() + (gathered.get(stream) != expected).sum())
        if step == 1:
            stream.begin_capture()
            calls()
            graph = stream.end_capture()
    return wrong


def main() -> None:
    if address_of("ncclAllReduce").value == real_function("ncclAllReduce").value:
        raise SystemExit("topocomm does not stand in front of NCCL.")
    with topocomm.init("cpu", timeout=60) as hosts:
        comm = join(hosts)
        wrong = hosts.all_reduce(sum(_count_wrong(comm, hosts.rank, hosts.size, count) for count in (4096, 50_001)))
        call("ncclCommDestroy", comm)
        if hosts.rank == 0:
            print(f"{hosts.size} ranks: {wrong} wrong values")
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
