"""One server's part of the store. Its state follows from the requests that it has recorded, in their order.

Each request is checked whole, then recorded, and only then applied. So one that is refused has changed nothing.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from topocomm.documents import Field
from topocomm.errors import ArgumentError, CheckpointError, PeerLostError
from topocomm.kv import checkpoint
from topocomm.kv.arena import Arena
from topocomm.kv.catalogue import Catalogue, Change
from topocomm.kv.checkpoint import IDS
from topocomm.kv.cluster import MOST_WORKERS
from topocomm.kv.history import History, NamedCall
from topocomm.kv.keys import MOST_KEYS, RESIDUALS, VALUES, Array, Edit
from topocomm.kv.servers import messages, requests
from topocomm.kv.servers.messages import BehindError, Header, Message, ServerMemoryError, StaleError
from topocomm.kv.servers.requests import Put, Write, count_in
from topocomm.kv.servers.reserving import Reserver
from topocomm.kv.servers.room import Room
from topocomm.kv.servers.roster import Roster, Run, Worker, WorkerId
from topocomm.kv.table import Table

# The requests that `Shard.handle` takes from workers. Each is a method's name.
OPERATIONS = (
    *("join", "leave", "barrier", "put", "discard", "change", "prepare", "commit"),
    *("list_writes", "describe", "read", "row_ids", "nothing"),
)


class Request(NamedTuple):
    field: Field
    arrays: Sequence[Array]

    @property
    def who(self) -> WorkerId:
        return worker_in(self.field["worker"])


class Prepared(NamedTuple):
    """A write that waits for its commit, with the request that brought it."""

    number: int
    pushes: int
    writes: list[Write]
    request: Message
    # By place, the rows that it will add.
    new_rows: Counter[int]


class Shard:
    """`record` keeps a request, and is told whether that may wait for room on the disk. It is unset during replay."""

    def __init__(self, is_alive: Callable[[WorkerId], bool], most_bytes: int, room: Room) -> None:
        self.catalogue, self.roster, self._most_bytes, self._room = Catalogue(), Roster(is_alive), most_bytes, room
        # Each server knows repeated edits by itself, as it decides on one while it applies it.
        self._edits, self._edit_count = History(), 0
        # The store that it belongs to, its index, and the number of servers. The first worker decides them.
        self.identity: Header | None = None
        self.record: Callable[[Message, bool], None] | None = None
        self._arena, self._tables = Arena(), dict[int, Table]()
        # Tables that a worker has put here for a change that has not been made yet.
        self._staged, self._prepared = dict[WorkerId, dict[int, Table]](), dict[WorkerId, Prepared]()
        # The ids and new values of the rows that this request has pushed, which a pushpull need not look up again.
        self._just_pushed = dict[Table, tuple[Array, Array]]()

    def replay(self, message: Message) -> None:
        request = Request(Field(message.header, "", ArgumentError), message.arrays)
        getattr(self, f"_{request.field['op'].choice((*OPERATIONS, 'restore', 'adopt_change', 'create_rows'))}")(
            request
        )

    def handle(self, message: Message) -> Message:
        """Serves a worker's request: the catalogue's changes that it brings, its operation, and then its pulls."""
        header = dict(message.header)
        field, pulled = Field(header, "", ArgumentError), Field(header.pop("pulls", None), "pulls", ArgumentError)
        operation, version = field["op"].choice(OPERATIONS), count_in(field["version"])
        if operation != "join":
            self.roster.worker(worker_in(field["worker"]), count_in(field["life"]))
            for change in Field(header.pop("changes", None), "changes", ArgumentError).elements(MOST_KEYS):
                self._adopt_change(
                    Request(Field({"op": "adopt_change", "change": change.value}, "", ArgumentError), ())
                )
            if self.catalogue.version < version:
                raise BehindError("It lacks changes of the catalogue.")
        own = max(0, len(message.arrays) - requests.array_count(pulled))
        pulls = requests.pulls_in(pulled, message.arrays[own:], self._tables)
        nbytes = sum(
            table.spec.size * table.spec.dtype.itemsize * (1 if ids is None else len(ids))
            for table, ids, _ in pulls or ()
        )
        messages.check_size(nbytes, self._most_bytes, "reply")
        self._just_pushed.clear()
        reply: Message = getattr(self, f"_{operation}")(Request(field, message.arrays[:own])) or Message({})
        try:
            if pulls is not None:
                self._room.check_read(nbytes)
                return Message(reply.header, [*reply.arrays, *(array for each in pulls for array in self._pull(*each))])
        except MemoryError:
            # A write has been applied, so its worker must hear of that first.
            if operation == "nothing":
                raise
        return Message(reply.header | {"has_not_pulled": True})

    def summary(self) -> Header:
        tables = self._tables.values()
        nbytes = sum(each.header.rows * each.row_bytes for each in tables)
        rows = sum(each.header.rows for each in tables if each.spec.is_table)
        return {"keys": len(self.catalogue.specs), "rows": rows, "bytes": nbytes}

    def run_of(self, who: WorkerId) -> Run:
        if (run := self.roster.runs.get(who[0])) is None or who[1] >= len(run.progress.clocks):
            raise PeerLostError("It does not know this job. Only the first server in the list keeps jobs.")
        return run

    def snapshot(self) -> Iterator[Message]:
        """Requests that give an empty shard this state."""
        # The live tables are staged as by a worker, until the catalogue adopts them.
        for who, tables in [(("", 0), self._tables), *self._staged.items()]:
            for place, table in tables.items():
                for entry, arrays in map(requests.put_of, _puts_of(place, table)):
                    yield Message({"op": "put", "worker": list(who), "puts": [entry]}, arrays)
        state = {"identity": self.identity, "catalogue": self.catalogue.snapshot(), **self.roster.to_dict()}
        yield Message({"op": "restore", "edits": self._edits.to_list(), "edit_count": self._edit_count, **state})
        yield from (each.request for each in self._prepared.values())

    def _record(self, request: Request, may_wait: bool = False) -> None:
        """What `may_wait` holds no values. So a store on a full disk can still be joined, read and saved."""
        if self.record:
            self.record(Message(request.field.value, request.arrays), may_wait)

    def _reserver(self) -> Reserver:
        def promised(place: int) -> int:
            return sum(each.new_rows[place] for each in self._prepared.values())

        return Reserver(self._room if self.record else None, self._tables, promised)

    def _nothing(self, request: Request) -> None:
        """For a request that only pulls, or only brings or fetches changes of the catalogue."""

    def _restore(self, request: Request) -> None:
        saved = request.field.value
        self.identity = saved["identity"]
        self._edits, self._edit_count = History.parse(request.field["edits"]), saved.get("edit_count", 0)
        self.roster.restore(saved)
        self._apply_change(saved["catalogue"])

    # Workers come and go.

    def _join(self, request: Request) -> Message:
        """The service has decided on it. Only server 0 gets an `entry`, and only for a new process."""
        header, who = request.field.value, request.who
        self._record(request, may_wait=True)
        self.identity = self.identity or header["identity"]
        worker = self.roster.admit(who, header["process"], header["life"], header["replaces"])
        if header["entry"]:
            self.roster.enter_run(who, header["entry"])
        return Message({"life": worker.life, "last_barrier": worker.last_barrier})

    def _leave(self, request: Request) -> None:
        """A worker has closed its store. One that `is_anonymous` can never come back."""
        who, is_anonymous = request.who, request.field["is_anonymous"].flag()
        self._record(request, may_wait=True)
        # The worker is kept, as its last write here may be what tells another server to commit.
        self.roster.workers[who].process = ""
        if is_anonymous:
            self.roster.runs.pop(who[0], None)
        elif who[0] in self.roster.runs:
            self.run_of(who).progress.note_ended([who[1]])

    def _barrier(self, request: Request) -> None:
        progress, number = self.run_of(who := request.who).progress, request.field["number"].integer(0, 2**62)
        pushes = request.field["pushes"].integer(0, 2**62)
        if number > progress.barriers[who[1]]:
            self._record(request, may_wait=True)
            progress.reach_barrier(who[1], number, pushes)

    # Keys are made or loaded: first their values are put on every server, and then server 0 makes the change.

    def _put(self, request: Request) -> None:
        who, puts = request.who, requests.puts_in(request.field["puts"], request.arrays)
        staged, made = self._staged.get(who, {}), dict[int, Table]()
        try:
            self._reserver().for_puts(puts, staged, made, self._arena)
            self._record(request)
        except BaseException:
            for table in made.values():
                table.free()
            raise
        self._staged[who] = staged
        staged |= made
        for put in puts:
            for name, count in put.counters.items():
                setattr(staged[put.place].header, name, count)
            staged[put.place].put(put.ids, put.planes)

    def _discard(self, request: Request) -> None:
        """Drops what a worker has begun and will not finish."""
        if (who := request.who) in self._staged or who in self._prepared:
            self._record(request, may_wait=True)
            self._prepared.pop(who, None)
            for table in self._staged.pop(who, {}).values():
                table.free()

    def _change(self, request: Request) -> Message:
        """Gives a change the next version, unless it is a repeat. A worker's retry has the same `number`."""
        field, number = request.field, count_in(request.field["number"])
        self.run_of(request.who)
        worker = self.roster.workers[request.who]
        if worker.last_change[0] == number:
            return Message({"at": worker.last_change[1], "is_new": True})
        if repeated := self.catalogue.history.repeated_by(call := field["change"]["call"].optional(NamedCall.parse)):
            return Message({"at": repeated, "is_new": False})
        if self.record:
            self.catalogue.history.check_room(call)
        if field["change"]["history"].value is not None:
            field["change"]["history"].refuse("null")
        change = self.catalogue.next(field["change"].value)
        self._record(request)
        self._apply_change(change)
        worker.last_change = [number, self.catalogue.version]
        return Message({"at": self.catalogue.version, "is_new": True})

    def _adopt_change(self, request: Request) -> None:
        """Applies a change that server 0 has made."""
        if not self.catalogue.can_follow(change := request.field["change"].value):
            raise BehindError("It lacks changes of the catalogue.")
        if change["version"] > self.catalogue.version:
            if self.record and self.identity and self.identity["index"] == 0:
                raise PeerLostError(
                    "It has lost changes that it had made. Start a job with resume=False, and load a checkpoint."
                )
            self.catalogue.check(change)
            self._record(request, may_wait=True)
            self._apply_change(change)

    def _apply_change(self, change: Change) -> None:
        self.catalogue.apply(change)
        if change["kind"] not in ("add", "replace", "states"):
            return
        places = {each["place"] for each in change["keys"] or ()}
        for place in list(self._tables) if change["kind"] == "replace" else ():
            if place not in places:
                self._tables.pop(place).free()
        for who, staged in list(self._staged.items()):
            for place in places.intersection(staged):
                if place not in self._tables:
                    self._tables[place] = staged.pop(place)
                elif staged[place].header.epoch == (rule := self.catalogue.rules.of(staged[place].spec.key)).epoch:
                    self._tables[place].offer_states(staged.pop(place))
                    self._tables[place].follow(rule)
            if not staged:
                del self._staged[who]

    # A write is prepared on each server that it touches, and then committed on each.

    def _prepare(self, request: Request) -> Message:
        """With `commits`, this is the only server, and it commits at once."""
        field, worker = request.field, self.roster.workers.get(who := request.who, Worker(""))
        number, pushes, commits = count_in(field["number"]), count_in(field["pushes"]), field["commits"].flag()
        # The worker has had the reply to a commit that a restart of this server has lost.
        is_owed = who in self._prepared and self._prepared[who].number == count_in(field["previous"])
        has_lost = count_in(field["previous"]) > worker.committed and not is_owed
        if number > worker.committed:
            writes = requests.writes_in(field["writes"], request.arrays, self._tables)
            if self.record and len(writes) < len(field["writes"].value or ()):
                raise self._missing(field)
            for each in writes if self.record else ():
                self._edits.check_room(each.call)
            new_rows = self._reserver().for_writes(writes, self.catalogue.rules)
            self._record(request)
            if is_owed:
                self._apply_prepared(who, worker)
            self._prepared[who] = Prepared(number, pushes, writes, Message(field.value, request.arrays), new_rows)
            if commits:
                self._apply_prepared(who, worker)
        return Message({"removed": worker.removed, "has_lost": has_lost})

    def _commit(self, request: Request) -> Message:
        """With `of`, it finishes the write of another worker, which has been committed on some other server."""
        who, number = request.field["of"].optional(worker_in) or request.who, count_in(request.field["number"])
        worker, prepared = self.roster.workers.get(who, Worker("")), self._prepared.get(who)
        if prepared and prepared.number == number:
            # Another server may have committed, so this one must not refuse.
            self._record(request, may_wait=True)
            self._apply_prepared(who, worker)
        return Message({"removed": worker.removed, "has_lost": worker.committed < number})

    def _apply_prepared(self, who: WorkerId, worker: Worker) -> None:
        prepared, removed = self._prepared.pop(who), list[int | None]()
        for place, what, call in prepared.writes:
            # A checkpoint may have replaced the key since.
            if (table := self._table(place)) is None:
                continue
            self._just_pushed.pop(table, None)
            if isinstance(what, Edit):
                removed.append(self._edit_once(table, what, call))
                continue
            rule = self.catalogue.rules.for_push(table.spec.key, what.optimizer)
            if what.ids is None:
                table.update_in_place(what.decoded(), rule)
            else:
                rows = table.rows_of(what.ids, create=True)
                self._just_pushed[table] = what.ids, table.update(rows, what.blocks[0], rule)
        worker.committed, worker.pushes, worker.removed = prepared.number, prepared.pushes, next(iter(removed), 0)
        self.roster.pushes[who[1]] = max(prepared.pushes, self.roster.pushes.get(who[1], 0))

    def _edit_once(self, table: Table, edit: Edit, call: NamedCall | None) -> int | None:
        if self._edits.repeated_by(call):
            return None
        if call:
            self._edit_count += 1
            self._edits.record(call, self._edit_count)
        return table.edit(edit)

    def _list_writes(self, request: Request) -> Message:
        """The writes that wait for a commit, the last that each worker `of` a list has committed, and counts."""
        prepared = [[*who, each.number] for who, each in self._prepared.items()]
        asked, workers = map(worker_in, request.field["of"].elements(MOST_KEYS)), self.roster.workers
        committed = [[*who, workers[who].committed] for who in asked if who in workers]
        of_ranks, own = self.roster.pushes, self.roster.workers[request.who].pushes
        pushes = {"pushes": own, "of_rank": of_ranks.get(request.who[1], 0), "all_pushes": sum(of_ranks.values())}
        return Message({"prepared": prepared, "committed": committed, **pushes})

    # Reading.

    def _pull(self, table: Table, ids: Array | None, create: bool) -> list[Array]:
        """Copies, as the reply is sent while later requests run."""
        if ids is None:
            return [each.copy() for each in messages.blocks_of(table.plane(VALUES)[0])]
        if (pushed := self._just_pushed.get(table)) and np.array_equal(pushed[0], ids):
            return [pushed[1]]
        rows = table.rows_of(ids, create=False)
        if (missing := rows < 0).any():
            # Without room for them, the rows still read as what they would start with.
            with suppress(CheckpointError, ServerMemoryError):
                if create:
                    header = {"op": "create_rows", "place": self.catalogue.places[table.spec.key]}
                    self._create_rows(Request(Field(header, "", ArgumentError), [ids[missing]]))
            table.read(ids, False, out := np.empty((len(ids), table.spec.size), table.spec.dtype))
            return [out]
        return [table.take(VALUES, rows)]

    def _create_rows(self, request: Request) -> None:
        place, ids = request.field["place"].value, request.arrays[0].view(np.uint64)
        self._reserver().for_rows(place, len(ids))
        self._record(request)
        self._tables[place].rows_of(ids, create=True)

    def _describe(self, request: Request) -> Message:
        headers = (self._existing(each, request.field).header for each in request.field["places"].elements(MOST_KEYS))
        return Message({"keys": [[each.step, each.rows, each.pushes] for each in headers]})

    def _row_ids(self, request: Request) -> Message:
        if not (table := self._existing(request.field["place"], request.field)).spec.is_table:
            request.field["place"].refuse("that of a table")
        return Message({}, [table.ids().copy()])

    def _read(self, request: Request) -> Message:
        reads = requests.reads_in(request.field["reads"], self._tables)
        self._room.check_read(sum(each.nbytes for each in reads))
        messages.check_size(sum(each.nbytes for each in reads), 2 * self._most_bytes + checkpoint.CHUNK_BYTES, "reply")
        planes = ((table.ids() if plane == IDS else table.plane(plane))[rows] for table, plane, rows in reads)
        return Message({}, [each.copy() for each in planes])

    def _table(self, place: int) -> Table | None:
        if table := self._tables.get(place):
            table.follow(self.catalogue.rules.of(table.spec.key))
        return table

    def _existing(self, place: Field, request: Field) -> Table:
        if (table := self._table(count_in(place))) is None:
            raise self._missing(request)
        return table

    def _missing(self, request: Field) -> Exception:
        if self.catalogue.version > request["version"].value:
            return StaleError("Another worker has loaded a checkpoint.")
        return PeerLostError("It does not have a key that it should have. Load a checkpoint.")


def worker_in(field: Field) -> WorkerId:
    job, rank = field.elements(2, 2)
    if len(job.text()) > 256:
        job.refuse("at most 256 characters")
    return job.text(), rank.integer(0, MOST_WORKERS - 1)


def _puts_of(place: int, table: Table) -> Iterator[Put]:
    spec, header = table.spec, table.header
    counters = {"step": header.step, "pushes": header.pushes, "epoch": header.epoch}
    numbers = [each for each in range(RESIDUALS) if each == VALUES or table.has_plane(each)]
    for first in range(0, max(1, header.rows), step := checkpoint.rows_per_chunk(spec)):
        rows = slice(first, first + step)
        ids = table.ids()[rows] if spec.is_table else None
        yield Put(place, spec, counters, ids, {each: table.plane(each)[rows] for each in numbers})
