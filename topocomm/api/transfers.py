"""Sends and receives of a process with one rank, to and from other ranks or itself."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from topocomm.api.base import BROADCAST
from topocomm.config import checked_timeout
from topocomm.errors import ArgumentError, MismatchError, TopocommError
from topocomm.group.description import UNCHANGED
from topocomm.group.work import Work
from topocomm.group.world import World
from topocomm.runtime import regions
from topocomm.runtime.arrays import View
from topocomm.runtime.copies import Copier


class Message(NamedTuple):
    """One end of a transfer: an array that has been checked, and its stream."""

    view: View
    stream: int


class Transfers:
    """A transfer between two ranks is a broadcast in their pair. One from a rank to itself is a copy."""

    def __init__(self, world: World, rank: int) -> None:
        self._world, self._rank, self._buffers = world, rank, world.group.members.buffers
        self._copier = world.copier = Copier(self._buffers)
        # What this rank has sent to itself, and the receives that wait for such a send. One of the two is empty.
        self._sent, self._waiting = deque[Message](), deque[ReceiveFromSelf]()

    def start(self, array: Any, peer: int, is_send: bool, stream: Any, async_op: Any) -> Any:
        """Returns what `send` or `recv` does."""
        world, rank = self._world, self._rank
        with world.group.dispatcher:
            if peer != rank:
                pair = world.pair(rank, peer) if is_send else world.pair(peer, rank)
                return pair.dispatcher.call(BROADCAST, "sum", 0, array, None, None, stream, async_op)
            try:
                message = self._checked(array, stream, is_output=not is_send)
                work = self._send_to_self(message) if is_send else self._receive_from_self(message)
            except TopocommError as error:
                raise type(error)(f"{'send' if is_send else 'recv'}: {error}") from None
            if async_op:
                return work
            if not work.is_completed():
                self.cancel(work)
            return work.wait(stream=stream)

    def cancel(self, work: Work[Any]) -> None:
        """Withdraws a receive that only this rank could serve, so that it cannot take a later send."""
        if isinstance(work, ReceiveFromSelf) and work in self._waiting:
            self._waiting.remove(work)

    def without_overlap(self, transfers: Sequence[tuple[Any, Any, bool]]) -> list[Any]:
        """The arrays of transfers that run at once, with a copy in place of each that is both sent and overwritten.

        A transfer is an array, its stream, and whether it is a send.
        """
        arrays, sends, targets = [array for array, *_ in transfers], dict[int, Message](), list[View]()
        for index, (array, stream, is_send) in enumerate(transfers):
            # A bad array is reported by its own transfer, which also tells the peer.
            with suppress(TopocommError):
                message = self._checked(array, stream, is_output=not is_send)
                if message.view.size and is_send:
                    sends[index] = message
                elif message.view.size:
                    targets.append(message.view)
        for index, message in sends.items():
            if any(regions.share_memory(message.view, each) for each in targets):
                arrays[index] = self._copier.duplicate(*message).array
        return arrays

    def stream_for(self, array: Any, stream: Any) -> Any:
        """The stream that a call made now would use."""
        if stream is None and self._buffers.devices[0] is not None:
            with suppress(TopocommError):
                return self._buffers.streams([array], None)[0]
        return stream

    def order_after(self, message: Message, stream: Any) -> None:
        if self._buffers.devices[0] is not None:
            self._copier.order(message.stream, self._buffers.streams([message.view.array], stream)[0])

    def _checked(self, array: Any, stream: Any, is_output: bool) -> Message:
        return Message(*self._world.group.reader.check_transfer(array, stream, is_output))

    def _send_to_self(self, message: Message) -> Work[Any]:
        if self._waiting:
            receive = self._waiting.popleft()
            self._deliver(message, receive)
            if receive.error:
                raise receive.error
        else:
            self._sent.append(Message(self._copier.duplicate(*message), message.stream))
        return CopyWork(self, message)

    def _receive_from_self(self, message: Message) -> Work[Any]:
        receive = ReceiveFromSelf(self, message)
        if self._sent:
            self._deliver(self._sent.popleft(), receive)
        else:
            self._waiting.append(receive)
        return receive

    def _deliver(self, sent: Message, receive: "ReceiveFromSelf") -> None:
        source, target = sent.view, receive.message.view
        if (source.shape, source.dtype) != (target.shape, target.dtype):
            receive.error = MismatchError(
                f"This rank sent itself {source.describe()}, but receives {target.describe()}. They need the same "
                f"shape and type. {UNCHANGED}"
            )
        else:
            self._copier.copy(*sent, *receive.message)
        receive.is_matched = True


class CopyWork(Work[Any]):
    """One end of a transfer from a rank to itself. A send has ended at once, as its array has been copied."""

    def __init__(self, transfers: Transfers, message: Message) -> None:
        self._transfers, self.message = transfers, message

    def is_completed(self) -> bool:
        return True

    def wait(self, timeout: float | None = None, *, stream: Any = None) -> Any:
        if timeout is not None:
            checked_timeout(timeout)
        self._transfers.order_after(self.message, stream)
        return self.message.view.array


class ReceiveFromSelf(CopyWork):
    """A receive that ends once this rank has made its send."""

    is_matched = False
    error: TopocommError | None = None

    def is_completed(self) -> bool:
        return self.is_matched

    def wait(self, timeout: float | None = None, *, stream: Any = None) -> Any:
        if not self.is_matched:
            raise ArgumentError(
                "recv: src is this rank, which has sent itself nothing, so this would wait for ever. Send first, or "
                "use comm.sendrecv(outgoing, dst, incoming, src)."
            )
        if self.error:
            raise self.error
        return super().wait(timeout, stream=stream)
