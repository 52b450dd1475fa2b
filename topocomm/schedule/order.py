"""Deals steps into lanes, sorts them by earliest start, and derives the waits from their reads and writes."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from topocomm.schedule.program import Buffer, Copy, Lane, Slot, Step

Waits = tuple[tuple[int, ...], ...]


def lane_of(step: Step) -> Lane:
    """The sender runs a copy, since writes cross a link faster than reads do."""
    return Lane(step.source.rank if isinstance(step, Copy) else step.target.rank, step.target.rank)


def _memory(slot: Slot) -> Slot:
    return Slot(slot.rank, Buffer.INPUT, slot.number) if slot.buffer is Buffer.OUTPUT else slot


def conflicts(steps: Sequence[Step]) -> list[set[int]]:
    """For each step, the nearest earlier ones that write what it touches or read what it writes."""
    writer: dict[Slot, int] = {}
    readers: defaultdict[Slot, list[int]] = defaultdict(list)
    found = []
    for index, step in enumerate(steps):
        sources, target = [_memory(slot) for slot in step.sources], _memory(step.target)
        found.append({writer[slot] for slot in (*sources, target) if slot in writer}.union(readers.pop(target, ())))
        for slot in sources:
            readers[slot].append(index)
        writer[target] = index
    return found


def by_earliest_start(steps: Sequence[Step], seconds: Callable[[Step], float]) -> list[Step]:
    """The same meaning in a better order. A lane runs its steps in order, so one that is not ready blocks the rest."""
    blockers = conflicts(steps)
    blocked: list[list[int]] = [[] for _ in steps]
    for index, earlier in enumerate(blockers):
        for other in earlier:
            blocked[other].append(index)
    lanes = [lane_of(step) for step in steps]
    ready: defaultdict[Lane, list[int]] = defaultdict(list)
    busy: set[Lane] = set()
    running: list[tuple[float, int]] = []
    ordered: list[Step] = []

    def start(now: float, released: Iterable[int], freed: Iterable[Lane]) -> None:
        woken = list(freed)
        for index in released:
            heapq.heappush(ready[lanes[index]], index)
            woken.append(lanes[index])
        for lane in woken:
            if lane not in busy and ready[lane]:
                index = heapq.heappop(ready[lane])
                busy.add(lane)
                ordered.append(steps[index])
                heapq.heappush(running, (now + seconds(steps[index]), index))

    start(0, (index for index, earlier in enumerate(blockers) if not earlier), ())
    while running:
        now, done = heapq.heappop(running)
        busy.remove(lanes[done])
        for index in blocked[done]:
            blockers[index].remove(done)
        start(now, (index for index in blocked[done] if not blockers[index]), [lanes[done]])
    return ordered


def derive_waits(steps: Sequence[Step]) -> tuple[Waits, Waits]:
    """The fewest waits that order every conflict within a call, and with the call before it."""
    count = len(steps)
    # For each step of two calls in a row, the steps known to be over when it ends, as the bits of an integer.
    past: list[int] = []
    lane_past: dict[Lane, int] = {}
    added: list[tuple[int, ...]] = []
    for index, earlier in enumerate(conflicts([*steps, *steps])):
        lane = lane_of(steps[index % count])
        known = lane_past.get(lane, 0)
        if index >= count:
            for other in added[index - count]:
                known |= past[other + count]
        needed = []
        for other in sorted(earlier, reverse=True):
            if not known >> other & 1:
                needed.append(other)
                known |= past[other]
        added.append(tuple(reversed(needed)))
        past.append(known | 1 << index)
        lane_past[lane] = past[index]
    return tuple(added[:count]), tuple(added[count:])
