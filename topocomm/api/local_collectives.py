"""The collectives of `Communicator`, each of which takes a list with an entry for each rank."""

from collections.abc import Sequence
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
from topocomm.runtime.arithmetic import Op


class LocalCollectives(BaseCommunicator):
    """The base of `Communicator` that has its collectives. The .pyi file has their overloads."""

    def all_reduce(
        self, arrays: Sequence[Any], op: Op = "sum", *, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Gives every rank the `sum`, `avg`, `min`, `max` or `prod` of all the arrays, with the same bits."""
        return self._dispatcher.call(ALL_REDUCE, op, None, arrays, out, None, stream, async_op)

    def reduce(
        self,
        arrays: Sequence[Any],
        op: Op = "sum",
        *,
        root: int = 0,
        out: Any = None,
        stream: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Gives only `root` the result. `out` is the root's array, or a list whose other entries are ignored."""
        return self._dispatcher.call(REDUCE, op, root, arrays, out, None, stream, async_op)

    def broadcast(
        self, arrays: Sequence[Any], root: int = 0, *, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Gives every rank a copy of the root's array."""
        return self._dispatcher.call(BROADCAST, "sum", root, arrays, out, None, stream, async_op)

    def all_gather(
        self, arrays: Sequence[Any], *, counts: Any = None, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Gives every rank all the arrays, concatenated on axis 0."""
        return self._dispatcher.call(ALL_GATHER, "sum", None, arrays, out, counts, stream, async_op)

    def gather(
        self,
        arrays: Sequence[Any],
        root: int = 0,
        *,
        counts: Any = None,
        out: Any = None,
        stream: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Gives only `root` the concatenation: the other entries of the result are None. `out` is as for `reduce`."""
        return self._dispatcher.call(GATHER, "sum", root, arrays, out, counts, stream, async_op)

    def reduce_scatter(
        self,
        arrays: Sequence[Any],
        op: Op = "sum",
        *,
        counts: Any = None,
        out: Any = None,
        stream: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Reduces the arrays, and gives each rank its rows of the result: as many as `counts` says, or an even part."""
        return self._dispatcher.call(REDUCE_SCATTER, op, None, arrays, out, counts, stream, async_op)

    def scatter(
        self,
        arrays: Any,
        root: int = 0,
        *,
        counts: Any = None,
        out: Any = None,
        stream: Any = None,
        async_op: bool = False,
    ) -> Any:
        """Gives each rank its rows of the root's array. `arrays` is that, or a list whose other entries are ignored."""
        return self._dispatcher.call(SCATTER, "sum", root, arrays, out, counts, stream, async_op)

    def all_to_all(
        self, arrays: Sequence[Any], *, counts: Any = None, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Splits each array among the ranks, which concatenate what they get. Rank i sends j `counts[i][j]` rows."""
        return self._dispatcher.call(ALL_TO_ALL, "sum", None, arrays, out, counts, stream, async_op)
