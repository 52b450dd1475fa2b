"""A worker's stream to one server. It has its own thread, so that requests to several servers overlap.

Ctrl-C can leave the locks of `threading` and of futures half released. So the caller's thread waits only on queues.
"""

import _thread
import queue
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
from pyarrow import flight

from topocomm.errors import ArgumentError
from topocomm.kv.keys import Array
from topocomm.kv.servers import messages
from topocomm.kv.servers.link import Connection, Link
from topocomm.kv.servers.messages import Header, Message
from topocomm.text import printable

_RETRY_SECONDS = 0.05

# Takes one array of a reply. If the request is sent again, it is called again.
Sink = Callable[[Array], object]


class Reply:
    def __init__(self) -> None:
        self.outcomes = queue.SimpleQueue[Header | BaseException]()

    @property
    def has_come(self) -> bool:
        return not self.outcomes.empty()

    def take(self, seconds: float) -> Header | None:
        try:
            outcome = self.outcomes.get(timeout=max(0, seconds))
        except queue.Empty:
            return None
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome


def in_thread(work: Callable[[], None]) -> Reply:
    """Starts a daemon. The reply comes when it has ended."""

    def run() -> None:
        try:
            work()
        finally:
            ended.outcomes.put({})

    ended = Reply()
    _thread.start_new_thread(run, ())
    return ended


class Channel:
    """It sends a request again until there is a reply, or it is closed. So every request must be safe to repeat."""

    def __init__(self, link: Link) -> None:
        self.link, self.is_closed = link, False
        self._requests = queue.SimpleQueue[tuple[Message, Sequence[Sink], int, Reply] | None]()
        self._stream: tuple[Any, Any] | None = None
        self._connection: Connection | None = None
        self._ended: Reply | None = in_thread(self._run)

    def submit(self, request: Message, sinks: Sequence[Sink] = (), most_bytes: int = 2**62) -> Reply:
        self._requests.put((request, sinks, most_bytes, reply := Reply()))
        return reply

    def close(self) -> None:
        """Gives up the request in flight. No sink is called once this has returned."""
        self.is_closed, ended, self._ended = True, self._ended, None
        self._requests.put(None)
        if stream := self._stream:
            stream[1].cancel()
        if ended:
            # Only a thread that is still connecting takes longer, and that one has nothing to deliver.
            ended.take(10 if stream else 0.2)

    def _run(self) -> None:
        while task := self._requests.get():
            *request, reply = task
            while not self.is_closed and (outcome := self._try(*request)) is None:
                time.sleep(_RETRY_SECONDS)
            if not self.is_closed and outcome is not None:
                reply.outcomes.put(outcome)
            del task, request
        self._end_stream()

    def _try(self, *request: Any) -> Header | BaseException | None:
        outcome: Header | BaseException | None = None
        try:
            header, self.link.problem = self._exchange(*request), ""
            return header
        except flight.FlightUnauthenticatedError as error:
            outcome = {
                "error": "argument",
                "text": str(error).partition(messages.REFUSAL)[2].partition(". Detail")[0] + ".",
            }
        except ArgumentError as error:
            outcome = messages.refusal(error)
        except (EOFError, OSError, pa.ArrowException) as error:
            if not self.is_closed:
                self.link.problem = printable(str(error).partition(". gRPC")[0][:300])
                self.link.drop(self._connection)
        except BaseException as error:
            outcome = error
        self._end_stream()
        return outcome

    def _exchange(self, request: Message, sinks: Sequence[Sink], most_bytes: int) -> Header:
        if self._stream is None:
            client, options = self._connection = self.link.connection()
            self._stream = client.do_exchange(flight.FlightDescriptor.for_command(messages.PROTOCOL), options)
            self._stream[0].begin(messages.SCHEMA)
        if self.is_closed:
            raise EOFError("the channel is closed")
        writer, reader = self._stream
        messages.send(writer, request, most_bytes)
        header, arrays = messages.receive(reader)
        for number, array in enumerate(arrays):
            sinks[number](array)
        return header

    def _end_stream(self) -> None:
        if stream := self._stream:
            self._stream = None
            stream[1].cancel()
            with suppress(OSError, pa.ArrowException):
                stream[0].close()
        self._connection = None
