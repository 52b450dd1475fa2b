"""All-reduce on all the visible GPUs: topocomm's algorithms and engines against NCCL, beside the model's times."""

import argparse
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import Any

import cupy
import numpy as np

import topocomm
from topocomm.runtime import memory
from topocomm.text import format_size, parse_size

Call = Callable[[list[Any]], object]

_OURS = {"auto": ("auto", "fused"), "packing": ("packing", "fused"), "ps": ("ps", "fused"), "copy": ("auto", "copy")}


def _nccl(devices: list[int]) -> Call | None:
    from cupy.cuda import nccl

    if not nccl.available or len(set(devices)) < len(devices):
        return None
    ranks = nccl.NcclCommunicator.initAll(devices)

    def all_reduce(arrays: list[Any]) -> None:
        nccl.groupStart()
        for rank, array in zip(ranks, arrays, strict=True):
            rank.allReduce(array.data.ptr, array.data.ptr, array.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
        nccl.groupEnd()

    return all_reduce


def _is_right(call: Call, devices: list[int], count: int) -> bool:
    pattern = np.resize(np.arange(1009, dtype=np.float32), count)
    call(arrays := [memory.place(pattern + rank, device) for rank, device in enumerate(devices)])
    return all((memory.fetch(each) == len(devices) * pattern + sum(range(len(devices)))).all() for each in arrays)


def _seconds(call: Callable[[], object], devices: list[int], calls: int) -> float:
    started = time.perf_counter()
    for _ in range(calls):
        call()
    for device in devices:
        cupy.cuda.Device(device).synchronize()
    return (time.perf_counter() - started) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", default="8,1K,32K,256K,2M,16M,128M,512M")
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    visible = cupy.cuda.runtime.getDeviceCount()
    devices, wrong = list(range(visible)) if visible > 1 else [0] * 4, 0
    with ExitStack() as stack:
        ours = {
            name: stack.enter_context(topocomm.Communicator(devices, algorithm=algorithm, engine=engine, timeout=60))
            for name, (algorithm, engine) in _OURS.items()
        }
        rivals: dict[str, Call] = {name: each.all_reduce for name, each in ours.items()}
        if reference := _nccl(devices):
            rivals["nccl"] = reference
        gpu = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
        print(
            f"Measured on {visible} x {gpu}: {len(devices)} ranks in one process, medians of interleaved rounds, in us"
        )
        print(f"{'':>10}{''.join(f'{name:>12}' for name in rivals)}{'nccl/auto':>12}   modelled: auto, nccl")
        for nbytes in map(parse_size, given.sizes.split(",")):
            right = {name: _is_right(call, devices, nbytes // 4) for name, call in rivals.items()}
            arrays = [memory.place(np.zeros(nbytes // 4, np.float32), device) for device in devices]
            calls = max(1, min(given.rounds * 10, (1 << 30) // nbytes))
            rounds = [
                [_seconds(partial(c, arrays), devices, calls) for c in rivals.values()] for _ in range(given.rounds)
            ]
            seconds = dict(zip(rivals, map(median, zip(*rounds, strict=True)), strict=True))
            cells = "".join(
                f"{each * 1e6:12.1f}" if right[name] else f"{'WRONG':>12}" for name, each in seconds.items()
            )
            ratio = f"{seconds['nccl'] / seconds['auto']:11.2f}x" if reference else f"{'-':>12}"
            modelled = (
                topocomm.plan(ours["auto"].topology, name, nbytes=nbytes).seconds or 0 for name in ("auto", "nccl")
            )
            print(
                f"{format_size(nbytes):>10}{cells}{ratio}   {', '.join(f'{each * 1e6:.1f}' for each in modelled)}",
                flush=True,
            )
            wrong += not all(right.values())
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
