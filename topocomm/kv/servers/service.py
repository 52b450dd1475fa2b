"""One store on a server: it lets one request at a time at the shard, and knows which workers are alive."""

import math
import os
import secrets
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from topocomm import config
from topocomm.documents import Field
from topocomm.errors import ArgumentError, CheckpointError, CollectiveTimeoutError, PeerLostError, TopocommError
from topocomm.kv.cluster import MOST_SERVERS, MOST_WORKERS
from topocomm.kv.progress import WAITS
from topocomm.kv.servers import log_version_1
from topocomm.kv.servers.admission import Admission, Arrival
from topocomm.kv.servers.log import Log
from topocomm.kv.servers.messages import SILENCE_SECONDS, Header, Message, ServerMemoryError, StaleError, refusal
from topocomm.kv.servers.requests import count_in
from topocomm.kv.servers.room import Room
from topocomm.kv.servers.roster import LOST, WorkerId
from topocomm.kv.servers.shard import Shard, worker_in

_LONGEST_POLL_SECONDS = 0.25
# A worker proves that it lives by a heartbeat within so long. One that comes at once may have been under way.
PROOF_SECONDS, _UNDER_WAY_SECONDS = 5.0, 0.2
# Their replies wait until the disk has all that they tell of. `--sync-every` lets off the first two.
_WRITES, _FLUSHED = ("prepare", "commit"), ("join", "put", "change", "discard", "list_writes")


class Stream:
    """One of a worker's two streams to this server: that of its requests, or that of its heartbeats."""

    def __init__(self) -> None:
        self.heard, self.is_open = time.monotonic(), True
        self.who: WorkerId | None = None
        self.service: Service | None = None


class Service:
    """While a worker saves, it has the `hold`, and the others' writes wait."""

    def __init__(self, namespace: str, log: Log | None, most_bytes: int, room: Room, flushes_writes: bool) -> None:
        self.namespace, self.log, self._flushed = namespace, log, _FLUSHED + _WRITES * flushes_writes
        self._new_shard: Callable[[], Shard] = lambda: Shard(self._is_alive, most_bytes, room)
        self._changed, self._has_recorded = threading.Condition(), False
        self._streams: dict[WorkerId, set[Stream]] = defaultdict(set)
        self._hold: Stream | None = None
        # Workers that were here before a restart get time to come back.
        self._expected, self._started = set[WorkerId](), 0.0
        self._shard = self._new_shard()
        self._shard.record = self._record

    def recover(self) -> None:
        """Takes its state and its namespace from the log."""
        assert self.log
        self._shard, records = self._new_shard(), self.log.replay()
        first = [each for each in [next(records, None)] if each]
        if self.log.version == 1:
            log_version_1.replay(self._shard, chain(first, records))
            try:
                self.log.rewrite(self._shard.snapshot())
            except OSError as error:
                raise CheckpointError(f"Cannot upgrade the state, which is unchanged: {error.strerror}.") from None
        else:
            for record in chain(first, records):
                self._shard.replay(record)
            self._expected = {who for who, each in self._shard.roster.workers.items() if each.process}
        self.namespace, self._shard.record, self._started = self.log.namespace, self._record, time.monotonic()

    @property
    def identity(self) -> Header | None:
        """None while it holds no store."""
        return self._shard.identity

    def status(self) -> Header:
        with self._changed:
            return {"identity": self.identity, "may_replace": self._may_replace()}

    def summary(self) -> Header:
        with self._changed:
            workers = sum(map(self._is_alive, list(self._streams)))
            return {"namespace": self.namespace, "workers": workers, **(self.identity or {}), **self._shard.summary()}

    def drop(self) -> None:
        with self._changed:
            is_alive = self._roll_call(lambda: [list(self._shard.roster.workers)], PROOF_SECONDS)
            if any(map(is_alive, self._shard.roster.workers)):
                raise ArgumentError(f"The store {self.namespace!r} is in use. End its job first.")
            self._empty()

    def note(self, stream: Stream, field: Field) -> None:
        """Notes that a worker lives, with its clock. Heartbeats need no turn, so a long request cannot delay them."""
        (roster := self._shard.roster).worker(who := worker_in(field["worker"]), count_in(field["life"]))
        stream.heard = time.monotonic()
        if stream.who is None:
            stream.who, stream.service = who, self
            self._streams[who].add(stream)
            self._expected.discard(who)
        clock = field["clock"].optional(lambda each: each.integer(0, 2**62))
        if clock and (run := roster.runs.get(who[0])):
            run.progress.clocks[who[1]] = max(run.progress.clocks[who[1]], clock)

    def answer(self, stream: Stream, request: Message, field: Field) -> Message:
        """The reply has the catalogue's changes that the worker lacks. If the request is refused, it has an `error`."""
        version, operation = count_in(field["version"]), field["op"].value
        with self._changed:
            self._rewrite_log_if_due()
            try:
                self._has_recorded = False
                reply = self._answer_in_turn(stream, request, field)
            except Exception as error:
                reply = Message(refusal(self._explained(error)))
            self._changed.notify_all()
            catalogue, written = self._shard.catalogue, self.log.written if self.log else 0
            # A worker that is refused, such as one of a store that has been emptied, learns nothing of this one.
            is_member = stream.who in self._shard.roster.workers
            changes = catalogue.changes_since(version) if is_member else []
            header = reply.header | {"version": catalogue.version, "changes": changes}
        # Outside the turn, so that the requests which come meanwhile share the next flush.
        if self.log and (changes or operation in self._flushed) and (problem := self.log.flush(written)):
            header["not_on_disk"] = problem
        return Message(header, reply.arrays)

    def end(self, stream: Stream) -> None:
        with self._changed:
            if stream.who in self._streams:
                self._streams[stream.who].discard(stream)
                if not self._streams[stream.who]:
                    del self._streams[stream.who]
            self._changed.notify_all()

    def _explained(self, error: Exception) -> TopocommError:
        if isinstance(error, TopocommError):
            return error
        if self._has_recorded:
            # The request is half applied, and no worker may see that.
            traceback.print_exc()
            os._exit(1)
        if isinstance(error, MemoryError):
            return ServerMemoryError("It has no memory for this request. Nothing was changed.")
        return ArgumentError(f"The request is malformed: {error!r}")

    def _answer_in_turn(self, stream: Stream, request: Message, field: Field) -> Message:
        if (operation := field["op"].value) == "join":
            reply = self._join_first(field) if field["identity"]["index"].value == 0 else self._join_other(field)
            self.note(stream, Field(reply, "", ArgumentError))
            return Message(reply)
        self.note(stream, field)
        if operation in ("hold", "commit", "change") or (operation == "prepare" and field["commits"].value):
            if not self._wait(lambda: not self._is_held_against(stream), field["seconds"].number(0, 1e9)):
                raise CollectiveTimeoutError("Another worker is still saving a checkpoint.")
            self._has_recorded = False
        if operation in ("read", "release") and self._hold is not stream:
            raise StaleError("The save was interrupted.")
        if operation in ("hold", "release", "wait"):
            # First, as a request that is refused must not count as an arrival at a barrier.
            ended = list(map(count_in, field["ended"].elements(MOST_WORKERS))) if operation == "wait" else []
            is_barrier = operation == "wait" and field["for"].value == "barrier"
            self._shard.handle(Message(request.header | {"op": "barrier" if is_barrier else "nothing"}))
            self._has_recorded = False
            if operation == "wait":
                return self._awaited(field, ended)
            self._hold = stream if operation == "hold" else None
            return Message({})
        return self._shard.handle(request)

    def _join_first(self, field: Field) -> Header:
        """Server 0 names the run, and numbers each life of a worker."""
        arrival, process, life = Arrival.parse(field), field["process"].text()[:256], count_in(field["life"])
        name, entry = self._shard.roster.run_of(arrival.job), None
        known = self._shard.roster.workers.get((name or "", arrival.rank))
        if life and not (known and known.process == process and known.life <= life + 1):
            self._shard.roster.worker(worker_in(field["worker"]), -2)
        if not known or known.process != process:

            def admission() -> Admission:
                return Admission(self._shard.roster, bool(self._shard.catalogue.version), self.namespace, arrival)

            is_alive = self._roll_call(lambda: admission().doubts(), field["seconds"].number(0, 1e9))
            name, is_deserted, empties = admission().verdict(is_alive)
            if empties:
                self._empty()
            name = name or secrets.token_hex(8)
            life = known.life if (known := self._shard.roster.workers.get((name, arrival.rank))) else 0
            entry = arrival._asdict() | {"is_deserted": is_deserted}
            life += 1
        else:
            # Its request may have come twice, and then gets the same life again.
            life = max(known.life, life + 1)
        count = field["identity"]["count"].integer(1, MOST_SERVERS)
        new = {"store": secrets.token_hex(8), "index": 0, "count": count, "born": time.time_ns()}
        identity = self.identity or new | {"replaces_any": arrival.resume is False}
        if (identity["index"], identity["count"]) != (0, count):
            raise ArgumentError("It has this store at another place in the list of servers.")
        replaces = before if (before := self._shard.roster.run_of(arrival.job)) != name else None
        reply = self._admit([name, arrival.rank], process, life, identity, replaces, entry)
        run = self._shard.run_of((str(name), arrival.rank))
        found = {"replaces": run.replaces, "attempt": run.attempt, "clock": int(run.progress.clocks[arrival.rank])}
        return reply | found | {"identity": identity, "may_replace": self._may_replace()}

    def _join_other(self, field: Field) -> Header:
        """The worker brings what server 0 has told it."""
        given, who, life = field["identity"], worker_in(field["worker"]), count_in(field["life"])
        count = given["count"].integer(2, MOST_SERVERS)
        identity = {"store": given["store"].text()[:256], "index": given["index"].integer(1, count - 1), "count": count}
        identity["born"] = born = count_in(given["born"])
        own = self.identity
        if (
            own
            and own["store"] != identity["store"]
            and own["index"]
            and own["born"] < born
            and field["may_replace"].flag()
        ):
            self._empty()
        if self.identity is None and count_in(field["version"]):
            raise PeerLostError(LOST)
        if self.identity not in (None, identity):
            raise ArgumentError("It has another store of this name, or has it at another place in the list of servers.")
        if (known := self._shard.roster.workers.get(who)) and not 0 <= known.life <= life:
            self._shard.roster.worker(who, -2)
        return self._admit(
            list(who), field["process"].text()[:256], life, identity, field["replaces"].optional(Field.text), None
        )

    def _admit(
        self, worker: list[Any], process: str, life: int, identity: Header, replaces: str | None, entry: Header | None
    ) -> Header:
        header = {"op": "join", "version": 0, "worker": worker, "process": process, "life": life, "identity": identity}
        self._has_recorded = False
        return self._shard.handle(Message(header | {"replaces": replaces, "entry": entry})).header | {"worker": worker}

    def _may_replace(self) -> bool:
        """Whether the store was begun with resume=False so lately that other servers may still have the one before."""
        return bool(self.identity and self.identity.get("replaces_any") and not self._shard.catalogue.version)

    def _empty(self) -> None:
        if self.log:
            self.log.remove()
        self._shard, self._hold = self._new_shard(), None
        self._shard.record = self._record

    def _roll_call(
        self, groups: Callable[[], Sequence[Sequence[WorkerId]]], seconds: float
    ) -> Callable[[WorkerId], bool]:
        """Waits until each group has a worker that has proved to be alive, or none that may be."""
        began = time.monotonic()

        def has_proved(who: WorkerId) -> bool:
            return self._last_heard(who) > began + _UNDER_WAY_SECONDS

        def is_clear() -> bool:
            return all(any(map(has_proved, each)) or not any(map(self._is_alive, each)) for each in groups())

        return self._is_alive if self._wait(is_clear, min(PROOF_SECONDS, seconds)) else has_proved

    def _awaited(self, field: Field, ended: list[int]) -> Message:
        """Waits a short while, until there is nobody to wait for or the catalogue has changed."""
        who, wait, number = worker_in(field["worker"]), field["for"].choice(WAITS), field["number"].integer(0, 2**62)
        progress, catalogue = self._shard.run_of(who).progress, self._shard.catalogue
        progress.note_ended(ended)

        def awaited() -> list[int]:
            return progress.awaited(who[1], wait, number, count_in(field["pushes"]))

        self._changed.notify_all()
        self._wait(
            lambda: wait == "was_there" or not awaited() or catalogue.version > field["version"].value,
            _LONGEST_POLL_SECONDS,
        )
        return Message({"awaited": awaited()})

    def _last_heard(self, who: WorkerId) -> float:
        return max((each.heard for each in list(self._streams.get(who, ())) if each.is_open), default=-math.inf)

    def _is_alive(self, who: WorkerId) -> bool:
        heard = self._started if who in self._expected else self._last_heard(who)
        return time.monotonic() - heard < SILENCE_SECONDS

    def _is_held_against(self, stream: Stream) -> bool:
        if (hold := self._hold) and not (hold.is_open and hold.who and self._is_alive(hold.who)):
            self._hold = None
        return self._hold not in (None, stream)

    def _wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        """It looks again now and then, since nothing tells it when a worker falls silent."""
        deadline = time.monotonic() + seconds
        while not condition():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self._changed.wait(min(left, _LONGEST_POLL_SECONDS))
        return True

    def _record(self, message: Message, may_wait: bool) -> None:
        if self.log:
            self.log.append(message, may_wait)
        self._has_recorded = True

    def _rewrite_log_if_due(self) -> None:
        try:
            if self.log and self.log.is_due_for_rewrite:
                self.log.rewrite(self._shard.snapshot())
        except (OSError, MemoryError) as error:
            config.logger().warning(
                "The log of %r cannot be shortened, and goes on growing: %s.", self.namespace, error
            )
