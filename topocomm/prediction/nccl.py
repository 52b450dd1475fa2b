"""An estimate of NCCL: the rings and chains that it can find, timed by topocomm's own simulator and costs."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import permutations

from topocomm.collectives import Collective
from topocomm.planning import network, rings, stars
from topocomm.planning.demand import Demand
from topocomm.planning.network import Network
from topocomm.planning.plan import Plan
from topocomm.planning.planner import Planner
from topocomm.planning.tree import Edge, Tree
from topocomm.prediction import costs
from topocomm.prediction.costs import GpuCosts
from topocomm.schedule.compiler import draft
from topocomm.schedule.placement import Placement
from topocomm.schedule.simulate import Simulation
from topocomm.schedule.staging import Staging
from topocomm.topology.graph import Route
from topocomm.topology.layout import NVSWITCH, pair
from topocomm.topology.machine import Topology, graph_of, layout_of, with_peer_access, within_p2p_level

_PROTOCOLS = {
    "LL": (costs.LOW_LATENCY, Staging.LOW_LATENCY),
    "LL128": (costs.LL128, Staging.LOW_LATENCY),
    "Simple": (costs.FENCED, Staging.PUSH),
}
# Fitted to one sweep of eight H100. The only published sweep of H800 shows no in-switch reduction.
_IN_SWITCH_MODELS = ("h100", "gh200", "b200", "gb200")
_IN_SWITCH_EFFICIENCY, _IN_SWITCH_SECONDS = 0.68, 65e-6
# NCCL makes a ring for about every 20 GB/s that a GPU can send, up to 16, and runs each on two blocks.
_RING_BYTES_PER_SECOND, _MOST_RINGS = 20e9, 16

_Trees = tuple[Tree, ...]


class _Algorithm:
    """NCCL's rings, chains or sends on these GPUs."""

    def __init__(self, plan: Plan, paths: Topology) -> None:
        self.plan, self._paths, self._routes = plan, paths, plan.network.routes
        rates = plan.network.derated(GpuCosts.of(paths).efficiency)
        self.bandwidth, size = rates.bandwidth(plan.trees), len(paths.gpus)
        traffic = defaultdict[tuple[int, int], float](float)
        for tree in plan.trees:
            for end in (end for edge in tree.transfers for end in enumerate(edge)):
                traffic[end] += tree.share
        # By the busiest GPU, in its busier direction.
        ring_count = round(self.bandwidth * max(traffic.values()) / _RING_BYTES_PER_SECOND) if size > 1 else _MOST_RINGS
        self._blocks = 2 * min(max(1, ring_count), _MOST_RINGS)

    def timed(self, nbytes: int) -> Plan:
        seconds, name = min((each.fastest(nbytes, self._blocks)[0], name) for name, each in self._simulations.items())
        return replace(self.plan, nbytes=nbytes, seconds=seconds, protocol=name, blocks=self._blocks)

    @cached_property
    def _simulations(self) -> dict[str, Simulation]:
        used = {edge: self._routes[edge] for tree in self.plan.trees for edge in tree.transfers}
        over_nvlink = {edge: route for edge, route in used.items() if costs.is_nvlink(route)}
        # The GPU in the middle of such a route takes no step, so its two ends count as peers.
        machine = with_peer_access(self._paths, {pair(*edge): True for edge in over_nvlink})
        placement, graph = replace(Placement.of(self.plan), topology=machine), graph_of(machine)
        has_ll128 = len(over_nvlink) == len(used) and costs.generation(machine) >= 7 and self.plan.variant != "sends"
        programs = {each: draft(self.plan, placement, each) for each in (Staging.LOW_LATENCY, Staging.PUSH)}

        def route(source: int, target: int) -> Route:
            return over_nvlink.get((source, target)) or graph.route(source, target)

        return {
            name: Simulation(
                replace(programs[staging], has_handshake=False),
                placement,
                GpuCosts.of_protocol(machine, protocol),
                route,
            )
            for name, (protocol, staging) in _PROTOCOLS.items()
            if has_ll128 or name != "LL128"
        }


class NcclEstimate:
    """`level` is NCCL_P2P_LEVEL."""

    def __init__(self, planner: Planner, demand: Demand, level: str | None = None) -> None:
        self._demand, self._paths = replace(demand, unreduced=False), _as_nccl_uses(planner.topology, level)
        bound = partial(planner.bound, demand)
        self._plan = partial(Plan, planner.topology, self._demand, "nccl", planner.links, find_bound=bound)
        self._algorithms = list(self._search())

    def plan(self, nbytes: int | None) -> Plan:
        in_switch = [(plan, plan.bandwidth * _IN_SWITCH_EFFICIENCY) for plan in self._in_switch()]
        if nbytes is None:
            rates = [*((each.plan, each.bandwidth) for each in self._algorithms), *in_switch]
            return max(rates, key=lambda each: network.rounded(each[1]))[0]
        plans = [each.timed(nbytes) for each in self._algorithms]
        plans += [replace(plan, nbytes=nbytes, seconds=_IN_SWITCH_SECONDS + nbytes / rate) for plan, rate in in_switch]
        return min(plans, key=lambda plan: network.rounded(plan.seconds or 0))

    def _search(self) -> Iterator[_Algorithm]:
        demand, size = self._demand, len(self._demand.gpus)
        if demand.widened != demand:
            yield self._first_found("sends", stars.one_shot, _networks(self._paths)[-1:])
            return
        yield (around := self._first_found("rings", rings.rings, _networks(self._paths)))
        if demand.collective is Collective.ALL_REDUCE and size > 1:
            # NCCL makes as many chains as rings, and a ring fills its narrowest link.
            narrowest = min(link.bytes_per_second for link in around.plan.load)
            count = min(max(1, round(around.plan.bandwidth * 2 * (size - 1) / size / narrowest)), _MOST_RINGS)
            yield self._first_found("chains", partial(rings.chains, count=count), _networks(self._paths))

    def _first_found(
        self, variant: str, search: Callable[[Network, Demand], _Trees], tiers: list[Network]
    ) -> _Algorithm:
        """In the first network with such trees. NCCL allows a worse kind of path only when it finds nothing without."""
        links, trees = next((links, trees) for links in tiers if (trees := search(links, self._demand)))
        return _Algorithm(self._plan(trees=trees, network=links, variant=variant), self._paths)

    def _in_switch(self) -> Iterator[Plan]:
        """In-switch reduction. Each GPU sends the message and its own reduced slice up, and gets as much back."""
        gpus, graph = layout_of(self._paths).gpus, graph_of(self._paths)
        ports = [link for link in graph.links if NVSWITCH in (link.source, link.target)]
        able = all(gpu.model in _IN_SWITCH_MODELS for gpu in gpus) and len(graph.nvlink_islands()) == 1
        if able and len(ports) == 2 * len(gpus) > 4 and self._demand.collective is Collective.ALL_REDUCE:
            load = tuple((link, 1 + 1 / len(gpus)) for link in ports)
            yield self._plan(trees=(), network=Network([], {}), variant="in-switch reduction", stated_load=load)


def _as_nccl_uses(topology: Topology, level: str | None) -> Topology:
    """Without the peer access that NCCL leaves unused: through a CPU, unless that is an AMD with only two GPUs.

    A topology does not name its CPU, so any two GPUs are given that.
    """
    return within_p2p_level(topology, level or ("SYS" if len(topology.gpus) == 2 else "PXB"))


def _networks(topology: Topology) -> list[Network]:
    """NCCL's tiers of paths: NVLink alone; also by way of one GPU in between; also everything else."""
    every, graph = network.every_pair(topology).routes, graph_of(topology)
    direct = {edge: route for edge, route in every.items() if graph.lanes(*edge) and costs.is_nvlink(route)}
    relayed: dict[Edge, Route] = {}
    for source, target in permutations(topology.gpus, 2):
        between = (gpu for gpu in topology.gpus if (source, gpu) in direct and (gpu, target) in direct)
        if (source, target) not in direct and (ways := [direct[source, gpu] + direct[gpu, target] for gpu in between]):
            relayed[source, target] = max(ways, key=lambda route: min(link.bytes_per_second for link in route))
    tiers = [direct, direct | relayed, {**every, **relayed}]
    return [Network(topology.gpus, routes) for routes in tiers if routes or routes is tiers[-1]]
