"""The collectives of `ProcessCommunicator`, each of which takes this rank's array or number."""

from typing import Any

from topocomm.api.base import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BROADCAST,
    GATHER,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
    BaseCommunicator,
)
from topocomm.api.batch import Batch
from topocomm.core import _native
from topocomm.runtime.arithmetic import Op


class ProcessCollectives(BaseCommunicator):
    """The base of `ProcessCommunicator` that has its collectives. The .pyi file has their overloads."""

    # The dispatcher, but inside `with comm.group():` the batch. So a call outside a group pays nothing for groups.
    _collectives: _native.Dispatcher | Batch

    def all_reduce(
        self, array: Any, op: Op = "sum", *, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Gives every rank the `sum`, `avg`, `min`, `max` or `prod` of all the arrays, with the same bits."""
        return self._collectives.call(ALL_REDUCE, op, None, array, out, None, stream, async_op)

    def reduce(
        self, array: Any, op: Op = "sum", *, root: int = 0, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Gives only `root` the result. The other ranks' arrays stay as they are, and their `out` is ignored."""
        return self._collectives.call(REDUCE, op, root, array, out, None, stream, async_op)

    def broadcast(
        self, array: Any, root: int = 0, *, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Gives every rank a copy of the root's array or number. For a number, the others may pass None."""
        return self._collectives.call(BROADCAST, "sum", root, array, out, None, stream, async_op)

    def all_gather(
        self, array: Any, *, counts: Any = None, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Gives every rank all the arrays, concatenated on axis 0. If their lengths differ, `counts` lists them."""
        return self._collectives.call(ALL_GATHER, "sum", None, array, out, counts, stream, async_op)

    def gather(
        self,
        array: Any,
        root: int = 0,
        *,
        counts: Any = None,
        out: Any = None,
        stream: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Gives only `root` the concatenation, and the other ranks None."""
        return self._collectives.call(GATHER, "sum", root, array, out, counts, stream, async_op)

    def reduce_scatter(
        self,
        array: Any,
        op: Op = "sum",
        *,
        counts: Any = None,
        out: Any = None,
        stream: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Reduces the arrays, and gives each rank its rows of the result: as many as `counts` says, or an even part."""
        return self._collectives.call(REDUCE_SCATTER, op, None, array, out, counts, stream, async_op)

    def scatter(
        self,
        array: Any,
        root: int = 0,
        *,
        counts: Any = None,
        out: Any = None,
        stream: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Gives each rank its rows of the root's array. The others pass one like it, or None and their `out`.

        If the root passes a list of numbers, each rank gets one of them. The others then pass None.
        """
        return self._collectives.call(SCATTER, "sum", root, array, out, counts, stream, async_op)

    def all_to_all(
        self, array: Any, *, counts: Any = None, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Splits the array among the ranks, and concatenates what they send. `counts` lists the rows for each."""
        return self._collectives.call(ALL_TO_ALL, "sum", None, array, out, counts, stream, async_op)
