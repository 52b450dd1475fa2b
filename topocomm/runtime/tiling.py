"""Fits a program to a size class: where its chunks lie in their segments, and where each slot is in the scratch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from topocomm.core.structs import c
from topocomm.errors import ArgumentError
from topocomm.schedule.copy_order import joined_copies
from topocomm.schedule.program import Buffer, Program, Slot
from topocomm.text import format_size

_WHOLE = 1 << c.SHARE_BITS
# A kernel counts a slice's items in 32 bits.
_MOST_SLICE_GRAINS = (1 << 30) // c.GRAIN_BYTES


def chunk_ends(program: Program) -> list[tuple[int, int]]:
    """Where each chunk begins and ends, as fractions of its segment. See `Step` in core/table.h."""
    last_chunk = {chunk.segment: index for index, chunk in enumerate(program.chunks)}
    found, covered, cuts = [], [0.0] * len(program.segments), [0] * len(program.segments)
    for index, (segment, share) in enumerate(program.chunks):
        covered[segment] += share
        end = _WHOLE if index == last_chunk[segment] else min(_WHOLE, round(covered[segment] * _WHOLE))
        found.append((cuts[segment], end))
        cuts[segment] = end
    return found


@dataclass(frozen=True)
class Tiling:
    """The layout of the scratch. Each piece is `channels` slices, which independent workers take through the program.

    It serves a message of any size: one whose slices would exceed `slice_limit` grains of a segment takes more pieces.
    """

    ends: list[tuple[int, int]]
    pieces: int
    channels: int
    slice_limit: int
    # In bytes: each chunk's slots, each slot's place in one copy of its owner's scratch, and the length of such a copy.
    slot_bytes: list[int]
    offsets: dict[Slot, int]
    strides: dict[int, int]
    # The slots of copies that are joined follow each other with no gap, whatever the length of the call's pieces.
    # This has the first of each such row, and the slot's position in it.
    packed: dict[Slot, tuple[Slot, int]]


def tile(
    program: Program,
    longest_bytes: int,
    pieces: int,
    channels: int,
    scratch_bytes: int,
    slice_bytes: Callable[[int], int],
) -> Tiling:
    """The layout for segments of up to `longest_bytes`. Too little scratch shortens the slices, then drops channels.

    `slice_bytes` gives what a slice of so many grains takes in scratch.
    """
    ends, limit = chunk_ends(program), max(1, -(-longest_bytes // (c.GRAIN_BYTES * pieces * channels)))
    limit = min(limit, _MOST_SLICE_GRAINS)
    groups = (each for each in joined_copies(program) if len(each) > 1)
    rows = [row for each in groups for row in zip(*((*step.sources, *step.targets) for step in each), strict=True)]
    packed = {slot: (row[0], position) for row in rows for position, slot in enumerate(row)}
    slots = [*packed, *(slot for slot in program.writers if slot.buffer is Buffer.SCRATCH and slot not in packed)]
    while True:
        slot_bytes = [slice_bytes(-(-limit * (end - begin) // _WHOLE)) * channels for begin, end in ends]
        offsets, strides = _placed(program, slots, slot_bytes)
        held = (-(-each // program.staging.room(owner)) for owner, each in strides.items())
        if (needed := max(held, default=0) * program.ring) <= scratch_bytes:
            return Tiling(ends, pieces, channels, limit, slot_bytes, offsets, strides, packed)
        if limit > 1:
            limit = max(1, limit * scratch_bytes // needed)
        elif channels > 1:
            channels //= 2
        else:
            raise ArgumentError(
                f"This plan needs more than {format_size(scratch_bytes)} of scratch. Use the algorithm tree."
            )


def _placed(
    program: Program, slots: Sequence[Slot], slot_bytes: Sequence[int]
) -> tuple[dict[Slot, int], dict[int, int]]:
    offsets: dict[Slot, int] = {}
    strides: dict[int, int] = {}
    for slot in slots:
        offsets[slot] = strides.get(slot.owner, 0)
        strides[slot.owner] = offsets[slot] + slot_bytes[program.writers[slot].chunk]
    return offsets, strides
