"""A server's door: it takes workers' streams from Arrow Flight, if they have the token or are this user's."""

import errno
import hmac
import os
import socket
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import flight

from topocomm.errors import ArgumentError
from topocomm.kv.cluster import Address
from topocomm.kv.servers import messages, socket_owners, token
from topocomm.kv.servers.link import WRONG_TOKEN
from topocomm.kv.servers.messages import REFUSAL, Message, ServerMemoryError, SkippedError, refusal
from topocomm.kv.servers.room import SMALL_BYTES
from topocomm.kv.servers.service import Stream
from topocomm.kv.servers.stores import Stores


class _TokenCheck(flight.ServerMiddlewareFactory):  # type: ignore[misc]
    def __init__(self, secret: str, is_encrypted: bool) -> None:
        super().__init__()
        self._secret, self._is_encrypted = secret, is_encrypted

    def start_call(self, info: Any, headers: dict[str, list[str]]) -> None:
        if not self._is_encrypted and (challenge := "".join(headers.get(token.CHALLENGE_HEADER, ()))):
            raise flight.FlightUnauthenticatedError(token.proof(self._secret, challenge))
        given = "".join(headers.get(token.TOKEN_HEADER, ()))
        if not hmac.compare_digest(given.encode(), token.bearer(self._secret, self._is_encrypted).encode()):
            raise flight.FlightUnauthenticatedError(REFUSAL + WRONG_TOKEN.rstrip("."))


class Listener(flight.FlightServerBase):  # type: ignore[misc]
    """It listens as soon as it is made. `tls` is a certificate chain and its key, as PEM."""

    def __init__(self, stores: Stores, address: Address, secret: str | None, tls: tuple[bytes, bytes] | None) -> None:
        self._stores, self._has_token = stores, bool(secret)
        _check_free(address)
        try:
            super().__init__(
                f"grpc+{'tls' if tls else 'tcp'}://{address}",
                tls_certificates=[tls] if tls else None,
                middleware={"token": _TokenCheck(secret, bool(tls))} if secret else None,
            )
        except pa.ArrowException:
            causes = "The port is taken, or the address is not this machine's" + ", or the key does not fit" * bool(tls)
            raise ArgumentError(f"Cannot listen on {address}. {causes}.") from None

    def do_exchange(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        """Answers one request after another. After one that cannot be read, the stream ends."""
        stream = Stream()
        try:
            with suppress(EOFError, OSError, pa.ArrowException):
                writer.begin(messages.SCHEMA)
                try:
                    if problem := self._objection(context, descriptor):
                        # A client whose first write finds the stream ended never gets the reply.
                        with suppress(StopIteration):
                            reader.read_chunk()
                        raise ArgumentError(problem)
                    while True:
                        messages.send(writer, self._answer(stream, reader))
                except (ArgumentError, ServerMemoryError) as error:
                    messages.send(writer, Message(refusal(error)))
        finally:
            stream.is_open = False
            if stream.service:
                stream.service.end(stream)

    def _objection(self, context: Any, descriptor: Any) -> str | None:
        if not self._has_token:
            host, _, port = unquote(context.peer()).partition(":")[2].rpartition(":")
            if socket_owners.of_client(host.strip("[]"), int(port), self.port) != {os.geteuid()}:
                return "It admits only its own user. To share it, give it and its workers a TOPOCOMM_KV_TOKEN."
        is_alike = descriptor.command == messages.PROTOCOL
        return None if is_alike else "It speaks another protocol. Use the same version of topocomm everywhere."

    def _answer(self, stream: Stream, reader: Any) -> Message:
        try:
            header, arrays = messages.receive(reader, self._admit)
        except SkippedError as error:
            return Message(refusal(error))
        return self._stores.answer(stream, Message(header, list(arrays)))

    def _admit(self, nbytes: int) -> None:
        messages.check_size(nbytes, self._stores.most_bytes, "request")
        if nbytes > SMALL_BYTES:
            # An array that comes in several pieces is there twice while they are joined.
            with self._stores.room.for_write(0, 2 * nbytes):
                pass


def _check_free(address: Address) -> None:
    """A name may have several addresses, and gRPC is content with any one of them."""
    with suppress(socket.gaierror):
        for family, kind, _, _, each in socket.getaddrinfo(
            address.host.strip("[]"), address.port, type=socket.SOCK_STREAM
        ):
            try:
                with socket.socket(family, kind) as trial:
                    trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    trial.bind(each)
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise ArgumentError(f"Cannot listen on {address}. The port is taken.") from None
