"""Rows in host memory, found by 64-bit ids. A process that is killed at any moment leaves the index whole.

In `dist_async`, a dense value is kept as a table of one row, with no ids.
"""

import ctypes
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from topocomm.core._native import address_of, draw_rows, find_rows, index_rows, renumber_rows, unindex_rows
from topocomm.kv.arena import Arena
from topocomm.kv.keys import LAST_PUSH, RESIDUALS, STATES, VALUES, Array, Edit, Spec
from topocomm.kv.rows import THREADS, gather, scatter
from topocomm.kv.rules import Rule
from topocomm.runtime.flat import HostFlat

_at = HostFlat().at
_ID, _ROW, _MOST_ROWS, _LEAST_SLOTS = np.dtype(np.uint64), np.dtype(np.int64), 2**32 - 2, 64
# Rows are made and moved this many bytes at a time.
_BATCH_BYTES = 4 << 20
# A table's blocks. The index has two, as it grows from one into the other.
_IDS, _INDEX, _JOURNAL, _PLANES = 0, 1, 3, 4
ONLY_ROW = np.zeros(1, np.int64)


class Header(ctypes.Structure):
    """`step` counts the pushes since the optimizer's states began, in `epoch`. `pushes` counts all of them."""

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for names in (
            ("rows", "index", "step", "pushes", "epoch"),
            # The place of a table with loaded states, which wait for their epoch.
            ("next_states",),
            # For `journal`.
            ("writer", "write", "old_rows", "old_planes", "old_step", "old_pushes"),
            # A deletion that is under way.
            ("is_deleting", "moves", "rows_left"),
        )
        for name in names
    )


class Table:
    """The rows of a key, in planes that `keys` numbers. With `place`, it is one that is in the arena already."""

    def __init__(self, spec: Spec, arena: Arena, place: int = 0, residuals: int = 0) -> None:
        self.spec, self._arena, self._width = spec, arena, spec.size
        blocks = ctypes.c_uint64 * (_PLANES + RESIDUALS + residuals)
        self.place = place or arena.allocate(ctypes.sizeof(Header) + ctypes.sizeof(blocks))
        self.header: Any = Header.from_address(address := arena.address(self.place, 0))
        self._blocks = blocks.from_address(address + ctypes.sizeof(Header))
        # The ids for which `missing` has last found a row each, and those rows. It holds until rows are deleted.
        self._found: tuple[Array, Array] | None = None
        if not place and not spec.is_table:
            self.header.rows = 1

    def ids(self, rows: int | None = None) -> Array:
        """Each row's id. Like `plane`, it is valid until the table grows."""
        rows = self.header.rows if rows is None else rows
        ids: Array = _at(self._arena.reach(self._blocks, _IDS, 8 * rows), rows, _ID, None)
        return ids

    def plane(self, number: int, rows: int | None = None) -> Array:
        rows, (dtype, width) = self.header.rows if rows is None else rows, self.spec.row_of(number)
        address = self._arena.reach(self._blocks, _PLANES + number, rows * width * dtype.itemsize)
        plane: Array = _at(address, (rows, width), dtype, None)
        return plane

    def has_plane(self, number: int) -> bool:
        """False for one that has never been used, and so is all zeros."""
        return bool(self._blocks[_PLANES + number])

    def journal(self, nbytes: int) -> int:
        """The address of room for what a write needs in order to be undone or finished."""
        return self._arena.reach(self._blocks, _JOURNAL, nbytes)

    def rows_of(self, ids: Array | None, create: bool) -> Array:
        """The row of each id, or -1 for one that is missing."""
        if ids is None:
            return ONLY_ROW
        found, self._found = self._found, None
        if found and found[0] is ids:
            return found[1]
        rows = np.empty(len(ids), _ROW)
        if self._find(ids, rows) and create:
            new = np.sort(ids[rows < 0])
            new = new[np.append(True, new[1:] != new[:-1])]
            for part in map(new.__getitem__, self._batches(len(new))):
                self._append(part, self.initial(part))
            self._find(ids, rows)
        return rows

    def read(self, ids: Array, create: bool, out: Array) -> None:
        """Copies rows to the dense array `out`. A row that is missing reads as what it would start with."""
        self.take(VALUES, rows := self.rows_of(ids, create), out)
        if not create and (missing := rows < 0).any():
            out.reshape(len(ids), -1)[missing] = self.initial(ids[missing])

    def take(self, number: int, rows: Array, out: Array | None = None) -> Array:
        return gather(self.plane(number), rows, out)

    def update(self, rows: Array, gradient: Array, rule: Rule) -> Array:
        """Applies a push to rows, none of which may repeat, and returns a copy of their new values.

        Only these rows decay, or lose momentum.
        """
        planes = {each: self.take(each, rows).reshape(-1) for each in rule.planes}
        weights, *states = planes.values()
        if len(rows):
            gradient = gradient.flatten() if rule.updater else gradient.reshape(-1)
            rule.apply(self.spec, weights, gradient, states, self.header.step + 1)
        self._write(rows, planes)
        self._count_push()
        if self.spec.is_table:
            self._write(rows, {LAST_PUSH: np.full(len(rows), self.header.pushes)})
        return weights

    def update_in_place(self, blocks: Iterable[Array], rule: Rule) -> None:
        """Applies a push, in consecutive blocks, to a dense key. An updater could keep the arrays, so it may not."""
        planes, end = [self.plane(each)[0] for each in rule.planes], 0
        for block in blocks:
            part = slice(end, end := end + len(block))
            weights, *states = (each[part] for each in planes)
            rule.apply(self.spec, weights, block, states, self.header.step + 1)
        self._count_push()

    def put(self, ids: Array | None, planes: Mapping[int, Array]) -> None:
        """Sets these planes of rows, and makes those that are missing. No id may repeat."""
        if ids is not None and VALUES in planes and (missing := self.rows_of(ids, create=False) < 0).any():
            self._append(ids[missing], planes[VALUES].reshape(len(ids), self._width)[missing])
        self._write(rows := self.rows_of(ids, create=True), planes)
        if ids is not None and VALUES in planes and LAST_PUSH not in planes:
            self.plane(LAST_PUSH)[rows, 0] = self.header.pushes

    def edit(self, edit: Edit) -> int:
        """Returns how many rows it has removed."""
        self._found = None
        if edit.kind == "set":
            self.put(edit.ids, {VALUES: edit.planes[0]})
        elif edit.kind == "states":
            self.put(edit.ids, dict(zip(STATES, edit.planes, strict=False)))
            self.header.step = edit.number
        elif edit.kind == "delete":
            rows = np.unique(self.rows_of(edit.ids, create=False))
            return self._delete(rows[rows >= 0])
        elif edit.number <= self.header.pushes:
            return self._delete(np.flatnonzero(self.plane(LAST_PUSH)[:, 0] <= self.header.pushes - edit.number))
        return 0

    def finish_deleting(self, is_index_ready: bool = False) -> None:
        """Moves the last rows into the places of deleted ones. If that is cut short, it can be done again."""
        header = self.header
        if not header.is_deleting:
            return
        sources, holes = self._moves()
        end, left = int(sources.max(initial=header.rows_left)) + 1, header.rows_left
        numbers = [each for each in range(RESIDUALS) if self.has_plane(each)]
        if header.rows != left:
            for array in (self.ids(end), *(self.plane(each, end) for each in numbers)):
                for part in self._batches(len(holes)):
                    array[holes[part]] = array[sources[part]]
            header.rows = left
        self._arena.zero(self._blocks[_IDS], 8 * left)
        for number in numbers:
            self._arena.zero(self._blocks[_PLANES + number], self.plane(number).nbytes)
        if not is_index_ready:
            self._rebuild_index(self._slots)
        header.is_deleting = 0

    def offer_states(self, loaded: "Table") -> None:
        """They replace this table's once its rule has their epoch."""
        old, self.header.next_states = self.header.next_states, loaded.place
        if old:
            Table(self.spec, self._arena, old).free()

    def follow(self, rule: Rule) -> None:
        """Starts the optimizer's states anew for a rule of another epoch. If cut short, it can be done again."""
        if (header := self.header).epoch == rule.epoch:
            return
        for number in STATES:
            self._arena.zero(self._blocks[_PLANES + number])
        header.step, loaded = 0, header.next_states and Table(self.spec, self._arena, header.next_states)
        if loaded and loaded.header.epoch == rule.epoch:
            for part in self._batches(loaded.header.rows):
                states = {number: loaded.plane(number)[part] for number in STATES if loaded.has_plane(number)}
                self.put(loaded.ids()[part] if self.spec.is_table else None, states)
            header.step = loaded.header.step
        header.epoch, header.next_states = rule.epoch, 0
        if loaded:
            loaded.free()

    def missing(self, ids: Array) -> int:
        """How many of these ids have no row."""
        count = self._find(ids, rows := np.empty(len(ids), _ROW))
        self._found = None if count else (ids, rows)
        return count

    def reserve(self, new_rows: int, planes: Iterable[int]) -> None:
        """Makes room for so many more rows, in these planes too, so that writing them cannot fail halfway."""
        end = self.header.rows + new_rows
        if self.spec.is_table:
            if end > _MOST_ROWS:
                raise MemoryError(f"The table {self.spec.key!r} would have over {_MOST_ROWS} rows in one process.")
            self.ids(end)
            self.plane(LAST_PUSH, end)
            if 2 * end > self._slots:
                self._rebuild_index(1 << (2 * end).bit_length())
        for number in {VALUES, *planes, *filter(self.has_plane, STATES)}:
            self.plane(number, end)

    @property
    def row_bytes(self) -> int:
        """About what a row takes, with its states and its id."""
        states = sum(map(self.has_plane, STATES)) * self.spec.wide.itemsize
        return int(self._width * (self.spec.dtype.itemsize + states) + 32 * self.spec.is_table)

    def initial(self, ids: Array) -> Array:
        spec = self.spec
        drawn = np.zeros((len(ids), self._width), np.float32)
        if spec.initializer in ("uniform", "normal"):
            is_normal = spec.initializer == "normal"
            draw_rows(address_of(ids), len(ids), self._width, spec.seed, is_normal, spec.scale, address_of(drawn))
        return drawn.astype(spec.dtype, copy=False)

    def free(self) -> None:
        for block in (*self._blocks, self.place):
            self._arena.free(block)

    def _batches(self, rows: int) -> Iterator[slice]:
        step = 1 + _BATCH_BYTES // (4 * self._width + 8)
        return (slice(first, first + step) for first in range(0, rows, step))

    @property
    def _slots(self) -> int:
        """The index's size. It shares a word with the bit that picks the index, so that one store changes both."""
        return int(self.header.index >> 1) or _LEAST_SLOTS

    def _index(self) -> int:
        return self._arena.reach(self._blocks, _INDEX + (self.header.index & 1), 4 * self._slots)

    def _find(self, ids: Array, rows: Array) -> int:
        index = self._index(), self._slots, address_of(self.ids()), self.header.rows
        return find_rows(*index, address_of(ids), len(ids), address_of(rows), THREADS)

    def _write(self, rows: Array, planes: Mapping[int, Array]) -> None:
        for number, each in planes.items():
            scatter(self.plane(number), rows, each)

    def _count_push(self) -> None:
        self.header.step, self.header.pushes = self.header.step + 1, self.header.pushes + 1

    def _append(self, ids: Array, values: Array) -> None:
        """Adds rows that it does not have. They count only once they are in the index, which comes last."""
        first, end = self.header.rows, self.header.rows + len(ids)
        self.reserve(len(ids), ())
        self.ids(end)[first:], self.plane(VALUES, end)[first:] = ids, values
        self.plane(LAST_PUSH, end)[first:] = self.header.pushes
        index_rows(self._index(), self._slots, address_of(self.ids(end)), ctypes.addressof(self.header), end)

    def _rebuild_index(self, slots: int) -> None:
        old, indexed = self.header.index & 1, ctypes.c_uint64(0)
        self._arena.zero(self._blocks[_INDEX + 1 - old])
        new = self._arena.reach(self._blocks, _INDEX + 1 - old, 4 * slots)
        index_rows(new, slots, address_of(self.ids()), ctypes.addressof(indexed), self.header.rows)
        self.header.index = slots << 1 | 1 - old
        self._arena.zero(self._blocks[_INDEX + old])

    def _moves(self) -> Array:
        moves: Array = _at(self.journal(16 * self.header.moves), (2, self.header.moves), _ROW, None)
        return moves

    def _delete(self, rows: Array) -> int:
        """`rows` ascend, and none repeats."""
        if not len(rows):
            return 0
        header, left = self.header, self.header.rows - len(rows)
        holes, stays = rows[rows < left], np.ones(len(rows), bool)
        stays[rows[len(holes) :] - left] = False
        header.moves, header.rows_left = len(holes), left
        (moves := self._moves())[...] = left + np.flatnonzero(stays), holes
        index = self._index(), self._slots, address_of(self.ids())
        try:
            header.is_deleting = 1
            unindex_rows(*index, header.rows, address_of(rows), len(rows))
            renumber_rows(*index, address_of(moves[0]), address_of(moves[1]), len(holes))
            self.finish_deleting(is_index_ready=True)
        finally:
            self.finish_deleting()
        return len(rows)
