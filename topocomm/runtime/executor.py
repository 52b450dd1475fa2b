"""The interface between a group and what runs its calls: host threads or processes, kernels, NCCL or the network."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from topocomm.collectives import Collective
from topocomm.config import EXACT
from topocomm.core import _native
from topocomm.core.structs import c
from topocomm.runtime.arithmetic import OPS, Arithmetic, DType
from topocomm.runtime.arrays import type_number
from topocomm.runtime.regions import Region
from topocomm.schedule.program import Program

FUSED, COPY, NCCL, HOST, NETWORK = "fused", "copy", "nccl", "host", "network"


def _code(collective: Collective) -> int:
    source, target = collective.segments([c.EACH], c.ROOT)[0]
    return int(3 * (source or c.EVERY) + (target or c.EVERY))


# The number by which the C core knows each collective.
CODES = {each: _code(each) for each in Collective}
_native.OPS.update({op: number for number, op in enumerate(OPS)})


# Fields of a call's description, with their values.
CallFields = tuple[tuple[str, object], ...]


class CallKey(NamedTuple):
    """What is prepared once. Exact counts and addresses come with each call."""

    collective: Collective
    op: str
    root: int | None
    dtype: DType
    arithmetic: Arithmetic
    # In bytes: see `_native.size_class`.
    size_class: int
    # All of this process's arrays come from `empty`. The other ranks' may not, so no choice may depend on it.
    is_in_heap: bool = False
    is_captured: bool = False
    # For numbers and records, which travel as bytes: what the ranks compare instead. The C core caches no such call.
    own_fields: CallFields = ()

    @property
    def longest_bytes(self) -> int:
        """The largest message of this size class, which is about √2 times the class."""
        return self.size_class if self.size_class <= c.TINY_BYTES else self.size_class * 99 // 70

    def slice_bytes(self, grains: int) -> int:
        """What so many grains of an array take in scratch."""
        return self.arithmetic.slice_bytes(grains * c.GRAIN_BYTES // self.dtype.itemsize, self.dtype.itemsize)

    def allows(self, wire: str) -> bool:
        """Whether this wire format may serve. A narrow one must also save bytes."""
        is_sum = self.collective.reduces and self.op in ("sum", "avg") and self.size_class >= c.LEAST_NARROW_BYTES
        types = {"bf16": ("float32",), "int8": ("float32", "float16", "bfloat16")}
        return wire == EXACT or (is_sum and self.dtype.name in types.get(wire, ()))

    def with_wire(self, wire: str) -> "CallKey":
        return self._replace(arithmetic=self.arithmetic._replace(wire=wire))

    def numbers(self) -> tuple[int, ...]:
        """As the C core's cache has it."""
        numbered = (CODES[self.collective], OPS.index(self.op), self.root or 0, type_number(self.dtype))
        return (*numbered, self.size_class, self.is_in_heap, self.is_captured)


class Schedule(NamedTuple):
    """A program with the pieces of its pipeline. With 0 pieces, the executor decides."""

    program: Program
    pieces: int
    # For when every rank's arrays come from `empty`.
    zero_copy: Program | None = None
    # On each GPU, for each of its ranks. An executor may take fewer.
    blocks: int = 1


class Prepared(c.Prepared):  # type: ignore[misc]
    """A call as the C core makes it. dispatch.h has the fields."""

    # Gives strided arrays dense memory, if the executor needs that. It takes the regions and the streams.
    stage: Callable[[list[Region], Sequence[int]], tuple[list[Region], object]] | None = None

    @classmethod
    def of(cls, kind: int, key: CallKey, **fields: Any) -> "Prepared":
        fields = {"pieces": 1, "channels": 1, "slice_limit": 1 << 55, **fields}
        return cls(kind, CODES[key.collective], key.root or 0, key.dtype.itemsize, **fields)

    @classmethod
    def in_python(cls, key: CallKey, enqueue: "Enqueue") -> "Prepared":
        prepared = cls.of(c.CALLBACK, key, callback=id(enqueue))
        prepared.kept_callback = enqueue
        return prepared


# Runs a call, or puts it on the GPUs' streams. It takes the local ranks' inputs and outputs, the elements of each
# segment, and a stream for each GPU.
Enqueue = Callable[[Sequence[Region], Sequence[int], Sequence[int]], None]


class Executor(ABC):
    """Prepares calls for one way of running them. It knows no algorithm."""

    # The least size class for which `Schedule.zero_copy` pays, or None if the executor has no use for it.
    zero_copy_bytes: int | None = None

    def unsupported(self, key: CallKey) -> str | None:
        """Why it cannot make this call, judged only by what all the ranks have in common."""
        return None

    def can_run(self, program: Program) -> bool:
        """False for a low-latency program that is too long. It too is judged alike on all the ranks."""
        return True

    def start(self, key: CallKey) -> None:  # noqa: B027
        """Does the slow work that is needed only once, such as compiling."""

    @abstractmethod
    def prepare(self, key: CallKey, schedule: Schedule | None) -> Prepared:
        """There is no schedule for NCCL and the network, which bring their own."""
