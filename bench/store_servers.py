"""Parameter servers against MXNet 1.9.1's `dist_async` and an earlier commit, and the cost of `--state` and of TLS.

MXNet listens on every interface, so everything runs in a new network namespace, which has only loopback. It needs
`unshare` and `ip`. MXNet takes part if it is in the environment that `bench.store_mxnet` describes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

TABLE_ROWS, ROWS, DIM = 1_000_000, 10_000, 64
# The calls of a round.
WORKLOADS = {"ResNet-50": 2, "10,000 rows": 20, "10 rows": 300}
# With more threads, or with malloc's defaults, MXNet is slower.
MXNET_SETTINGS = {
    "OMP_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": "2000000000",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "DMLC_PS_ROOT_URI": "127.0.0.1",
    "DMLC_PS_ROOT_PORT": "9000",
    "DMLC_NODE_HOST": "127.0.0.1",
}

Calls = dict[str, Callable[[int], object]]
Start = Callable[..., "subprocess.Popen[str]"]


def _batches(rank: int) -> list[Any]:
    """Sorted and distinct, as MXNet needs them."""
    random = np.random.default_rng(rank)
    return [np.sort(random.choice(TABLE_ROWS, ROWS, replace=False)) for _ in range(WORKLOADS["10,000 rows"])]


def _topocomm_calls(sizes: Sequence[int]) -> Calls:
    from topocomm import kv

    store, keys = kv.create("dist_async"), list(range(len(sizes)))
    store.init(keys, weights := [np.zeros(size, np.float32) for size in sizes])
    store.init_table("table", DIM)
    store.set_optimizer("sgd", learning_rate=0.1)
    store.row_sparse_pull("table", row_ids=np.arange(TABLE_ROWS))
    gradients, batches = [np.ones(size, np.float32) for size in sizes], _batches(store.rank)
    rows, out = np.ones((2, ROWS, DIM), np.float32)
    return {
        "ResNet-50": lambda _: store.pushpull(keys, gradients, weights),
        "10,000 rows": lambda call: store.pushpull("table", rows, out, row_ids=batches[call]),
        "10 rows": lambda call: store.pushpull("table", rows[:10], out[:10], row_ids=batches[0][call:][:10]),
    }


def _mxnet_calls(sizes: Sequence[int]) -> Calls:
    mxnet = __import__("mxnet")
    store, keys, nd, shape = mxnet.kv.create("dist_async"), list(range(len(sizes))), mxnet.nd, (TABLE_ROWS, DIM)
    store.init(keys, weights := [nd.zeros(size) for size in sizes])
    store.init(table := len(keys), nd.ones(shape).tostype("row_sparse"))
    store.set_optimizer(mxnet.optimizer.SGD(learning_rate=0.1))
    gradients, out = [nd.ones(size) for size in sizes], nd.zeros(shape, stype="row_sparse")
    batches = [nd.sparse.row_sparse_array((np.ones((ROWS, DIM), "f4"), ids), shape) for ids in _batches(store.rank)]
    ids = [each.indices for each in batches]

    def dense(_: int) -> None:
        store.pushpull(keys, gradients, out=weights)
        nd.waitall()

    def sparse(call: int) -> None:
        # Its pushpull takes no sparse arrays.
        store.push(table, batches[call])
        store.row_sparse_pull(table, out=out, row_ids=ids[call])
        nd.waitall()

    return {"ResNet-50": dense, "10,000 rows": sparse, "10 rows": lambda _: None}


def _work(library: str, sizes: str) -> None:
    """Prints the seconds of a call, for each workload that it reads."""
    calls = (_mxnet_calls if library == "mxnet" else _topocomm_calls)(json.loads(sizes))
    for workload in map(str.strip, sys.stdin):
        started = time.perf_counter()
        for call in range(WORKLOADS[workload]):
            calls[workload](call)
        print((time.perf_counter() - started) / WORKLOADS[workload], flush=True)


def _line(process: "subprocess.Popen[str]") -> str:
    assert process.stdout is not None
    return process.stdout.readline()


def _start_jobs(start: Start, given: argparse.Namespace, folder: str) -> dict[str, list["subprocess.Popen[str]"]]:
    """The workers of each rival."""
    from bench import against_commit
    from topocomm.prediction import training

    sizes = json.dumps([each.nbytes // 4 for each in training.tensors_of("resnet50")])
    cluster = MXNET_SETTINGS | {"DMLC_NUM_SERVER": str(given.servers), "DMLC_NUM_WORKER": str(given.workers)}
    worker, jobs = ("-P", __file__, "--work"), {}
    if Path(given.python).exists():
        for role in ("scheduler", *["server"] * given.servers):
            start(given.python, "-c", "import mxnet", **cluster, DMLC_ROLE=role)
        mxnet = (given.python, *worker, "mxnet", sizes)
        jobs["MXNet"] = [start(*mxnet, **cluster, DMLC_ROLE="worker") for _ in range(given.workers)]
    earlier = {"PYTHONPATH": str(against_commit.installed(given.commit))} if given.commit else None
    rivals: dict[str, tuple[str, dict[str, str] | None]] = {
        "topocomm": ("", {}),
        "--state": ("--state STATE", {}),
        "--sync-every": ("--state STATE --sync-every 30", {}),
        "TLS": ("--bind 0.0.0.0:0", {"TOPOCOMM_KV_TOKEN": "bench"}),
        "earlier": ("", earlier),
        "earlier --state": ("--state STATE", earlier),
    }
    for name, (flags, own) in rivals.items():
        if own is None:
            continue
        addresses = []
        for _ in range(given.servers):
            words = flags.replace("STATE", tempfile.mkdtemp(dir=folder)).split()
            server = start(sys.executable, "-P", "-m", "topocomm", "serve", "--bind", "127.0.0.1:0", *words, **own)
            addresses.append(f"127.0.0.1:{_line(server).rpartition(':')[2].strip()}")
        variables = {"TOPOCOMM_KV_SERVERS": ",".join(addresses), "WORLD_SIZE": str(given.workers), **own}
        jobs[name] = [
            start(sys.executable, *worker, "topocomm", sizes, **variables, RANK=str(rank))
            for rank in range(given.workers)
        ]
    return jobs


def _seconds(workers: Sequence["subprocess.Popen[str]"], workload: str) -> float:
    # Or the kernel would write a server's log during another rival's turn.
    os.sync()
    for each in workers:
        print(workload, file=each.stdin, flush=True)
    return max(float(_line(each)) for each in workers)


def main() -> None:
    from bench import against_commit, timing

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", default=".venv/mxnet/bin/python", help="the interpreter that has MXNet")
    parser.add_argument("--commit", help="an earlier one to time too")
    for name, default in {"--servers": 2, "--workers": 2, "--rounds": 15}.items():
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    if not (given := parser.parse_args()).in_namespace:
        # Here, where pip can still reach what it builds with.
        if given.commit:
            against_commit.installed(given.commit)
        again = (sys.executable, "-m", "bench.store_servers", *sys.argv[1:], "--in-namespace")
        os.execvp("unshare", ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *again])
    with ExitStack() as stack:

        def start(*command: str, **variables: str) -> "subprocess.Popen[str]":
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | variables)
            stack.callback(stack.enter_context(process).kill)
            return process

        jobs = _start_jobs(start, given, stack.enter_context(tempfile.TemporaryDirectory()))
        print(f"pushpull with {given.servers} servers and {given.workers} workers, measured on {timing.machine()}")
        for workload in WORKLOADS:
            rounds = [{name: _seconds(each, workload) for name, each in jobs.items()} for _ in range(given.rounds + 2)]
            for name in (each for each in jobs if (each, workload) != ("MXNet", "10 rows")):
                milliseconds = 1e3 * median(each[name] for each in rounds[2:])
                ratio = median(each[name] / each["topocomm"] for each in rounds[2:])
                print(f"{workload:>12} {name:>15}: {milliseconds:7.2f} ms, {ratio:.2f} times topocomm's")


if __name__ == "__main__":
    _work(*sys.argv[2:]) if sys.argv[1:2] == ["--work"] else main()
