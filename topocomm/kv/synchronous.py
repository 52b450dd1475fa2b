"""Every kind of store but `dist_async`."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import pairwise, repeat
from typing import Any

import numpy as np

from topocomm.core import _native
from topocomm.errors import CheckpointError
from topocomm.kv import checkpoint, values
from topocomm.kv.arena import Arena
from topocomm.kv.backend import Checked, NewManifest
from topocomm.kv.catalogue import Catalogue, Change, listed_keys
from topocomm.kv.checkpoint import IDS, Fetch, Manifest, Reader, Saved
from topocomm.kv.dense import Dense
from topocomm.kv.holders import Holders, HostSums
from topocomm.kv.keys import RESIDUALS, STATES, VALUES, Array, Edit, Key, Pull, Push, Spec
from topocomm.kv.loading import Contents
from topocomm.kv.table import Table
from topocomm.kv.workers import Workers
from topocomm.runtime.cuda import api
from topocomm.topology.layout import MAX_GPUS

_OnGpus = Callable[[Sequence[int]], Holders]


class SyncBackend:
    """The back end of these stores. With `on_gpus`, the holders follow the pushes, until one has several GPUs."""

    runs_updaters = True
    signature: str | None = None

    def __init__(self, workers: Workers, holders: Holders, on_gpus: _OnGpus | None, deterministic: bool) -> None:
        self.rank, self.size, self._workers, self._on_gpus = workers.rank, workers.size, workers, on_gpus
        self.catalogue, self.pushes, self._sums = Catalogue(), 0, HostSums(deterministic)
        self._dense, self._tables, self._arena = Dense(holders, self._sums), dict[Key, Table](), Arena()
        self._streams: dict[int, Any] = {}

    def agree(self, call: str, check: Callable[[], tuple[Checked, str]]) -> Checked:
        return self._workers.agree(call, check)

    def refresh(self) -> None:
        pass

    def add(self, made: Sequence[tuple[Spec, Any]]) -> None:
        change = self.catalogue.next({"kind": "add", "keys": listed_keys((spec for spec, _ in made), repeat(0))})
        for spec, value in made:
            if spec.is_table:
                self._tables[spec.key] = Table(spec, self._arena)
                continue
            if self._on_gpus and not self._dense.values:
                self._dense = Dense(Holders(None, values.device_of(value)), self._sums)
            copies = self._ordered_dense().add(spec, value).copies
            if self.size > 1:
                self._dense.holders.call("broadcast", copies, copies)
        self.catalogue.apply(change)

    def configure(self, change: Change) -> None:
        self.catalogue.apply(self.catalogue.next(change))

    def push(self, pushes: Sequence[Push], pulls: Sequence[Pull]) -> None:
        if dense := [each for each in pushes if each.ids is None]:
            self._move_to_devices_of(dense[0].values)
            if pulls and len(dense) == len(pushes) and self._sum_in_one_pass(pushes, pulls):
                return
            self._ordered_dense().push(dense, self.catalogue.rules)
        for spec, given, ids, optimizer in pushes:
            if ids is not None:
                rule = self.catalogue.rules.for_push(spec.key, optimizer)
                self._workers.push_rows(self._table(spec), ids, given[0], rule)
        self.pushes += 1
        self.pull(pulls)

    def pull(self, pulls: Sequence[Pull]) -> None:
        for spec, outputs, ids, create in pulls:
            if ids is not None:
                self._workers.pull_rows(self._tables[spec.key], ids, create, outputs[0])
                continue
            value = self._ordered_dense().values[spec.key]
            if self._dense.holders.devices == [None] and 1 < len(outputs) <= MAX_GPUS and _are_plain(outputs):
                source = value.copies[0].reshape(spec.shape)
                self._sums.among(len(outputs)).broadcast([source] * len(outputs), out=list(outputs))
            else:
                self._dense.pull(value, outputs)

    def edit(self, edit: Edit) -> int:
        return self._workers.edit_rows(self._table(edit.spec), edit)

    def row_ids(self, spec: Spec) -> Array:
        return self._workers.concatenated(self._tables[spec.key].ids())

    def count_rows(self, spec: Spec) -> int:
        return sum(self._workers.gather(self._tables[spec.key].header.rows))

    def save(self, path: str, new_manifest: NewManifest) -> None:
        workers, dense, rules = self._workers, self._ordered_dense(), self.catalogue.rules
        if dense.holders.communicator:
            # What a failed call has left on the GPUs must not replace a good checkpoint.
            dense.holders.communicator.synchronize()
        rows = {key: workers.gather(table.header.rows) for key, table in self._tables.items()}
        manifest = new_manifest(rules)
        for key, spec in self.catalogue.specs.items():
            if spec.is_table:
                header = self._table(spec).header
                manifest.add(spec, header.step, sum(rows[key]), header.pushes)
            else:
                slots = max(workers.gather(1 + max(dense.values[key].residuals, default=-1)))
                manifest.add(spec, dense.following(key, rules).step, residuals=slots)

        def chunks_of(saved: Saved, plane: int) -> Iterable[Array]:
            spec = saved.spec
            if spec.is_table:
                table = self._tables[spec.key]
                return workers.chunks(table, table.ids() if plane == IDS else table.plane(plane), rows[spec.key])
            value = dense.values[spec.key]
            if plane == VALUES:
                return [values.placed(value.copies[0], None)]
            if plane in STATES:
                return [dense.whole_state(value, STATES.index(plane))]
            residual = value.residuals.get(slot := plane - RESIDUALS)
            own = np.zeros(spec.size, spec.wide) if residual is None else values.copied(residual, None)
            return [workers.broadcast(own, slot % self.size)]

        # Each worker may have its own metadata, and only worker 0's is written.
        contents = workers.agree("save", lambda: (checkpoint.contents(manifest, chunks_of), ""))
        problem = None
        try:
            if self.rank == 0:
                checkpoint.write(path, contents)
        except CheckpointError as error:
            problem = error
        # The others go on sending, whether or not worker 0 can write.
        deque(contents if self.size > 1 else (), 0)

        def outcome() -> None:
            if problem:
                raise problem

        workers.on_worker_0(outcome)

    @contextmanager
    def reading(self, path: str) -> Iterator[tuple[Manifest, Fetch]]:
        workers, readers = self._workers, list[Reader]()
        with ExitStack() as stack:

            def open_it() -> str:
                readers.append(stack.enter_context(closing(Reader(path))))
                return readers[0].text

            def fetch(saved: Saved, plane: int, first: int, count: int) -> Array:
                read = [] if readers else [np.empty(count, saved.type_and_shape(plane)[0])]
                workers.on_worker_0(lambda: read.append(readers[0].fetch(saved, plane, first, count)))
                return workers.broadcast(read[0])

            text = workers.on_worker_0(open_it)
            yield readers[0].manifest if readers else Manifest.parse(text), fetch

    def load(self, contents: Contents, path: str, manifest: Manifest) -> None:
        change, old = self.catalogue.next(contents.change(repeat(0))), self._ordered_dense()
        replaces, dense, states = contents.kind == "replace", Dense(old.holders, self._sums), []
        tables, arena = dict[Key, Table](), Arena() if replaces else self._arena
        for saved in contents.keys:
            if (spec := saved.spec).is_table:
                tables[spec.key] = contents.fill(Table(spec, arena), saved, self._workers.own)
                continue
            ((_, planes),) = checkpoint.batches(saved, contents.fetch)
            if replaces:
                value = dense.add(spec, planes.pop(VALUES), list(planes.values()), saved.step)
                dense.adopt_residuals(value, checkpoint.residuals(saved, contents.fetch))
            else:
                states.append((value := old.values[spec.key], old.owned_states(value, [*planes.values()]), saved.step))
        self.catalogue.apply(change)
        if replaces:
            self._dense, self._tables, self._arena = dense, tables, arena
            return
        for value, owned, step in states:
            value.states, value.step, value.epoch = owned, step, contents.epoch
        for key, loaded in tables.items():
            self._tables[key].offer_states(loaded)
            self._table(loaded.spec)

    def barrier(self) -> None:
        if communicator := self._dense.holders.communicator:
            communicator.synchronize()
        self.agree("barrier", lambda: (None, ""))

    def close(self, wait: bool) -> None:
        with ExitStack() as stack:
            for each in filter(None, dict.fromkeys([self._workers.communicator, self._dense.holders.communicator])):
                stack.callback(each.__exit__, None, None if wait else Exception(), None)
            self._sums.close()
        self._dense.values.clear()
        self._tables, self._arena = {}, Arena()

    def _table(self, spec: Spec) -> Table:
        (table := self._tables[spec.key]).follow(self.catalogue.rules.of(spec.key))
        return table

    def _sum_in_one_pass(self, pushes: Sequence[Push], pulls: Sequence[Pull]) -> bool:
        """Serves a `pushpull` that only sums host arrays by all-reduces. False if it is of another kind."""
        holders, outputs = self._dense.holders, {each.spec.key: each.outputs for each in pulls}
        is_a_sum = self.catalogue.rules.only_sum and holders.size == 1 and holders.devices == [None]
        if not is_a_sum or not _are_for_one_pass([(each.values, outputs[each.spec.key]) for each in pushes]):
            return False
        for spec, given, *_ in pushes:
            out = outputs[spec.key]
            self._sums.among(len(given)).all_reduce(given, out=None if given is out else out)
            values.copy(self._dense.values[spec.key].copies[0], out[0])
        self.pushes += 1
        return True

    def _ordered_dense(self) -> Dense:
        """The dense keys, after ordering this call behind the last if the caller has changed streams since."""
        for device in (each for each in self._dense.holders.devices if each is not None):
            stream = api.cupy().cuda.get_current_stream(device)
            values.order_after(device, stream.ptr, device, self._streams.get(device, stream).ptr)
            self._streams[device] = stream
        return self._dense

    def _move_to_devices_of(self, given: Sequence[Any]) -> None:
        if self._on_gpus is None:
            return
        devices = list(dict.fromkeys(each for each in map(values.device_of, given) if each is not None))
        if (before := self._ordered_dense()).holders.devices == ([*devices] if devices else [None]):
            return
        if len(devices) > 1:
            holders, self._on_gpus = self._on_gpus(devices), None
        else:
            holders = Holders(None, next(iter(devices), None))
        self._dense = Dense(holders, self._sums)
        for old in before.values.values():
            new = self._dense.add(old.spec, old.copies[0], old.states[0] if old.states else (), old.step)
            new.epoch = old.epoch
            self._dense.adopt_residuals(new, (old.residuals[slot] for slot in sorted(old.residuals)))


def _are_plain(arrays: Sequence[Any]) -> bool:
    """Whether all are dense, in host memory, and apart."""
    if not all(type(each) is np.ndarray and each.flags.c_contiguous for each in arrays):
        return False
    extents = sorted((_native.address_of(each), each.nbytes) for each in arrays)
    return all(start + nbytes <= later for (start, nbytes), (later, _) in pairwise(extents))


def _are_for_one_pass(keys: Sequence[tuple[Sequence[Any], Sequence[Any]]]) -> bool:
    """Whether an all-reduce can serve each key's values and outputs. No result may land on what is yet to be read."""
    every = [each for given, out in keys for each in (given if given is out else (*given, *out))]
    return all(1 < len(given) == len(out) <= MAX_GPUS for given, out in keys) and _are_plain(every)
