"""One rank of bench/processes.py. It runs under an MPI's launcher, and rank 0 prints the times as JSON."""

import json
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from mpi4py import MPI

import topocomm

Rivals = dict[str, Callable[[int], None]]

# From here on, a call with fresh data is timed alone, on arrays that have just been written. Others are in batches.
_ALONE_BYTES = 128 << 10
_BATCH = 2000


def _repeated(function: Callable[..., object], *arguments: object, **keywords: object) -> Callable[[int], None]:
    """Compiled, so that the loop makes the very call that a user would write."""
    given = {f"a{index}": each for index, each in enumerate(arguments)}
    listed = ", ".join([*given, *(f"{name}={name}" for name in keywords)])
    scope: dict[str, Any] = {"function": function, **given, **keywords}
    exec(f"def run(calls):\n for _ in range(calls): function({listed})", scope)
    run: Callable[[int], None] = scope["run"]
    return run


def _rivals(comm: Any, collective: str, whole: Any, part: Any, shared: list[Any]) -> Rivals:
    mpi, tensor, piece = MPI.COMM_WORLD, torch.from_numpy(whole), torch.from_numpy(part)
    if collective == "all_reduce":
        ours = [_repeated(comm.all_reduce, each) for each in (whole, shared[0])]
        peers = [_repeated(mpi.Allreduce, MPI.IN_PLACE, whole), _repeated(dist.all_reduce, tensor)]
    elif collective == "broadcast":
        ours = [_repeated(comm.broadcast, each) for each in (whole, shared[0])]
        peers = [_repeated(mpi.Bcast, whole), _repeated(dist.broadcast, tensor, 0)]
    elif collective == "all_gather":
        ours = [_repeated(comm.all_gather, small, out=large) for large, small in ((whole, part), shared)]
        peers = [_repeated(mpi.Allgather, part, whole), _repeated(dist.all_gather_single, tensor, piece)]
    elif collective == "all_to_all":
        ours = [_repeated(comm.all_to_all, source, out=target) for source, target in ((whole, part), shared)]
        peers = [_repeated(mpi.Alltoall, whole, part), _repeated(dist.all_to_all_single, piece, tensor)]
    else:
        ours = [_repeated(comm.reduce_scatter, large, out=small) for large, small in ((whole, part), shared)]
        peers = [_repeated(mpi.Reduce_scatter_block, whole, part), _repeated(dist.reduce_scatter_single, piece, tensor)]
    # Each rank reads and writes its array once, with no communication: what memory alone allows.
    floor = _repeated(np.negative, whole, whole)
    return dict(zip(("topocomm", "topocomm.empty", "mpi", "gloo", "memory"), (*ours, *peers, floor), strict=True))


def _measure(comm: Any, collective: str, nbytes: int, back_to_back: bool) -> dict[str, float]:
    count, parts = nbytes // 4, 1 if collective == "all_to_all" else comm.size
    whole, part = np.zeros(count, np.float32), np.zeros(max(1, count // parts), np.float32)
    shared = [comm.empty(len(whole)), comm.empty(len(part))]
    rivals = _rivals(comm, collective, whole, part, shared)
    # Each rank copies a message that its neighbour has just written. As much must pass between the cores of a pair.
    window = MPI.Win.Allocate_shared(nbytes, comm=MPI.COMM_WORLD)
    buffers: list[Any] = [window.Shared_query((comm.rank + n) % comm.size)[0] for n in (0, 1)]
    own, theirs = (np.frombuffer(each, np.float32, count) for each in buffers)
    rivals["transfer"] = _repeated(np.copyto, whole, theirs)
    written = {"topocomm.empty": shared, "transfer": [whole, own]}
    is_alone = nbytes >= _ALONE_BYTES and not back_to_back
    batch = 1 if is_alone else max(2, min(_BATCH, (32 << 20) // nbytes))
    rounds = 15 if not is_alone else max(9, min(201, (1 << 30) // nbytes // 2))
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    # topocomm's first calls of a size try several ways to copy.
    for name in ("topocomm", "mpi"):
        rivals[name](10)
    for number in range(rounds + 2):
        for name, run in rivals.items():
            # Gloo is far behind, and its threads disturb whoever comes next.
            if name == "gloo" and number > 4:
                continue
            calls = min(batch, 20) if name == "gloo" else batch
            for array in written.get(name, (whole, part)):
                array.fill(comm.rank if calls == 1 else 0)
            # Each rival's own barrier, as a rank that spins in one library would starve one that yields in another.
            (comm.barrier if name.startswith("topocomm") else MPI.COMM_WORLD.Barrier)()
            started = time.perf_counter()
            run(calls)
            samples[name].append((time.perf_counter() - started) / calls)
            comm.barrier()
    window.Free()
    slowest = {name: comm.all_reduce(np.array(seconds[2:]), "max") for name, seconds in samples.items()}
    return {name: median(seconds.tolist()) for name, seconds in slowest.items()}


def main() -> None:
    store, cases = sys.argv[1], json.loads(sys.argv[2])
    torch.set_num_threads(1)
    with topocomm.init("cpu") as comm:
        dist.init_process_group("gloo", f"file://{store}", rank=comm.rank, world_size=comm.size)
        results = [_measure(comm, *case) for case in cases]
        dist.destroy_process_group()
        if comm.rank == 0:
            print(json.dumps(results))


if __name__ == "__main__":
    main()
