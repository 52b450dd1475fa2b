"""Puts into words why a call's arrays or counts are refused. The rules stand in core/binding/rules.h."""

from collections.abc import Sequence
from typing import Any

from topocomm.collectives import Collective
from topocomm.errors import ArgumentError, MismatchError, TopocommError
from topocomm.group import mistakes
from topocomm.group.description import UNCHANGED
from topocomm.runtime import records, regions
from topocomm.runtime.arrays import View
from topocomm.text import counted, plural

_UNALIGNED = "is not aligned to the size of its elements, which a GPU needs. Pass a copy"


def of_inputs(
    rule: str,
    collective: Collective,
    views: Sequence[View],
    position: int,
    counts: Any,
    rank: int,
    name: int,
    size: int,
) -> TopocommError:
    """The array at `position` is to blame. It is that of `rank`, which errors call `name`."""
    lengths = [view.shape[0] if view.shape else 1 for view in views]
    if counts and isinstance(counts[0], list):
        if len(counts) != size:
            return MismatchError(f"counts has {counted(len(counts), 'list')} for {counted(size, 'rank')}.")
        counts = counts[position]
    rows = counted(lengths[position], "row")
    match rule:
        case "unlike":
            return _unlike(views, collective)
        case "bad counts":
            return ArgumentError(f"counts is {counts}. Pass {counted(size, 'length')} of 0 or more, one for each rank.")
        case "no axes":
            return ArgumentError("An array with no axes cannot be split. Give it one, with a row for each rank.")
        case "uneven":
            return ArgumentError(f"{rows} cannot be split evenly among {size} ranks. Pass counts=.")
        case "wrong total":
            return MismatchError(f"counts adds up to {sum(counts)}, but the array has {rows}.")
        case "wrong count" if len(views) > 1:
            return MismatchError(f"counts is {counts}, but the arrays have {lengths} rows. {UNCHANGED}")
    return MismatchError(f"counts gives rank {name} {counted(counts[rank], 'row')}, but its array has {lengths[0]}.")


def _unlike(views: Sequence[View], collective: Collective) -> MismatchError:
    groups: dict[str, list[int]] = {}
    for rank, view in enumerate(views):
        groups.setdefault(view.describe(), []).append(rank)
    *few, most = (
        f"{plural('rank', group)} passed {kind}" for kind, group in sorted(groups.items(), key=lambda g: len(g[1]))
    )
    but = ", but for the length of axis 0" if collective.concatenates else ""
    return MismatchError(f"{'; '.join(few)}, but {most}. Every rank needs the same shape and type{but}. {UNCHANGED}")


def of_output(subject: str, given: View, result: View) -> MismatchError:
    return MismatchError(
        f"{subject} is {given.describe()}, but its result is {result.describe()}. They need the same shape and type. "
        f"{UNCHANGED}"
    )


def of_overlap(first: str, second: str) -> ArgumentError:
    return ArgumentError(
        f"{first} and {second} share memory. An output may only be its own rank's array, or in a gather or scatter "
        f"hold the rank's own part where that belongs. all_to_all allows neither. {UNCHANGED}"
    )


def of_memory(rule: str, subject: str, view: View, device: int | None, takes_lists: bool) -> ArgumentError:
    problem = "is read-only. Pass a writable array, in place or as out=" if rule == "read-only" else _UNALIGNED
    if rule == "wrong device":
        found, wanted = ("the host" if each is None else f"cuda:{each}" for each in (view.device, device))
        advice = mistakes.advice_for_device(view.device, device, takes_lists)
        problem = f"is on {found}, but the rank is on {wanted}. {advice}"
    return ArgumentError(f"{subject} {problem}. {UNCHANGED}")


def check_unusual(subject: str, view: View, is_output: bool) -> None:
    """What can be wrong only with a strided or a structured array, of which the C core knows nothing."""
    if is_output and not view.dense and regions.overlaps_itself(view):
        problem = "has elements that share memory, as a broadcast view does. Pass a copy, or use out="
    elif is_output and records.hides_fields(view.array):
        problem = "has only some fields of another array, whose other fields would be overwritten. Pass a copy"
    elif view.device is not None and not records.is_structured(view.dtype) and not regions.has_aligned_strides(view):
        problem = _UNALIGNED
    else:
        return
    raise ArgumentError(f"{subject} {problem}. {UNCHANGED}")
