"""How a table's calls and its server's memory grow with ten times the rows, on one server with `--state`."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from bench.timing import machine
from topocomm import kv
from topocomm.kv.nn import Embedding

DIM, BATCH, STEPS = 32, 4096, 50


@contextmanager
def _server(folder: str) -> Iterator[tuple[str, int]]:
    command = [sys.executable, "-m", "topocomm", "serve", "--bind", "127.0.0.1:0", "--state", f"{folder}/state"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().split()[-1], process.pid
        finally:
            process.kill()


def _peak_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1e3


def measure(rows: int, folder: str) -> dict[str, float]:
    def timed(name: str, call: Callable[[], object]) -> None:
        started = time.perf_counter()
        call()
        found[f"{name}, s"] = time.perf_counter() - started

    def train() -> None:
        for ids in torch.randint(rows, (STEPS, BATCH)):
            optimizer.zero_grad()
            module(ids).square().mean().backward()
            optimizer.step()

    found, weights, path = dict[str, float](), torch.randn(rows, DIM), f"{folder}/checkpoint"
    with _server(folder) as (address, pid), kv.create("dist_async", servers=[address], namespace="a") as store:
        idle, module = _peak_megabytes(pid), Embedding(store, "t", DIM)
        optimizer = torch.optim.Adagrad(module.parameters())
        timed("load_state_dict", lambda: module.load_state_dict({"weight": weights}))
        timed(f"{STEPS} steps of {BATCH:,} ids", train)
        timed("state_dict", module.state_dict)
        timed("save", lambda: store.save(path))
        timed("load", lambda: store.load(path))
        timed("load_optimizer_states", lambda: store.load_optimizer_states(path))
        found["The server's peak above idle, MB"] = _peak_megabytes(pid) - idle
    started = time.perf_counter()
    with _server(folder):
        return found | {"The server's restart, s": time.perf_counter() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=400_000)
    rows, results = parser.parse_args().rows, []
    torch.set_num_threads(1)
    for count in (rows, 10 * rows):
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(count, folder))
    print(f"{rows:,} and {10 * rows:,} rows of {DIM} floats with Adagrad, measured on {machine()}")
    for name, small in results[0].items():
        print(f"{name:>34} {small:8.2f} {results[1][name]:8.2f} {results[1][name] / small:6.1f}x")


if __name__ == "__main__":
    main()
