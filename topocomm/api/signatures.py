"""The types in the signatures of both public communicators."""

from collections.abc import Sequence
from typing import Any, Literal, Required, TypedDict, TypeVar

import numpy as np

AnyNumber = complex | float | int | np.number[Any] | np.bool_

Array = TypeVar("Array")
Arrays = TypeVar("Arrays", bound=Sequence[Any])
Number = TypeVar("Number", bound=AnyNumber)
Out = TypeVar("Out")


class Blocking(TypedDict, total=False):
    """The last keywords of a call that returns its result."""

    stream: Any
    async_op: Literal[False]


class Async(TypedDict, total=False):
    """Those of a call that returns a `Work`."""

    stream: Any
    async_op: Required[Literal[True]]


class Either(TypedDict, total=False):
    """Those of a call for which only the running program knows."""

    stream: Any
    async_op: bool


class BlockingRows(Blocking, total=False):
    counts: Any


class AsyncRows(Async, total=False):
    counts: Any


class EitherRows(Either, total=False):
    counts: Any
