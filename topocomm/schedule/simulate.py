"""The modelled time of a program, under shared links, latency and the speed of a kernel's blocks.

A program is timed in two ways, and the longer time holds.

- By its links. The blocks run out of phase, so their slices follow each other through the stages. A slice lasts as long
  as the busiest link needs, and the first one also waits for every hand-over on its way.
- By one of its blocks. That goes through the rounds in order, at its own speed, and each round must be handed over.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from topocomm.schedule.copy_order import DriverCalls
from topocomm.schedule.placement import Placement
from topocomm.schedule.program import Buffer, Program, Step
from topocomm.schedule.staging import Staging
from topocomm.topology.graph import Route
from topocomm.topology.labels import Distance
from topocomm.topology.layout import Link, Medium, Origin, is_host, node_name
from topocomm.topology.machine import graph_of

# Each is about 1.4 times the last, and times near the best differ far less than that.
_PIECES = sorted({round(2 ** (half / 2)) for half in range(29)})

_Vector = NDArray[np.float64]
_Key = TypeVar("_Key")
_Routes = Callable[[int, int], Route]
_Memory = Callable[[int], tuple[Link, Link]]


@dataclass(frozen=True)
class Costs:
    """What the simulator charges. By default links run at their nominal rates, and everything else is free."""

    launch_seconds: float = 0
    # For the copy engine: the host's time for a call of the driver, and a stream's idle time before each copy.
    driver_call_seconds: float = 0
    copy_gap_seconds: float = 0
    # The part of a link's rate that is left when a kernel writes to several peers through a CPU's root complex.
    all_to_all_efficiency: float = 1
    # The bytes of a message for each byte on a link: less than 1 with flags among them, and more with a narrow wire.
    payload: float = 1
    # Of the sources and targets of one block of a kernel.
    block_bytes_per_second: float = math.inf
    # Of sources that a NUMA node's threads combine, and the time that those take to wake.
    host_bytes_per_second: float = math.inf
    wake_seconds: float = 0
    # The part of those threads' loads and stores that reaches their node's memory, and not just a cache.
    cpu_memory_share: float = 0
    # Of each owner's scratch, which limits the size of a piece.
    scratch_bytes: float = math.inf

    def hop_seconds(self, route: Route) -> float:
        """The time from the end of a write until its reader has the first bytes. The route joins their two workers."""
        return 0

    def efficiency(self, link: Link, route: Route) -> float:
        """The part of a link's nominal rate that a transfer on this route reaches."""
        return 1

    def most_driver_calls(self, nbytes: float) -> float:
        """What the copy engine should keep to, on each GPU."""
        return math.inf


class Round(NamedTuple):
    start: float
    stages: range
    # How long each link is busy, from the start.
    busy: dict[Link, float]
    seconds: float


class _Pipeline:
    """Stages that parts of a message go through one after another, with each stage's load on each resource."""

    def __init__(self, loads: Mapping[tuple[int, _Key], float], stages: int) -> None:
        columns = {key: column for column, key in enumerate(dict.fromkeys(key for _, key in loads))}
        sums = np.zeros((stages + 1, len(columns)))
        for (stage, key), load in loads.items():
            sums[stage + 1, columns[key]] = load
        # Row s sums the stages before s.
        self.resources, self.sums, self._stages = list[object](columns), sums.cumsum(axis=0), stages
        self.busiest = cache(self._busiest)

    @property
    def when_full(self) -> float:
        return float(self.sums[-1].max(initial=0))

    def total(self, parts: int) -> float:
        """The sum of the busiest loads of all the rounds, for a message of 1."""
        return (
            float(self.busiest(min(parts, self._stages)).sum() + max(0, parts - self._stages) * self.when_full) / parts
        )

    def _busiest(self, parts: int) -> _Vector:
        """The greatest load in each round, for parts of 1."""
        numbers = np.arange(parts + self._stages - 1)
        first, end = np.maximum(numbers - parts + 1, 0), np.minimum(numbers + 1, self._stages)
        loads: _Vector = (self.sums[end] - self.sums[first]).max(axis=1, initial=0)
        return loads


class Simulation:
    """`route` gives the links between two nodes, if not by the topology's own routes."""

    def __init__(self, program: Program, placement: Placement, costs: Costs, route: _Routes | None = None) -> None:
        self.program, self._costs, self._stages = program, costs, program.stages
        between = route or graph_of(placement.topology).route

        @cache
        def route_of(source: int, target: int) -> Route:
            ends = placement.node(source), placement.node(target)
            return () if ends[0] == ends[1] else between(*ends)

        parts = program.collective.parts(program.ranks)
        shares = [chunk.share / parts for chunk in program.chunks]
        loads = self._link_loads(
            shares, route_of, _all_to_all_writes(program, placement), graph_of(placement.topology).memory_links
        )
        self._links, self._accesses = _Pipeline(loads, self._stages), _Pipeline(self._accessed(shares), self._stages)
        # A slice is read as soon as it has been handed over, so the stages that only wait for that do not count.
        ordinal = {stage: number for number, stage in enumerate(sorted({step.stage for step in program.steps}))}
        self._slices = _Pipeline({(ordinal[stage], link): each for (stage, link), each in loads.items()}, len(ordinal))
        self._hops = self._hand_overs(route_of)
        self._start_seconds = costs.launch_seconds + self._waits_at_the_ends(placement, route_of)
        held = defaultdict[int, float](float)
        for slot, step in program.writers.items():
            held[slot.owner] += shares[step.chunk] * (slot.buffer is Buffer.SCRATCH) / program.staging.room(slot.owner)
        self._scratch_per_byte = program.ring * max(held.values(), default=0)
        self._latencies = cache(self._latencies_of)

    @property
    def accessed_per_byte(self) -> float:
        """What the busiest GPU's kernel reads and writes, for a byte of message."""
        return self._accesses.when_full

    @property
    def seconds_per_byte(self) -> float:
        """What the busiest link needs for a byte of message."""
        return self._links.when_full

    def least_pieces(self, nbytes: float) -> int:
        return max(1, math.ceil(nbytes * self._scratch_per_byte / self._costs.scratch_bytes))

    def seconds(self, nbytes: float, pieces: int, blocks: int = 1) -> float:
        # Each block has a phase of its own.
        by_links = float(self._hops.sum()) + nbytes * self._slices.total(pieces * blocks)
        each, repeats = self._round_seconds(nbytes, pieces, blocks, blocks), max(0, pieces - self._stages - 1)
        by_block = float(each.sum() + (repeats and repeats * each[self._stages]))
        return self._start_seconds + max(by_links, by_block)

    def is_cheap_to_issue(self, nbytes: float, pieces: int) -> bool:
        return True

    def fastest(self, nbytes: float, blocks: int = 1) -> tuple[float, int]:
        """The seconds, and the number of pieces that achieves them."""
        least = self.least_pieces(nbytes)
        best = self.seconds(nbytes, least, blocks), least
        for pieces in (each for each in _PIECES if each > least):
            if (
                not self.is_cheap_to_issue(nbytes, pieces)
                or (seconds := self.seconds(nbytes, pieces, blocks)) > 1.5 * best[0]
            ):
                break
            # A finer pipeline has costs of its own, so it must gain something.
            best = (seconds, pieces) if seconds < 0.9995 * best[0] else best
        return best

    def rounds(self, nbytes: float, pieces: int, blocks: int = 1) -> Iterator[Round]:
        """For drawing: the rounds as if all the blocks were in step, scaled to the time of the whole."""
        each, sums = self._round_seconds(nbytes, pieces, blocks, phases=1).tolist(), self._links.sums
        each[self._stages : self._stages] = each[self._stages : self._stages + 1] * max(0, pieces - self._stages - 1)
        now = self._start_seconds
        scale = (self.seconds(nbytes, pieces, blocks) - now) / (sum(each) or 1)
        for number, seconds in enumerate(each):
            stages = range(max(0, number - pieces + 1), min(number + 1, self._stages))
            loads = ((sums[stages.stop] - sums[stages.start]) * nbytes / pieces).tolist()
            busy = zip(self._links.resources, loads, strict=True)
            yield Round(now, stages, {link: b for link, b in busy if b and isinstance(link, Link)}, seconds * scale)
            now += seconds * scale

    def _round_seconds(self, nbytes: float, pieces: int, blocks: int, phases: int) -> _Vector:
        """One block's rounds. That in which the pipeline is full stands for all like it."""
        simulated, rate = min(pieces, self._stages + 1), blocks * self._costs.block_bytes_per_second
        per_byte = np.maximum(self._links.busiest(simulated) / phases, self._accesses.busiest(simulated) / rate)
        added, least = self._latencies(simulated)
        return np.maximum(per_byte * (nbytes / pieces) + added, least)

    def _latencies_of(self, pieces: int) -> tuple[_Vector, _Vector]:
        """What each round takes besides its bytes, and what it takes at least."""
        staging, padded = self.program.staging, np.pad(self._hops, pieces - 1)
        slowest = np.lib.stride_tricks.sliding_window_view(padded, pieces).max(axis=1)
        of_first_piece, nothing = padded[pieces - 1 :], np.zeros(len(slowest))
        if staging is Staging.LOW_LATENCY:
            return of_first_piece, nothing
        # A round is handed over during the next one.
        return nothing, np.roll(slowest, 1)

    def _link_loads(
        self, shares: list[float], route_of: _Routes, crowded: set[tuple[int, int]], memory_links: _Memory
    ) -> dict[tuple[int, Link], float]:
        """By stage and link, the seconds for which a byte of message keeps it busy."""
        loads, moved = defaultdict[tuple[int, Link], float](float), defaultdict[tuple[int, int, int], float](float)
        costs = self._costs
        for step in self.program.steps:
            for ends in _transfers(step):
                moved[step.stage, *ends] += shares[step.chunk]
            if is_host(worker := step.worker):
                # A CPU's threads are one more link, which every source crosses.
                cpu = Link(node_name(worker), "cpu", Medium.MEMORY, costs.host_bytes_per_second, Origin.ASSUMED)
                loads[step.stage, cpu] += shares[step.chunk] * len(step.sources) / cpu.bytes_per_second
                # Within its own node, too, a CPU reads from memory and writes to it.
                reads, writes = (sum(slot.owner == worker for slot in slots) for slots in (step.sources, step.targets))
                for link, count in zip(memory_links(worker), (reads, writes), strict=True):
                    accessed = shares[step.chunk] * count * costs.cpu_memory_share / costs.payload
                    loads[step.stage, link] += accessed / link.bytes_per_second
        for (stage, source, target), share in moved.items():
            for link in (route := route_of(source, target)):
                is_crowded = link.medium is Medium.PCIE and (source, target) in crowded
                efficiency = costs.efficiency(link, route) * (costs.all_to_all_efficiency if is_crowded else 1)
                loads[stage, link] += share / link.bytes_per_second / efficiency / costs.payload
        return loads

    def _accessed(self, shares: list[float]) -> dict[tuple[int, int], float]:
        """By stage and rank, the bytes that its kernel reads and writes for a byte of message."""
        accessed = defaultdict[tuple[int, int], float](float)
        for step in self.program.steps:
            if not is_host(step.worker) and not step.is_dma:
                accessed[step.stage, step.worker] += shares[step.chunk] * (len(step.sources) + len(step.targets))
        return accessed

    def _hand_overs(self, route_of: _Routes) -> _Vector:
        """By stage, what its hand-overs add to the longest chain of them. So one slow link in a ring counts once."""
        writers, hand_overs = self.program.writers, set[tuple[int, int, int, int]]()
        for step in self.program.steps:
            for slot in step.sources:
                if (writer := writers.get(slot)) and writer.worker != step.worker:
                    hand_overs.add((writer.stage, writer.worker, slot.owner, step.worker))

        @cache
        def hop_seconds(writer: int, owner: int, reader: int) -> float:
            route = route_of(writer, owner) + route_of(owner, reader)
            return self._costs.hop_seconds(route) if route else 0

        ready, arrivals, longest, stage = dict[int, float](), dict[int, float](), np.zeros(self._stages), 0
        for written, writer_of, owner, reader in sorted(hand_overs):
            if written != stage:
                ready, stage = dict(arrivals), written
            arrival = ready.get(writer_of, 0) + hop_seconds(writer_of, owner, reader)
            arrivals[reader] = max(arrivals.get(reader, 0), arrival)
            longest[stage] = max(longest[stage], arrival)
        return np.diff(np.maximum.accumulate(longest), prepend=0)

    def _waits_at_the_ends(self, placement: Placement, route_of: _Routes) -> float:
        """For threads that must wake, for readers of a rank's memory, and for a handshake that outlasts the data."""
        program, hops = self.program, self._hops
        seconds = self._costs.wake_seconds * program.needs_cpu
        if program.staging is Staging.COPY:
            # A handshake comes before the rounds, and another after them.
            return float(seconds + 2 * hops.max())
        if program.staging is Staging.PULL:
            seconds += hops.max()
        are_all_linked = not placement.hosts or len(program.linked_ranks) == program.ranks * (program.ranks - 1)
        if program.has_handshake and not are_all_linked:
            host = placement.host(0)
            seconds += max(0, self._costs.hop_seconds(route_of(0, host) + route_of(host, 0)) - hops.sum())
        return float(seconds)


class CopySimulation(Simulation):
    """The copy engine runs ahead of its rounds, so it takes as long as its links, its kernels or its host need."""

    @cached_property
    def driver_calls(self) -> DriverCalls:
        return DriverCalls(self.program)

    def seconds(self, nbytes: float, pieces: int, blocks: int = 1) -> float:
        costs, calls = self._costs, self.driver_calls
        by_links = (
            nbytes * self._slices.total(pieces) + costs.copy_gap_seconds * calls.copies_on_busiest_stream * pieces
        )
        by_kernels = nbytes * self.accessed_per_byte / (blocks * costs.block_bytes_per_second)
        # The links are idle while the shorter of the two takes its first piece.
        on_gpus = float(self._hops.sum()) + max(by_links, by_kernels) + min(by_links, by_kernels) / pieces
        return self._start_seconds + max(on_gpus, costs.driver_call_seconds * calls.most(pieces))

    def is_cheap_to_issue(self, nbytes: float, pieces: int) -> bool:
        return self.driver_calls.most(pieces) <= self._costs.most_driver_calls(nbytes)


def simulation_of(program: Program, placement: Placement, costs: Costs) -> Simulation:
    return (CopySimulation if program.staging is Staging.COPY else Simulation)(program, placement, costs)


def _all_to_all_writes(program: Program, placement: Placement) -> set[tuple[int, int]]:
    """The writers and targets, for each kernel that writes to several peers through a root complex."""
    graph, targets = graph_of(placement.topology), defaultdict[int, set[int]](set)
    for step in (each for each in program.steps if not each.is_dma and not is_host(each.worker)):
        targets[step.worker].update(slot.owner for slot in step.targets if not is_host(slot.owner))

    def is_far(one: int, other: int) -> bool:
        return (
            placement.is_over_pcie(one, other)
            and graph.distance(placement.node(one), placement.node(other)) >= Distance.PHB
        )

    far = {writer: [each for each in peers if is_far(writer, each)] for writer, peers in targets.items()}
    return {(writer, each) for writer, peers in far.items() if len(peers) > 1 for each in peers}


def _transfers(step: Step) -> Iterator[tuple[int, int]]:
    """The source and target of each transfer between owners."""
    worker = step.worker
    yield from ((slot.owner, worker) for slot in step.sources if slot.owner != worker)
    yield from ((worker, slot.owner) for slot in step.targets if slot.owner != worker)
