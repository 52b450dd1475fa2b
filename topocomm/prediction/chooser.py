"""Picks the plan, its protocol, its blocks and the pieces of its pipeline, for a collective and a message size."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from topocomm.collectives import Collective
from topocomm.config import ALGORITHMS, EXACT, check_order_of_adding, check_wire, p2p_level
from topocomm.errors import ArgumentError, ArgumentTypeError
from topocomm.planning.demand import Demand
from topocomm.planning.network import rounded
from topocomm.planning.plan import Plan
from topocomm.planning.planner import Planner
from topocomm.prediction.costs import REDUCING_THREADS, GpuCosts
from topocomm.prediction.nccl import NcclEstimate
from topocomm.schedule.compiler import draft
from topocomm.schedule.placement import Placement
from topocomm.schedule.simulate import Simulation, simulation_of
from topocomm.schedule.staging import LEAST_NARROW_BYTES, Staging
from topocomm.text import check_choice, checked_root, whole_number
from topocomm.topology.machine import Topology, graph_of

# The model cannot tell the other protocols from pushing. Only measuring can.
MODELLED_STAGINGS = (Staging.PUSH, Staging.LOW_LATENCY, Staging.COPY)
# That many fill the links of today's GPUs. PCIe needs far fewer, and its GPUs have fewer to spare.
MOST_BLOCKS, _MOST_BLOCKS_ON_PCIE = 32, 8
# The blocks can move this many times what the links can, as they also wait for their loads.
_HEADROOM = 2
# A block is worth starting if it would be busy for this long.
_LEAST_BLOCK_SECONDS = 1e-6
# The copy engine makes so many before its first data moves.
_FEWEST_DRIVER_CALLS = 4
_BYTES_FOR_MORE_THREADS = 4 << 20
# The size at which a plan for large messages is timed.
LARGE_BYTES = 256 << 20


class Chooser:
    """`p2p_level` is NCCL_P2P_LEVEL, for the estimate of NCCL."""

    def __init__(self, planner: Planner, most_blocks: int = MOST_BLOCKS, p2p_level: str | None = None) -> None:
        self.planner, is_on_pcie = planner, len(graph_of(planner.topology).nvlink_islands()) > 1
        self.most_blocks = min(most_blocks, _MOST_BLOCKS_ON_PCIE if is_on_pcie else MOST_BLOCKS)
        self._costs = cache(partial(GpuCosts.of, planner.topology))
        self._efficiency = self._costs(Staging.PUSH, EXACT).efficiency
        self._simulations: dict[tuple[int, Staging, str], tuple[Plan, Simulation]] = {}
        self._nccl = cache(lambda demand, level: NcclEstimate(planner, demand, level or p2p_level))

    def nccl(self, demand: Demand, nbytes: int | None, p2p_level: str | None = None) -> Plan:
        return self._nccl(demand, p2p_level).plan(nbytes)

    def plan(self, algorithm: str, demand: Demand, nbytes: int | None, wire: str = EXACT) -> Plan:
        """The fastest plan for this size, or without one the plan with the most bandwidth. `wire` is only allowed."""
        if algorithm == "nccl":
            return self.nccl(demand, nbytes)
        # What a wire format saves is time, so that needs a size.
        nbytes = LARGE_BYTES if nbytes is None and wire != EXACT else nbytes
        if nbytes is None:
            # No other trees beat a packing.
            plans = self.planner.plans("packing" if algorithm == "tree" else algorithm, demand)
            return max(plans, key=lambda plan: rounded(plan.bandwidth))
        wire = wire if demand.collective.reduces and nbytes >= LEAST_NARROW_BYTES else EXACT
        timed = (self.fastest(self.plans(algorithm, demand), nbytes, wire=each) for each in wires_for(algorithm, wire))
        return min(timed, key=lambda plan: plan.seconds or 0)

    def plans(self, algorithm: str, demand: Demand) -> list[Plan]:
        """The plans that may be the fastest at some size."""
        return self.planner.plans(algorithm, demand, self._efficiency)

    def fastest(
        self, plans: Sequence[Plan], nbytes: int, stagings: Sequence[Staging] = MODELLED_STAGINGS, wire: str = EXACT
    ) -> Plan:
        """Of these plans, in these modes. If none is cheap to issue, any will do. If none can run, they are pushed."""
        within = partial(self.fastest_within, math.inf, plans, nbytes, stagings, wire)
        found = within() or within(at_any_cost=True)
        return found or self.fastest(plans, nbytes, [Staging.PUSH], wire)

    def fastest_within(
        self,
        seconds: float,
        plans: Sequence[Plan],
        nbytes: int,
        stagings: Sequence[Staging],
        wire: str = EXACT,
        at_any_cost: bool = False,
    ) -> Plan | None:
        best, bound = None, partial(self._least_seconds, nbytes=nbytes, wire=wire)
        possible = (each for each in stagings if wire == EXACT or each is not Staging.LOW_LATENCY)
        for staging in sorted(possible, key=partial(bound, plans[0])):
            # Simulating a plan takes longer than seeing that it cannot win.
            for plan in (each for each in plans if bound(each, staging) < seconds):
                if (timed := self._timed(plan, nbytes, staging, wire, at_any_cost)) and rounded(
                    timed.seconds or 0
                ) < seconds:
                    best, seconds = timed, rounded(timed.seconds or 0)
        return best

    def simulate(self, plan: Plan, staging: Staging, wire: str = EXACT) -> Simulation:
        placement = Placement.of(plan)
        return simulation_of(draft(plan, placement, staging, wire != EXACT), placement, self._costs(staging, wire))

    def _timed(self, plan: Plan, nbytes: int, staging: Staging, wire: str, at_any_cost: bool) -> Plan | None:
        # By identity, as hashing a plan visits every edge. Keeping the plan keeps its id in use.
        if (key := (id(plan), staging, wire)) not in self._simulations:
            self._simulations[key] = plan, self.simulate(plan, staging, wire)
        simulation = self._simulations[key][1]
        blocks = self._blocks(simulation, nbytes, self._costs(staging, wire))
        if staging is not Staging.LOW_LATENCY:
            seconds, pieces = simulation.fastest(nbytes, blocks)
            if not at_any_cost and not simulation.is_cheap_to_issue(nbytes, pieces):
                return None
        elif simulation.program.needs_cpu:
            return None
        else:
            # Each piece is a launch of its own.
            pieces = simulation.least_pieces(nbytes)
            seconds = pieces * simulation.seconds(nbytes / pieces, 1, blocks)
        return replace(
            plan, nbytes=nbytes, seconds=seconds, pieces=pieces, protocol=staging.value, blocks=blocks, wire=wire
        )

    def _blocks(self, simulation: Simulation, nbytes: int, costs: GpuCosts) -> int:
        """A power of two: enough to fill the links, and no more than have work."""
        one_block = simulation.accessed_per_byte / costs.block_bytes_per_second
        for_links = _HEADROOM * one_block / simulation.seconds_per_byte if simulation.seconds_per_byte else math.inf
        # The copy engine's kernels come and go, and a CPU's threads take a channel each.
        wanted = min(math.inf if costs.is_dma else for_links, nbytes * one_block / _LEAST_BLOCK_SECONDS)
        if simulation.program.needs_cpu:
            wanted = max(wanted, REDUCING_THREADS * (1 + (nbytes >= _BYTES_FOR_MORE_THREADS)))
        return min(self.most_blocks, 1 << math.ceil(math.log2(max(1, wanted))))

    def _least_seconds(self, plan: Plan, staging: Staging, nbytes: int, wire: str) -> float:
        costs = self._costs(staging, wire)
        return (
            costs.launch_seconds
            + _FEWEST_DRIVER_CALLS * costs.driver_call_seconds
            + nbytes / plan.bandwidth / costs.payload
        )


def wires_for(algorithm: str, wire: str) -> list[str]:
    """The formats to choose from for a call that allows `wire`. Only `auto` may keep to the exact one."""
    return list(dict.fromkeys([EXACT] * (algorithm == "auto") + [wire]))


def chooser_for(topology: Topology, links: str = "all") -> Chooser:
    """For planning outside a job."""
    return Chooser(Planner(topology, links), p2p_level=p2p_level())


def demand_of(topology: Topology, collective: str, root: int = 0, deterministic: bool = False) -> Demand:
    """The demand of a collective on all the GPUs. `root` is a rank."""
    check_choice("collective", collective, tuple(Collective))
    kind, gpu = Collective(collective), topology.gpus[checked_root(root, len(topology.gpus))]
    return Demand(kind, tuple(sorted(topology.gpus)), gpu if kind.rooted else None, deterministic and kind.reduces)


def checked_request(
    topology: Topology, algorithm: str, nbytes: int | None, collective: str, root: int, deterministic: bool
) -> Demand:
    if not isinstance(topology, Topology):
        raise ArgumentTypeError(f"plan needs a Topology, not {topology!r}. Get one from Topology.load.")
    check_choice("algorithm", algorithm, ALGORITHMS)
    if nbytes is not None and not 0 <= whole_number("nbytes", nbytes) < 2**63:
        raise ArgumentError(f"nbytes is {nbytes}. Give the size of the message in bytes, or None.")
    check_order_of_adding(algorithm, deterministic)
    return demand_of(topology, collective, root, deterministic)


def plan(
    topology: Topology,
    algorithm: str = "tree",
    links: str = "all",
    nbytes: int | None = None,
    *,
    collective: str = "all_reduce",
    root: int = 0,
    deterministic: bool = False,
    wire: str | None = None,
) -> Plan:
    """The plan for one collective on this machine. `nbytes=None` plans for large messages.

    `links` is `all` or `nvlink`. `nbytes` is the size of a rank's largest array. `root` is a rank, that is a position
    among the topology's GPUs. The algorithm `nccl` gives the model's estimate of NCCL. `wire` is a format that float32
    sums may travel in; without a size, that is planned for 256 MiB.
    """
    demand = checked_request(topology, algorithm, nbytes, collective, root, deterministic)
    check_wire(wire := wire or EXACT, deterministic)
    return chooser_for(topology, links).plan(algorithm, demand, None if nbytes is None else int(nbytes), wire)
