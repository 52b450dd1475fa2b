"""A worker's connection to one server: whether it is encrypted, and whether the server is to be trusted."""

import os
import secrets
import socket
import ssl
import threading
from ipaddress import ip_address
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import flight

from topocomm import config
from topocomm.errors import ArgumentError
from topocomm.kv.cluster import Address
from topocomm.kv.servers import socket_owners, token

_PROBE_SECONDS = 5.0
# Or gRPC would hand out a connection again that has gone silent.
_OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.service_config_disable_resolution", 1),
]
WRONG_TOKEN = "It refuses the token in TOPOCOMM_KV_TOKEN. Give the servers and the workers the same."

# The process that has started gRPC's threads.
_users_of_grpc: set[int] = set()


class Credentials(NamedTuple):
    secret: str | None
    authority: bytes | None

    @classmethod
    def read(cls) -> "Credentials":
        if _users_of_grpc - {os.getpid()}:
            raise ArgumentError(
                "This process is a fork of one that has used servers, and gRPC does not survive a fork. Start it with "
                'multiprocessing\'s method "spawn", or fork before the first store is made.'
            )
        _users_of_grpc.add(os.getpid())
        path = config.variable("TOPOCOMM_KV_TLS_CA")
        try:
            roots = Path(path).read_bytes() if path else None
        except OSError as error:
            raise ArgumentError(f"TOPOCOMM_KV_TLS_CA is {path!r}, which cannot be read: {error.strerror}.") from None
        if roots is not None and b"BEGIN CERTIFICATE" not in roots:
            raise ArgumentError(f"TOPOCOMM_KV_TLS_CA is {path!r}, which is not a certificate in PEM format.")
        # Once it has freed a block this large, glibc keeps freed memory, so replies are not faulted in anew each time.
        np.empty(31 << 20, np.uint8)
        return cls(config.variable("TOPOCOMM_KV_TOKEN"), roots)


class Connection(NamedTuple):
    client: Any
    options: Any


class Link:
    """Requests and heartbeats share it, so that the heartbeats show whether it has gone silent."""

    def __init__(self, address: Address, credentials: Credentials, problem: str = "") -> None:
        self.address, self._credentials, self.problem = address, credentials, problem
        self._connection: Connection | None = None
        self._connecting = threading.Lock()

    def renewed(self) -> "Link":
        return Link(self.address, self._credentials, self.problem)

    def connection(self) -> Connection:
        """It raises `ArgumentError` where trying again would not help."""
        with self._connecting:
            self._connection = self._connection or self._connect()
            return self._connection

    def drop(self, broken: Connection | None) -> None:
        """Another server may be there next time, so it is checked anew."""
        if self._connection is broken:
            self._connection = None

    def _connect(self) -> Connection:
        (secret, roots), name = self._credentials, None
        if not roots:
            # As bytes, which need no codec: a process that has dropped its rights may be unable to import one.
            target: Any = self.address.host.strip("[]").encode(), self.address.port
            with socket.create_connection(target, _PROBE_SECONDS) as probe:
                host, is_encrypted = probe.getpeername()[0], _has_tls(probe, secret)
            if not (is_encrypted and secret):
                return self._connect_in_the_clear(host)
            roots, name = token.certificates(secret).authority, token.HOST_NAME
        location = f"grpc+tls://{self.address}"
        client = flight.FlightClient(location, tls_root_certs=roots, override_hostname=name, generic_options=_OPTIONS)
        return Connection(client, _options(secret, is_encrypted=True))

    def _connect_in_the_clear(self, host: str) -> Connection:
        """Only to a server that proves it has the token, or to this user's. So nobody can talk a worker out of TLS."""
        secret, address = self._credentials.secret, self.address._replace(host=f"[{host}]" if ":" in host else host)
        client = flight.FlightClient(f"grpc+tcp://{address}", generic_options=_OPTIONS)
        if secret and _proves_token(client, secret):
            return Connection(client, _options(secret, is_encrypted=False))
        if not ip_address(host).is_loopback:
            raise ArgumentError(WRONG_TOKEN if secret else "It is on another host, so set TOPOCOMM_KV_TOKEN.")
        if socket_owners.of_listeners(host, address.port) - {os.geteuid()}:
            raise ArgumentError("It is another user's. To share it, give it and its workers a TOPOCOMM_KV_TOKEN.")
        return Connection(client, _options(None, is_encrypted=False))


def _options(secret: str | None, is_encrypted: bool) -> Any:
    headers = [(token.TOKEN_HEADER.encode(), token.bearer(secret, is_encrypted).encode())] if secret else []
    return flight.FlightCallOptions(headers=headers)


def _has_tls(probe: socket.socket, secret: str | None) -> bool:
    """gRPC would report a certificate that does not fit as a server that is down."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if secret:
        context.load_verify_locations(cadata=token.certificates(secret).authority.decode())
    try:
        context.wrap_socket(probe, server_hostname=token.HOST_NAME.encode()).close()
    except ssl.SSLCertVerificationError:
        raise ArgumentError(
            "It uses TLS. Set TOPOCOMM_KV_TOKEN to the token that it has, and if it has a certificate of its own, set "
            "TOPOCOMM_KV_TLS_CA too."
        ) from None
    except ssl.SSLError as error:
        # gRPC answers with its own first frame. A connection that only ends says nothing about the server.
        if isinstance(error, ssl.SSLEOFError | ssl.SSLSyscallError):
            raise
        return False
    return True


def _proves_token(client: Any, secret: str) -> bool:
    """False if the server has no token."""
    challenge = secrets.token_hex(16)
    options = flight.FlightCallOptions(_PROBE_SECONDS, headers=[(token.CHALLENGE_HEADER.encode(), challenge.encode())])
    try:
        client.list_actions(options)
    except flight.FlightUnauthenticatedError as answer:
        if token.proof(secret, challenge) not in str(answer):
            raise ArgumentError(WRONG_TOKEN) from None
        return True
    except pa.ArrowNotImplementedError:
        pass
    return False
