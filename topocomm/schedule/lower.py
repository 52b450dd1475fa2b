"""Writes trees out as one list of steps, whose meaning is its sequential execution."""

from collections import Counter
from collections.abc import Hashable, Sequence

from topocomm.collectives import Collective
from topocomm.planning.tree import Tree
from topocomm.schedule.program import Buffer, Copy, Reduce, Slot, Step

# Chunks of one tree that may be at one hop at once: arriving, being reduced, leaving.
PIPELINE_DEPTH = 3


def lower(
    trees: Sequence[Tree], chunks: Sequence[int], collective: Collective, *, deterministic: bool, staged: bool
) -> tuple[list[float], list[Step]]:
    """Each chunk's share of the message, and the steps. The trees are over ranks; tree i gets `chunks[i]` chunks.

    `staged` keeps the caller's arrays local: only copies from scratch to scratch cross between ranks. Otherwise a
    step reads its peers' memory directly.
    """
    # All trees advance together, so that the order of the list is roughly the order of time.
    turns = sorted(((turn + 0.5) / count, index, turn) for index, count in enumerate(chunks) for turn in range(count))
    scratch = _Scratch()
    steps: list[Step] = []
    for chunk, (_, index, turn) in enumerate(turns):
        writer = _ChunkWriter(trees[index], chunk, scratch, (index, turn % PIPELINE_DEPTH), staged)
        writer.write(collective, deterministic)
        steps += writer.steps
    return [trees[index].share / chunks[index] for _, index, _ in turns], steps


class _Scratch:
    """Numbers each rank's slots. The same purpose gets the same slot, which is how a pipeline reuses them."""

    def __init__(self) -> None:
        self._slots: dict[tuple[int, Hashable], Slot] = {}
        self._used: Counter[int] = Counter()

    def slot(self, rank: int, purpose: Hashable) -> Slot:
        if (rank, purpose) not in self._slots:
            self._slots[rank, purpose] = Slot(rank, Buffer.SCRATCH, self._used[rank])
            self._used[rank] += 1
        return self._slots[rank, purpose]


class _ChunkWriter:
    def __init__(self, tree: Tree, chunk: int, scratch: _Scratch, stage: Hashable, staged: bool) -> None:
        self.steps: list[Step] = []
        self._root, self._senders, self._receivers = tree.root, tree.senders, tree.receivers
        self._chunk, self._scratch, self._stage, self._staged = chunk, scratch, stage, staged

    def write(self, collective: Collective, deterministic: bool) -> None:
        root = self._root
        if not collective.reduces or not self._senders:
            result = self._input(root)
        else:
            result = self._slot(root, "result") if self._staged and self._receivers else self._output(root)
            if deterministic:
                terms = self._terms(root)
                self._reduce([(terms[rank], 1) for rank in sorted(terms)], result)
            else:
                self._reduce(self._partials(root), result)
        self._deliver(root, result)

    def _partials(self, rank: int) -> list[tuple[Slot, int]]:
        """What a rank combines: its own term and one partial result for each subtree, with their numbers of terms."""
        parts = {rank: (self._input(rank), 1)}
        for child in self._senders.get(rank, ()):
            below = self._partials(child)
            partial = below[0][0] if len(below) == 1 else self._reduce(below, self._slot(child, "outgoing"))
            parts[child] = (self._send(partial, rank, ("from", child)), sum(terms for _, terms in below))
        return [parts[key] for key in sorted(parts)]

    def _terms(self, rank: int) -> dict[int, Slot]:
        """Every term of a subtree, relayed unreduced to its top."""
        terms = {rank: self._input(rank)}
        for child in self._senders.get(rank, ()):
            for owner, slot in self._terms(child).items():
                terms[owner] = self._send(slot, rank, ("term", owner))
        return terms

    def _send(self, slot: Slot, rank: int, purpose: Hashable) -> Slot:
        """Where `rank` can read what is in `slot`."""
        return self._copy(self._packed(slot), self._slot(rank, purpose)) if self._staged else slot

    def _deliver(self, rank: int, result: Slot) -> None:
        children = self._receivers.get(rank, ())
        outgoing = self._packed(result) if self._staged and children else result
        arrivals = [
            self._copy(outgoing, self._slot(child, "result") if self._staged else self._output(child))
            for child in children
        ]
        if result != self._output(rank):
            self._copy(result, self._output(rank))
        for child, arrival in zip(children, arrivals, strict=True):
            self._deliver(child, arrival)

    def _packed(self, slot: Slot) -> Slot:
        return slot if slot.buffer is Buffer.SCRATCH else self._copy(slot, self._slot(slot.rank, "outgoing"))

    def _copy(self, source: Slot, target: Slot) -> Slot:
        self.steps.append(Copy(self._chunk, source, target))
        return target

    def _reduce(self, parts: Sequence[tuple[Slot, int]], target: Slot) -> Slot:
        sources, terms = zip(*parts, strict=True)
        self.steps.append(Reduce(self._chunk, sources, terms, target))
        return target

    def _input(self, rank: int) -> Slot:
        return Slot(rank, Buffer.INPUT, self._chunk)

    def _output(self, rank: int) -> Slot:
        return Slot(rank, Buffer.OUTPUT, self._chunk)

    def _slot(self, rank: int, purpose: Hashable) -> Slot:
        return self._scratch.slot(rank, (self._stage, purpose))
