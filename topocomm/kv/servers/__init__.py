"""Internal: parameter servers for `dist_async`, over Arrow Flight. docs/developers/design.md has the protocol.

A worker has `remote`, which shards its calls, on `session`, which makes them count once, on `channel` and `link`.
A server has `listener`, which takes connections, and `stores`, which has a `service` for each namespace. That lets one
request at a time at its `shard`, which is its state, and at the `log`, which keeps that on disk.
"""

from importlib.util import find_spec

from topocomm.errors import ArgumentError


def require_extra() -> None:
    if not all(map(find_spec, ("cryptography", "pyarrow", "xxhash"))):
        raise ArgumentError(
            'Parameter servers need the extra `servers`. In the checkout, run pip install ".[servers]".'
        )
