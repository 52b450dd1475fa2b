"""Decides which programs get a kernel of their own, core/kernels/short.cu, and what that is compiled with."""

from ctypes import sizeof
from itertools import groupby
from typing import NamedTuple

from topocomm.core.structs import c
from topocomm.runtime.arithmetic import COPYING, Arithmetic
from topocomm.runtime.table import steps_of
from topocomm.schedule.program import Buffer, Program, Step

# A sliced all-reduce of eight ranks.
_MOST_STEPS, _MOST_SOURCES = 15, 8
# Each kernel takes a moment to compile, so they are for what models repeat: moving data, and adding these types.
_ADDED_SCALARS = ("f16", "bf16", "f32")


class Shape(NamedTuple):
    """A step without its addresses and lengths, so that one kernel serves all the ranks and sizes."""

    sources: int
    reads_input: bool
    targets_in_scratch: int
    writes_output: bool
    divides: bool

    @classmethod
    def of(cls, step: Step, divides: bool = False) -> "Shape":
        reads = any(slot.buffer is not Buffer.SCRATCH for slot in step.sources)
        in_scratch = sum(slot.buffer is Buffer.SCRATCH for slot in step.targets)
        return cls(len(step.sources), reads, in_scratch, in_scratch < len(step.targets), divides)


class ShortProgram(NamedTuple):
    """`shapes` are in the order in which the kernel takes them, which is the reverse of a table's."""

    shapes: tuple[Shape, ...]
    peers: int
    ranks_on_gpu: int

    @property
    def defines(self) -> str:
        series = ((len(list(alike)), *map(int, shape)) for shape, alike in groupby(self.shapes))
        listed = ", ".join(f"Series<{', '.join(map(str, each))}>" for each in series)
        return f"#define SERIES {listed}\n#define PEERS {self.peers}\n#define RANKS {self.ranks_on_gpu}\n"

    @property
    def nbytes(self) -> int:
        """Of the words of its launch."""
        steps = sum(
            sizeof(c.ShortStep) + each.sources * sizeof(c.ShortSource) + 8 * each.targets_in_scratch
            for each in self.shapes
        )
        return self.ranks_on_gpu * (sizeof(c.ShortRank) + steps + self.peers * sizeof(c.Handshake))


def short_program(program: Program, arithmetic: Arithmetic, ranks_on_gpu: int) -> ShortProgram | None:
    """For a low-latency program that is short, and in which every rank does alike."""
    is_sum = arithmetic.scalar in _ADDED_SCALARS and arithmetic.combine in ("sum", "mean", "exact_mean")
    if not (is_sum or arithmetic == COPYING) or not 1 < program.ranks <= _MOST_SOURCES:
        return None

    def shapes(rank: int) -> tuple[Shape, ...]:
        steps = sorted(steps_of(program, rank), key=lambda step: (-step.stage, Shape.of(step)))
        return tuple(Shape.of(step, arithmetic.divisor(step, program.ranks) > 1) for step in reversed(steps))

    first, *others = map(shapes, range(program.ranks))
    short = ShortProgram(first, program.ranks - 1, ranks_on_gpu)
    is_short = len(first) <= _MOST_STEPS and short.nbytes <= 8 * c.SHORT_WORDS
    return short if is_short and all(each == first for each in others) else None
