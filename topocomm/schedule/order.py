"""Deals a list of steps into the stages of a pipeline, and derives the waits from their reads and writes."""

from collections import defaultdict
from collections.abc import Sequence

from topocomm.schedule.program import Buffer, Slot, Step, Wait
from topocomm.schedule.staging import COPY_LAG, Staging


def _gap(writer: Step, reader: Step, staging: Staging) -> int:
    """The least number of stages from a step to one that reads from it."""
    if staging is not Staging.COPY:
        return 1 if writer.worker == reader.worker else staging.lag
    if writer.is_dma:
        return COPY_LAG
    return 0 if writer.worker == reader.worker and reader.is_dma else 1


def staged(steps: Sequence[Step], staging: Staging) -> list[Step]:
    """The steps in stages: results as early as they can be, and the rest as late, so that no piece waits in scratch."""
    writer = {target: index for index, step in enumerate(steps) for target in step.targets}
    feeders = [
        {index: _gap(steps[index], step, staging) for index in map(writer.__getitem__, written)}
        for step in steps
        for written in [filter(writer.__contains__, step.sources)]
    ]
    if staging is Staging.COPY:
        # In place, an output overwrites the input, so it also waits for the copies that send that.
        senders = defaultdict[Slot, list[int]](list)
        for index, step in enumerate(steps):
            for target in (each for each in step.targets if each.buffer is Buffer.OUTPUT):
                feeders[index] |= dict.fromkeys(senders[target._replace(buffer=Buffer.INPUT)], COPY_LAG)
            if step.is_dma:
                senders[step.sources[0]].append(index)
    stages: list[int] = []
    for earlier in feeders:
        stages.append(max([stages[index] + gap for index, gap in earlier.items()], default=0))
    deadlines: dict[int, int] = {}
    for index in reversed(range(len(steps))):
        stages[index] = deadlines.get(index, stages[index])
        for feeder, gap in feeders[index].items():
            deadlines[feeder] = min(deadlines.get(feeder, stages[index]), stages[index] - gap)
    return [step._replace(stage=stage) for step, stage in zip(steps, stages, strict=True)]


def derive_waits(steps: Sequence[Step], reuse_lag: int) -> tuple[tuple[Wait, ...], int]:
    """The waits, and the copies of scratch. A copy is written again `reuse_lag` rounds after its read."""
    writer = {target: step for step in steps for target in step.targets}
    handovers = {
        (writer[slot].worker, writer[slot].stage, step.worker, step.stage, slot.buffer is Buffer.SCRATCH): None
        for step in steps
        for slot in step.sources
        if slot in writer
    }
    ring = reuse_lag + max((read - written for _, written, _, read, _ in handovers), default=0)
    rounds: dict[tuple[int, int, int], tuple[int, int]] = {}

    def need(worker: int, other: int, lag: int, first: int, last: int) -> None:
        before = rounds.get((worker, other, lag), (first, last))
        rounds[worker, other, lag] = min(before[0], first), max(before[1], last)

    for producer, written, consumer, read, is_reused in handovers:
        if producer != consumer:
            need(consumer, producer, read - written, read, read)
            if is_reused:
                need(producer, consumer, ring - (read - written), written + ring, written)
    return tuple(Wait(*key, *span) for key, span in rounds.items()), ring
