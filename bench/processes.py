"""One process for each rank, on ordinary arrays: topocomm against Open MPI, Intel MPI and gloo.

Each MPI gets an environment of its own under .venv/peers. topocomm and gloo run in its processes, in turns with it.
"""

import argparse
import json
import os
import site
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bench.timing import machine
from topocomm.text import format_size, parse_size

_SIZES = "8,4K,128K,1M,4M,64M"
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all")
# Without these, every MPI spends most of a large call mapping its temporary buffers.
_ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": "2000000000",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "GLOO_SOCKET_IFNAME": "lo",
    "I_MPI_FABRICS": "shm",
}
_OPEN_MPI = (
    "--allow-run-as-root",
    "--oversubscribe",
    "--mca",
    "pml",
    "ob1",
    "--mca",
    "btl",
    "self,sm",
    "--mca",
    "osc",
    "sm",
)


class Peer(NamedTuple):
    package: str
    flags: Sequence[str]
    # For more ranks than cores.
    crowded_flags: Sequence[str]


_YIELDING = ("--bind-to", "none", "--mca", "mpi_yield_when_idle", "1")
_PEERS = {
    "Open MPI": Peer("openmpi", _OPEN_MPI, _YIELDING),
    "Open MPI without CMA": Peer("openmpi", (*_OPEN_MPI, "--mca", "smsc", "^cma"), _YIELDING),
    "Intel MPI": Peer("impi-rt", ("-bootstrap", "fork", "-localhost", "127.0.0.1"), ("-genv", "I_MPI_WAIT_MODE", "1")),
}

Case = tuple[str, int, bool]
Times = dict[str, float]


def _environment(package: str) -> Path:
    folder = Path(sys.prefix, "peers", package)
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", "mpi4py", package], check=True, capture_output=True)
        (packages,) = folder.glob("lib/python*/site-packages")
        (packages / "project.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
        (folder / "ready").touch()
    return folder / "bin"


def _run(peer: Peer, ranks: int, cases: Sequence[Case]) -> list[Times]:
    programs, crowded = _environment(peer.package), ranks > len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        launcher = [str(programs / "mpiexec"), *peer.flags, *(peer.crowded_flags if crowded else ()), "-n", str(ranks)]
        command = [str(programs / "python"), "-m", "bench.processes_rank", f"{folder}/store", json.dumps(cases)]
        environment = {**os.environ, **_ENVIRONMENT, "PATH": f"{programs}:{os.environ['PATH']}"}
        printed = subprocess.run(launcher + command, env=environment, stdout=subprocess.PIPE, check=True, timeout=3000)
    return list(json.loads(printed.stdout.splitlines()[-1]))


def _plot(cases: Sequence[Case], runs: dict[str, list[Times]], path: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "topocomm"})
    collectives = list(dict.fromkeys(collective for collective, *_ in cases))
    figure, axes = plt.subplots(1, len(collectives), figsize=(3.1 * len(collectives), 3.4), sharey=True, squeeze=False)
    for axis, collective in zip(axes[0], collectives, strict=True):
        rows = [row for row, case in enumerate(cases) if case[0] == collective]
        labels = [format_size(cases[row][1]).replace(" ", "\n") for row in rows]
        lines = {name: [run[row]["mpi"] / run[row]["topocomm"] for row in rows] for name, run in runs.items()}
        lines["gloo"] = [min(run[row]["gloo"] / run[row]["topocomm"] for run in runs.values()) for row in rows]
        for name, ratios in lines.items():
            axis.plot(labels, ratios, marker="o", label=name)
        axis.axhline(1, color="black", linewidth=1)
        axis.set(title=collective, yscale="log")
        axis.yaxis.set_major_formatter("{x:g}x")
        axis.grid(alpha=0.25, which="both")
    axes[0][0].set_ylabel("The peer's time over topocomm's")
    axes[0][-1].legend(fontsize=8)
    figure.suptitle(f"Two ranks, float32. Measured on {machine()}.", fontsize=10)
    figure.savefig(path, bbox_inches="tight", metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--sizes", default=_SIZES)
    parser.add_argument("--collectives", default=",".join(_COLLECTIVES))
    parser.add_argument("--peers", default=",".join(_PEERS))
    parser.add_argument("--back-to-back", action="store_true", help="without writing the arrays between long calls")
    parser.add_argument("--plot", metavar="SVG", help="needs matplotlib")
    given = parser.parse_args()
    sizes = list(map(parse_size, given.sizes.split(",")))
    names = given.collectives.split(",")
    cases = [(name, size, given.back_to_back) for name in names for size in sizes if size >= 4 * given.ranks]
    runs = {name: _run(_PEERS[name], given.ranks, cases) for name in given.peers.split(",")}

    crowded = ", oversubscribed" * (given.ranks > len(os.sched_getaffinity(0)))
    print(f"Measured on {machine()}: {given.ranks} ranks{crowded}, float32, medians of interleaved rounds, in us")
    titles = "".join(f"{each:>20}" for each in ("closest MPI", "gloo", "memory alone", "transfer alone"))
    print(f"{'':26}{'topocomm':>10}{'on empty':>10}{'':14}{titles}")
    for row, (collective, nbytes, _) in enumerate(cases):
        name = min(runs, key=lambda name: runs[name][row]["mpi"] / runs[name][row]["topocomm"])
        times = runs[name][row]
        others = "".join(
            f"{times[k] * 1e6:11.2f}{times[k] / times['topocomm']:8.2f}x" for k in ("mpi", "gloo", "memory", "transfer")
        )
        ours = f"{times['topocomm'] * 1e6:10.2f}{times['topocomm.empty'] * 1e6:10.2f}"
        print(f"{collective:16}{format_size(nbytes):>10}{ours}{name[-13:]:>14}{others}")
    if given.plot:
        _plot(cases, runs, given.plot)


if __name__ == "__main__":
    main()
