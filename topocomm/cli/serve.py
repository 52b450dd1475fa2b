"""`topocomm serve`."""

import ctypes
import math
import os
import resource
import signal
import time
from pathlib import Path
from typing import Annotated

import typer

from topocomm import config
from topocomm.errors import ArgumentError
from topocomm.text import parse_size

_DEFAULT_ADDRESS = "127.0.0.1:7000"
_BIND_HELP = f"Where to listen. By default where TF_CONFIG or DMLC_* says, or else {_DEFAULT_ADDRESS}. Port 0 is any."
_STATE_HELP = "Keep every acknowledged push here, so that the server can be restarted."
_SYNC_HELP = "Acknowledge pushes before they are on the disk, and flush this often. A power cut loses those since."
_INSECURE_HELP = "Allow traffic beyond loopback without TLS."
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def serve(
    bind: Annotated[str | None, typer.Option(metavar="HOST:PORT", help=_BIND_HELP)] = None,
    state: Annotated[Path | None, typer.Option(metavar="FOLDER", help=_STATE_HELP)] = None,
    sync_every: Annotated[float | None, typer.Option(metavar="SECONDS", help=_SYNC_HELP)] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help=_INSECURE_HELP)] = False,
    tls_cert: Annotated[Path | None, typer.Option(metavar="FILE", help="Use this certificate (PEM) for TLS.")] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="The certificate's private key (PEM).")] = None,
    max_request: Annotated[str, typer.Option(metavar="SIZE", help="Refuse a larger request or reply.")] = "4G",
) -> None:
    """Run one parameter server for dist_async. Beyond loopback it needs the secret in TOPOCOMM_KV_TOKEN."""
    from topocomm.kv import cluster, servers

    servers.require_extra()
    secret, most_bytes = config.variable("TOPOCOMM_KV_TOKEN"), parse_size(max_request)
    address = (None if bind else cluster.address_of_server()) or cluster.Address.parse(
        bind or _DEFAULT_ADDRESS, "--bind", 0
    )
    if not address.is_loopback and not secret:
        raise ArgumentError(
            f"Other machines could reach {address}, so it needs a token. Set TOPOCOMM_KV_TOKEN to the same secret for "
            "the servers and the workers."
        )
    if most_bytes < 1 << 20:
        raise ArgumentError(f"--max-request is {max_request}. It must be at least 1M.")
    if sync_every is not None and not (state and 0 < sync_every < math.inf):
        raise ArgumentError(f"--sync-every is {sync_every:g}. It must be above 0, and needs --state.")
    if insecure and tls_cert:
        raise ArgumentError("--insecure switches TLS off, and --tls-cert switches it on. Keep one.")
    if bool(tls_cert) != bool(tls_key):
        raise ArgumentError("TLS needs both --tls-cert and --tls-key.")
    tls = (_pem(tls_cert, "CERTIFICATE"), _pem(tls_key, "PRIVATE KEY")) if tls_cert and tls_key else None
    _keep_freed_memory()

    from topocomm.kv.servers import token
    from topocomm.kv.servers.listener import Listener
    from topocomm.kv.servers.log import Folder
    from topocomm.kv.servers.stores import Stores

    if secret and not (tls or insecure or address.is_loopback):
        tls = token.certificates(secret)[1:]
    # Each store and each worker takes a descriptor.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    stores, signals = Stores(Folder(state) if state else None, most_bytes, sync_every is None), list[int]()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    listener = Listener(stores, address, secret, tls)
    print(f"listening on {address._replace(port=listener.port)}", flush=True)
    flushed = time.monotonic()
    while not signals:
        # Not `pause`, which would sleep on if another thread had taken the signal.
        time.sleep(min(0.1, sync_every or 1))
        if sync_every and time.monotonic() >= flushed + sync_every:
            flushed = time.monotonic()
            stores.flush()
    stores.flush()
    # Workers send again what has no reply, so there is nothing to finish.
    os._exit(0)


def _pem(path: Path, kind: str) -> bytes:
    try:
        text = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"Cannot read {str(path)!r}: {error.strerror}.") from None
    if f"{kind}-----".encode() not in text:
        raise ArgumentError(f"{str(path)!r} is not a {kind.lower()} in PEM format.")
    return text


def _keep_freed_memory() -> None:
    """Each request allocates and frees its buffers. Faulting them in anew would take a third of a large push's time."""
    for setting, value in ((_M_MMAP_THRESHOLD, 32 << 20), (_M_TRIM_THRESHOLD, 1 << 30), (_M_ARENA_MAX, 1)):
        ctypes.CDLL(None).mallopt(setting, value)
