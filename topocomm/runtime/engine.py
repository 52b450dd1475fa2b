"""What a communicator needs from an engine."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from topocomm.collectives import Collective
from topocomm.runtime.arithmetic import Arithmetic, DType
from topocomm.runtime.arrays import View
from topocomm.runtime.regions import Region
from topocomm.schedule.program import Program


class Message(NamedTuple):
    """All that a call's program and tables depend on. `counts` holds each segment's elements."""

    collective: Collective
    root: int | None
    counts: tuple[int, ...]
    itemsize: int
    arithmetic: Arithmetic

    @property
    def nbytes(self) -> int:
        """A rank's largest array, on average over the ranks."""
        senders = round(len(self.counts) ** 0.5) if self.collective is Collective.ALL_TO_ALL else 1
        return sum(self.counts) * self.itemsize // senders


class Pending(Protocol):
    """A call that may not have finished."""

    def is_done(self) -> bool: ...

    def wait(self, timeout: float, stream: object) -> None:
        """Makes the results safe to use: on the host by blocking, on GPUs by ordering the caller's streams."""


class Intake(Protocol):
    """How arrays and streams come in, for the ranks of this process, which it counts from 0."""

    # CUDA ordinals, or None for the host.
    devices: Sequence[int | None]

    def streams(self, arrays: Sequence[object], chosen: object) -> Sequence[int]:
        """Each rank's stream for a call, from its `stream=` argument."""

    def are_captured(self, streams: Sequence[int]) -> bool: ...

    def view(self, array: object, rank: int, stream: int) -> View: ...

    def allocate(self, like: object, shape: tuple[int, ...], dtype: DType, rank: int, stream: int) -> object:
        """A new array of the same library as `like`, if that is one that topocomm knows."""


class Engine(Protocol):
    """Runs programs for the ranks of this process. Calls take effect in the order they are started."""

    def prepare(self, program: Program, message: Message, pieces: int) -> Any:
        """Does everything that does not depend on the arrays."""

    def start(
        self,
        prepared: Any,
        views: Sequence[View | None],
        regions: list[Region],
        streams: Sequence[int],
        blocking: bool,
        captured: bool = False,
    ) -> Pending | None:
        """`views` and `regions` hold the ranks' inputs, then their outputs."""

    def synchronize(self, timeout: float) -> None: ...

    def close(self, timeout: float) -> None: ...
