"""How long `init` takes with an empty cache and with a full one, and what eight subgroups add."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import topocomm
from bench.timing import machine
from topocomm.tuning import agenda

_SUBGROUPS = 8


def _rank() -> None:
    largest = int(os.environ["LARGEST"])
    agenda.OF_A_JOB = agenda.Agenda([each for each in agenda.OF_A_JOB.subjects if each.nbytes <= largest])
    start = time.perf_counter()
    with topocomm.init() as comm:
        started = time.perf_counter()
        for number in range(_SUBGROUPS):
            if part := comm.split(None if comm.rank == number % comm.size else 0):
                part.close()
        if comm.rank == 0:
            print(started - start, time.perf_counter() - started)


def _job(label: str, ranks: int, cache: str, largest: int, budget: int) -> None:
    command = [sys.executable, "-m", "topocomm", "launch", "-n", str(ranks), "--", sys.executable, "-m", __spec__.name]
    variables = {"TOPOCOMM_CACHE_DIR": cache, "TOPOCOMM_TUNE_BUDGET": str(budget), "LARGEST": str(largest)}
    printed = subprocess.check_output(command, env=os.environ | variables, text=True, timeout=budget + 120)
    init, splits = map(float, printed.split()[-2:])
    print(f"{label:36}init {init:5.2f} s, {_SUBGROUPS} subgroups {splits:5.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--largest", type=int, default=256 << 20, help="bytes: the last jobs need no size above this")
    options = parser.parse_args()
    print(f"Measured on {machine()}, with {options.ranks} ranks")
    with tempfile.TemporaryDirectory() as cache:
        _job("Testing the links", options.ranks, cache, 0, budget=0)
        _job("Neither testing nor measuring", options.ranks, cache, 0, budget=0)
        _job("Measuring", options.ranks, cache, sys.maxsize, budget=10)
        _job("Measuring the rest", options.ranks, cache, options.largest, budget=300)
        _job("With nothing left to measure", options.ranks, cache, options.largest, budget=10)


if __name__ == "__main__":
    _rank() if "LARGEST" in os.environ else main()
