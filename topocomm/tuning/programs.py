"""The candidates that some ranks have, what the model expects of each, and the program that each stands for."""

import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from topocomm import config
from topocomm.collectives import Collective
from topocomm.config import EXACT, TreeSearch
from topocomm.errors import TopologyError
from topocomm.planning.demand import Demand
from topocomm.planning.network import LINK_USAGE_PENALTY
from topocomm.planning.plan import Plan
from topocomm.planning.planner import Planner
from topocomm.prediction.chooser import MOST_BLOCKS, Chooser, wires_for
from topocomm.runtime.executor import COPY, FUSED, HOST, Schedule
from topocomm.schedule.compiler import compile_plan
from topocomm.schedule.placement import Placement
from topocomm.schedule.program import Program
from topocomm.schedule.staging import LEAST_NARROW_BYTES, PROTOCOLS, Staging
from topocomm.topology.layout import is_host
from topocomm.topology.machine import graph_of, without_peer_access
from topocomm.tuning.candidates import Candidate, Offer, Subject

# In host memory, a second round costs more than reading this much from the other ranks. Measured, with two.
_ONE_SHOT_BYTES = 16 << 10
_LEAST_PIECE_BYTES = 4 << 10
# Host processes: on either side of the usual piece. One process: between these sizes, the threads are worth tuning.
_HOST_PIECES_BYTES = (32 << 10, 128 << 10, 2 << 20)
_THREADED_BYTES = range(16 << 10, 8 << 20)


# The low-latency protocol and the copy engine are not offered where the model finds them this much slower than pushing.
_MOST_SLOWDOWN = 2.0


class Options(NamedTuple):
    """What a group allows its executors. Without a `protocol`, any may serve."""

    protocol: Staging | None = None
    most_blocks: int = MOST_BLOCKS
    # NCCL_P2P_LEVEL, for the estimate of NCCL.
    p2p_level: str | None = None
    wire: str = EXACT


class Programs:
    """`staging` is that of the usual engine: PUSH on GPUs, and on the host SHARED or HOST_PULL."""

    def __init__(
        self,
        placement: Placement,
        deterministic: bool,
        staging: Staging,
        search: TreeSearch | None = None,
        options: Options | None = None,
    ) -> None:
        self.options = options or Options()
        self.search, self._printed = search or TreeSearch(), set[object]()
        self.placement, self._deterministic, self._staging = placement, deterministic, staging
        # Programs do not depend on the size or type of a message, so many calls share one.
        self._compiled: dict[object, Program] = {}

    def without_peer_access(self, one: int, other: int) -> "Programs":
        """For the same ranks, of which these two cannot access each other."""
        placement = self.placement
        machine = without_peer_access(placement.topology, [(placement.gpus[one], placement.gpus[other])])
        return Programs(
            replace(placement, topology=machine), self._deterministic, self._staging, self.search, self.options
        )

    def best(self, algorithm: str, subject: Subject, engines: Sequence[str], wire: str = EXACT) -> Offer:
        """The model's choice among topocomm's own plans, for a call that allows `wire`."""
        demand, chooser = self._demand(subject), self.chooser
        if self.placement.is_one_memory and algorithm == "auto":
            return _offer(chooser.planner.plans("direct", demand)[0 if self._pays_to_slice(subject) else -1], HOST)
        plans = chooser.plans(algorithm, demand)
        if self.search.one_tree_below_bytes is not None:
            plans = [plan for plan in plans if not plan.variant]
        # The host has no model to say that a narrow wire is faster.
        wires = wires_for(algorithm, wire)[: 1 if HOST in engines else None]
        timed = (chooser.fastest(plans, subject.nbytes, self._stagings(engines), each) for each in wires)
        return _offer(min(timed, key=lambda plan: plan.seconds or 0), engines[0])

    def modelled(self, candidate: Candidate, subject: Subject) -> Plan:
        """A candidate on GPUs, as the model times it."""
        if candidate.is_nccl:
            return self.chooser.nccl(self._demand(subject), subject.nbytes, candidate.variables.get("NCCL_P2P_LEVEL"))
        return self._plan(candidate, subject)

    def offers(self, algorithm: str, subject: Subject, engines: Sequence[str]) -> list[Offer]:
        """For float32 sums: each shape of plan, in each way that may pay, the fastest by the model first."""
        shapes, distinct = dict[tuple[str, str], list[Plan]](), dict[object, Plan]()
        for plan in self.chooser.plans(algorithm, self._demand(subject)):
            shapes.setdefault((plan.algorithm, plan.variant), []).append(plan)
        # The model says nothing of the host, and simulating for many ranks takes long.
        is_plain = self.placement.is_one_memory and algorithm == "direct"
        for wire in wires_for("auto", self.wire_for(subject)):
            for plans in shapes.values():
                for plan in (
                    [replace(plans[0], wire=wire)]
                    if is_plain
                    else self._in_each_mode(plans, subject.nbytes, engines, wire)
                ):
                    distinct.setdefault((_is_server(plan), frozenset(plan.trees), plan.protocol, wire), plan)
        return [_offer(plan, engines[0]) for plan in sorted(distinct.values(), key=lambda plan: plan.seconds or 0)]

    def wire_for(self, subject: Subject) -> str:
        """The format that a float32 sum of this size may travel in."""
        return self.options.wire if subject.collective.reduces and subject.nbytes >= LEAST_NARROW_BYTES else EXACT

    def has(self, candidate: Candidate, subject: Subject) -> bool:
        """A stored candidate may be of another root, of another release, or from a job with other options."""
        protocols = [self.options.protocol] if self.options.protocol else PROTOCOLS
        is_allowed = candidate.protocol in protocols or candidate.engine != FUSED
        return (
            is_allowed and candidate.wire in (EXACT, self.wire_for(subject)) and bool(self._plans(candidate, subject))
        )

    def blocks(self, candidate: Candidate, subject: Subject) -> int | None:
        """Those that a candidate takes for each rank, if it is one of topocomm's on GPUs."""
        if candidate.engine not in (FUSED, COPY):
            return None
        return min(self.chooser.most_blocks, candidate.blocks or self._plan(candidate, subject).blocks or 1)

    def with_other_blocks(self, candidate: Candidate, subject: Subject) -> list[Candidate]:
        """From the fewest to the most."""
        usual = self.blocks(candidate._replace(blocks=0), subject) or 0
        counts = (usual // 4, usual // 2, usual * 2)
        return [candidate._replace(blocks=each) for each in counts if 0 < each <= self.chooser.most_blocks]

    def with_other_pieces(self, candidate: Candidate, subject: Subject) -> Iterator[Candidate]:
        nbytes = subject.nbytes
        if self._staging is Staging.SHARED:
            lengths = [nbytes, nbytes // 16] if nbytes in _THREADED_BYTES else []
        elif self._staging is Staging.HOST_PULL:
            lengths = [each for each in _HOST_PIECES_BYTES if each // 2 < nbytes and each < 64 * nbytes]
        elif candidate.protocol == Staging.LOW_LATENCY:
            lengths = []
        else:
            usual = nbytes // (self._plan(candidate._replace(piece_bytes=0), subject).pieces or 1)
            lengths = [each for each in (usual // 3, min(nbytes, usual * 3)) if _LEAST_PIECE_BYTES <= each != usual]
        return (candidate._replace(piece_bytes=each) for each in lengths)

    def plan(self, candidate: Candidate, subject: Subject) -> Plan:
        plan = self._plan(candidate, subject)
        if subject.nbytes < (self.search.one_tree_below_bytes or 0):
            first = {tree.segment: tree for tree in reversed(plan.trees)}
            plan = replace(plan, trees=tuple(replace(each, share=plan.demand.segment_share) for each in first.values()))
        return plan

    def schedule(self, candidate: Candidate, subject: Subject, zero_copy_algorithm: str | None) -> Schedule:
        """With the communicator's algorithm as `zero_copy_algorithm`, it also has a program for arrays in the heap."""
        plan, zero_copy = self.plan(candidate, subject), None
        if candidate.wire != EXACT:
            zero_copy_algorithm = None
        if zero_copy_algorithm and candidate.engine == HOST:
            algorithm = "auto" if zero_copy_algorithm == "nccl" else zero_copy_algorithm
            shared = self.best(algorithm, subject, [HOST]).candidate
            if self.placement.is_one_memory and algorithm == "auto":
                shared = Candidate("direct", "one-shot", HOST)
            zero_copy = self._compile(self.plan(shared, subject), subject.root, Staging.SHARED)
        elif zero_copy_algorithm and plan.protocol == Staging.PUSH:
            zero_copy = self._compile(plan, subject.root, Staging.ZERO_COPY)
        pieces = 0 if candidate.engine == HOST else plan.pieces or 1
        if candidate.piece_bytes:
            pieces = max(1, round(subject.nbytes / candidate.piece_bytes))
        program = self._compile(plan, subject.root, self._staging_of(plan, candidate))
        return Schedule(program, pieces, zero_copy, candidate.blocks or plan.blocks or 1)

    def _staging_of(self, plan: Plan, candidate: Candidate) -> Staging:
        return self._staging if candidate.engine == HOST else Staging(plan.protocol or "")

    def _stagings(self, engines: Sequence[str]) -> list[Staging]:
        """Those that the model chooses from. It times the host as if that pushed."""
        protocols = [self.options.protocol] if self.options.protocol else [Staging.PUSH, Staging.LOW_LATENCY]
        return [
            each for engine in engines for each in {FUSED: protocols, COPY: [Staging.COPY]}.get(engine, [Staging.PUSH])
        ]

    def _in_each_mode(self, plans: list[Plan], nbytes: int, engines: Sequence[str], wire: str) -> Iterator[Plan]:
        chooser, (usual, *others) = self.chooser, self._stagings(engines)
        yield (pushed := chooser.fastest(plans, nbytes, [usual], wire))
        for staging in others:
            if plan := chooser.fastest_within(_MOST_SLOWDOWN * (pushed.seconds or 0), plans, nbytes, [staging], wire):
                yield plan
        if FUSED not in engines or self.options.protocol:
            return
        # PCIe machines differ tenfold in how fast peers read, write, and write to many at once.
        graph, edges = graph_of(self.placement.topology), {edge for tree in pushed.trees for edge in tree.transfers}
        senders = [a for a, b in edges if not is_host(min(a, b)) and graph.is_direct(a, b) and not graph.lanes(a, b)]
        for protocol in [Staging.PULL] * bool(senders) + [Staging.ONE_PEER] * (len(set(senders)) < len(senders)):
            yield chooser.fastest(plans, nbytes, [protocol], wire)

    def _compile(self, plan: Plan, root: int | None, staging: Staging) -> Program:
        self._log_trees(plan)
        if (key := (_sizeless(plan), root, staging)) not in self._compiled:
            self._compiled[key] = compile_plan(key[0], replace(self.placement, root=root), staging, plan.wire != EXACT)
        return self._compiled[key]

    def _plan(self, candidate: Candidate, subject: Subject) -> Plan:
        plans = self._plans(candidate, subject)
        if candidate.engine == HOST and len(plans) == 1:
            return replace(plans[0], wire=candidate.wire)
        stagings = [Staging(candidate.protocol)] if candidate.engine == FUSED else self._stagings([candidate.engine])
        return self.chooser.fastest(plans, subject.nbytes, stagings, candidate.wire)

    def _plans(self, candidate: Candidate, subject: Subject) -> list[Plan]:
        try:
            plans = self.chooser.plans(candidate.algorithm, self._demand(subject))
        except TopologyError:
            return []
        return [plan for plan in plans if plan.variant == candidate.variant]

    def _demand(self, subject: Subject) -> Demand:
        collective, _, root = subject
        gpus, unreduced = tuple(sorted(self.placement.topology.gpus)), self._deterministic and collective.reduces
        return Demand(collective, gpus, None if root is None else self.placement.gpus[root], unreduced)

    @cached_property
    def chooser(self) -> Chooser:
        planner = Planner(self.placement.topology, penalty=self.search.penalty or LINK_USAGE_PENALTY)
        return Chooser(planner, self.options.most_blocks, self.options.p2p_level)

    def _log_trees(self, plan: Plan) -> None:
        log, is_printed = config.logger(), self.search.prints_trees and plan.trees not in self._printed
        for tree in plan.trees if is_printed or log.isEnabledFor(logging.DEBUG) else ():
            line = f"{plan.collective} by {plan.algorithm}: root {tree.root}, share {tree.share:.3f}"
            line += f": up {tree.reduce}, down {tree.broadcast}"
            print(f"topocomm: {line}", file=sys.stderr) if is_printed else log.debug("  %s", line)
        if is_printed:
            self._printed.add(plan.trees)

    def _pays_to_slice(self, subject: Subject) -> bool:
        """Whether each rank should reduce a slice, rather than one or all of them the whole."""
        (collective, nbytes, _), ranks = subject, len(self.placement.gpus)
        if self._staging is Staging.SHARED or not collective.reduces:
            return False
        return nbytes * (ranks - 1) > _ONE_SHOT_BYTES and (ranks > 2 or collective is Collective.ALL_REDUCE)


def _sizeless(plan: Plan) -> Plan:
    return replace(plan, nbytes=None, seconds=None, pieces=None, protocol=None, blocks=None)


def _offer(plan: Plan, engine: str) -> Offer:
    """The plan as a candidate: for the host if `engine` is that, and otherwise for the engine that the plan names."""
    if engine == HOST:
        return Offer(Candidate(plan.algorithm, plan.variant, HOST, wire=plan.wire), None)
    candidate = Candidate(plan.algorithm, plan.variant, plan.engine or "", wire=plan.wire)
    return Offer(candidate._replace(protocol=plan.protocol or "") if plan.engine == FUSED else candidate, plan.seconds)


def _is_server(plan: Plan) -> bool:
    """The parameter server is always listed by its own name, though a search may find the same star."""
    return plan.algorithm == "ps"
