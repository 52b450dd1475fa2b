"""Times one collective of one size, as nccl-tests does, and counts its wrong values."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from topocomm.collectives import Collective
from topocomm.runtime import memory
from topocomm.runtime.arithmetic import DType
from topocomm.tuning.samples import Sample, sample

# Runs the collective on (arrays, outputs), where outputs is None to work in place.
Run = Callable[[list[Any], list[Any] | None], object]


@dataclass(frozen=True)
class Case:
    collective: Collective
    op: str
    root: int
    dtype: DType
    count: int

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize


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


def measure(
    case: Case, in_place: bool, run: Run, synchronize: Callable[[], None], devices: Sequence[int | None], rounds: Rounds
) -> Measurement:
    ranks = range(len(devices))

    def fresh(seed: int) -> tuple[Sample, list[Any], list[Any] | None]:
        data = sample(case.collective, case.op, case.root, case.dtype, len(devices), case.count, seed)
        inputs = [memory.place(data.array(rank), devices[rank]) for rank in ranks]
        return data, inputs, None if in_place else [memory.place(data.decoy(), device) for device in devices]

    def count_wrong(data: Sample, results: list[Any]) -> int:
        receivers = [rank for rank in ranks if case.collective.receives(rank, case.root)]
        return sum(data.count_wrong(memory.fetch(results[rank])) for rank in receivers)

    def check(seed: int) -> int:
        data, inputs, outputs = fresh(seed)
        run(inputs, outputs)
        synchronize()
        return count_wrong(data, outputs or inputs)

    # Each round has its own data, so that what the last one left in scratch cannot stand in for a lost copy.
    wrong = sum(check(seed=2 * index + in_place + 1) for index in range(rounds.checked))
    data, inputs, outputs = fresh(seed=0)
    for _ in range(max(rounds.warm_up, not rounds.checked)):
        run(inputs, outputs)
    synchronize()
    started = time.perf_counter()
    for _ in range(rounds.timed):
        run(inputs, outputs)
    synchronize()
    seconds = (time.perf_counter() - started) / rounds.timed
    if not rounds.checked:
        return Measurement(seconds, None)
    return Measurement(seconds, wrong + (count_wrong(data, outputs) if outputs else 0))
