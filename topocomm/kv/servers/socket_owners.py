"""Asks the kernel which user has a TCP socket on this machine, so that loopback needs no secret."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address

_ESTABLISHED, _LISTENING = "01", "0A"
_Host = IPv4Address | IPv6Address


def of_client(host: str, port: int, server_port: int) -> set[int]:
    """A socket that has been closed shows as root's, so only an open one counts."""
    return {uid for own, to, uid in _sockets(_ESTABLISHED, port) if own == _plain(host) and to == server_port}


def of_listeners(host: str, port: int) -> set[int]:
    return {uid for own, _, uid in _sockets(_LISTENING, port) if own == _plain(host) or own.is_unspecified}


def _sockets(state: str, port: int) -> Iterator[tuple[_Host, int, int]]:
    """Of those on this port: the host, the peer's port, and the user."""
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(FileNotFoundError), open(table, encoding="utf-8") as lines:
            for _, own, peer, found, _, _, _, uid, *_ in map(str.split, lines):
                if found == state and own.endswith(f":{port:04X}"):
                    words = [int(own[first : first + 8], 16) for first in range(0, len(own) - 5, 8)]
                    yield _plain(struct.pack(f"={len(words)}I", *words)), int(peer[-4:], 16), int(uid)


def _plain(host: str | bytes) -> _Host:
    found = ip_address(host)
    return getattr(found, "ipv4_mapped", None) or found
