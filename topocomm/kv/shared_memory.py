"""`dist_async` on one machine: every key is a table in shared memory, and each worker updates it itself."""

import ctypes
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from topocomm.bootstrap import launch_env
from topocomm.bootstrap.shared_segment import SharedSegment, wait_until
from topocomm.errors import ArgumentError, MismatchError
from topocomm.kv import checkpoint, journal, values
from topocomm.kv.arena import Arena, Counters
from topocomm.kv.asynchronous import AsyncBackend, Membership, after_the_push
from topocomm.kv.backend import NewManifest
from topocomm.kv.catalogue import Catalogue, Change
from topocomm.kv.checkpoint import IDS, Saved
from topocomm.kv.history import NamedCall
from topocomm.kv.keys import LAST_PUSH, RESIDUALS, VALUES, Array, Edit, Key, Pull, Push, Spec
from topocomm.kv.loading import Contents
from topocomm.kv.progress import COUNTERS, Wait, WorkerProgress
from topocomm.kv.rules import Rules
from topocomm.kv.set_up import SetUp
from topocomm.kv.shared_catalogue import SharedCatalogue
from topocomm.kv.table import Table
from topocomm.runtime.flat import HostFlat
from topocomm.runtime.host.growable import SPAN_BYTES, GrowableMapping
from topocomm.text import plural

# Locks are taken in the order of their numbers. Keys share theirs, as the kernel searches a file's locks one by one.
_CATALOGUE_LOCK, _KEY_LOCKS, _ARENA_LOCK = 0, range(1, 252), 252


class SharedMemoryBackend(AsyncBackend):
    """The back end of `dist_async` without servers. The file's first span has counters, and the rest is an arena."""

    runs_updaters = True

    def __init__(self, segment: SharedSegment, staleness: int | None, timeout: float, deterministic: bool) -> None:
        self._segment, self._first_span, size = segment, GrowableMapping(segment.memory), segment.size
        address = self._first_span.reach(ctypes.sizeof(Counters) + 8 * (count := 3 + (2 + COUNTERS) * size))
        words = HostFlat().at(address + ctypes.sizeof(Counters), count, np.dtype(np.int64), None)
        if words[1] not in (0, size):
            raise MismatchError(f"This worker is one of {size}, but the running ones are {words[1]}.")
        # Each worker's pushes, and then each one's other writes.
        words[1], self._writes, self._allocated = size, words[2 : 2 + 2 * size], Counters.from_address(address)
        self._progress = progress = WorkerProgress(words[2 + 2 * size : -1].reshape(COUNTERS, size), segment.is_alive)
        self._forget_tables()
        self._log = SharedCatalogue(segment.memory, words[:1], lambda: self._arena.new_span(), self._forget_tables)
        # What an unfinished write of this rank has left must be undone before the next one takes its number.
        last_barrier = progress.join(segment.rank, launch_env.will_be_restarted())
        self._must_recover = last_barrier is not None
        self._is_in_updater = False
        # The last word tells this store from all others.
        segment.lock(_CATALOGUE_LOCK)
        words[-1] = words[-1] or 1 + secrets.randbits(62)
        segment.unlock_all()
        set_up = SetUp(f"{words[-1]:x}", "", 0, segment.rank)
        super().__init__(Membership(segment.rank, size, set_up, last_barrier), staleness, timeout, deterministic)

        def absent() -> list[int]:
            return list(np.flatnonzero(progress.has_joined == 0).tolist())

        # Or one that is quick could end, and the store with it, before another began.
        late = ", or the store has ended with its last worker," * launch_env.is_restart()
        wait_until(lambda: not absent(), timeout, lambda: f"{plural('Worker', absent())} did not join the store{late}")

    @property
    def catalogue(self) -> Catalogue:
        return self._log.current()

    @property
    def pushes(self) -> int:
        return int(self._writes[self.rank])

    def refresh(self) -> None:
        pass

    def pull(self, pulls: Sequence[Pull]) -> None:
        for spec, outputs, ids, create in pulls:
            with self._locked([spec]) as ((table,), _):
                for out in outputs:
                    values.copy(out, table.plane(VALUES)) if ids is None else table.read(ids, create, out)

    def row_ids(self, spec: Spec) -> Array:
        with self._locked([spec]) as ((table,), _):
            return table.ids().copy()

    def count_rows(self, spec: Spec) -> int:
        with self._locked([spec]) as ((table,), _):
            return int(table.header.rows)

    def _close(self, is_leaving: bool) -> None:
        self._progress.note_ended([self.rank] * is_leaving)
        self._segment.close()
        self._forget_tables()

    def _count_all_pushes(self) -> int:
        return int(self._writes[: self.size].sum())

    def _edit(self, edit: Edit, call: NamedCall | None) -> int | None:
        with self._writing([edit.spec], counter := self.size + self.rank, with_catalogue=bool(call)) as ((table,), _):
            if self.catalogue.history.repeated_by(call):
                return None
            self.catalogue.history.check_room(call)
            if edit.kind == "set":
                journal.begin(table, table.rows_of(edit.ids, create=True), (VALUES, LAST_PUSH), self._writes, counter)
            removed = table.edit(edit)
            # Counted first: a kill in between must not leave a call in the history that has been undone.
            self._writes[counter] += 1
            if call:
                self._log.append(self.catalogue.next({"kind": "note", "call": call._asdict()}))
            return removed

    def _publish(self, change: Change | Contents, call: NamedCall | None) -> tuple[int, bool]:
        kind = change.kind if isinstance(change, Contents) else None
        with self._locked(None if kind in ("replace", "states") else [], with_catalogue=True):
            if repeated := self.catalogue.history.repeated_by(call):
                return repeated, False
            self.catalogue.history.check_room(call)
            last_old_span = self._allocated.span
            if kind == "replace":
                # The new tables go beside the old, so that a worker that is killed in here changes nothing.
                self._allocated.next = 0
            if isinstance(change, Contents):
                if kind == "states":
                    self._check_still_there(each.spec for each in change.keys)
                change = change.change([self._put(change, each) for each in change.keys])
            self._log.append(self.catalogue.next(change | {"call": call and call._asdict()}))
            if kind == "replace":
                self._log.rewrite()
                GrowableMapping(self._segment.memory, 1).zero(0, last_old_span * SPAN_BYTES)
            return self.catalogue.version, True

    def _awaited(self, wait: Wait, number: int, pushes: int, ended: Sequence[int]) -> list[int]:
        self._progress.note_ended(ended)
        if wait == "barrier":
            self._progress.reach_barrier(self.rank, number, pushes)
        return self._progress.awaited(self.rank, wait, number, pushes)

    def _push(self, pushes: Sequence[Push], pulls: Sequence[Pull]) -> None:
        with self._writing([each.spec for each in pushes], self.rank) as (tables, rules):
            try:
                self._is_in_updater = True
                for table, push in zip(tables, pushes, strict=True):
                    self._apply(table, push, rules)
            finally:
                self._is_in_updater = False
        self._progress.clocks[self.rank] += 1
        with after_the_push():
            self.pull(pulls)

    def _save(self, path: str, new_manifest: NewManifest) -> None:
        with self._locked(None, with_catalogue=True) as (tables, rules):
            manifest, slots = new_manifest(rules), range(RESIDUALS, RESIDUALS + self.size)
            for table in tables:
                has_residuals = any(table.has_plane(each) and table.plane(each).any() for each in slots)
                header = table.header
                manifest.add(table.spec, header.step, header.rows, header.pushes, self.size * has_residuals)

            def chunks_of(saved: Saved, plane: int) -> Iterable[Array]:
                table = self._tables[saved.spec.key]
                return [table.ids() if plane == IDS else table.plane(plane)]

            checkpoint.write(path, checkpoint.contents(manifest, chunks_of))

    def _put(self, contents: Contents, saved: Saved) -> int:
        """Puts a key, or its states, beside what the store has. Returns the place."""
        if contents.kind == "states":
            self._tables[saved.spec.key].offer_states(table := contents.fill(Table(saved.spec, self._arena), saved))
            return table.place
        table = contents.fill(Table(saved.spec, self._arena, residuals=self.size), saved)
        for slot, residual in enumerate(checkpoint.residuals(saved, contents.fetch)):
            table.plane(RESIDUALS + slot % self.size)[0] += residual
        return table.place

    def _apply(self, table: Table, push: Push, rules: Rules) -> None:
        (spec, (gradient,), ids, optimizer), residual = push, RESIDUALS + self.rank
        rows = table.rows_of(ids, create=True)
        rule, compression = rules.for_push(spec.key, optimizer), rules.compression_of(spec)
        planes = [*rule.planes, *[LAST_PUSH] * spec.is_table, *[residual] * bool(compression)]
        journal.begin(table, rows, planes, self._writes, self.rank)
        if compression:
            codes = compression.encode(spec.key, gradient, table.plane(residual)[0])
            gradient = compression.decode(codes, spec.wide).astype(spec.dtype)
        if spec.is_table or rule.updater:
            table.update(rows, gradient, rule)
        else:
            table.update_in_place([gradient.reshape(-1)], rule)

    @contextmanager
    def _writing(
        self, specs: Sequence[Spec], counter: int, with_catalogue: bool = False
    ) -> Iterator[tuple[list[Table], Rules]]:
        """Locks these keys. What has been journalled under `counter` counts only if the block ends without an error."""
        if self._must_recover:
            with self._locked(None):
                self._must_recover = False
        with self._locked(specs, with_catalogue) as locked:
            self._must_recover = True
            yield locked
            self._writes[counter] += 1
            self._must_recover = False

    @contextmanager
    def _locked(
        self, specs: Sequence[Spec] | None, with_catalogue: bool = False
    ) -> Iterator[tuple[list[Table], Rules]]:
        """Locks these keys, or with None all, and undoes unfinished writes to them. It gives their tables."""
        segment = self._segment
        if self._is_in_updater:
            raise ArgumentError("In dist_async, an updater must not call the store: its push holds the keys.")
        try:
            while True:
                if with_catalogue or specs is None:
                    segment.lock(_CATALOGUE_LOCK)
                version = (catalogue := self.catalogue).version
                self._check_still_there(specs or ())
                wanted = list(catalogue.specs.values()) if specs is None else specs
                places = [catalogue.places.get(each.key, 0) for each in wanted]
                locks = _KEY_LOCKS if specs is None else {_KEY_LOCKS[each % len(_KEY_LOCKS)] for each in places}
                for number in sorted(locks):
                    segment.lock(number)
                if self._log.is_current and catalogue.version == version:
                    break
                segment.unlock_all()
            tables = [self._table(spec, place) for spec, place in zip(wanted, places, strict=True)]
            for table in tables:
                journal.recover(table, self._writes)
                table.follow(catalogue.rules.of(table.spec.key))
            yield tables, catalogue.rules
        finally:
            segment.unlock_all()

    def _table(self, spec: Spec, place: int) -> Table:
        if spec.key not in self._tables:
            self._tables[spec.key] = Table(spec, self._arena, place, self.size)
        return self._tables[spec.key]

    def _forget_tables(self) -> None:
        self._arena = Arena(self._segment.memory, self._allocated, self._allocating)
        self._tables: dict[Key, Table] = {}

    @contextmanager
    def _allocating(self) -> Iterator[None]:
        self._segment.lock(_ARENA_LOCK)
        yield
        self._segment.unlock(_ARENA_LOCK)
