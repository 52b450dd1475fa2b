"""Times each protocol beside NCCL inside replayed graphs, as decoding makes its calls. Start a process for each GPU."""

import argparse
import os
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median
from typing import Any

import cupy
import numpy as np
from cupy.cuda import nccl

import topocomm
from topocomm import config
from topocomm.api.base import world_of
from topocomm.text import format_size, parse_size

AllReduce = Callable[[Any, Any], object]


def _protocol(name: str, stack: ExitStack) -> tuple[topocomm.ProcessCommunicator, AllReduce]:
    os.environ["TOPOCOMM_PROTOCOL"] = name
    comm = stack.enter_context(topocomm.init("cuda", engine="fused", timeout=60))
    return comm, lambda array, out: comm.all_reduce(array, out=out)


def _nccl(comm: topocomm.ProcessCommunicator) -> AllReduce:
    own = nccl.get_unique_id().hex() if comm.rank == 0 else None
    rank = nccl.NcclCommunicator(comm.size, bytes.fromhex(_gathered(comm, own)[0]), comm.rank)

    def all_reduce(array: Any, out: Any) -> None:
        stream = cupy.cuda.get_current_stream().ptr
        rank.allReduce(array.data.ptr, out.data.ptr, array.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream)

    return all_reduce


def _gathered(comm: topocomm.ProcessCommunicator, value: object) -> list[Any]:
    return world_of(comm).group.all_gather(value, "the benchmark's gather")


def _row(comm: topocomm.ProcessCommunicator, rivals: dict[str, AllReduce], nbytes: int, given: Any) -> dict[str, Any]:
    """Each rival's median seconds for a call on the slowest rank, or None if its sum is wrong."""
    stream, pattern = cupy.cuda.get_current_stream(), np.resize(np.arange(1009, dtype=np.float32), nbytes // 4)
    array, graphs = cupy.asarray(pattern), {}
    outs, samples = {name: cupy.empty_like(array) for name in rivals}, {name: list[float]() for name in rivals}
    for name, call in rivals.items():
        call(array, outs[name])
        stream.synchronize()
        stream.begin_capture()
        for _ in range(given.calls):
            call(array, outs[name])
        graphs[name] = stream.end_capture()
    array.set(pattern * (comm.rank + 1))
    for _ in range(given.rounds):
        for name, graph in graphs.items():
            # The first replay absorbs the ranks' differences in starting.
            graph.launch()
            start = stream.record()
            graph.launch()
            (end := stream.record()).synchronize()
            samples[name].append(max(_gathered(comm, cupy.cuda.get_elapsed_time(start, end))) / 1e3 / given.calls)
    expected = pattern * sum(range(comm.size + 1))
    is_right = {name: all(_gathered(comm, bool((out.get() == expected).all()))) for name, out in outs.items()}
    return {name: median(samples[name]) if is_right[name] else None for name in rivals}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", default="1K,16K,256K,1M,25M")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--calls", type=int, default=20, help="in a graph")
    given, rivals, has_wrong = parser.parse_args(), dict[str, AllReduce](), False
    with ExitStack() as stack:
        for name in config.PROTOCOLS[1:]:
            comm, rivals[name] = _protocol(name, stack)
        stack.enter_context(cupy.cuda.Device(int(comm.device.removeprefix("cuda:"))))
        stack.enter_context(cupy.cuda.Stream(non_blocking=True))
        rivals["NCCL"], say = _nccl(comm), print if comm.rank == 0 else lambda *_, **__: None
        say(f"Measured: float32 all-reduce of {comm.size} ranks in replayed graphs, in us, and NCCL's time over each")
        say("".join(f"{name:>19}" for name in ("size", *rivals)))
        for nbytes in map(parse_size, given.sizes.split(",")):
            row = _row(comm, rivals, nbytes, given)
            cells = (f"{s * 1e6:.1f} ({(row['NCCL'] or np.nan) / s:.2f}x)" if s else "WRONG" for s in row.values())
            say("".join(f"{cell:>19}" for cell in (format_size(nbytes), *cells)), flush=True)
            has_wrong |= None in row.values()
    raise SystemExit(has_wrong)


if __name__ == "__main__":
    main()
