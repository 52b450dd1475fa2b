"""How gathers concatenate arrays on axis 0, and how scatters split it."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from topocomm.collectives import Collective
from topocomm.errors import ArgumentError, ArgumentTypeError, MismatchError
from topocomm.text import counted

Shape = tuple[int, ...]


class Arrangement(NamedTuple):
    # The elements of each segment, and the shape of each rank's output.
    counts: tuple[int, ...]
    outputs: tuple[Shape, ...]


def row_counts(counts: Any, ranks: int) -> tuple[int, ...]:
    """Checks the argument `counts`."""
    try:
        rows = tuple(map(operator.index, counts))
    except TypeError:
        raise ArgumentTypeError(f"counts is {counts!r}. Pass a list of integers, one for each rank.") from None
    if len(rows) != ranks or min(rows) < 0:
        raise ArgumentError(f"counts is {list(rows)}. Pass {counted(ranks, 'length')} of 0 or more, one for each rank.")
    return rows


def split(shape: Shape, counts: tuple[int, ...] | None, ranks: int) -> tuple[int, ...]:
    """The rows that go to each rank."""
    if not shape:
        raise ArgumentError("An array with no axes cannot be split. Give it one, with a row for each rank.")
    if counts is None and shape[0] % ranks:
        raise ArgumentError(f"{counted(shape[0], 'row')} cannot be split evenly among {ranks} ranks. Pass counts=.")
    if counts is not None and sum(counts) != shape[0]:
        raise MismatchError(f"counts adds up to {sum(counts)}, but the array has {counted(shape[0], 'row')}.")
    return counts or (shape[0] // ranks,) * ranks


def arrange(collective: Collective, ranks: int, shape: Shape, rows: Sequence[int]) -> Arrangement:
    """`shape` is that of any input, and `rows` has each segment's length on axis 0."""
    if not collective.splits and not collective.concatenates:
        return Arrangement((math.prod(shape),), (shape,) * ranks)
    lengths = [sum(rows[rank::ranks] if collective.splits else rows) for rank in range(ranks)]
    row = shape[1:]
    return Arrangement(tuple(each * math.prod(row) for each in rows), tuple((each, *row) for each in lengths))
