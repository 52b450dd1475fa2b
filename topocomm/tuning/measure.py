"""Times one collective of one size, as nccl-tests does, and counts its wrong values."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from topocomm.collectives import Collective
from topocomm.config import EXACT
from topocomm.core import _native
from topocomm.runtime import arithmetic, memory
from topocomm.runtime.arithmetic import DType
from topocomm.runtime.executor import CallKey
from topocomm.tuning.samples import narrow_sample, sample

Run = Callable[[], object]


@dataclass(frozen=True)
class Case:
    """A call to time or check. `count` is the elements of one segment."""

    collective: Collective
    op: str
    root: int
    dtype: DType
    count: int
    ranks: int

    @property
    def nbytes(self) -> int:
        return self.count * self.collective.parts(self.ranks) * self.dtype.itemsize

    def key(self, deterministic: bool) -> CallKey:
        collective, size_class = self.collective, _native.size_class(self.nbytes, self.count * self.dtype.itemsize)
        chosen = arithmetic.choose(self.dtype, self.op, deterministic) if collective.reduces else arithmetic.COPYING
        op, root = self.op if collective.reduces else "sum", self.root if collective.rooted else None
        return CallKey(collective, op, root, self.dtype, chosen, size_class)

    @property
    def can_be_in_place(self) -> bool:
        return self.collective is not Collective.ALL_TO_ALL


class Harness(NamedTuple):
    """The ranks of this process, each with its device, and how to drive them."""

    devices: Mapping[int, int | None]
    # Takes their arrays and their outputs, and gives what makes the call.
    bind: Callable[[Case, list[Any], list[Any]], Run]
    # Waits for their calls, and for the other processes.
    settle: Callable[[], None]
    # The format that sums may travel in, whose error is then no wrong value.
    wire: str = EXACT


@dataclass(frozen=True)
class Rounds:
    timed: int
    warm_up: int
    checked: int


@dataclass(frozen=True)
class Measurement:
    seconds: float
    # None if nothing was checked.
    wrong: int | None


class _Trial:
    def __init__(self, case: Case, harness: Harness, in_place: bool, seed: int) -> None:
        self._case, self._harness = case, harness
        count = case.nbytes // case.dtype.itemsize
        if harness.wire != EXACT and case.key(deterministic=False).allows(harness.wire):
            self._data = narrow_sample(case.op, case.dtype, case.ranks, count, seed)
        else:
            self._data = sample(case.collective, case.op, case.dtype, case.ranks, count, seed)
        arrays = [self._arrays(rank, device, in_place) for rank, device in harness.devices.items()]
        self._outputs = [output for _, output in arrays]
        self.run = harness.bind(case, [source for source, _ in arrays], self._outputs)

    def count_wrong(self) -> int:
        case, wrong = self._case, 0
        for rank, output in zip(self._harness.devices, self._outputs, strict=True):
            if case.collective.receives(rank, case.root):
                rows = memory.fetch(output).reshape(len(self._parts(rank)), case.count)
                wrong += sum(
                    self._data.count_wrong(row, *part) for row, part in zip(rows, self._parts(rank), strict=True)
                )
        return wrong

    def _parts(self, rank: int) -> list[tuple[int | None, int]]:
        """For each segment of a rank's output: whose input it comes from, and from which element on."""
        case = self._case
        first = rank * case.count if case.collective.splits else 0
        sources = dict.fromkeys(each.source for each in case.collective.segments(range(case.ranks), case.root))
        return [(source, first) for source in sources]

    def _arrays(self, rank: int, device: int | None, in_place: bool) -> tuple[Any, Any]:
        case, data = self._case, self._data
        values = data.values(rank, 0, case.count * (case.ranks if case.collective.splits else 1))
        own = slice(rank * case.count, (rank + 1) * case.count)
        if in_place and not case.collective.concatenates:
            source = memory.place(values, device)
            return source, source[own] if case.collective.splits else source
        decoy = data.decoy(self._parts(rank), case.count)
        if not in_place:
            return memory.place(values, device), memory.place(decoy, device)
        decoy[own] = values
        output = memory.place(decoy, device)
        return output[own], output


def zeros(case: Case, devices: Mapping[int, int | None]) -> list[Any]:
    """For each rank, an array that can be reduced in place any number of times."""
    return [memory.place(np.full(case.count, 0, case.dtype), device) for device in devices.values()]


def count_wrong(case: Case, in_place: bool, harness: Harness, seed: int) -> int:
    """Each seed has its own data, so that what the last call left in scratch cannot stand in for a lost copy."""
    trial = _Trial(case, harness, in_place, seed)
    trial.run()
    harness.settle()
    return trial.count_wrong()


def measure(case: Case, in_place: bool, harness: Harness, rounds: Rounds) -> Measurement:
    wrong = sum(count_wrong(case, in_place, harness, 2 * index + in_place + 1) for index in range(rounds.checked))
    trial = _Trial(case, harness, in_place, seed=0)
    run = trial.run
    for _ in range(max(rounds.warm_up, not rounds.checked)):
        run()
    harness.settle()
    started = time.perf_counter()
    for _ in range(rounds.timed):
        run()
    harness.settle()
    seconds = (time.perf_counter() - started) / rounds.timed
    if not rounds.checked:
        return Measurement(seconds, None)
    return Measurement(seconds, wrong + (0 if in_place else trial.count_wrong()))
