"""`topocomm bench --model`: all-reduces a network's gradients, as one training step does."""

import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any

from topocomm.cli import bench_run
from topocomm.cli.bench_ranks import Bench
from topocomm.collectives import Collective
from topocomm.prediction import training
from topocomm.runtime.arithmetic import DType
from topocomm.text import counted, format_size
from topocomm.tuning import measure
from topocomm.tuning.measure import Case, Measurement, Rounds

ALL_MODELS = ("resnet50", "vgg16", "inception-v3", "alexnet")
_HEADINGS = "#\n#        model       size   calls    time (ms)   algbw   busbw  #wrong  algorithm"


def calls_of(model: str, dtype: DType, op: str, bucket_bytes: int, ranks: int) -> list[Case]:
    """In the order of the backward pass, and fused as by PyTorch's DDP."""
    buckets = training.buckets(training.tensors_of(model, dtype.itemsize), bucket_bytes, overlap=False)
    return [Case(Collective.ALL_REDUCE, op, 0, dtype, each.nbytes // dtype.itemsize, ranks) for each in buckets]


def rows(
    steps: Mapping[str, Sequence[Case]], benches: Mapping[str, Bench], rounds: Rounds, say: Callable[[str], None]
) -> list[dict[str, Any]]:
    say(_HEADINGS)
    found = []
    for model, cases in steps.items():
        able = {name: bench for name, bench in benches.items() if bench_run.can_run(name, bench, cases[0])}
        for name, measurement in _measure(cases, able, rounds).items():
            nbytes = sum(case.nbytes for case in cases)
            row = bench_run.figures(cases[0], nbytes, measurement)
            found.append({"model": model, "bytes": nbytes, "calls": len(cases), "algorithm": name, **row})
            wrong = "N/A" if row["wrong"] is None else row["wrong"]
            speeds = f"{row['time_us'] / 1e3:11.3f}  {row['algbw_gb_per_s']:6.2f}  {row['busbw_gb_per_s']:6.2f}"
            say(f"{model:>14} {format_size(nbytes):>10}  {len(cases):6d}  {speeds}  {wrong:>6}  {name}")
    return found


def title(rounds: Rounds) -> str:
    return f"the gradients of one step, the median of {counted(rounds.timed, 'step')}"


def _measure(cases: Sequence[Case], benches: Mapping[str, Bench], rounds: Rounds) -> dict[str, Measurement]:
    """The algorithms take turns, on the same arrays."""
    arrays = [measure.zeros(case, next(iter(benches.values())).harness.devices) for case in cases] if benches else []
    steps = {
        name: [bench.harness.bind(case, own, own) for case, own in zip(cases, arrays, strict=True)]
        for name, bench in benches.items()
    }

    def step(name: str) -> float:
        started = time.perf_counter()
        for call in steps[name]:
            call()
        benches[name].harness.settle()
        return time.perf_counter() - started

    for name in benches:
        for _ in range(max(1, rounds.warm_up)):
            step(name)
    times = zip(*([step(name) for name in benches] for _ in range(rounds.timed)), strict=True)
    found = {}
    for (name, bench), seconds in zip(benches.items(), times, strict=True):
        checks = (
            measure.count_wrong(case, True, bench.harness, seed)
            for case in dict.fromkeys(cases)
            for seed in range(rounds.checked)
        )
        found[name] = bench.combined(Measurement(median(seconds), sum(checks) if rounds.checked else None))
    return found
