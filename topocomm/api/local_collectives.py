"""The collectives of `Communicator`, each of which takes a list with an entry for each rank."""

from collections.abc import Sequence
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
from topocomm.api.signatures import (
    AnyNumber,
    Array,
    Arrays,
    Async,
    AsyncRows,
    Blocking,
    BlockingRows,
    Either,
    EitherRows,
    Number,
    Out,
)
from topocomm.group.work import Work
from topocomm.runtime.arithmetic import Op


class LocalCollectives(BaseCommunicator):
    """The base of `Communicator` that has its collectives. Their overloads give each call its result's type."""

    @overload
    def all_reduce(
        self, arrays: Sequence[int], op: Literal["avg"], *, out: None = ..., **rest: Unpack[Blocking]
    ) -> list[float]: ...
    @overload
    def all_reduce(
        self, arrays: Sequence[int], op: Literal["avg"], *, out: None = ..., **rest: Unpack[Async]
    ) -> Work[list[float]]: ...
    @overload
    def all_reduce(
        self, arrays: Sequence[Number], op: Op = ..., *, out: None = ..., **rest: Unpack[Blocking]
    ) -> list[Number]: ...
    @overload
    def all_reduce(
        self, arrays: Sequence[Number], op: Op = ..., *, out: None = ..., **rest: Unpack[Async]
    ) -> Work[list[Number]]: ...
    @overload
    def all_reduce(self, arrays: Arrays, op: Op = ..., *, out: None = ..., **rest: Unpack[Blocking]) -> Arrays: ...
    @overload
    def all_reduce(self, arrays: Arrays, op: Op = ..., *, out: None = ..., **rest: Unpack[Async]) -> Work[Arrays]: ...
    @overload
    def all_reduce(self, arrays: Sequence[Any], op: Op = ..., *, out: Out, **rest: Unpack[Blocking]) -> Out: ...
    @overload
    def all_reduce(self, arrays: Sequence[Any], op: Op = ..., *, out: Out, **rest: Unpack[Async]) -> Work[Out]: ...
    @overload
    def all_reduce(self, arrays: Sequence[Any], op: Op = ..., *, out: Any = ..., **rest: Unpack[Either]) -> Any: ...
    def all_reduce(
        self, arrays: Sequence[Any], op: Op = "sum", *, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Gives every rank the `sum`, `avg`, `min`, `max` or `prod` of all the arrays, with the same bits."""
        return self._dispatcher.call(ALL_REDUCE, op, None, arrays, out, None, stream, async_op)

    @overload
    def reduce(
        self, arrays: Sequence[int], op: Literal["avg"], *, root: int = ..., out: None = ..., **rest: Unpack[Blocking]
    ) -> list[float]: ...
    @overload
    def reduce(
        self, arrays: Sequence[int], op: Literal["avg"], *, root: int = ..., out: None = ..., **rest: Unpack[Async]
    ) -> Work[list[float]]: ...
    @overload
    def reduce(
        self, arrays: Sequence[Number], op: Op = ..., *, root: int = ..., out: None = ..., **rest: Unpack[Blocking]
    ) -> list[Number]: ...
    @overload
    def reduce(
        self, arrays: Sequence[Number], op: Op = ..., *, root: int = ..., out: None = ..., **rest: Unpack[Async]
    ) -> Work[list[Number]]: ...
    @overload
    def reduce(
        self, arrays: Arrays, op: Op = ..., *, root: int = ..., out: None = ..., **rest: Unpack[Blocking]
    ) -> Arrays: ...
    @overload
    def reduce(
        self, arrays: Arrays, op: Op = ..., *, root: int = ..., out: None = ..., **rest: Unpack[Async]
    ) -> Work[Arrays]: ...
    @overload
    def reduce(
        self, arrays: Sequence[Any], op: Op = ..., *, root: int = ..., out: Out, **rest: Unpack[Blocking]
    ) -> Out: ...
    @overload
    def reduce(
        self, arrays: Sequence[Any], op: Op = ..., *, root: int = ..., out: Out, **rest: Unpack[Async]
    ) -> Work[Out]: ...
    @overload
    def reduce(
        self, arrays: Sequence[Any], op: Op = ..., *, root: int = ..., out: Any = ..., **rest: Unpack[Either]
    ) -> Any: ...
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

    @overload
    def broadcast(
        self, arrays: Sequence[Number | None], root: int = ..., *, out: None = ..., **rest: Unpack[Blocking]
    ) -> list[Number]: ...
    @overload
    def broadcast(
        self, arrays: Sequence[Number | None], root: int = ..., *, out: None = ..., **rest: Unpack[Async]
    ) -> Work[list[Number]]: ...
    @overload
    def broadcast(self, arrays: Arrays, root: int = ..., *, out: None = ..., **rest: Unpack[Blocking]) -> Arrays: ...
    @overload
    def broadcast(self, arrays: Arrays, root: int = ..., *, out: None = ..., **rest: Unpack[Async]) -> Work[Arrays]: ...
    @overload
    def broadcast(self, arrays: Sequence[Any], root: int = ..., *, out: Out, **rest: Unpack[Blocking]) -> Out: ...
    @overload
    def broadcast(self, arrays: Sequence[Any], root: int = ..., *, out: Out, **rest: Unpack[Async]) -> Work[Out]: ...
    @overload
    def broadcast(self, arrays: Sequence[Any], root: int = ..., *, out: Any = ..., **rest: Unpack[Either]) -> Any: ...
    def broadcast(
        self, arrays: Sequence[Any], root: int = 0, *, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Gives every rank a copy of the root's array."""
        return self._dispatcher.call(BROADCAST, "sum", root, arrays, out, None, stream, async_op)

    @overload
    def all_gather(
        self, arrays: Sequence[AnyNumber], *, out: None = ..., **rest: Unpack[BlockingRows]
    ) -> list[NDArray[Any]]: ...
    @overload
    def all_gather(
        self, arrays: Sequence[AnyNumber], *, out: None = ..., **rest: Unpack[AsyncRows]
    ) -> Work[list[NDArray[Any]]]: ...
    @overload
    def all_gather(self, arrays: Sequence[Array], *, out: None = ..., **rest: Unpack[BlockingRows]) -> list[Array]: ...
    @overload
    def all_gather(
        self, arrays: Sequence[Array], *, out: None = ..., **rest: Unpack[AsyncRows]
    ) -> Work[list[Array]]: ...
    @overload
    def all_gather(self, arrays: Sequence[Any], *, out: Out, **rest: Unpack[BlockingRows]) -> Out: ...
    @overload
    def all_gather(self, arrays: Sequence[Any], *, out: Out, **rest: Unpack[AsyncRows]) -> Work[Out]: ...
    @overload
    def all_gather(self, arrays: Sequence[Any], *, out: Any = ..., **rest: Unpack[EitherRows]) -> Any: ...
    def all_gather(
        self, arrays: Sequence[Any], *, counts: Any = None, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Gives every rank all the arrays, concatenated on axis 0."""
        return self._dispatcher.call(ALL_GATHER, "sum", None, arrays, out, counts, stream, async_op)

    @overload
    def gather(
        self, arrays: Sequence[AnyNumber], root: int = ..., *, out: None = ..., **rest: Unpack[BlockingRows]
    ) -> list[NDArray[Any] | None]: ...
    @overload
    def gather(
        self, arrays: Sequence[AnyNumber], root: int = ..., *, out: None = ..., **rest: Unpack[AsyncRows]
    ) -> Work[list[NDArray[Any] | None]]: ...
    @overload
    def gather(
        self, arrays: Sequence[Array], root: int = ..., *, out: None = ..., **rest: Unpack[BlockingRows]
    ) -> list[Array | None]: ...
    @overload
    def gather(
        self, arrays: Sequence[Array], root: int = ..., *, out: None = ..., **rest: Unpack[AsyncRows]
    ) -> Work[list[Array | None]]: ...
    @overload
    def gather(self, arrays: Sequence[Any], root: int = ..., *, out: Out, **rest: Unpack[BlockingRows]) -> Out: ...
    @overload
    def gather(self, arrays: Sequence[Any], root: int = ..., *, out: Out, **rest: Unpack[AsyncRows]) -> Work[Out]: ...
    @overload
    def gather(self, arrays: Sequence[Any], root: int = ..., *, out: Any = ..., **rest: Unpack[EitherRows]) -> Any: ...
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

    @overload
    def reduce_scatter(
        self, arrays: Sequence[Array], op: Op = ..., *, out: None = ..., **rest: Unpack[BlockingRows]
    ) -> list[Array]: ...
    @overload
    def reduce_scatter(
        self, arrays: Sequence[Array], op: Op = ..., *, out: None = ..., **rest: Unpack[AsyncRows]
    ) -> Work[list[Array]]: ...
    @overload
    def reduce_scatter(self, arrays: Sequence[Any], op: Op = ..., *, out: Out, **rest: Unpack[BlockingRows]) -> Out: ...
    @overload
    def reduce_scatter(
        self, arrays: Sequence[Any], op: Op = ..., *, out: Out, **rest: Unpack[AsyncRows]
    ) -> Work[Out]: ...
    @overload
    def reduce_scatter(
        self, arrays: Sequence[Any], op: Op = ..., *, out: Any = ..., **rest: Unpack[EitherRows]
    ) -> Any: ...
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

    @overload
    def scatter(
        self, arrays: Sequence[Array | None], root: int = ..., *, out: None = ..., **rest: Unpack[BlockingRows]
    ) -> list[Array]: ...
    @overload
    def scatter(
        self, arrays: Sequence[Array | None], root: int = ..., *, out: None = ..., **rest: Unpack[AsyncRows]
    ) -> Work[list[Array]]: ...
    @overload
    def scatter(
        self, arrays: Array, root: int = ..., *, out: None = ..., **rest: Unpack[BlockingRows]
    ) -> list[Array]: ...
    @overload
    def scatter(
        self, arrays: Array, root: int = ..., *, out: None = ..., **rest: Unpack[AsyncRows]
    ) -> Work[list[Array]]: ...
    @overload
    def scatter(self, arrays: Any, root: int = ..., *, out: Out, **rest: Unpack[BlockingRows]) -> Out: ...
    @overload
    def scatter(self, arrays: Any, root: int = ..., *, out: Out, **rest: Unpack[AsyncRows]) -> Work[Out]: ...
    @overload
    def scatter(self, arrays: Any, root: int = ..., *, out: Any = ..., **rest: Unpack[EitherRows]) -> Any: ...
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

    @overload
    def all_to_all(self, arrays: Sequence[Array], *, out: None = ..., **rest: Unpack[BlockingRows]) -> list[Array]: ...
    @overload
    def all_to_all(
        self, arrays: Sequence[Array], *, out: None = ..., **rest: Unpack[AsyncRows]
    ) -> Work[list[Array]]: ...
    @overload
    def all_to_all(self, arrays: Sequence[Any], *, out: Out, **rest: Unpack[BlockingRows]) -> Out: ...
    @overload
    def all_to_all(self, arrays: Sequence[Any], *, out: Out, **rest: Unpack[AsyncRows]) -> Work[Out]: ...
    @overload
    def all_to_all(self, arrays: Sequence[Any], *, out: Any = ..., **rest: Unpack[EitherRows]) -> Any: ...
    def all_to_all(
        self, arrays: Sequence[Any], *, counts: Any = None, out: Any = None, stream: Any = None, async_op: bool = False
    ) -> Any:
        """Splits each array among the ranks, which concatenate what they get. Rank i sends j `counts[i][j]` rows."""
        return self._dispatcher.call(ALL_TO_ALL, "sum", None, arrays, out, counts, stream, async_op)
