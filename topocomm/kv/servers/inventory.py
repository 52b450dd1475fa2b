"""Lists and drops the stores of some servers, without joining any."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from topocomm.errors import ArgumentError
from topocomm.kv.cluster import Address
from topocomm.kv.servers.messages import Header, Message
from topocomm.kv.servers.servers import Servers
from topocomm.text import listing


class Inventory:
    def __init__(self, addresses: Sequence[Address], timeout: float) -> None:
        self._servers, self._timeout = Servers(addresses, timeout, lambda: {"op": "heartbeat"}), timeout

    def stores(self) -> list[Header]:
        """Each with its sums over these servers. `workers` are those that are alive."""
        return [
            {
                "namespace": namespace,
                **{name: max(each[name] for each in parts.values()) for name in ("keys", "workers")},
                **{name: sum(each[name] for each in parts.values()) for name in ("rows", "bytes")},
                "servers": max(each["count"] for each in parts.values()),
                "servers_listed": len(parts),
            }
            for namespace, parts in sorted(self._parts().items())
        ]

    def drop(self, namespace: str) -> None:
        if not (parts := (every := self._parts()).get(namespace)):
            known = f"They have {listing([repr(each) for each in sorted(every)[:10]])}." if every else "They have none."
            raise ArgumentError(f"The servers have no store {namespace!r}. {known}")
        # The first server decides whether it is in use, before any other has lost its part.
        for server in sorted(parts, key=lambda each: parts[each]["index"]):
            self._ask([server], {"op": "drop", "namespace": namespace})

    def close(self) -> None:
        self._servers.close()

    def _parts(self) -> dict[str, dict[int, Header]]:
        found = defaultdict[str, dict[int, Header]](dict)
        for server, reply in self._ask(range(len(self._servers.addresses)), {"op": "stores"}).items():
            for each in reply["stores"]:
                found[each["namespace"]][server] = each
        return found

    def _ask(self, servers: Iterable[int], header: Header) -> dict[int, Header]:
        replies = self._servers.exchange(dict.fromkeys(servers, Message(header)), {}, self._timeout)
        self._servers.raise_refusal(replies)
        return replies
