"""`Batch`: the calls that are made inside `with comm.group():`, and start together at its end."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from topocomm.api.base import ALL_REDUCE, BROADCAST, GATHER, REDUCE
from topocomm.api.transfers import Transfers
from topocomm.core import _native
from topocomm.errors import ArgumentError, TopocommError
from topocomm.group.work import CompositeWork, Work
from topocomm.runtime.scalars import is_number

_IN_PLACE = (ALL_REDUCE, REDUCE, BROADCAST)


class DeferredWork(Work[Any]):
    """A call in a batch, which may not have started yet."""

    def __init__(self) -> None:
        self.started: Work[Any] | None = None
        self.error: TopocommError | None = None

    def is_completed(self) -> bool:
        return self.started.is_completed() if self.started else self.error is not None

    def wait(self, timeout: float | None = None, *, stream: Any = None) -> Any:
        if self.started:
            return self.started.wait(timeout, stream=stream)
        raise self.error or ArgumentError("This call starts at the end of its `with comm.group():`. Wait after that.")


class _Transfer(NamedTuple):
    order: tuple[int, ...]
    array: Any
    peer: int
    is_send: bool
    stream: Any
    work: DeferredWork


class Batch:
    """It stands in for the dispatcher and the transfers, and records their calls.

    All the sends and receives start without waiting. The collectives follow, in the order in which they were made.
    """

    def __init__(self, dispatcher: _native.Dispatcher, transfers: Transfers, rank: int, size: int) -> None:
        self._dispatcher, self._transfers, self._rank, self._size = dispatcher, transfers, rank, size
        self._recorded: list[_Transfer] = []
        self._collectives: list[tuple[Callable[[], Any], DeferredWork | None]] = []
        # The transfers that `finish` waits for.
        self._blocking: list[_Transfer] = []
        self._errors: list[TopocommError] = []

    def call(
        self, code: int, op: Any, root: Any, array: Any, out: Any, counts: Any, stream: Any, async_op: Any, /
    ) -> Any:
        """A collective, as `Dispatcher.call`."""
        with self._dispatcher:
            is_array = array is not None and not is_number(array) and not isinstance(array, list | tuple)
            if is_array or (array is None and out is not None):
                stream = self._transfers.stream_for(array if is_array else out, stream)
            make = partial(self._dispatcher.call, code, op, root, array, out, counts, stream, async_op)
            if not async_op and out is None and not (is_array and code in _IN_PLACE):
                # Its result does not exist before it has been made.
                self.launch()
                return make()
            self._collectives.append((make, work := DeferredWork() if async_op else None))
        return work or (None if code == GATHER and root != self._rank else array if out is None else out)

    def start(self, array: Any, peer: int, is_send: bool, stream: Any, async_op: Any) -> Any:
        """A send or a receive, as `Transfers.start`."""
        sender, receiver = (self._rank, peer) if is_send else (peer, self._rank)
        # Starting does wait for the peer in a stream capture, and to tell it of a bad argument. So all the ranks start
        # their pairs in one order. Even senders go first, as otherwise a ring's transfers would run one by one.
        order = ((receiver - sender) % self._size, sender % 2, sender, is_send)
        with self._dispatcher:
            transfer = _Transfer(order, array, peer, is_send, self._transfers.stream_for(array, stream), DeferredWork())
        self._recorded.append(transfer)
        if async_op:
            return transfer.work
        self._blocking.append(transfer)
        return array

    def launch(self) -> None:
        """Starts the calls so far. One that is refused does not stop the others, which peers are waiting for."""
        transfers, collectives = sorted(self._recorded, key=lambda each: each.order), self._collectives
        self._recorded, self._collectives = [], []
        arrays = self._transfers.without_overlap([(each.array, each.stream, each.is_send) for each in transfers])
        for each, array in zip(transfers, arrays, strict=True):
            self._attempt(partial(self._transfers.start, array, each.peer, each.is_send, each.stream, True), each.work)
            if array is not each.array and each.work.started:
                each.work.started = CompositeWork([each.work.started], partial(_same, each.array))
        for make, work in collectives:
            self._attempt(make, work)

    def finish(self) -> None:
        """Starts the calls, waits for those that are not asynchronous, and raises the first error."""
        self.launch()
        for each in self._blocking:
            if each.work.started:
                self._transfers.cancel(each.work.started)
                self._attempt(partial(each.work.started.wait, stream=each.stream), None)
        if self._errors:
            raise self._errors[0]

    def abandon(self) -> None:
        """Drops the calls that have not started."""
        for work in [each.work for each in self._recorded] + [work for _, work in self._collectives if work]:
            work.error = ArgumentError("This call never started, as its `with comm.group():` ended in an exception.")

    def _attempt(self, step: Callable[[], Any], work: DeferredWork | None) -> None:
        try:
            made = step()
        except TopocommError as error:
            self._errors.append(error)
            if work:
                work.error = error
        else:
            if work:
                work.started = made


def _same(array: Any) -> Any:
    return array
