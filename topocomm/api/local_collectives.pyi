# The overloads give each call its result's type.

from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

from numpy.typing import NDArray

from topocomm.api.base import (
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
