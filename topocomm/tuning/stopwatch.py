"""Times candidates on scratch arrays as jobs make their calls: one behind the other, or replayed in a graph."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import numpy as np

from topocomm.collectives import Collective
from topocomm.errors import DeviceError
from topocomm.runtime.cuda import api
from topocomm.text import format_size
from topocomm.tuning.candidates import Candidate, Subject
from topocomm.tuning.measure import Case, Run

_MOST_CALLS, _MOST_CALLS_IN_A_GRAPH = 1000, 20
# An input, an output, and as much again for the job.
_ARRAYS_OF_ROOM = 4


class TunedGroup(Protocol):
    """What measuring needs of a group. All its processes make the same calls on this."""

    size: int
    # Of the ranks of this process: a CUDA ordinal, or None for the host.
    devices: Mapping[int, int | None]

    def bind(self, case: Case, arrays: list[Any], out: list[Any], streams: Any = None, force: Any = None) -> Run: ...
    def all_gather(self, value: Any, name: str) -> list[Any]: ...
    def synchronize(self) -> None: ...


def largest(group: TunedGroup, *numbers: float) -> list[float]:
    """Each number's largest value in any process, so that all take the same decision from it."""
    return list(map(max, zip(*group.all_gather(numbers, "measuring"), strict=True)))


def case_of(subject: Subject, ranks: int) -> Case:
    count = max(1, subject.nbytes // 4 // subject.collective.parts(ranks))
    return Case(subject.collective, "sum", subject.root or 0, np.dtype(np.float32), count, ranks)


class NoRoomError(DeviceError):
    pass


class Stopwatch:
    """It times a float32 sum, in place as most calls are. A candidate's turn has as many calls as fill `turn_seconds`.

    Its times are those of the slowest rank. On GPUs they come from events.
    """

    def __init__(self, group: TunedGroup, subject: Subject, turn_seconds: float) -> None:
        self.case, self._group, self._turn_seconds = case_of(subject, group.size), group, turn_seconds
        self._gpus = list(dict.fromkeys(each for each in group.devices.values() if each is not None))
        if largest(group, any(_free_bytes(each) < _ARRAYS_OF_ROOM * subject.nbytes for each in self._gpus))[0]:
            raise NoRoomError(f"There is no room for arrays of {format_size(subject.nbytes)}.")
        self._streams = dict(zip(self._gpus, self._on_each_gpu(_new_stream), strict=True))
        self._arrays = [self._zeros(rank, device) for rank, device in group.devices.items()]
        # For one call of each candidate, from its start on the host until it has finished.
        self.host_seconds: dict[Candidate, float] = {}
        self._graphs: dict[Candidate, tuple[int, list[Any]]] = {}

    @property
    def is_on_gpus(self) -> bool:
        return bool(self._gpus)

    def queued(self, candidate: Candidate) -> float:
        run = self._bind(candidate)
        while True:
            calls = self._calls_in_a_turn(candidate)
            seconds, self.host_seconds[candidate] = self._time(run, calls)
            if self._calls_in_a_turn(candidate) < 2 * calls:
                return seconds

    def replayed(self, candidate: Candidate) -> float:
        if candidate not in self._graphs:
            run, calls = self._bind(candidate), min(_MOST_CALLS_IN_A_GRAPH, self._calls_in_a_turn(candidate))
            self._on_each_gpu(lambda gpu: self._streams[gpu].begin_capture())
            for _ in range(calls):
                run()
            self._graphs[candidate] = calls, self._on_each_gpu(lambda gpu: self._streams[gpu].end_capture())
        calls, graphs = self._graphs[candidate]
        by_gpu = dict(zip(self._gpus, graphs, strict=True))
        return self._time(partial(self._on_each_gpu, lambda gpu: by_gpu[gpu].launch(self._streams[gpu])), 1)[0] / calls

    def close(self) -> None:
        self._graphs.clear()
        self._arrays.clear()
        self._on_each_gpu(lambda _: api.cupy().get_default_memory_pool().free_all_blocks())

    def _calls_in_a_turn(self, candidate: Candidate) -> int:
        return max(1, min(_MOST_CALLS, int(self._turn_seconds / self.host_seconds.get(candidate, 1))))

    def _bind(self, candidate: Candidate) -> Run:
        streams = [self._streams[each].ptr for each in self._group.devices.values() if each is not None]
        inputs, outputs = map(list, zip(*self._arrays, strict=True))
        return self._group.bind(self.case, inputs, outputs, streams or None, candidate)

    def _time(self, run: Run, calls: int) -> list[float]:
        """The seconds of one call, and those for which the host has waited for it."""
        # One call absorbs the ranks' differences in starting. A CPU's clock takes longer to recover.
        untimed, before = 1 if self._gpus else 1 + calls // 2, time.perf_counter()
        for _ in range(untimed):
            run()
        starts, started = self._record(), time.perf_counter()
        for _ in range(calls):
            run()
        ends = self._record()
        self._on_each_gpu(lambda gpu: self._streams[gpu].synchronize())
        seconds = (now := time.perf_counter()) - started
        if self._gpus:
            seconds = max(map(api.cupy().cuda.get_elapsed_time, starts, ends)) / 1e3
        return largest(self._group, max(seconds / calls, 1e-9), (now - before) / (untimed + calls))

    def _record(self) -> list[Any]:
        return self._on_each_gpu(lambda gpu: self._streams[gpu].record(api.cupy().cuda.Event()))

    def _on_each_gpu(self, action: Callable[[int], Any]) -> list[Any]:
        found = []
        for gpu in self._gpus:
            with api.cupy().cuda.Device(gpu):
                found.append(action(gpu))
        return found

    def _zeros(self, rank: int, device: int | None) -> tuple[Any, Any]:
        """A rank's input and output."""
        case, collective = self.case, self.case.collective
        with ExitStack() as stack:
            if device is not None:
                stack.enter_context(api.cupy().cuda.Device(device))
                stack.callback(api.cupy().cuda.get_current_stream().synchronize)
            make = partial(np.full, fill_value=0) if device is None else api.cupy().zeros
            own = [make(case.nbytes // 4, dtype=np.float32) for _ in range(1 + (collective is Collective.ALL_TO_ALL))]
        part = own[0][rank * case.count : (rank + 1) * case.count]
        source = part if collective.concatenates and not collective.splits else own[0]
        return source, part if collective.splits and not collective.concatenates else own[-1]


def _new_stream(gpu: int) -> Any:
    return api.cupy().cuda.Stream(non_blocking=True)


def _free_bytes(gpu: int) -> int:
    return int(api.cupy().cuda.Device(gpu).mem_info[0])
