"""`topocomm stores`."""

from contextlib import closing
from typing import Annotated, Any

import typer

from topocomm.cli import options, output
from topocomm.errors import ArgumentError
from topocomm.text import format_size, printable

_SERVERS_HELP = "The servers. By default those of TOPOCOMM_KV_SERVERS."


def stores(
    drop: Annotated[str | None, typer.Option(metavar="NAMESPACE", help="Remove this store, with its values.")] = None,
    servers: Annotated[str | None, typer.Option(metavar="HOST:PORT,...", help=_SERVERS_HELP)] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", min=1, help="How long to wait for a server.")] = 30,
    as_json: options.JsonFlag = False,
) -> None:
    """List the stores that parameter servers hold, or remove one."""
    from topocomm.kv import cluster
    from topocomm.kv.servers import require_extra

    require_extra()
    from topocomm.kv.servers.inventory import Inventory

    if not (addresses := cluster.listed_servers(servers) or cluster.of_worker(has_servers=True).servers):
        raise ArgumentError("No servers are listed. Give --servers, or set TOPOCOMM_KV_SERVERS.")
    with closing(Inventory(addresses, timeout)) as inventory:
        if drop is not None:
            inventory.drop(drop)
        found = inventory.stores()
    if as_json:
        output.write(output.as_json({"format": "topocomm.stores", "version": 1, "stores": found}), None)
    elif drop is not None:
        output.show([f"Dropped {printable(drop)}."])
    else:
        headings = ["Namespace", "Keys", "Rows", "Size", "Workers", "Servers"]
        output.show([output.table(headings, map(_row, found), right=True) if found else "The servers hold no store."])


def _row(store: dict[str, Any]) -> list[str]:
    counts = (f"{store[name]:,}" for name in ("keys", "rows"))
    servers = f"{store['servers_listed']} of {store['servers']}"
    return [printable(store["namespace"]), *counts, format_size(store["bytes"]), str(store["workers"]), servers]
