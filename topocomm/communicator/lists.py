"""The arguments of a call in which one process passes a list, with an array for each rank."""

from collections.abc import Sequence
from typing import Any

from topocomm.collectives import Collective
from topocomm.communicator import shapes
from topocomm.communicator.memory_checks import UNCHANGED
from topocomm.communicator.requests import Reception, Request
from topocomm.errors import ArgumentTypeError, MismatchError
from topocomm.runtime.arrays import View
from topocomm.text import counted, plural


def request(
    reception: Reception,
    collective: Collective,
    arrays: Any,
    op: str,
    root: int | None,
    counts: Any,
    out: Any,
    stream: Any,
) -> tuple[Request, Sequence[int]]:
    """Also returns each rank's stream."""
    ranks = len(reception.intake.devices)
    only_root_sends = collective is Collective.SCATTER
    arrays = _one_for_each_rank("arrays", arrays, ranks, only_root_sends)
    if out is not None:
        out = _one_for_each_rank("out", out, ranks, collective in (Collective.REDUCE, Collective.GATHER))
    if only_root_sends:
        arrays = [arrays[root or 0]] * ranks
    streams = reception.intake.streams(arrays, stream)
    given = [
        reception.view(array, rank, streams[rank]) if rank == root or not only_root_sends else None
        for rank, array in enumerate(arrays)
    ]
    views = [view for view in given if view is not None]
    _check_agreement(views, first_axis=int(collective.concatenates))
    rows = _rows(collective, views, counts, ranks)
    return reception.request(collective, op, root, given, views[0], rows, out, streams), streams


def _one_for_each_rank(name: str, arrays: object, ranks: int, may_be_one: bool) -> Sequence[object]:
    if not isinstance(arrays, list | tuple):
        if may_be_one:
            return [arrays] * ranks
        raise ArgumentTypeError(f"{name} must be a list with one array for each rank, not a {type(arrays).__name__}.")
    if len(arrays) != ranks:
        raise MismatchError(
            f"{name} has {counted(len(arrays), 'array')}, but the communicator has {counted(ranks, 'rank')}. "
            "Pass one for each."
        )
    return arrays


def _check_agreement(views: Sequence[View], first_axis: int) -> None:
    dtype, shape = views[0].dtype, views[0].shape[first_axis:]
    if any(view.shape[first_axis:] != shape or view.dtype != dtype for view in views):
        groups: dict[str, list[int]] = {}
        for rank, view in enumerate(views):
            groups.setdefault(view.describe(), []).append(rank)
        *few, most = (
            f"{plural('rank', group)} passed {kind}" for kind, group in sorted(groups.items(), key=lambda g: len(g[1]))
        )
        but = ", but for the length of axis 0" if first_axis else ""
        raise MismatchError(f"{'; '.join(few)}, but {most}. Every rank needs the same shape and type{but}. {UNCHANGED}")


def _rows(collective: Collective, views: Sequence[View], counts: Any, ranks: int) -> Sequence[int]:
    if collective is Collective.ALL_TO_ALL and counts is not None and _is_nested(counts):
        if len(counts) != ranks:
            raise MismatchError(f"counts has {counted(len(counts), 'list')} for {counted(ranks, 'rank')}.")
        splits = [
            shapes.split(v.shape, shapes.row_counts(own, ranks), ranks) for v, own in zip(views, counts, strict=True)
        ]
        return [rows for each in splits for rows in each]
    stated = None if counts is None else shapes.row_counts(counts, ranks)
    if collective.splits:
        senders = views if collective.concatenates else views[:1]
        return [rows for view in senders for rows in shapes.split(view.shape, stated, ranks)]
    if not collective.concatenates:
        return ()
    lengths = tuple(view.shape[0] if view.shape else 1 for view in views)
    if stated not in (None, lengths):
        raise MismatchError(f"counts is {list(counts)}, but the arrays have {list(lengths)} rows. {UNCHANGED}")
    return lengths


def _is_nested(counts: Any) -> bool:
    return hasattr(counts, "__len__") and any(hasattr(each, "__len__") for each in counts)
