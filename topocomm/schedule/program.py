"""`Program`: what an engine runs. It knows ranks and chunks, but no algorithm, size or type."""

from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import NamedTuple

from topocomm.collectives import Collective

# Chunks start on multiples of this, so that vector loads stay aligned and threads never share a cache line.
CHUNK_ALIGNMENT = 256


class Buffer(IntEnum):
    INPUT = 0
    OUTPUT = 1
    SCRATCH = 2


class Slot(NamedTuple):
    """Room for one chunk. In the caller's arrays, `number` is the chunk's. A rank's input may be its output."""

    rank: int
    buffer: Buffer
    number: int


@dataclass(frozen=True, slots=True)
class Copy:
    chunk: int
    source: Slot
    target: Slot

    @property
    def sources(self) -> tuple[Slot, ...]:
        return (self.source,)


@dataclass(frozen=True, slots=True)
class Reduce:
    """Combines the sources from left to right. `terms` counts the ranks in each, which an average needs."""

    chunk: int
    sources: tuple[Slot, ...]
    terms: tuple[int, ...]
    target: Slot


Step = Copy | Reduce


class Lane(NamedTuple):
    """A queue whose steps run in order: one rank's work toward one peer, or on its own memory."""

    rank: int
    peer: int


@dataclass(frozen=True)
class Program:
    """The meaning is that of running `steps` one after another.

    An engine may instead run the lanes at once, if each step first waits for the earlier steps in `waits`, and for
    the steps of the previous call in `carried`.
    """

    collective: Collective
    ranks: int
    root: int | None
    deterministic: bool
    shares: tuple[float, ...]
    steps: tuple[Step, ...]
    lanes: tuple[Lane, ...]
    waits: tuple[tuple[int, ...], ...]
    carried: tuple[tuple[int, ...], ...]

    @property
    def scratch_slots(self) -> int:
        """The most that any rank needs."""
        return max((step.target.number + 1 for step in self.steps if step.target.buffer is Buffer.SCRATCH), default=0)

    def spans(self, count: int, itemsize: int) -> list[range]:
        """Each chunk's elements in a message of `count`. Chunks of a short message may be empty."""
        grain = CHUNK_ALIGNMENT // itemsize
        cuts = [min(count, round(share * count / grain) * grain) for share in accumulate(self.shares[:-1])]
        return [range(start, stop) for start, stop in pairwise([0, *cuts, count])]
