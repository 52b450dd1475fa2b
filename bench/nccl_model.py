"""Compares the model's estimate of NCCL with the output of nccl-tests' all_reduce_perf.

Set NCCL_P2P_LEVEL as it was set for the sweep.
"""

import argparse
import re
from pathlib import Path

import topocomm
from topocomm.cli.options import parse_gpus
from topocomm.prediction.chooser import chooser_for, demand_of
from topocomm.text import format_size

_ROW = re.compile(r"^\D*?(\d+) +\d+ +\w+ +sum +(?:-1 +)?([\d.]+)", re.MULTILINE)
# In one process with no graph, each further GPU starts this much later. Jobs do not pay that, nor does the model.
LAUNCH_US_PER_GPU = 1.2
# Sizes, and the factor within which the estimate should lie.
_RANGES = {"below 16 MiB": (range(1, 16 << 20), 1.5), "from 16 MiB": (range(16 << 20, 1 << 62), 1.25)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path)
    parser.add_argument("topology")
    parser.add_argument("--gpus", type=parse_gpus)
    parser.add_argument("--gpu-model")
    parser.add_argument("--peer-access")
    parser.add_argument("--one-process", action="store_true", help="the sweep drove all the GPUs from one process")
    given = parser.parse_args()
    machine = topocomm.Topology.load(given.topology, gpu_model=given.gpu_model, peer_access=given.peer_access)
    machine = machine.select(given.gpus or machine.gpus)
    chooser, demand = chooser_for(machine), demand_of(machine, "all_reduce")
    measured = {int(size): float(us) for size, us in _ROW.findall(given.sweep.read_text(errors="replace"))}
    launches = LAUNCH_US_PER_GPU * (len(machine.gpus) - 1) * given.one_process
    for name, (sizes, factor) in _RANGES.items():
        ratios = {
            n: ((chooser.plan("nccl", demand, n).seconds or 0) * 1e6 + launches) / us
            for n, us in measured.items()
            if n in sizes
        }
        if ratios:
            print(f"{name}: {min(ratios.values()):.2f} to {max(ratios.values()):.2f} times the measured time")
        if missed := [f"{format_size(n)} {each:.2f}" for n, each in ratios.items() if not 1 / factor <= each <= factor]:
            print(f"  beyond a factor of {factor}: {', '.join(missed)}")


if __name__ == "__main__":
    main()
