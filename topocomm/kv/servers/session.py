"""A worker's dealings with all the servers: joining, the catalogue, and writes that count exactly once."""

import atexit
import hashlib
import os
import secrets
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from topocomm.bootstrap import launch_env
from topocomm.errors import ArgumentError, CheckpointError, CollectiveTimeoutError, PeerLostError, TopocommError
from topocomm.kv.asynchronous import Membership
from topocomm.kv.catalogue import Catalogue, Change
from topocomm.kv.cluster import Address, Cluster
from topocomm.kv.keys import Array
from topocomm.kv.progress import LastBarrier
from topocomm.kv.servers import messages
from topocomm.kv.servers.channel import Sink
from topocomm.kv.servers.messages import LIFE_SHIFT, Header, Message, StaleError
from topocomm.kv.servers.servers import Servers
from topocomm.kv.set_up import SetUp

_LEAVE_SECONDS = 2.0
# How often this process has opened each namespace. The nth time of every worker is one job.
_openings = Counter[tuple[object, ...]]()


class Destination(NamedTuple):
    """A store on servers, and what to do if that holds the values of another run."""

    servers: Sequence[Address]
    namespace: str
    resume: bool | None


class Written(NamedTuple):
    """The rows that a write has removed, or None if it was skipped, and whether its pulls were served."""

    removed: int | None
    has_pulled: bool


@dataclass
class Part:
    """One server's part of a call: entries for the header, their arrays, and a sink for each array of the reply."""

    entries: list[Header] = field(default_factory=list)
    arrays: list[Array] = field(default_factory=list)
    sinks: list[Sink] = field(default_factory=list)
    reply_bytes: int = 0

    def add(self, entry: Header, *arrays: Array) -> None:
        self.entries.append(entry | {"arrays": len(arrays)})
        self.arrays += arrays


class Session:
    """After a call that was cut short, it joins again before the next, and so learns what became of that call."""

    def __init__(self, store: Destination, cluster: Cluster, timeout: float) -> None:
        self.catalogue, self.servers, self.clock = Catalogue(), range(len(store.servers)), 0
        self._store, self._timeout, self._is_anonymous = store, timeout, (job := cluster.job) is None
        self._process, self._pid, opened = secrets.token_hex(8), os.getpid(), (*store.servers, store.namespace)
        rank, size = (job.rank, job.size) if job else (0, 1)
        self._arrival = {
            "job": f"{_digest(f'{job.name if job else self._process}/{_openings[opened]}')}/{size}",
            "rank": rank,
            "size": size,
            "resume": store.resume,
            "is_observer": cluster.is_evaluator,
            "is_restart": launch_env.is_restart(),
            "will_restart": launch_env.will_be_restarted(),
            "restarts_all": launch_env.agent_restarts_failed_jobs(),
            "has_other_launchers": launch_env.has_other_agents(),
            "launcher": (agent := launch_env.agent()) and _digest(agent),
        }
        # The name of the run and the rank, and the life. The heartbeats' thread reads both at once.
        self._who: Header = {"worker": ["", rank], "life": 0}
        self._number, self._pushes, self._is_closed, self._must_rejoin = 0, 0, False, False
        # For each server: its version of the catalogue, and the last write that it has acknowledged.
        self._versions, self._acknowledged = [0] * len(self.servers), [0] * len(self.servers)
        self._servers = Servers(store.servers, timeout, lambda: {"op": "heartbeat", **self._identity()})
        try:
            self.most_bytes = self._servers.most_bytes = self._check_servers()
            joined = self._join()
        except BaseException:
            self.close(is_leaving=False)
            raise
        set_up = SetUp(joined["identity"]["store"], joined["worker"][0], joined["attempt"], rank)
        self.member = Membership(rank, size, set_up, joined["last_barrier"] and LastBarrier(*joined["last_barrier"]))
        _openings[opened] += 1
        atexit.register(self._close_at_exit)

    @property
    def pushes(self) -> int:
        if not self._is_closed:
            self.recover()
        return self._pushes

    def rejoin_later(self) -> None:
        self._must_rejoin = True

    def recover(self) -> None:
        if self._must_rejoin:
            self.catalogue = Catalogue()
            self._join()

    def ask(
        self,
        requests: Mapping[int, Message],
        pulls: Mapping[int, Part] | None = None,
        sinks: Mapping[int, Sequence[Sink]] | None = None,
    ) -> dict[int, Header]:
        """Sends each server its request and its pulls, and returns when all have answered."""
        requests, sinks = dict(requests), dict(sinks or {})
        for server, part in (pulls or {}).items():
            header, arrays = requests.get(server, Message({"op": "nothing"}))
            requests[server], sinks[server] = (
                Message(header | {"pulls": part.entries}, [*arrays, *part.arrays]),
                part.sinks,
            )
        with self._rejoining_if_cut_short():
            replies = self._exchange(requests, sinks, self._timeout)
            if behind := {each: requests[each] for each in replies if replies[each].get("error") == "behind"}:
                replies |= self._exchange(behind, sinks, self._timeout)
        self._must_rejoin |= any(
            each.get("error") not in (None, "stale", "key", "argument") for each in replies.values()
        )
        self._servers.raise_refusal(replies)
        return replies

    def check_on_disk(self, replies: Mapping[int, Header], outcome: str) -> None:
        for server in (each for each in replies if replies[each].get("not_on_disk")):
            raise CheckpointError(f"Server {self._store.servers[server]}: {replies[server]['not_on_disk']} {outcome}")

    def ask_one(self, server: int, header: Header) -> Header:
        return self.ask({server: Message(header)})[server]

    def ask_all(self, header: Header) -> list[Header]:
        return list(self.ask(dict.fromkeys(self.servers, Message(header))).values())

    def change(self, change: Change) -> tuple[int, bool]:
        """Has server 0 make a change, and tells the others. Returns its version, and whether it is new."""
        reply = self.ask_one(0, {"op": "change", "number": self._next_number(), "change": change})
        self.ask(dict.fromkeys(self.servers[1:], Message({"op": "nothing"})))
        if reply["is_new"]:
            self.check_on_disk({0: reply}, "The call has taken effect, but a power cut could undo it.")
        return reply["at"], reply["is_new"]

    def write(self, writes: Mapping[int, Part], pulls: Mapping[int, Part], is_push: bool) -> Written:
        """Writes on all of these servers or on none, and then pulls. An error says which, or how to find out."""
        self.check_sizes(writes, pulls)
        number, pushes, has_one_server = self._next_number(), self._pushes + is_push, len(writes) == 1
        header = {"op": "prepare", "number": number, "pushes": pushes, "commits": has_one_server}
        requests = {
            server: Message(header | {"previous": self._acknowledged[server], "writes": part.entries}, part.arrays)
            for server, part in writes.items()
        }
        with self._rejoining_if_cut_short(except_for=StaleError):
            with _in_doubt(CollectiveTimeoutError if has_one_server else (), is_push):
                replies = first = self.ask(requests, pulls if has_one_server else None)
            if not has_one_server:
                self.check_on_disk(first, "Nothing was changed.")
                with _in_doubt(TopocommError, is_push):
                    replies = self.ask(dict.fromkeys(writes, Message({"op": "commit", "number": number})), pulls)
            self._pushes, self.clock = pushes, self.clock + is_push
            for server in writes:
                self._acknowledged[server] = number
        for server in (each for each in writes if first[each]["has_lost"] or replies[each]["has_lost"]):
            text = (
                f"Server {self._store.servers[server]} has lost pushes that it had acknowledged, as after a power cut."
            )
            warnings.warn(text, RuntimeWarning, stacklevel=1)
        # One commit on a disk is enough, as the other servers have the write prepared.
        if all(replies[each].get("not_on_disk") for each in writes):
            self.check_on_disk(replies, f"The {'push' if is_push else 'call'} counts, but a power cut could undo it.")
        removed = [replies[each]["removed"] for each in writes]
        has_pulled = not any(each.get("has_not_pulled") for each in replies.values())
        return Written(None if removed[0] is None else sum(filter(None, removed)), has_pulled)

    def check_sizes(self, writes: Mapping[int, Part], pulls: Mapping[int, Part]) -> None:
        for server in {*writes, *pulls}:
            parts = [each[server] for each in (writes, pulls) if server in each]
            messages.check_size(sum(array.nbytes for each in parts for array in each.arrays), self.most_bytes, "call")
            messages.check_size(sum(each.reply_bytes for each in parts), self.most_bytes, "result")

    def settle(self) -> list[Header]:
        """Finishes each write that a killed worker has left committed on one server and only prepared on another."""
        found = self.ask_all({"op": "list_writes"})
        waiting = list({(run, rank) for reply in found for run, rank, _ in reply["prepared"]})
        asked = self.ask_all({"op": "list_writes", "of": waiting}) if waiting else ()
        # A write that fails ends its worker's life. So a later write of that life shows that this one was committed.
        last = dict[tuple[object, ...], int]()
        for *worker, number in sorted(each for reply in asked for each in reply["committed"]):
            last[*worker, number >> LIFE_SHIFT] = number
        for server, reply in enumerate(found):
            for *worker, number in reply["prepared"]:
                if last.get((*worker, number >> LIFE_SHIFT), 0) >= number:
                    self.ask_one(server, {"op": "commit", "of": worker, "number": number})
        return found

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Keeps all other workers from writing. A hold ends with its stream, so it cannot outlast this process."""
        try:
            # In one order, or two workers could each get some of the servers.
            for server in self.servers:
                self.ask_one(server, {"op": "hold"})
            self.settle()
            yield
        except BaseException:
            self._servers.end_streams()
            raise
        with suppress(StaleError):
            self.ask_all({"op": "release"})

    def close(self, is_leaving: bool) -> None:
        """The others do not wait for a worker that `is_leaving`, even if its launcher could restart it."""
        atexit.unregister(self._close_at_exit)
        self._is_closed = True
        if is_leaving and not self._must_rejoin:
            with suppress(TopocommError):
                leave = Message({"op": "leave", "is_anonymous": self._is_anonymous})
                self._exchange(dict.fromkeys(self.servers, leave), {}, _LEAVE_SECONDS)
        self._servers.close()

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid:
            self.close(is_leaving=not self._arrival["will_restart"])

    def _check_servers(self) -> int:
        """Returns the size of the largest request that all of them take."""
        status, (addresses, namespace, resume) = Message({"op": "status"}), self._store
        # Server 0 is joined first, so it is asked last: if another has been joined, it has too.
        found = self.ask(dict.fromkeys(self.servers[1:], status)) | self.ask({0: status})
        first, instances = found[0]["identity"], dict[str, int]()
        for server, address in enumerate(addresses):
            if (twin := instances.setdefault(found[server]["instance"], server)) != server:
                raise ArgumentError(f"{addresses[twin]} and {address} are the same server. List it once.")
            if not (identity := found[server]["identity"]):
                continue
            if (resume is False or found[0]["may_replace"]) and bool(identity["index"]) == bool(server):
                continue
            if (identity["index"], identity["count"]) != (server, len(found)):
                raise ArgumentError(
                    f"Server {address} is number {identity['index'] + 1} of {identity['count']} in the store "
                    f"{namespace!r}, and {server + 1} of {len(found)} in this list. List the same servers in the same "
                    "order. To change them, save a checkpoint, and load it in another namespace."
                )
            if identity["store"] != (first and first["store"]):
                raise PeerLostError(
                    f"Server {address} has another store {namespace!r} than {addresses[0]}, or that one has lost its "
                    "values. A server that restarts needs --state. resume=False starts anew."
                )
        return min(int(each["most_bytes"]) for each in found.values())

    def _join(self) -> Header:
        """Starts a new life. From then on, the servers refuse any request of the last one that is still under way."""
        join, place = {"op": "join", "process": self._process}, {"index": 0, "count": len(self.servers)}
        joined = self.ask_one(0, join | self._arrival | {"identity": place})
        self._who, self.clock = {name: joined[name] for name in self._who}, max(self.clock, joined["clock"])
        self._number = joined["life"] << LIFE_SHIFT
        join |= {name: joined[name] for name in ("replaces", "may_replace")}
        self.ask(
            {each: Message(join | {"identity": joined["identity"] | {"index": each}}) for each in self.servers[1:]}
        )
        counts = self.settle()
        self._pushes = max(each["pushes"] for each in counts) or max(each["of_rank"] for each in counts)
        self.ask_all({"op": "discard"})
        self._must_rejoin = False
        return joined

    def _next_number(self) -> int:
        self._number += 1
        return self._number

    @contextmanager
    def _rejoining_if_cut_short(self, except_for: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        try:
            yield
        except except_for:
            raise
        except BaseException:
            self._must_rejoin = True
            raise

    def _exchange(
        self, requests: Mapping[int, Message], sinks: Mapping[int, Sequence[Sink]], seconds: float
    ) -> dict[int, Header]:
        def stamped(server: int, header: Header) -> Header:
            own = self._identity() | {"version": self.catalogue.version, "seconds": 0.9 * seconds}
            if self._versions[server] < self.catalogue.version and header["op"] != "join":
                own["changes"] = self.catalogue.changes_since(self._versions[server])
            return own | header

        sent = {server: Message(stamped(server, header), arrays) for server, (header, arrays) in requests.items()}
        replies = self._servers.exchange(sent, sinks, seconds)
        for server, reply in replies.items():
            self._versions[server] = reply.get("version", self._versions[server])
            for change in reply.get("changes", ()):
                self.catalogue.apply(change)
        return replies

    def _identity(self) -> dict[str, Any]:
        return {"namespace": self._store.namespace, **self._who, "clock": self.clock}


@contextmanager
def _in_doubt(kinds: type[TopocommError] | tuple[()], is_push: bool) -> Iterator[None]:
    """Around a request that some server may have applied, though it ends in such an error."""
    try:
        yield
    except kinds as error:
        doubt = "The push may count, and num_pushes tells." if is_push else "The call may have taken effect."
        raise type(error)(f"{str(error).removesuffix(' Nothing was changed.')} {doubt}") from None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:24]
