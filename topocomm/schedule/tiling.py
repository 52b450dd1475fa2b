"""Fits a program to one message: where each chunk lies in the arrays, how long a piece is, and where each slot is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from topocomm.errors import ArgumentError
from topocomm.schedule.program import Buffer, Program, Slot
from topocomm.text import format_size

# Chunks and slices are multiples of this, so that vector loads stay aligned and workers never share a cache line.
GRAIN_BYTES = 128
# For the pieces of one call on GPUs: on each of them, and in each NUMA node.
GPU_ROOM_BYTES = 32 << 20


class Span(NamedTuple):
    """A chunk, in elements: where it starts in its inputs and in its outputs."""

    input_first: int
    output_first: int
    length: int


def spans(program: Program, counts: Sequence[int], itemsize: int) -> list[Span]:
    """`counts` holds each segment's elements. Chunks of a short message may be empty."""
    collective, grain = program.collective, GRAIN_BYTES // itemsize
    read: dict[int | None, int] = {}
    written: dict[int | None, int] = {}
    starts = []
    for (source, target), count in zip(program.segments, counts, strict=True):
        starts.append((read.get(source, 0), written.get(target, 0)))
        read[source] = read.get(source, 0) + count * collective.splits
        written[target] = written.get(target, 0) + count * collective.concatenates
    found, covered, cuts = [], [0.0] * len(counts), [0] * len(counts)
    last_chunk = {chunk.segment: index for index, chunk in enumerate(program.chunks)}
    for index, (segment, share) in enumerate(program.chunks):
        covered[segment] += share
        start, count = cuts[segment], counts[segment]
        stop = count if index == last_chunk[segment] else min(count, round(covered[segment] * count / grain) * grain)
        found.append(Span(starts[segment][0] + start, starts[segment][1] + start, stop - start))
        cuts[segment] = stop
    return found


@dataclass(frozen=True)
class Tiling:
    """Each piece is `channels` slices, which independent workers take through the program.

    Slice j of a chunk is its elements from j * slices[chunk] on; piece p has those from p * channels on.
    """

    spans: list[Span]
    slices: list[int]
    pieces: int
    channels: int
    # In bytes: each slot's place in one copy of its owner's scratch, and the length of such a copy.
    offsets: dict[Slot, int]
    strides: dict[int, int]


def tile(program: Program, counts: Sequence[int], itemsize: int, pieces: int, channels: int, room: int) -> Tiling:
    """With more pieces than asked for, or else fewer channels, if some owner's scratch would exceed `room` bytes."""
    chunks, grain = spans(program, counts, itemsize), GRAIN_BYTES // itemsize
    longest = max(span.length for span in chunks)
    while True:
        slices = [-(-span.length // (pieces * channels * grain)) * grain for span in chunks]
        offsets, strides = _placed(program, [each * channels * itemsize for each in slices])
        needed = max(strides.values(), default=0) * program.ring
        if needed <= room:
            used = max(-(-span.length // (each * channels or 1)) for span, each in zip(chunks, slices, strict=True))
            return Tiling(chunks, slices, max(1, used), channels, offsets, strides)
        if pieces * channels * grain < longest:
            pieces = max(pieces + 1, pieces * needed // room)
        elif channels > 1:
            channels //= 2
        else:
            raise ArgumentError(f"This plan needs more than {format_size(room)} of scratch. Use the algorithm tree.")


def _placed(program: Program, slot_bytes: Sequence[int]) -> tuple[dict[Slot, int], dict[int, int]]:
    """What one copy engine moves lies together and in the same order at both ends, so that it can be one copy."""
    offsets: dict[Slot, int] = {}
    strides: dict[int, int] = {}
    for lane in sorted(program.lanes, key=lambda lane: not lane.only_copies):
        for step in program.lanes[lane]:
            for slot in (*step.sources, *step.targets) if lane.only_copies else step.targets:
                if slot.buffer is Buffer.SCRATCH and slot not in offsets:
                    offsets[slot] = strides.get(slot.owner, 0)
                    strides[slot.owner] = offsets[slot] + slot_bytes[step.chunk]
    return offsets, strides
