"""The collectives of `ProcessCommunicator`, each of which takes this rank's array or number."""

from typing import Any, Literal, Unpack, overload

from numpy.typing import NDArray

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
from topocomm.api.signatures import (
    AnyNumber,
    Array,
    Async,
    AsyncRows,
    Blocking,
    BlockingRows,
    Either,
    EitherRows,
    Number,
    Out,
)
from topocomm.core import _native
from topocomm.group.work import Work
from topocomm.runtime.arithmetic import Op


class ProcessCollectives(BaseCommunicator):
    """The base of `ProcessCommunicator` that has its collectives. Their overloads give each call its result's type."""

    # The dispatcher, but inside `with comm.group():` the batch. So a call outside a group pays nothing for groups.
    _collectives: _native.Dispatcher | Batch

    @overload
    def all_reduce(self, array: int, op: Literal["avg"], *, out: None = ..., **rest: Unpack[Blocking]) -> float: ...
    @overload
    def all_reduce(self, array: int, op: Literal["avg"], *, out: None = ..., **rest: Unpack[Async]) -> Work[float]: ...
    @overload
    def all_reduce(self, array: Array, op: Op = ..., *, out: None = ..., **rest: Unpack[Blocking]) -> Array: ...
    @overload
    def all_reduce(self, array: Array, op: Op = ..., *, out: None = ..., **rest: Unpack[Async]) -> Work[Array]: ...
    @overload
    def all_reduce(self, array: Any, op: Op = ..., *, out: Out, **rest: Unpack[Blocking]) -> Out: ...
    @overload
    def all_reduce(self, array: Any, op: Op = ..., *, out: Out, **rest: Unpack[Async]) -> Work[Out]: ...
    @overload
    def all_reduce(self, array: Any, op: Op = ..., *, out: Any = ..., **rest: Unpack[Either]) -> Any: ...
    def all_reduce(
        self, array: Any, op: Op = "sum", *, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Gives every rank the `sum`, `avg`, `min`, `max` or `prod` of all the arrays, with the same bits."""
        return self._collectives.call(ALL_REDUCE, op, None, array, out, None, stream, async_op)

    @overload
    def reduce(
        self, array: int, op: Literal["avg"], *, root: int = ..., out: None = ..., **rest: Unpack[Blocking]
    ) -> float: ...
    @overload
    def reduce(
        self, array: int, op: Literal["avg"], *, root: int = ..., out: None = ..., **rest: Unpack[Async]
    ) -> Work[float]: ...
    @overload
    def reduce(
        self, array: Array, op: Op = ..., *, root: int = ..., out: None = ..., **rest: Unpack[Blocking]
    ) -> Array: ...
    @overload
    def reduce(
        self, array: Array, op: Op = ..., *, root: int = ..., out: None = ..., **rest: Unpack[Async]
    ) -> Work[Array]: ...
    @overload
    def reduce(self, array: Any, op: Op = ..., *, root: int = ..., out: Out, **rest: Unpack[Blocking]) -> Out: ...
    @overload
    def reduce(self, array: Any, op: Op = ..., *, root: int = ..., out: Out, **rest: Unpack[Async]) -> Work[Out]: ...
    @overload
    def reduce(self, array: Any, op: Op = ..., *, root: int = ..., out: Any = ..., **rest: Unpack[Either]) -> Any: ...
    def reduce(
        self, array: Any, op: Op = "sum", *, root: int = 0, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Gives only `root` the result. The other ranks' arrays stay as they are, and their `out` is ignored."""
        return self._collectives.call(REDUCE, op, root, array, out, None, stream, async_op)

    @overload
    def broadcast(self, array: None, root: int = ..., *, out: None = ..., **rest: Unpack[Blocking]) -> Any: ...
    @overload
    def broadcast(self, array: None, root: int = ..., *, out: None = ..., **rest: Unpack[Async]) -> Work[Any]: ...
    @overload
    def broadcast(
        self, array: Array | None, root: int = ..., *, out: None = ..., **rest: Unpack[Blocking]
    ) -> Array: ...
    @overload
    def broadcast(
        self, array: Array | None, root: int = ..., *, out: None = ..., **rest: Unpack[Async]
    ) -> Work[Array]: ...
    @overload
    def broadcast(self, array: Any, root: int = ..., *, out: Out, **rest: Unpack[Blocking]) -> Out: ...
    @overload
    def broadcast(self, array: Any, root: int = ..., *, out: Out, **rest: Unpack[Async]) -> Work[Out]: ...
    @overload
    def broadcast(self, array: Any, root: int = ..., *, out: Any = ..., **rest: Unpack[Either]) -> Any: ...
    def broadcast(
        self, array: Any, root: int = 0, *, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Gives every rank a copy of the root's array or number. For a number, the others may pass None."""
        return self._collectives.call(BROADCAST, "sum", root, array, out, None, stream, async_op)

    @overload
    def all_gather(self, array: AnyNumber, *, out: None = ..., **rest: Unpack[BlockingRows]) -> NDArray[Any]: ...
    @overload
    def all_gather(self, array: AnyNumber, *, out: None = ..., **rest: Unpack[AsyncRows]) -> Work[NDArray[Any]]: ...
    @overload
    def all_gather(self, array: Array, *, out: None = ..., **rest: Unpack[BlockingRows]) -> Array: ...
    @overload
    def all_gather(self, array: Array, *, out: None = ..., **rest: Unpack[AsyncRows]) -> Work[Array]: ...
    @overload
    def all_gather(self, array: Any, *, out: Out, **rest: Unpack[BlockingRows]) -> Out: ...
    @overload
    def all_gather(self, array: Any, *, out: Out, **rest: Unpack[AsyncRows]) -> Work[Out]: ...
    @overload
    def all_gather(self, array: Any, *, out: Any = ..., **rest: Unpack[EitherRows]) -> Any: ...
    def all_gather(
        self, array: Any, *, counts: Any = None, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Gives every rank all the arrays, concatenated on axis 0. If their lengths differ, `counts` lists them."""
        return self._collectives.call(ALL_GATHER, "sum", None, array, out, counts, stream, async_op)

    @overload
    def gather(
        self, array: AnyNumber, root: int = ..., *, out: None = ..., **rest: Unpack[BlockingRows]
    ) -> NDArray[Any] | None: ...
    @overload
    def gather(
        self, array: AnyNumber, root: int = ..., *, out: None = ..., **rest: Unpack[AsyncRows]
    ) -> Work[NDArray[Any] | None]: ...
    @overload
    def gather(
        self, array: Array, root: int = ..., *, out: None = ..., **rest: Unpack[BlockingRows]
    ) -> Array | None: ...
    @overload
    def gather(
        self, array: Array, root: int = ..., *, out: None = ..., **rest: Unpack[AsyncRows]
    ) -> Work[Array | None]: ...
    @overload
    def gather(self, array: Any, root: int = ..., *, out: Out, **rest: Unpack[BlockingRows]) -> Out | None: ...
    @overload
    def gather(self, array: Any, root: int = ..., *, out: Out, **rest: Unpack[AsyncRows]) -> Work[Out | None]: ...
    @overload
    def gather(self, array: Any, root: int = ..., *, out: Any = ..., **rest: Unpack[EitherRows]) -> Any: ...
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

    @overload
    def reduce_scatter(self, array: Array, op: Op = ..., *, out: None = ..., **rest: Unpack[BlockingRows]) -> Array: ...
    @overload
    def reduce_scatter(
        self, array: Array, op: Op = ..., *, out: None = ..., **rest: Unpack[AsyncRows]
    ) -> Work[Array]: ...
    @overload
    def reduce_scatter(self, array: Any, op: Op = ..., *, out: Out, **rest: Unpack[BlockingRows]) -> Out: ...
    @overload
    def reduce_scatter(self, array: Any, op: Op = ..., *, out: Out, **rest: Unpack[AsyncRows]) -> Work[Out]: ...
    @overload
    def reduce_scatter(self, array: Any, op: Op = ..., *, out: Any = ..., **rest: Unpack[EitherRows]) -> Any: ...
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

    @overload
    def scatter(self, array: None, root: int = ..., *, out: None = ..., **rest: Unpack[BlockingRows]) -> Any: ...
    @overload
    def scatter(self, array: None, root: int = ..., *, out: None = ..., **rest: Unpack[AsyncRows]) -> Work[Any]: ...
    @overload
    def scatter(
        self,
        array: list[Number] | tuple[Number, ...] | None,
        root: int = ...,
        *,
        out: None = ...,
        **rest: Unpack[BlockingRows],
    ) -> Number: ...
    @overload
    def scatter(
        self,
        array: list[Number] | tuple[Number, ...] | None,
        root: int = ...,
        *,
        out: None = ...,
        **rest: Unpack[AsyncRows],
    ) -> Work[Number]: ...
    @overload
    def scatter(
        self, array: Array | None, root: int = ..., *, out: None = ..., **rest: Unpack[BlockingRows]
    ) -> Array: ...
    @overload
    def scatter(
        self, array: Array | None, root: int = ..., *, out: None = ..., **rest: Unpack[AsyncRows]
    ) -> Work[Array]: ...
    @overload
    def scatter(self, array: Any, root: int = ..., *, out: Out, **rest: Unpack[BlockingRows]) -> Out: ...
    @overload
    def scatter(self, array: Any, root: int = ..., *, out: Out, **rest: Unpack[AsyncRows]) -> Work[Out]: ...
    @overload
    def scatter(self, array: Any, root: int = ..., *, out: Any = ..., **rest: Unpack[EitherRows]) -> Any: ...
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

    @overload
    def all_to_all(self, array: Array, *, out: None = ..., **rest: Unpack[BlockingRows]) -> Array: ...
    @overload
    def all_to_all(self, array: Array, *, out: None = ..., **rest: Unpack[AsyncRows]) -> Work[Array]: ...
    @overload
    def all_to_all(self, array: Any, *, out: Out, **rest: Unpack[BlockingRows]) -> Out: ...
    @overload
    def all_to_all(self, array: Any, *, out: Out, **rest: Unpack[AsyncRows]) -> Work[Out]: ...
    @overload
    def all_to_all(self, array: Any, *, out: Any = ..., **rest: Unpack[EitherRows]) -> Any: ...
    def all_to_all(
        self, array: Any, *, counts: Any = None, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Splits the array among the ranks, and concatenates what they send. `counts` lists the rows for each."""
        return self._collectives.call(ALL_TO_ALL, "sum", None, array, out, counts, stream, async_op)
