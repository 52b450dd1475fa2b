"""Times rivals in turns, so that a noisy machine slows them alike."""

import platform
import time
from collections.abc import Callable, Mapping
from os import sched_getaffinity
from pathlib import Path
from statistics import median


def interleaved(
    rivals: Mapping[str, Callable[[], object]], rounds: int, calls: int = 1, before: Callable[[], object] = tuple
) -> dict[str, float]:
    """Each rival's median seconds for a call. `before` runs, untimed, ahead of every turn. The first round warms up."""
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, run in rivals.items():
            before()
            started = time.perf_counter()
            for _ in range(calls):
                run()
            samples[name].append((time.perf_counter() - started) / calls)
    return {name: median(seconds[1:]) for name, seconds in samples.items()}


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    return f"{len(sched_getaffinity(0))} cores of {model or platform.machine()}"
