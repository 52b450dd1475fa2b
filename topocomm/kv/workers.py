"""The workers of a synchronous store, on the host: what they tell each other, and how they share a table's rows."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from topocomm.api.base import world_of
from topocomm.api.process import ProcessCommunicator
from topocomm.errors import CheckpointError
from topocomm.kv import checkpoint
from topocomm.kv.backend import Checked
from topocomm.kv.keys import Array, Edit, last_of_duplicates, owners, summed_duplicates
from topocomm.kv.rules import Rule
from topocomm.kv.table import Table


class Workers:
    def __init__(self, communicator: ProcessCommunicator | None) -> None:
        self.rank, self.size = (communicator.rank, communicator.size) if communicator else (0, 1)
        self.communicator: Any = communicator

    def agree(self, call: str, check: Callable[[], tuple[Checked, str]]) -> Checked:
        if self.size == 1:
            return check()[0]
        group = world_of(self.communicator).group
        found, arguments = group.checked(call, check)
        group.agree(call, arguments)
        return found

    def broadcast(self, array: Array, root: int = 0) -> Array:
        return self.communicator.broadcast(array, root) if self.size > 1 else array

    def gather(self, number: int) -> list[int]:
        return list(self.communicator.all_gather(np.array([number])).tolist()) if self.size > 1 else [number]

    def on_worker_0(self, work: Callable[[], str | None]) -> str:
        """Runs `work` on worker 0 only. All get its text, or its error."""
        if self.size == 1:
            return work() or ""
        try:
            own = [None, (work() or "") if self.rank == 0 else ""]
        except CheckpointError as error:
            own = [str(error), ""]
        problem, text = world_of(self.communicator).group.all_gather(own, "checkpoint")[0]
        if problem:
            raise CheckpointError(problem)
        return str(text)

    def concatenated(self, own: Array) -> Array:
        """Every worker's array, in a new one."""
        return self.communicator.all_gather(own, counts=self.gather(len(own))) if self.size > 1 else own.copy()

    def own(self, ids: Array) -> Any:
        """What selects the ids that this worker holds."""
        return owners(ids, self.size) == self.rank if self.size > 1 else slice(None)

    def push_rows(self, table: Table, ids: Array, gradient: Array, rule: Rule) -> None:
        if self.size > 1:
            ids, gradient = self._to_owners(ids, gradient)
            ids, gradient = summed_duplicates(ids, gradient, table.spec.wide)
        table.update(table.rows_of(ids, create=True), gradient, rule)

    def edit_rows(self, table: Table, edit: Edit) -> int:
        """Each worker passes its own rows to set or delete."""
        if self.size > 1 and edit.ids is not None:
            ids, *planes = self._to_owners(edit.ids, *edit.planes)
            if edit.kind == "set":
                ids, planes[0] = last_of_duplicates(ids, planes[0])
            edit = edit._replace(ids=ids, planes=planes)
        return sum(self.gather(table.edit(edit)))

    def pull_rows(self, table: Table, ids: Array, create: bool, out: Array) -> None:
        if self.size == 1:
            table.read(ids, create, out)
            return
        distinct, places = np.unique(ids, return_inverse=True)
        order, counts = self._by_owner(distinct)
        asked = self.communicator.all_to_all(distinct[order], counts=counts)
        heard = self.communicator.all_to_all(np.array(counts))
        table.read(asked, create, rows := np.empty((len(asked), table.spec.size), table.spec.dtype))
        out[...] = self.communicator.all_to_all(rows, counts=heard.tolist())[np.argsort(order)[places]]

    def chunks(self, table: Table, own: Array, rows: list[int]) -> Iterator[Array]:
        """On worker 0, every worker's `own` in turn. `rows` are their lengths."""
        for worker, count in enumerate(rows):
            for first in range(0, count, step := checkpoint.rows_per_chunk(table.spec)):
                if worker == self.rank == 0:
                    yield own[first : first + step]
                elif worker == self.rank:
                    self.communicator.send(own[first : first + step], 0)
                elif self.rank == 0:
                    chunk = np.empty((min(step, count - first), *own.shape[1:]), own.dtype)
                    yield self.communicator.recv(chunk, worker)

    def _to_owners(self, ids: Array, *planes: Array) -> list[Array]:
        order, counts = self._by_owner(ids)
        return [self.communicator.all_to_all(each[order], counts=counts) for each in (ids, *planes)]

    def _by_owner(self, ids: Array) -> tuple[Array, list[int]]:
        found = owners(ids, self.size)
        return np.argsort(found, kind="stable"), np.bincount(found, minlength=self.size).tolist()
