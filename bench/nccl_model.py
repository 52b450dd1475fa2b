"""Compares the model's estimate of NCCL with the output of nccl-tests' all_reduce_perf."""

import argparse
import re
from pathlib import Path

import topocomm
from topocomm.cli.options import parse_gpus
from topocomm.planning.planner import Planner
from topocomm.prediction.chooser import Chooser, demand_of

_ROW = re.compile(r"^\D*?(\d+) +\d+ +\w+ +sum +(?:-1 +)?([\d.]+)", re.MULTILINE)
_RANGES = {
    "below 1 MiB": range(1, 1 << 20),
    "to 64 MiB": range(1 << 20, 64 << 20),
    "from 64 MiB": range(64 << 20, 1 << 62),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path)
    parser.add_argument("topology")
    parser.add_argument("--gpus", type=parse_gpus)
    parser.add_argument("--gpu-model")
    parser.add_argument("--peer-access")
    given = parser.parse_args()
    machine = topocomm.Topology.load(given.topology, gpu_model=given.gpu_model, peer_access=given.peer_access)
    machine = machine.select(given.gpus or machine.gpus)
    chooser, demand = Chooser(Planner(machine)), demand_of(machine, "all_reduce")
    measured = {int(size): float(us) for size, us in _ROW.findall(given.sweep.read_text(errors="replace"))}
    for name, sizes in _RANGES.items():
        if ratios := [
            (chooser.plan("nccl", demand, n).seconds or 0) * 1e6 / us for n, us in measured.items() if n in sizes
        ]:
            print(f"{name}: the modelled time is {min(ratios):.2f} to {max(ratios):.2f} times the measured one")


if __name__ == "__main__":
    main()
