"""Refuses arrays whose memory a call cannot use, before anything is written."""

from collections.abc import Callable, Sequence

from topocomm.errors import ArgumentError
from topocomm.group import mistakes
from topocomm.group.description import UNCHANGED
from topocomm.runtime import records, regions
from topocomm.runtime.arrays import View


def check(
    views: Sequence[View | None],
    devices: Sequence[int | None],
    names: Sequence[int],
    may_alias: Callable[[int, View, View], bool],
    takes_lists: bool,
) -> None:
    """`views` holds the ranks' inputs, then their outputs. `may_alias` rules on a rank's input and its output."""
    ranks, extents = len(devices), []

    def name(position: int) -> str:
        role = "array" if views[position] is views[position % ranks] else "output"
        return f"rank {names[position % ranks]}'s {role}"

    for position, view in enumerate(views):
        # An array that is reduced in place is checked as an output.
        if view is None or 0 in view.shape or (position < ranks and views[ranks + position] is view):
            continue
        if problem := problem_with(view, devices[position % ranks], position >= ranks, takes_lists):
            raise ArgumentError(f"{name(position)} {problem}. {UNCHANGED}")
        extents.append((*regions.extent(view), position, view))
    extents.sort()
    for index, (_, end, position, view) in enumerate(extents, 1):
        for start, _, other_position, other in extents[index:]:
            if start >= end:
                break
            (first, source), (second, target) = sorted([(position, view), (other_position, other)])
            if second < ranks or (second == ranks + first and may_alias(first, source, target)):
                continue
            if regions.share_memory(view, other):
                raise ArgumentError(
                    f"{name(first)} and {name(second)} share memory. An output may only be its own rank's array, or in "
                    "a gather or scatter hold the rank's own part where that belongs. all_to_all allows neither. "
                    f"{UNCHANGED}"
                )


def problem_with(view: View, device: int | None, is_output: bool, takes_lists: bool) -> str | None:
    """Why a rank on `device` cannot use the array, as the rest of a sentence about it."""
    if view.device != device:
        found, wanted = ("the host" if each is None else f"cuda:{each}" for each in (view.device, device))
        advice = mistakes.advice_for_device(view.device, device, takes_lists)
        return f"is on {found}, but the rank is on {wanted}. {advice}"
    if is_output and not view.writable:
        return "is read-only. Pass a writable array, in place or as out="
    if is_output and not view.dense and regions.overlaps_itself(view):
        return "has elements that share memory, as a broadcast view does. Pass a copy, or use out="
    if is_output and records.hides_fields(view.array):
        return "has only some fields of another array, whose other fields would be overwritten. Pass a copy"
    if device is not None and not records.is_structured(view.dtype) and not regions.is_aligned(view):
        return "is not aligned to the size of its elements, which a GPU needs. Pass a copy"
    return None
