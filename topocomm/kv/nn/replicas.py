"""Tables under `DistributedDataParallel`: every rank gets the whole averaged gradient, as it does of dense parameters.

So all ranks clip by the same norm and skip the same steps, and their dense replicas stay equal.
"""

import weakref
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from topocomm.errors import ArgumentError
from topocomm.kv.nn.rows import Rows

_BATCH_VALUES = 1 << 16


class Replicas:
    """One wrapped model. `forward_passes` counts those of all such models that have several ranks and will train."""

    forward_passes = 0

    def __init__(self, wrapper: Any, model: Any) -> None:
        self.tables = [each for each in model.parameters() if isinstance(each, Rows)]
        self.group: Any = None
        self._will_average = False
        self._ending: Callable[[], object] = lambda: None
        for table in self.tables:
            table.replicas = weakref.ref(self)
        # The hook keeps this alive for as long as the wrapper.
        wrapper.register_forward_pre_hook(torch.compiler.disable(self._before_forward))
        wrapper.register_forward_hook(torch.compiler.disable(self._after_forward))

    def average_at_the_end(self) -> None:
        """Of the backward pass that is running. Only autograd holds the callback, so that of a failed pass is gone."""
        if self._will_average and self._ending() is None:
            ending: Callable[[], None] = self._average
            self._ending = weakref.ref(ending)
            torch.autograd.Variable._execution_engine.queue_callback(ending)

    def _before_forward(self, wrapper: Any, arguments: Any) -> None:
        if not torch.is_grad_enabled():
            return
        Replicas.forward_passes += dist.get_world_size(wrapper.process_group) > 1
        if self.tables and wrapper._join_config.enable:
            raise ArgumentError("DDP's join cannot stand in for a rank's tables. Give every rank as many batches.")
        if self.tables and self.group is None and wrapper.find_unused_parameters:
            # A rank that has not used a table must take part too.
            for each in (each for each in wrapper.module.parameters() if each.requires_grad):
                each.register_post_accumulate_grad_hook(partial(_average_if_wrapped, weakref.ref(self)))
        if self.group is None:
            self.group = wrapper.process_group
            self._check_alike()
        self._will_average = wrapper.require_backward_grad_sync

    def _check_alike(self) -> None:
        """DDP gives every rank the first one's dense parameters, but not its replica of a table."""
        for table in (each for each in self.tables if each.store.num_workers == 1):
            if len(self._gathered(torch.tensor([_checksum(table)]), table).unique()) > 1:
                raise ArgumentError(
                    f"The ranks' replicas of the table {table.key!r} differ. Give it the same seed, weights and "
                    "checkpoint on every rank."
                )

    def _after_forward(self, wrapper: Any, arguments: Any, output: Any) -> None:
        """A rank that has skipped a table of a synchronous store would wait in DDP, and the others in the store."""
        if wrapper.find_unused_parameters:
            for store in dict.fromkeys(each.store for each in self.tables if each.store.type != "dist_async"):
                store.barrier()

    def _average(self) -> None:
        self._ending = lambda: None
        tables, size = [each for each in self.tables if each.requires_grad], dist.get_world_size(self.group)
        if not tables:
            return
        counts = self._gathered(
            torch.tensor([-1 if each.grad is None else len(each.ids) for each in tables]), tables[0]
        )
        for table, of_ranks in zip(tables, counts.T.tolist(), strict=True):
            if (most := max(of_ranks)) >= 0:
                ids, rows = table.ids.new_zeros(most + 1), table.new_zeros(most + 1, table.shape[1])
                if table.grad is not None:
                    ids[: len(table.ids)], rows[: len(table.ids)] = table.ids, table.grad / size
                parts = zip(self._gathered(ids, table).cpu(), self._gathered(rows, table), of_ranks, strict=True)
                table.set_sum((ids[: max(0, count)], rows[: max(0, count)]) for ids, rows, count in parts)
            table.is_averaged = True

    def _gathered(self, own: Any, beside: Rows) -> Any:
        every = own.new_empty(dist.get_world_size(self.group), *own.shape, device=beside.device)
        dist.all_gather(list(every), own.to(beside.device), self.group)
        return every


def _checksum(table: Rows) -> int:
    """Of its stored rows, and of one more for the seed."""
    total, ids = 0, torch.cat([torch.from_numpy(table.store.row_ids(table.key).view("i8")), torch.tensor([-1])])
    for own in ids.split(max(1, _BATCH_VALUES // table.shape[1])):
        rows = table.store.row_sparse_pull(table.key, row_ids=own, create=False)
        total = zlib.crc32(rows.view(torch.uint8).numpy(), zlib.crc32(own.numpy(), total))
    return total


def _average_if_wrapped(replicas: weakref.ref[Replicas], parameter: Any) -> None:
    if found := replicas():
        found.average_at_the_end()


def _notice_wrapper(module: Any, name: str, inner: Any) -> None:
    if isinstance(module, DistributedDataParallel) and name == "module":
        Replicas(module, inner)


register_module_module_registration_hook(_notice_wrapper)
