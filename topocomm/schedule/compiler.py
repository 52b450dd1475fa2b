"""From a plan to a verified program that fits an engine's scratch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from topocomm.collectives import Collective
from topocomm.planning import cost
from topocomm.planning.plan import Plan
from topocomm.planning.tree import Tree
from topocomm.schedule import order
from topocomm.schedule.lower import PIPELINE_DEPTH, lower
from topocomm.schedule.program import CHUNK_ALIGNMENT, Buffer, Program, Step
from topocomm.schedule.verify import verify

# Bounds the time to build a program and the size of its graph. Longer messages go through it in windows.
MAX_STEPS = 8192


@dataclass(frozen=True)
class Placement:
    """Where the ranks are: `gpus[rank]` is a GPU of the plan. Several ranks may share one."""

    gpus: tuple[int, ...]
    root: int | None = None

    def over_ranks(self, tree: Tree, collective: Collective) -> Tree:
        """One rank stands for each GPU, and the others on that GPU hang below it."""
        leader = {gpu: self.gpus.index(gpu) for gpu in self.gpus}
        if self.root is not None:
            leader[self.gpus[self.root]] = self.root
        followers = {rank: leader[gpu] for rank, gpu in enumerate(self.gpus) if leader[gpu] != rank}
        local = Tree.of(leader[tree.root], followers, collective)
        return replace(
            local,
            share=tree.share,
            reduce=(*((leader[source], leader[target]) for source, target in tree.reduce), *local.reduce),
            broadcast=(*((leader[source], leader[target]) for source, target in tree.broadcast), *local.broadcast),
        )


class Compiler:
    """Keeps its latest programs: they do not depend on the size or type of a message, so many calls share one."""

    _KEPT = 64

    def __init__(self, deterministic: bool) -> None:
        self._deterministic = deterministic
        self._programs: dict[object, Program] = {}

    def direct(self, plan: Plan, placement: Placement) -> Program:
        """For ranks that share an address space. One chunk for each tree: the engine tiles them to fit its caches."""
        return self._program(plan, placement, (1,) * len(plan.trees), staged=False, seconds=None)

    def staged(self, plan: Plan, placement: Placement, arena_bytes: int) -> tuple[Program, int]:
        """For ranks that exchange data through arenas. Also returns the most bytes that one run may carry."""
        nbytes = plan.nbytes or 0
        trees = [placement.over_ranks(tree, plan.collective) for tree in plan.trees]
        _, one_round = lower(trees, [1] * len(trees), plan.collective, deterministic=self._deterministic, staged=True)
        slots = 1 + max((step.target.number for step in one_round if step.target.buffer is Buffer.SCRATCH), default=0)
        # Rounding the cuts can lengthen a chunk by one grain, and its slot by another.
        largest_chunk = arena_bytes // (slots * PIPELINE_DEPTH) - 2 * CHUNK_ALIGNMENT
        most_chunks = len(trees) * max(1, MAX_STEPS // len(one_round))
        window = largest_chunk * most_chunks // CHUNK_ALIGNMENT * CHUNK_ALIGNMENT

        carried = min(nbytes, window)
        wanted = max(len(trees) * plan.pipeline[1], carried / largest_chunk)
        chunks = tuple(max(1, math.ceil(tree.share * min(wanted, most_chunks) - 1e-9)) for tree in trees)
        chunk_bytes = carried / sum(chunks)

        def seconds(step: Step) -> float:
            edge = (placement.gpus[step.sources[0].rank], placement.gpus[step.target.rank])
            return cost.STEP_SECONDS if edge[0] == edge[1] else cost.transfer_seconds(plan.network, edge, chunk_bytes)

        return self._program(plan, placement, chunks, staged=True, seconds=seconds), window

    def _program(
        self,
        plan: Plan,
        placement: Placement,
        chunks: Sequence[int],
        staged: bool,
        seconds: Callable[[Step], float] | None,
    ) -> Program:
        key = (plan.collective, plan.trees, placement, chunks, staged)
        if key not in self._programs:
            trees = [placement.over_ranks(tree, plan.collective) for tree in plan.trees]
            shares, steps = lower(trees, chunks, plan.collective, deterministic=self._deterministic, staged=staged)
            if seconds is not None:
                steps = order.by_earliest_start(steps, seconds)
            program = Program(
                plan.collective,
                len(placement.gpus),
                placement.root,
                self._deterministic,
                tuple(shares),
                tuple(steps),
                tuple(order.lane_of(step) for step in steps),
                *order.derive_waits(steps),
            )
            verify(program)
            if len(self._programs) == self._KEPT:
                del self._programs[next(iter(self._programs))]
            self._programs[key] = program
        return self._programs[key]
