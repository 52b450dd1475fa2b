"""Writes a plan out as one list of steps, whose meaning is its sequential execution."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from topocomm.planning.plan import Plan
from topocomm.planning.tree import Tree
from topocomm.schedule.placement import Placement
from topocomm.schedule.program import Buffer, Chunk, Slot, Step
from topocomm.schedule.staging import COPY_STREAMS, Staging
from topocomm.topology.layout import is_host


def lower(
    plan: Plan, placement: Placement, staging: Staging, is_narrow: bool = False
) -> tuple[list[Chunk], list[Step]]:
    numbers, ranks = count(), range(len(placement.gpus))
    chunks: list[Chunk] = []
    steps: list[Step] = []
    if plan.kind == "one_shot":
        # Each rank overwrites its input while the others may still be reading that, so they must read a copy.
        writer = _ChunkWriter(0, placement, Staging.PUSH if staging is Staging.ZERO_COPY else staging, numbers)
        writer.one_shot(ranks, is_narrow)
        chunks, steps = [Chunk(0, 1.0)], writer.steps()
    else:
        for segment, tree in placement.trees(plan):
            writer = _ChunkWriter(len(chunks), placement, staging, numbers)
            writer.tree(tree)
            chunks.append(Chunk(segment, tree.share))
            steps += writer.steps()
    if staging is Staging.COPY:
        steps = [each for step in steps for each in _with_copies(step, placement, numbers, is_narrow)]
    elif staging is Staging.ONE_PEER:
        steps = [each for step in steps for each in _with_one_peer_each(step, numbers)]
    return chunks, steps


@dataclass
class _Value:
    """What a node holds. It becomes a step only if it has to be written somewhere."""

    node: int
    sources: tuple[Slot, ...]
    terms: tuple[int, ...]
    targets: dict[object, Slot] = field(default_factory=dict)


class _ChunkWriter:
    def __init__(self, chunk: int, placement: Placement, staging: Staging, numbers: Iterator[int]) -> None:
        self._chunk, self._placement, self._staging, self._numbers = chunk, placement, staging, numbers
        self._values: list[_Value] = []

    def steps(self) -> list[Step]:
        return [
            Step(self._chunk, self._worker(value.node), value.sources, value.terms, tuple(value.targets.values()))
            for value in self._values
            if value.targets
        ]

    def tree(self, tree: Tree) -> None:
        senders, receivers, (source, target) = tree.senders, tree.receivers, tree.segment

        def gathered(node: int) -> dict[int, _Value]:
            """What `node` has to offer, by the lowest rank in each: one partial result, or all the terms below it."""
            parts = {node: self._input(node)} if not is_host(node) and source in (None, node) else {}
            for child in senders.get(node, ()):
                parts |= {rank: self._passed(value, node) for rank, value in gathered(child).items()}
            if tree.unreduced and node != tree.root:
                return parts
            return {min(parts): self._combined(node, [parts[rank] for rank in sorted(parts)])}

        def deliver(value: _Value, node: int) -> None:
            wanted = not is_host(node) and target in (None, node)
            if self._staging is Staging.SHARED:
                if wanted:
                    self._write_output(value, node)
            elif wanted and node != value.node and self._reaches_arrays(value.node, node):
                value = self._hold(node, (self._write_output(value, node),), (sum(value.terms),))
            else:
                value = value if node == value.node else self._passed(value, node)
                if wanted:
                    self._write_output(value, node)
            for child in receivers.get(node, ()):
                deliver(value, child)

        (result,) = gathered(tree.root).values()
        deliver(result, tree.root)

    def one_shot(self, ranks: range, is_narrow: bool) -> None:
        """All ranks must add the same values, so with a narrow wire each takes its own term from scratch too."""
        inputs = [self._input(rank) for rank in ranks]
        for worker in ranks[:1] if self._staging is Staging.SHARED else ranks:
            terms = [each if each.node == worker and not is_narrow else self._passed(each, worker) for each in inputs]
            result = self._combined(worker, terms)
            for rank in ranks if self._staging is Staging.SHARED else [worker]:
                self._write_output(result, rank)

    def _hold(self, node: int, sources: tuple[Slot, ...], terms: tuple[int, ...]) -> _Value:
        self._values.append(_Value(node, sources, terms))
        return self._values[-1]

    def _input(self, rank: int) -> _Value:
        return self._hold(rank, (Slot(rank, Buffer.INPUT, self._chunk),), (1,))

    def _combined(self, node: int, parts: Sequence[_Value]) -> _Value:
        return self._hold(node, tuple(part.sources[0] for part in parts), tuple(part.terms[0] for part in parts))

    def _write_output(self, value: _Value, rank: int) -> Slot:
        return value.targets.setdefault(("output", rank), Slot(rank, Buffer.OUTPUT, self._chunk))

    def _passed(self, value: _Value, reader: int) -> _Value:
        """The same data at the next node of a tree."""
        slot = value.sources[0]
        if len(value.sources) > 1 or not self._can_read(reader, slot, value.node):
            owner = self._scratch_owner(value.node, reader)
            # A transfer that is staged has a mailbox of its own, as the plan's load on the links assumes. But the
            # latency is least, and the copies are fewest, if all the readers share one.
            is_staged = owner not in (reader, value.node) and self._staging.on_gpus
            key = (owner, reader if is_staged and self._staging not in (Staging.LOW_LATENCY, Staging.COPY) else None)
            if key not in value.targets:
                value.targets[key] = Slot(owner, Buffer.SCRATCH, next(self._numbers))
            slot = value.targets[key]
        return self._hold(reader, (slot,), (sum(value.terms),))

    def _can_read(self, reader: int, slot: Slot, holder: int) -> bool:
        """Whether the holder has nothing to do, because the reader can fetch the data from where it lies."""
        if self._staging is Staging.SHARED:
            return True
        if is_host(holder):
            return slot.buffer is Buffer.SCRATCH and (not is_host(reader) or not self._staging.on_gpus)
        return slot == (holder, Buffer.INPUT, self._chunk) and self._reaches_arrays(reader, holder)

    def _reaches_arrays(self, visitor: int, rank: int) -> bool:
        zero_copy = self._staging is Staging.ZERO_COPY
        return zero_copy and not is_host(visitor) and self._placement.is_direct(visitor, rank)

    def _scratch_owner(self, writer: int, reader: int) -> int:
        if not self._staging.on_gpus:
            return self._worker(writer)
        if is_host(writer) and not is_host(reader):
            return writer
        if not self._placement.is_direct(writer, reader):
            return self._placement.host(reader)
        return writer if self._staging is Staging.PULL and not is_host(reader) else reader

    def _worker(self, node: int) -> int:
        """The owner that does a node's work. Ranks on the host are the host, so one of them does its work."""
        return self._chunk % len(self._placement.gpus) if is_host(node) and not self._staging.on_gpus else node


def _stream_of(source: Slot, target: Slot, placement: Placement) -> int:
    """One brings data in, and one sends it out over PCIe, so to one peer at a time. NVLink peers share the others."""
    if is_host(source.owner):
        return 0
    if placement.is_over_pcie(source.owner, target.owner):
        return 1
    return 2 + (target.owner - source.owner) % len(placement.gpus) % (COPY_STREAMS - 2)


def _with_copies(step: Step, placement: Placement, numbers: Iterator[int], is_narrow: bool) -> list[Step]:
    """The step, with a copy engine to fetch or send whatever lies outside its GPU. A CPU does its own."""
    rank = step.worker

    def copy(source: Slot, target: Slot) -> Step:
        return Step(
            step.chunk, rank, (source,), (1,), (target,), is_dma=True, stream=_stream_of(source, target, placement)
        )

    def new_slot() -> Slot:
        return Slot(rank, Buffer.SCRATCH, next(numbers))

    if is_host(rank):
        return [step]
    own_targets, far_targets = (
        [slot for slot in step.targets if (slot.owner == rank) == wanted] for wanted in (True, False)
    )
    sole_source = step.sources[0] if len(step.sources) == 1 else None
    # Where the data needs no arithmetic, the copy goes straight to or from the caller's array.
    if sole_source and sole_source.owner != rank and len(own_targets) == 1 and not is_narrow:
        return [copy(sole_source, own_targets[0]), *(copy(own_targets[0], each) for each in far_targets)]
    sources = tuple(slot if slot.owner == rank else new_slot() for slot in step.sources)
    fetches = [copy(*two) for two in zip(step.sources, sources, strict=True) if two[0] != two[1]]
    if sole_source and (sources[0].buffer is Buffer.SCRATCH or not (is_narrow or own_targets)):
        outgoing = sources[0]
    elif own_targets and not is_narrow and not sole_source:
        outgoing = own_targets[0]
    else:
        # Sent from scratch and never from the output, which the root of a broadcast in place does not have.
        own_targets += [outgoing := new_slot()] * bool(far_targets)
    own = [step._replace(sources=sources, targets=tuple(own_targets))] * bool(own_targets)
    return [*fetches, *own, *(copy(outgoing, each) for each in far_targets)]


def _with_one_peer_each(step: Step, numbers: Iterator[int]) -> list[Step]:
    """The step, as steps that each write to at most one other owner."""
    rank = step.worker
    remote = [slot for slot in step.targets if slot.owner != rank]
    if len(remote) < 2 or is_host(rank):
        return [step]
    local = tuple(slot for slot in step.targets if slot.owner == rank)
    if len(step.sources) == 1 and not local:
        return [step._replace(targets=(slot,)) for slot in remote]
    kept = Slot(rank, Buffer.SCRATCH, next(numbers))
    sends = (Step(step.chunk, step.worker, (kept,), (sum(step.terms),), (slot,)) for slot in remote)
    return [step._replace(targets=(*local, kept)), *sends]
