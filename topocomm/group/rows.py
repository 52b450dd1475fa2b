"""The rows of each segment of a message: gathers concatenate arrays on axis 0, and scatters split them there."""

import operator
from collections.abc import Sequence
from typing import Any

from topocomm.collectives import Collective
from topocomm.errors import ArgumentError, ArgumentTypeError, MismatchError
from topocomm.group.description import UNCHANGED
from topocomm.text import counted

Shape = tuple[int, ...]


def length(shape: Shape) -> int:
    return shape[0] if shape else 1


def of_all_ranks(collective: Collective, shapes: Sequence[Shape], counts: Any, ranks: int) -> list[int]:
    """For a process that has every rank. In a scatter, `shapes` has only the root's."""
    is_nested = _is_list(counts) and any(map(_is_list, counts))
    if is_nested and collective is Collective.ALL_TO_ALL:
        if len(counts) != ranks:
            raise MismatchError(f"counts has {counted(len(counts), 'list')} for {counted(ranks, 'rank')}.")
        splits = (_split(shape, _checked(own, ranks), ranks) for shape, own in zip(shapes, counts, strict=True))
        return [rows for each in splits for rows in each]
    stated = None if counts is None else _checked(counts, ranks)
    if collective.splits:
        return [
            rows for shape in shapes[: None if collective.concatenates else 1] for rows in _split(shape, stated, ranks)
        ]
    lengths = list(map(length, shapes))
    if collective.concatenates and stated not in (None, lengths):
        raise MismatchError(f"counts is {stated}, but the arrays have {lengths} rows. {UNCHANGED}")
    return lengths[: None if collective.concatenates else 1]


def of_one_rank(
    collective: Collective, shape: Shape, counts: Any, rank: int, name: int, ranks: int, is_output: bool
) -> list[int]:
    """For a process with one rank, `name` in the job. An all_to_all with counts gives only the rows that it sends."""
    stated = None if counts is None else _checked(counts, ranks)
    if collective.splits and not is_output:
        return _split(shape, stated, ranks) * (ranks if collective.concatenates and stated is None else 1)
    if not collective.concatenates and not is_output:
        return [length(shape)]
    if stated is not None and stated[rank] != length(shape):
        raise MismatchError(
            f"counts gives rank {name} {counted(stated[rank], 'row')}, but its array has {length(shape)}."
        )
    return stated or [length(shape)] * ranks


def output_shape(collective: Collective, shape: Shape, rows: Sequence[int], rank: int, ranks: int) -> Shape:
    """`shape` is that of any input."""
    if not collective.splits and not collective.concatenates:
        return shape
    return (sum(rows[rank::ranks] if collective.splits else rows), *shape[1:])


def _is_list(value: Any) -> bool:
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0


def _checked(counts: Any, ranks: int) -> list[int]:
    try:
        rows = list(map(operator.index, counts))
    except TypeError:
        raise ArgumentTypeError(f"counts is {counts!r}. Pass a list of integers, one for each rank.") from None
    if len(rows) != ranks or min(rows) < 0 or max(rows) >= 1 << 48:
        raise ArgumentError(f"counts is {rows}. Pass {counted(ranks, 'length')} of 0 or more, one for each rank.")
    return rows


def _split(shape: Shape, counts: list[int] | None, ranks: int) -> list[int]:
    """The rows that go to each rank."""
    if not shape:
        raise ArgumentError("An array with no axes cannot be split. Give it one, with a row for each rank.")
    if counts is None and shape[0] % ranks:
        raise ArgumentError(f"{counted(shape[0], 'row')} cannot be split evenly among {ranks} ranks. Pass counts=.")
    if counts is not None and sum(counts) != shape[0]:
        raise MismatchError(f"counts adds up to {sum(counts)}, but the array has {counted(shape[0], 'row')}.")
    return counts or [shape[0] // ranks] * ranks
