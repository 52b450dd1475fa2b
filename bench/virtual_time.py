"""Compares the model with the virtual time of the real kernels. Run it under `python -m tools.vgpu --timed`.

The virtual GPUs have costs of their own: links at their nominal rates, and round figures for the latencies. The
simulator is given those, so this checks how it puts costs together, and not what they are on a real GPU.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import cupy
import numpy as np

import topocomm
from topocomm.api.base import world_of
from topocomm.collectives import Collective
from topocomm.planning.plan import Plan
from topocomm.schedule.compiler import draft
from topocomm.schedule.placement import Placement
from topocomm.schedule.simulate import Costs, Simulation
from topocomm.schedule.staging import Staging
from topocomm.text import format_size, parse_size
from topocomm.topology.graph import Route
from topocomm.topology.layout import Link, Medium
from topocomm.tuning.candidates import Subject

# From docs/developers/virtual-gpus.md.
LAUNCH_SECONDS, TRIP_SECONDS = 3e-6, 1e-6
_BYTES_PER_SECOND = {Medium.SOCKET: 20e9, Medium.MEMORY: 100e9}


@dataclass(frozen=True)
class _VirtualCosts(Costs):
    launch_seconds: float = LAUNCH_SECONDS
    flag_trips: int = 1

    def hop_seconds(self, route: Route) -> float:
        through_host = sum(link.medium is Medium.MEMORY for link in route) > 1
        return TRIP_SECONDS * (1 + through_host + self.flag_trips)

    def efficiency(self, link: Link, route: Route) -> float:
        rate = _BYTES_PER_SECOND.get(link.medium, link.bytes_per_second)
        # A CPU's own link to a GPU may be faster than those.
        return (
            max([rate, *(each.bytes_per_second for each in route if each.medium is Medium.C2C)]) / link.bytes_per_second
        )


def modelled_seconds(plan: Plan) -> float:
    staging, placement, costs = Staging(plan.protocol or ""), Placement.of(plan), _VirtualCosts()
    if staging is Staging.LOW_LATENCY:
        costs = replace(costs, payload=1 / 2, flag_trips=0)
    return Simulation(draft(plan, placement, staging), placement, costs).seconds(
        plan.nbytes or 0, plan.pieces or 1, plan.blocks or 1
    )


def virtual_seconds(comm: topocomm.Communicator, nbytes: int) -> float:
    """Of an all-reduce, after one to warm up. Exits if a sum is wrong."""
    devices = [cupy.cuda.Device(int(name.removeprefix("cuda:"))) for name in comm.devices]
    pattern, arrays = np.resize(np.arange(1009, dtype=np.float32), nbytes // 4), []

    def recorded() -> Iterator[Any]:
        for device in devices:
            with device:
                yield cupy.cuda.get_current_stream().record()

    for rank, device in enumerate(devices):
        with device:
            arrays.append(cupy.asarray(pattern * (rank + 1)))
    comm.all_reduce(arrays)
    comm.synchronize()
    starts = list(recorded())
    comm.all_reduce(arrays)
    ends = list(recorded())
    comm.synchronize()
    if any((each.get() != pattern * sum(range(len(devices) + 1)) * len(devices)).any() for each in arrays):
        raise SystemExit(f"An all-reduce of {format_size(nbytes)} is WRONG.")
    for each in ends:
        each.synchronize()
    return float(max(map(cupy.cuda.get_elapsed_time, starts, ends))) / 1e3


def chosen_plan(comm: topocomm.Communicator, nbytes: int) -> Plan:
    selector, subject = world_of(comm).group.selector, Subject(Collective.ALL_REDUCE, nbytes)
    return selector.programs.plan(selector.best_by_model(subject), subject)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", default="16K,1M,16M", help="powers of two")
    parser.add_argument("--gpus", type=lambda text: [int(each) for each in text.split(",")])
    given = parser.parse_args()
    with topocomm.Communicator(given.gpus, engine="fused") as comm:
        for nbytes in map(parse_size, given.sizes.split(",")):
            virtual, plan = virtual_seconds(comm, nbytes), chosen_plan(comm, nbytes)
            modelled = modelled_seconds(plan)
            name = f"{plan.algorithm} {plan.variant}, {plan.protocol}, {plan.pieces} pieces, {plan.blocks} blocks"
            times = f"virtual {virtual * 1e6:8.1f} us, modelled {modelled * 1e6:8.1f} us"
            print(f"{format_size(nbytes):>8}: {times}, ratio {modelled / virtual:.2f} ({name})", flush=True)


if __name__ == "__main__":
    main()
