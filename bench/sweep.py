"""All-reduce with the default settings, beside what a user would otherwise use: NCCL on GPUs, NumPy on the host."""

import argparse
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np

import topocomm
from bench.host_arrays import RANKS, add_then_copy
from bench.timing import interleaved, machine
from topocomm.devices import has_gpus
from topocomm.runtime import memory
from topocomm.runtime.cuda import api
from topocomm.text import format_size, parse_size

AllReduce = Callable[[list[Any]], object]
Devices = Sequence[int | None]

_PATHS = {"packing": ("packing", "fused"), "ps": ("ps", "fused"), "copy": ("auto", "copy")}
_TURN_SECONDS, _MOST_CALLS = 0.01, 500


def _nccl(devices: Devices) -> AllReduce:
    from cupy.cuda import nccl

    ranks = nccl.NcclCommunicator.initAll(list(devices))

    def all_reduce(arrays: list[Any]) -> None:
        nccl.groupStart()
        for rank, array in zip(ranks, arrays, strict=True):
            rank.allReduce(array.data.ptr, array.data.ptr, array.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
        nccl.groupEnd()

    return all_reduce


def _count_wrong(call: AllReduce, devices: Devices, count: int) -> int:
    pattern = np.resize(np.arange(1009, dtype=np.float32), count)
    call(arrays := [memory.place(pattern * (rank + 1), device) for rank, device in enumerate(devices)])
    expected = pattern * sum(range(len(devices) + 1))
    return sum(int(np.count_nonzero(memory.fetch(each) != expected)) for each in arrays)


def _times(rivals: Mapping[str, AllReduce], devices: Devices, count: int, rounds: int) -> dict[str, float]:
    arrays = [memory.place(np.full(count, 0, np.float32), device) for device in devices]

    def turn(call: AllReduce, calls: int) -> None:
        for _ in range(calls):
            call(arrays)
        for array in arrays if None not in devices else ():
            array.device.synchronize()

    once = interleaved({name: partial(turn, call, 1) for name, call in rivals.items()}, 5)
    calls = max(1, min(_MOST_CALLS, int(_TURN_SECONDS / min(once.values()))))
    turns = interleaved({name: partial(turn, call, calls) for name, call in rivals.items()}, rounds)
    return {name: seconds / calls for name, seconds in turns.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", default="1K,4K,16K,64K,256K,1M,4M,16M,64M")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=55, help="leave out the sizes that would take longer in all")
    parser.add_argument("--all-paths", action="store_true", help="on GPUs: other algorithms too, and the model's times")
    given, gpus = parser.parse_args(), api.device_count() if has_gpus() else 0
    deadline, sizes = time.monotonic() + given.seconds, list(map(parse_size, given.sizes.split(",")))
    devices: Devices = range(gpus) if gpus > 1 else [None] * RANKS
    peer, place = ("NCCL", f"{gpus} x {api.device_name(0)}") if gpus > 1 else ("NumPy", f"host memory, {machine()}")
    has_paths, ratios, wrong = given.all_paths and gpus > 1, list[float](), 0
    with ExitStack() as stack:
        comm = stack.enter_context(topocomm.Communicator(["cpu" if each is None else each for each in devices]))
        rivals = {"topocomm": comm.all_reduce, peer: _nccl(devices) if gpus > 1 else add_then_copy}
        for name, (algorithm, engine) in _PATHS.items() if has_paths else ():
            rivals[name] = stack.enter_context(topocomm.Communicator(algorithm=algorithm, engine=engine)).all_reduce
        print(f"Measured on {place}: float32 all-reduce of {len(devices)} ranks, medians of interleaved rounds, in us")
        heading = "".join(f"{name:>11}" for name in ("size", *rivals, "speed-up", "wrong"))
        print(heading + "   modelled: topocomm, NCCL" * has_paths)
        for nbytes, following in zip(sizes, [*sizes[1:], 0], strict=True):
            errors = {name: _count_wrong(call, devices, nbytes // 4) for name, call in rivals.items()}
            started, seconds = time.monotonic(), _times(rivals, devices, nbytes // 4, given.rounds)
            ratios.append(seconds[peer] / seconds["topocomm"])
            wrong += sum(errors.values())
            times = "".join(f"{each * 1e6:11.1f}" for each in seconds.values())
            line = f"{format_size(nbytes):>11}{times}{ratios[-1]:10.2f}x{sum(errors.values()):11}"
            for name in ("auto", "nccl") if has_paths else ():
                line += f"{(topocomm.plan(comm.topology, name, nbytes=nbytes).seconds or 0) * 1e6:13.1f}"
            print(line, *(f"{name} is WRONG" for name, count in errors.items() if count), flush=True)
            if following and started + (time.monotonic() - started) * (1 + following / nbytes) > deadline:
                print(f"Larger sizes are left out, as they would take more than {given.seconds:g} s in all.")
                break
    span = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"topocomm is {geometric_mean(ratios):.2f} times as fast as {peer} (geometric mean; {span}).")
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
