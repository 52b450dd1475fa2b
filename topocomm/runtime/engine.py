"""What a communicator needs from an engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from topocomm.runtime.arithmetic import Arithmetic
from topocomm.runtime.arrays import View
from topocomm.schedule.program import Program


@dataclass(frozen=True, slots=True)
class Message:
    count: int
    itemsize: int
    arithmetic: Arithmetic


class Pending(Protocol):
    """A call that may not have finished."""

    def is_done(self) -> bool: ...

    def wait(self, timeout: float, stream: object) -> None:
        """Makes the results safe to use: on the host by blocking, on GPUs by ordering the caller's streams."""


class Engine(Protocol):
    """Runs programs for ranks that all belong to this process. Calls take effect in the order they are started."""

    def streams(self, arrays: Sequence[object], chosen: object) -> Sequence[int | None]:
        """Each rank's stream for a call, from its `stream=` argument."""

    def view(self, array: object, rank: int, stream: int | None) -> View: ...

    def prepare(self, program: Program, message: Message) -> Any:
        """Does everything that does not depend on the arrays."""

    def start(
        self,
        windows: Sequence[tuple[Any, int]],
        views: Sequence[View | None],
        streams: Sequence[int | None],
        blocking: bool,
    ) -> Pending | None:
        """Runs each prepared program from its first element, over the ranks' inputs and then outputs in `views`."""

    def synchronize(self, timeout: float) -> None: ...

    def close(self, timeout: float) -> None: ...
