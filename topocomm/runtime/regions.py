"""The memory that arrays occupy: how an executor walks it, and whether two arrays share any."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from topocomm.core.structs import c
from topocomm.errors import ArgumentError
from topocomm.runtime.arrays import View

# Deciding overlap exactly is NP-complete. Views made by slicing need only a few steps.
_MAX_OVERLAP_WORK = 100_000


class Region(NamedTuple):
    """An array as the C core walks it. Its address is 0 if the call neither reads nor writes it."""

    address: int = 0
    length: int = 0
    # (extent, stride, extent, stride, ...), which is empty if the elements are adjacent and in order.
    axes: tuple[int, ...] = ()
    # Memory for a dense copy, if it is strided and NCCL makes the call.
    staging: int = 0


def regions_of(views: Sequence[View | None], any_order: bool) -> list[Region]:
    """Regions that visit the elements in row-major order or, with `any_order`, in that of the first array's memory.

    Steps are elementwise, so for arrays of one shape any common order is right. This one makes transposed arrays as
    fast as plain ones.
    """
    regions, order = [], None
    for view in views:
        if view is None or (view.dense and order is None) or 0 in view.shape:
            regions.append(Region() if view is None else Region(view.address, view.size))
            any_order &= view is None
            continue
        if any_order and order is None:
            order = sorted(range(len(view.shape)), key=[-abs(stride) for stride in view.strides].__getitem__)
        regions.append(Region(view.address, view.size, _merged_axes(view, order or range(len(view.shape)))))
    return regions


def _merged_axes(view: View, order: Sequence[int]) -> tuple[int, ...]:
    axes: list[tuple[int, int]] = []
    for extent, stride in ((view.shape[axis], view.strides[axis]) for axis in order if view.shape[axis] != 1):
        if axes and axes[-1][1] == extent * stride:
            extent *= axes.pop()[0]
        axes.append((extent, stride))
    if len(axes) == 1 and axes[0][1] == view.dtype.itemsize:
        return ()
    if len(axes) > c.MAX_AXES:
        raise ArgumentError(f"An array has {len(axes)} axes that cannot be merged. Copy it: the most is {c.MAX_AXES}.")
    return tuple(number for axis in axes for number in axis)


def extent(view: View) -> tuple[int, int]:
    """The first byte that a non-empty array touches, and the one after its last."""
    if view.dense:
        return view.address, view.address + math.prod(view.shape) * view.dtype.itemsize
    reaches = [(length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True)]
    low = view.address + sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + view.dtype.itemsize


def layout(view: View) -> tuple[int, ...]:
    """The strides that matter. There are none if the array is dense."""
    return (
        ()
        if view.dense
        else tuple(stride for length, stride in zip(view.shape, view.strides, strict=True) if length != 1)
    )


def share_memory(one: View, other: View) -> bool:
    """For arrays that are not empty. It is exact, so that `x[:, 0]` and `x[:, 1]` do not."""
    (start, end), (other_start, other_end) = extent(one), extent(other)
    return start < other_end and other_start < end and _share(_stand_in(one), _stand_in(other))


def overlaps_itself(view: View) -> bool:
    """Two elements that coincide differ first along some axis; shift them so that one is at that axis's start."""
    array = _stand_in(view)
    while array.ndim:
        if _share(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def _stand_in(view: View) -> np.ndarray[Any, Any]:
    """A NumPy array at the same addresses. It is never read, so they may be a GPU's."""
    interface = {
        "version": 3,
        "data": (view.address, True),
        "typestr": f"V{view.dtype.itemsize}",
        "shape": view.shape,
        "strides": view.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share(one: np.ndarray[Any, Any], other: np.ndarray[Any, Any]) -> bool:
    try:
        return bool(np.shares_memory(one, other, max_work=_MAX_OVERLAP_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def has_aligned_strides(view: View) -> bool:
    return view.dense or all(stride % view.dtype.itemsize == 0 for stride in layout(view))
