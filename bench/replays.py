"""Times the short kernel and the copy engine in replayed graphs, on one GPU or many.

On one GPU the ranks share it, and take the routes of a named machine. Each small call follows a kernel, as in decoding.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from statistics import median
from typing import Any
from unittest import mock

import cupy
import numpy as np

import topocomm
from topocomm.text import format_size, parse_size

_SOURCE = 'extern "C" __global__ void compute() {}'
_ENGINES = "topocomm.runtime.cuda.engines"


def _without_mixing() -> Any:
    return mock.patch.dict(os.environ, NCCL_GRAPH_MIXING_SUPPORT="0")


# What each rival changes while it is set up and captured.
_SMALL_CALLS: dict[str, Callable[[], Any]] = {
    "short kernel": ExitStack,
    "table kernel": lambda: mock.patch(f"{_ENGINES}.short_program", return_value=None),
    "plain launch": lambda: mock.patch("topocomm.runtime.cuda.gpus._launch_attributes", return_value=0),
    "no event nodes": _without_mixing,
}


class Replay:
    """A graph on each GPU, of so many all-reduces. Without a communicator it has only the kernels between them."""

    def __init__(self, comm: Any, devices: Sequence[int], nbytes: int, calls: int) -> None:
        self._pattern, self._calls = np.resize(np.arange(1009, dtype=np.float32), nbytes // 4), calls
        self._streams, self._arrays, self._out = dict[int, Any](), list[Any](), list[Any]()
        for rank, device in enumerate(devices):
            with cupy.cuda.Device(device):
                self._streams.setdefault(device, cupy.cuda.Stream(non_blocking=True))
                self._arrays.append(cupy.asarray(self._pattern * (rank + 1)))
                self._out.append(cupy.empty_like(self._arrays[-1]))
                cupy.cuda.Device().synchronize()
        self._comm, self._kernel = comm, cupy.RawKernel(_SOURCE, "compute")
        self._chosen = [self._streams[each] for each in devices]
        self._step()
        self._on_each(lambda stream: stream.synchronize())
        self._on_each(lambda stream: stream.begin_capture())
        for _ in range(calls):
            self._step()
        self._graphs = dict(zip(self._streams, self._on_each(lambda stream: stream.end_capture()), strict=True))

    def seconds(self) -> float:
        """For one call. The first replay absorbs the GPUs' differences in starting."""
        self._launch()
        starts = self._on_each(lambda stream: stream.record())
        self._launch()
        ends = self._on_each(lambda stream: stream.record())
        self._on_each(lambda stream: stream.synchronize())
        return float(max(map(cupy.cuda.get_elapsed_time, starts, ends))) / 1e3 / self._calls

    def seconds_to_issue(self) -> float:
        """The host's time for a call outside the graph, on all the GPUs."""
        started = time.perf_counter()
        self._comm.all_reduce(self._arrays, out=self._out, stream=self._chosen)
        seconds = time.perf_counter() - started
        self._on_each(lambda stream: stream.synchronize())
        return seconds

    def check(self) -> None:
        for each in self._out:
            each.set(np.zeros_like(self._pattern))
            each.device.synchronize()
        self.seconds()
        if any((each.get() != self._pattern * sum(range(len(self._out) + 1))).any() for each in self._out):
            raise SystemExit(f"The sum is WRONG at {format_size(self._pattern.nbytes)}.")

    def _step(self) -> None:
        self._on_each(lambda stream: self._kernel((1,), (32,), (), stream=stream))
        if self._comm:
            self._comm.all_reduce(self._arrays, out=self._out, stream=self._chosen)

    def _launch(self) -> None:
        self._on_each(lambda stream: self._graphs[cupy.cuda.Device().id].launch(stream))

    def _on_each(self, action: Callable[[Any], Any]) -> list[Any]:
        results = []
        for device, stream in self._streams.items():
            with cupy.cuda.Device(device):
                results.append(action(stream))
        return results


def _devices(ranks: int) -> list[int]:
    return list(range(ranks)) if cupy.cuda.runtime.getDeviceCount() > 1 else [0] * ranks


@contextmanager
def _communicator(preset: str, ranks: int, engine: str) -> Iterator[topocomm.Communicator]:
    devices = _devices(ranks)
    topology = None if any(devices) else topocomm.Topology.load(preset).select(range(ranks))
    with topocomm.Communicator(devices, topology=topology, algorithm="direct", engine=engine, timeout=30) as comm:
        yield comm


def _medians(timers: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """In microseconds, from interleaved rounds."""
    return [median(each) * 1e6 for each in zip(*([timer() for timer in timers] for _ in range(rounds)), strict=True)]


def _say(title: str, cells: Sequence[object]) -> None:
    texts = (f"{each:.2f}" if isinstance(each, float) else str(each) for each in cells)
    print(f"{title:36}" + "".join(f"{each:>16}" for each in texts), flush=True)


def small_calls(preset: str, ranks: int, given: argparse.Namespace) -> None:
    """Each time is less that of the kernels between the calls."""
    with ExitStack() as stack, mock.patch.dict(os.environ, TOPOCOMM_PROTOCOL="low-latency"):
        replays = []
        for change in _SMALL_CALLS.values():
            with change():
                comm = stack.enter_context(_communicator(preset, ranks, "fused"))
                replays.append(Replay(comm, _devices(ranks), given.small, given.calls))
            replays[-1].check()
        replays.append(Replay(None, _devices(ranks), given.small, given.calls))
        *times, alone = _medians([each.seconds for each in replays], given.rounds)
        _say(f"{ranks} ranks" + f" as {preset}" * (not any(_devices(ranks))), [each - alone for each in times])
        replays.clear()


def large_calls(preset: str, ranks: int, given: argparse.Namespace) -> None:
    with _communicator(preset, ranks, "copy") as copying, _communicator(preset, ranks, "fused") as fused:
        replays = [Replay(each, _devices(ranks), given.large, 2) for each in (copying, fused)]
        for each in replays:
            each.check()
        times = _medians([*(each.seconds for each in replays), replays[0].seconds_to_issue], given.rounds)
        _say(f"{ranks} ranks" + f" as {preset}" * (not any(_devices(ranks))), times)
        replays.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=parse_size, default="16K")
    parser.add_argument("--large", type=parse_size, default="25M")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--calls", type=int, default=100, help="of the small size, in a graph")
    parser.add_argument("--most-ranks", type=int, default=8)
    given, gpus = parser.parse_args(), cupy.cuda.runtime.getDeviceCount()
    counts = [each for each in (2, 4, 8) if each <= min(given.most_ranks, gpus if gpus > 1 else 8)]
    through_host = [("pcie-no-p2p", each) for each in counts[:2]]
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"Measured on {gpus} x {name}: a direct all-reduce of float32 in replayed graphs, in us")
    _say(format_size(given.small), list(_SMALL_CALLS))
    for preset, ranks in [*(("hgx-h100", each) for each in counts), *through_host * (gpus == 1)]:
        small_calls(preset, ranks, given)
    _say(format_size(given.large), ["copy engine", "fused engine", "issuing copies"])
    for preset, ranks in through_host:
        large_calls(preset, ranks, given)


if __name__ == "__main__":
    main()
