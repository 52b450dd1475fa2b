"""Reads a log of version 1, which knew neither namespaces nor runs, into a shard."""

from collections.abc import Iterable
from typing import Any

from topocomm.kv.servers.messages import Message
from topocomm.kv.servers.roster import Worker
from topocomm.kv.servers.shard import Shard


def replay(shard: Shard, records: Iterable[Message]) -> None:
    """Its jobs have all ended. Each rank's pushes are those of the job that wrote last."""
    last_job = None
    for header, arrays in records:
        operation = header["op"]
        if operation == "join":
            identity = {name: header[name] for name in ("store", "index", "count")}
            shard.identity = shard.identity or identity | {"born": 0}
            shard.roster.workers.setdefault(tuple(header["worker"]), Worker(""))
        elif operation == "restore":
            kept = ("process", "committed", "pushes")
            workers = [[job, rank, {name: each[name] for name in kept}] for job, rank, each in header["workers"]]
            last_job = next((job for job, _, each in reversed(workers) if each["pushes"]), None)
            identity = header["identity"] and header["identity"] | {"born": 0}
            roster = {"workers": workers, "runs": [], "pushes": [], "is_claimed": True}
            shard.replay(Message(header | roster | {"identity": identity, "catalogue": _change(header["catalogue"])}))
        elif operation in ("change", "adopt_change"):
            version = {"version": shard.catalogue.version + 1} if operation == "change" else {}
            shard.replay(Message({"op": "adopt_change", "change": _change(header["change"] | version)}))
        elif operation not in ("leave", "barrier"):
            last_job = header["worker"][0] if operation == "prepare" and header["pushes"] else last_job
            shard.replay(Message(header, arrays))
    shard.roster.pushes = {rank: each.pushes for (job, rank), each in shard.roster.workers.items() if job == last_job}
    shard.roster.is_claimed = True


def _change(old: dict[str, Any]) -> dict[str, Any]:
    new: dict[str, Any] = old | {"call": None, "history": None if old.get("history") is None else []}
    return new | {"kind": "states", "keys": [], "epoch": old["version"]} if old["kind"] == "forget_states" else new
