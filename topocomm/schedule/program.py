"""`Program`: what an engine runs. It knows ranks and chunks, but no algorithm, size or type.

A program is a pipeline. Each chunk of a message is cut into the same number of pieces, and in round k a step of stage s
handles piece k - s of its chunk. The steps of one round run at once, except that its copies follow its arithmetic.
"""

import hashlib
from collections import Counter
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from topocomm.collectives import Collective, Segment
from topocomm.schedule.staging import Staging


class Buffer(IntEnum):
    INPUT = 0
    OUTPUT = 1
    SCRATCH = 2


class Slot(NamedTuple):
    """The memory for one piece. The `owner` is a rank, or a NUMA node's memory if it is negative.

    In the caller's arrays, `number` is the chunk's, and a rank's input may be its output.
    """

    owner: int
    buffer: Buffer
    number: int


class Chunk(NamedTuple):
    """A part of the segment with this index, `share` of it. The chunks of a segment lie in order."""

    segment: int
    share: float


class Step(NamedTuple):
    """Combines the sources from left to right, or takes the only one, and writes that to every target.

    The `worker` is an owner: a rank's GPU, or a NUMA node's threads. `terms` counts the ranks in each source, which an
    average needs.
    """

    chunk: int
    worker: int
    sources: tuple[Slot, ...]
    terms: tuple[int, ...]
    targets: tuple[Slot, ...]
    stage: int = 0
    # A copy engine does it, and not the worker's kernel. It has one source and one target.
    is_dma: bool = False
    # For a copy: which of its GPU's streams it takes. The copies of one stream run one after another.
    stream: int = 0


class Wait(NamedTuple):
    """A dependency: `worker` starts round k only once `other` has finished k - lag, if first <= k < last + pieces."""

    worker: int
    other: int
    lag: int
    first: int
    last: int


@dataclass(frozen=True, eq=False)
class Program:
    """A pipeline of steps. Its meaning is that of running `steps` one after another on each piece.

    An engine may instead run the workers at once, if they keep to the `waits`. These only point to earlier rounds, so a
    program cannot deadlock. There are `ring` copies of the scratch, and round k writes to copy k % ring.

    A low-latency program has no waits and one piece: a step starts when its sources have arrived.
    """

    collective: Collective
    ranks: int
    root: int | None
    deterministic: bool
    staging: Staging
    chunks: tuple[Chunk, ...]
    steps: tuple[Step, ...]
    waits: tuple[Wait, ...]
    ring: int
    # Each rank tells all the others that it has started, and ends only when it has heard from them all.
    has_handshake: bool = False
    # Scratch holds values in a narrow wire format. A step that writes there rounds what it writes to its outputs too.
    is_narrow: bool = False

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        return self.collective.segments(range(self.ranks), self.root)

    @cached_property
    def fingerprint(self) -> str:
        parts = self.staging, self.is_narrow, self.chunks, self.steps, self.waits, self.ring
        return hashlib.blake2b(repr(parts).encode()).hexdigest()

    @cached_property
    def stages(self) -> int:
        return 1 + max(step.stage for step in self.steps)

    @cached_property
    def workers(self) -> dict[int, list[Step]]:
        workers: dict[int, list[Step]] = {}
        for step in self.steps:
            workers.setdefault(step.worker, []).append(step)
        return workers

    @cached_property
    def writers(self) -> dict[Slot, Step]:
        """The one step that writes each slot."""
        return {target: step for step in self.steps for target in step.targets}

    @cached_property
    def read_slots(self) -> Counter[Slot]:
        """How many steps read each slot."""
        return Counter(slot for step in self.steps for slot in step.sources)

    @cached_property
    def linked_ranks(self) -> set[tuple[int, int]]:
        """The pairs, both ways round, of which one touches the other's memory."""
        touched = {(step.worker, slot.owner) for step in self.steps for slot in (*step.sources, *step.targets)}
        pairs = {(one, other) for one, other in touched if one != other and min(one, other) >= 0}
        return pairs | {(other, one) for one, other in pairs}

    @cached_property
    def needs_cpu(self) -> bool:
        """Whether a NUMA node's threads take steps."""
        return min(self.workers) < 0
