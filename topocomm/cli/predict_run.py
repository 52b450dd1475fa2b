"""Models a workload on the best sets of a machine's GPUs, and prints the result of `topocomm predict`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import groupby
from typing import Any

from rich.console import RenderableType

from topocomm.cli import output, verdict
from topocomm.cli.drawing import terminal
from topocomm.collectives import Collective
from topocomm.prediction.chooser import demand_of
from topocomm.prediction.picking import Picker
from topocomm.prediction.workloads import CallTime, Workload
from topocomm.text import counted, format_size, printable, ranges
from topocomm.topology.machine import Topology, layout_of
from topocomm.tuning.candidates import Subject
from topocomm.tuning.explanation import Explanation
from topocomm.tuning.forecast import LARGE_ALL_REDUCE
from topocomm.tuning.selector import CLEAR_GAIN

_WORKLOADS = {
    "ddp": "data-parallel training",
    "fsdp": "training under FSDP",
    "decode": "tensor-parallel decoding",
    "prefill": "tensor-parallel prefill",
}


@dataclass
class Speedups:
    """`expected` has an entry for each number of GPUs, and `rows` one for each algorithm too."""

    expected: list[dict[str, Any]] = field(default_factory=list)
    rows: list[dict[str, Any]] = field(default_factory=list)
    # On the most GPUs.
    large_all_reduce: Explanation | None = None
    calls: list[Explanation] = field(default_factory=list)


@dataclass(frozen=True)
class Prediction:
    """`alone` is the seconds of a step on one GPU."""

    workload: Workload
    alone: float
    is_live: bool

    def on(self, machine: Topology, algorithms: Sequence[str]) -> Speedups:
        found, picker, most = Speedups(), Picker(machine), len(machine.gpus)
        counts = {*range(2, min(most, 9)), *range(10, min(most, 17), 2), *range(24, most, 8), most} - {1}
        for count in filter(self.workload.fits, sorted(counts)):
            self._add(found, machine.select(picker.pick(count).gpus), algorithms)
        return found

    def _add(self, found: Speedups, machine: Topology, algorithms: Sequence[str]) -> None:
        forecast, calls = verdict.forecast_for(machine, self.is_live), dict[Subject, Explanation]()

        def expected(*call: Any) -> Explanation:
            if (subject := Subject(*call)) not in calls:
                calls[subject] = Explanation(forecast, subject)
            return calls[subject]

        @cache
        def modelled(algorithm: str, collective: Collective, nbytes: int) -> float:
            return forecast.programs.chooser.plan(algorithm, demand_of(machine, collective), nbytes).seconds or 0

        gpus, large = {"count": len(machine.gpus), "gpus": list(machine.gpus)}, Explanation(forecast, LARGE_ALL_REDUCE)
        auto = self._figures(machine, lambda *call: expected(*call).time.seconds)
        nccl = large.nccl and self._figures(
            machine, lambda *call: time.seconds if (time := expected(*call).nccl) else 0
        )
        is_measured = any(each.time.origin != "modelled" for each in calls.values())
        found.expected.append(
            gpus | auto | {"expected_gb_per_s": large.gb_per_s, "uses_measured_times": is_measured, "nccl": nccl}
        )
        found.rows += [
            gpus | {"algorithm": each} | self._figures(machine, partial(modelled, each)) for each in algorithms
        ]
        found.large_all_reduce, found.calls = large, list(calls.values())

    def _figures(self, machine: Topology, seconds: CallTime) -> dict[str, Any]:
        step = self.workload.step(count := len(machine.gpus), self.alone, seconds)
        return {
            "step_ms": round(step.seconds * 1e3, 3),
            "communication_ms": round(step.communication_seconds * 1e3, 3),
            "idle": round(1 - self.workload.computing(count, self.alone) / step.seconds, 4),
            "speedup": round(self.workload.speedup(count, self.alone, step.seconds), 3),
        }


def report(
    document: dict[str, Any], machine: Topology, after: Speedups, before: Speedups | None
) -> Iterator[RenderableType]:
    size = f"{format_size(document['gradient_bytes'])} of gradients"
    size = counted(document["tokens"], "token") if document["tokens"] else size
    yield printable(
        f"{document['model'] or 'Your model'} on {machine.name}, {_WORKLOADS[document['workload']]}: {size}, and "
        f"{document['step_ms']:g} ms a step on one GPU"
    )
    assert after.large_all_reduce is not None
    most = after.expected[-1]
    gpus = counted(most["count"], "GPU") + ", after the change" * bool(before)
    yield f"{gpus}. {verdict.headline(after.large_all_reduce)}"
    if most["count"] < len(machine.gpus):
        yield f"It cannot use all {len(machine.gpus)} GPUs, as their number must divide the model's heads."
    yield from _conclusion(most, after.calls)
    basis = " from measured calls" * any(each["uses_measured_times"] for each in after.expected)
    yield f"\nModelled{basis}: the speed-up over one GPU, and the share of each step that the GPUs are idle.\n"
    earlier = {each["count"]: each for each in before.expected} if before else {}
    yield output.table(
        [
            "GPUs",
            "Best set" + " after" * bool(before),
            *(["Before", "After"] if before else ["topocomm"]),
            "NCCL" + " after" * bool(before),
        ],
        (
            [*_set_of(each), *[_cell(earlier.get(each["count"]))] * bool(before), _cell(each), _cell(each["nccl"])]
            for each in after.expected
        ),
    )
    if before:
        was, now = (max([1, *(each["speedup"] for each in outcome.expected)]) for outcome in (before, after))
        yield f"\nThe change takes the best speed-up from {was:.2f}x to {now:.2f}x."
    yield "\nThe same by the model alone, with one algorithm for every call:\n"
    lines = [list(rows) for _, rows in groupby(after.rows, lambda row: row["count"])]
    headings = ["GPUs", *(each["algorithm"] for each in lines[0])]
    yield output.table(headings, ([str(line[0]["count"]), *map(_cell, line)] for line in lines))
    yield from terminal.section("Warnings", list(layout_of(machine).warnings))
    yield from terminal.assumptions(layout_of(machine))


def _conclusion(row: dict[str, Any], calls: Sequence[Explanation]) -> Iterator[str]:
    exposed = row["step_ms"] * row["idle"]
    yield (
        f"A step takes {row['step_ms']:.1f} ms. Collectives run for {row['communication_ms']:.1f} ms of it, and the "
        f"GPUs wait {exposed:.1f} ms for them."
    )
    if row["nccl"]:
        gain, with_nccl = row["nccl"]["step_ms"] / row["step_ms"], f"With NCCL it takes {row['nccl']['step_ms']:.1f} ms"
        yield f"{with_nccl}, so topocomm " + (
            f"makes this job {gain:.2f} times as fast." if gain >= CLEAR_GAIN else "will not help this job much."
        )
        yield from verdict.caveat(calls if gain >= CLEAR_GAIN else ())


def _set_of(row: dict[str, Any]) -> list[str]:
    return [str(row["count"]), ranges(row["gpus"])]


def _cell(row: dict[str, Any] | None) -> str:
    return f"{row['speedup']:.2f}x {row['idle']:4.0%}" if row else "-"
