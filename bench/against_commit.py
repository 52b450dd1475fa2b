"""Host calls of this checkout against those of an earlier commit, in turns in the same processes.

Alone, one process drives all the ranks. Under `topocomm launch -n 2 --`, each rank is a process.
"""

import argparse
import importlib
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import filelock
import numpy as np

from bench.timing import machine

_ROOT = Path(__file__).parents[1]
# Enough for a release that tunes inside a job to finish with a size.
_WARM_UP_CALLS = 20


class Version:
    """One copy of the package. Only inside `active` do its imports find its own modules."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._modules = str(folder), dict[str, Any]()

    @contextmanager
    def active(self) -> Iterator[Any]:
        outer = _take_modules()
        sys.path.insert(0, self._folder)
        sys.modules.update(self._modules)
        yield importlib.import_module("topocomm")
        self._modules = _take_modules()
        sys.modules.update(outer)
        sys.path.remove(self._folder)


def _take_modules() -> dict[str, Any]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "topocomm"}


def installed(commit: str) -> Path:
    folder = Path(sys.prefix, "peers", commit)
    with filelock.FileLock(f"{folder}.lock", timeout=600):
        if not folder.exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(folder)]
            subprocess.run([*pip, f"git+{_ROOT.as_uri()}@{commit}"], check=True)
    return folder


@contextmanager
def _communicators(versions: list[Version], ranks: int) -> Iterator[dict[Version, Any]]:
    """Each version has an empty cache of its own, so that neither takes the other's tuning."""
    comms = {}
    with tempfile.TemporaryDirectory() as caches:
        for number, version in enumerate(versions):
            os.environ["TOPOCOMM_CACHE_DIR"] = f"{caches}/{number}"
            with version.active() as package:
                comms[version] = package.init("cpu") if "RANK" in os.environ else package.Communicator(["cpu"] * ranks)
        yield comms
        for version, comm in comms.items():
            with version.active():
                comm.close()


def _loop(comm: Any, collective: str, whole: Any, part: Any) -> Callable[[int], None]:
    source, out = {"all_gather": (part, whole), "reduce_scatter": (whole, part)}.get(collective, (whole, None))
    method = getattr(comm, collective)

    def run(calls: int) -> None:
        for _ in range(calls):
            method(source, out=out)

    return run


def _rounds(comms: dict[Version, Any], collective: str, nbytes: int, rounds: int) -> Iterator[list[float]]:
    """For each round, every version's seconds for a call."""
    first = next(iter(comms.values()))
    is_rank, count = hasattr(first, "rank"), max(1, nbytes // 4 // first.size)
    arrays = [[np.full(n, 0, "f4") for _ in range(1 if is_rank else first.size)] for n in (count * first.size, count)]
    whole, part = (each[0] if is_rank else each for each in arrays)
    calls = max(1, min(1000, (8 << 20) // nbytes))
    for number in range(rounds):
        seconds = {}
        for version in random.Random(number).sample(list(comms), len(comms)):
            with version.active():
                run = _loop(comms[version], collective, whole, part)
                run(1 + calls // 4 if number else _WARM_UP_CALLS)
                started = time.perf_counter()
                run(calls)
                seconds[version] = (time.perf_counter() - started) / calls
        yield [seconds[version] for version in comms]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--ranks", type=int, default=8, help="of one process")
    parser.add_argument("--trials", type=int, default=7, help="each has new communicators, so other pages of memory")
    parser.add_argument("--rounds", type=int, default=7, help="of each trial")
    parser.add_argument("--collectives", default="all_reduce,all_gather,reduce_scatter,broadcast")
    parser.add_argument("--sizes", default="8,256,1K,4K,16K,64K,256K,1M,4M,16M,64M")
    given = parser.parse_args()
    versions = [Version(_ROOT), Version(installed(given.commit))]
    with versions[0].active():
        sizes = list(map(importlib.import_module("topocomm.text").parse_size, given.sizes.split(",")))
    seconds = {case: list[list[float]]() for case in itertools.product(given.collectives.split(","), sizes)}
    for _ in range(given.trials):
        with _communicators(versions, given.ranks) as comms:
            for case, rounds in seconds.items():
                rounds += _rounds(comms, *case, given.rounds)
    if os.environ.get("RANK", "0") != "0":
        return
    print(f"Measured on {machine()}: float32, medians of interleaved rounds, in us: now, {given.commit}, ratio")
    ratios = []
    for (collective, nbytes), rounds in seconds.items():
        now, then = np.median(rounds, axis=0) * 1e6
        ratios.append(np.median([ours / theirs for ours, theirs in rounds]))
        print(f"{collective:16}{nbytes:10}{now:12.2f}{then:12.2f}{ratios[-1]:8.2f}")
    print(f"The ratio is {min(ratios):.2f} to {max(ratios):.2f}, and {geometric_mean(ratios):.2f} on average.")


if __name__ == "__main__":
    main()
