"""Grows a server's tables before a request is recorded, so that applying it cannot run out of memory halfway."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from topocomm.errors import ArgumentError
from topocomm.kv.arena import Arena
from topocomm.kv.checkpoint import CHUNK_BYTES
from topocomm.kv.keys import STATES, Edit
from topocomm.kv.rules import Rules
from topocomm.kv.servers.requests import Put, Write
from topocomm.kv.servers.room import SMALL_BYTES, Room
from topocomm.kv.table import Table


class Reserver:
    """`promised` gives the rows that prepared writes will add at a place. Without a `room`, nothing is refused."""

    def __init__(self, room: Room | None, tables: Mapping[int, Table], promised: Callable[[int], int]) -> None:
        self._room, self._tables, self._promised = room, tables, promised

    def for_writes(self, writes: Sequence[Write], rules: Rules) -> Counter[int]:
        """Returns the rows that they will add at each place."""
        new_rows, planes, nbytes, transient = Counter[int](), dict[int, Sequence[int]](), 0, 0
        for place, what, _ in writes:
            table, spec = self._tables[place], what.spec
            row = spec.size * spec.wide.itemsize
            if isinstance(what, Edit):
                planes[place] = STATES[: len(what.planes)] if what.kind == "states" else ()
                transient += sum(each.nbytes for each in what.planes) if what.planes else table.header.rows
            elif what.ids is None:
                planes[place] = rules.for_push(spec.key, None).planes
                # A dense key's states begin with its first push.
                nbytes += row * sum(not table.has_plane(each) for each in planes[place])
                transient += 3 * row * bool(what.compression)
            else:
                planes[place] = rules.for_push(spec.key, what.optimizer).planes
                transient += row * len(what.ids) * len(planes[place])
            if what.ids is not None and not (isinstance(what, Edit) and what.kind == "delete"):
                new_rows[place] += table.missing(what.ids)
                nbytes += new_rows[place] * table.row_bytes
        with self._growing(nbytes, transient):
            for place, numbers in planes.items():
                if new_rows[place] or not all(map(self._tables[place].has_plane, numbers)):
                    self._tables[place].reserve(new_rows[place] + self._promised(place), numbers)
        return new_rows

    def for_rows(self, place: int, count: int) -> None:
        with self._growing(count * self._tables[place].row_bytes, 0):
            self._tables[place].reserve(count + self._promised(place), ())

    def for_puts(self, puts: Sequence[Put], staged: Mapping[int, Table], made: dict[int, Table], arena: Arena) -> None:
        """The tables that are not `staged` yet go into `made`, also if it fails."""
        rows, nbytes = Counter[int](), sum(each.nbytes for put in puts for each in put.planes.values())
        with self._growing(2 * nbytes, min(nbytes, CHUNK_BYTES)):
            for put in puts:
                if put.place not in staged and put.place not in made:
                    made[put.place] = Table(put.spec, arena)
                table, live = made.get(put.place) or staged[put.place], self._tables.get(put.place)
                if put.spec != table.spec or put.spec != (live or table).spec:
                    raise ArgumentError(f"A put to {put.spec} is not like what is at its place.")
                rows[put.place] += 0 if put.ids is None else len(put.ids)
                table.reserve(rows[put.place], put.planes)
                if live:
                    # As if all the rows of these states were new. That takes addresses, but no memory until they are.
                    live.reserve((table.header.rows + rows[put.place]) * put.spec.is_table, put.planes)

    def _growing(self, nbytes: int, transient: int) -> AbstractContextManager[None]:
        """What needs next to nothing is never refused, so that a server that is full can be emptied."""
        return (
            self._room.for_write(nbytes, transient)
            if self._room and (nbytes or transient > SMALL_BYTES)
            else nullcontext()
        )
