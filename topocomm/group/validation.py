"""Checks the arguments of a call that the C core has not taken, and refuses bad ones before anything is written."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from topocomm.collectives import Collective
from topocomm.core import _native
from topocomm.core.structs import c
from topocomm.errors import ArgumentError, ArgumentTypeError, MismatchError, TopocommError
from topocomm.group import memory_checks, mistakes, rows
from topocomm.group.description import IN_BYTES, UNCHANGED
from topocomm.runtime import arithmetic, records, regions
from topocomm.runtime.arithmetic import DType
from topocomm.runtime.arrays import View
from topocomm.runtime.buffers import Buffers
from topocomm.runtime.executor import CallKey, Shown
from topocomm.runtime.regions import Region
from topocomm.text import checked_root, counted, plural, whole_number


@dataclass
class Call:
    """A call whose arguments have been checked. Lists have an entry for each local rank."""

    # Its size class is known once the outputs have been checked.
    key: CallKey
    # The shape on which the ranks must agree, and the rows of each segment.
    shape: tuple[int, ...]
    rows: list[int]
    has_counts: bool
    streams: list[int]
    arrays: Sequence[object]
    example: View
    out: Sequence[object] | None
    # The inputs, then the outputs. None where nothing is read or written.
    views: list[View | None]
    nbytes: int = 0
    regions: list[Region] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)


class Validator:
    """Checks the arguments of the local ranks, from `first` on. `names` are what errors call them."""

    def __init__(
        self,
        buffers: Buffers,
        first: int,
        names: Sequence[int],
        size: int,
        takes_lists: bool,
        deterministic: bool,
        is_pair: bool,
    ) -> None:
        self._buffers, self.ranks, self._names = buffers, range(first, first + len(names)), names
        self.size, self.takes_lists, self._deterministic = size, takes_lists, deterministic
        self._is_pair = is_pair

    def check_inputs(
        self, collective: Collective, op: Any, root: Any, arrays: Any, out: Any, counts: Any, stream: Any
    ) -> Call:
        size, is_scatter = self.size, collective is Collective.SCATTER
        mistakes.check_op_and_root(collective, op, root)
        root = checked_root(root, size) if collective.rooted else None
        # In a scatter, a rank that is not the root may pass only its output.
        is_output = is_scatter and arrays is None and root not in self.ranks
        arrays = self.listed("arrays", out if is_output else arrays, is_scatter)
        out = None if out is None else self.listed_outputs(collective, root, out)
        only = root if is_scatter and self.takes_lists else None
        arrays = arrays if only is None else [arrays[only]] * size
        streams = self._buffers.streams(arrays, stream)
        given = [
            self.view(each, position, streams[position], "output" if is_output else "array")
            if only in (None, position)
            else None
            for position, each in enumerate(arrays)
        ]
        example, *_ = views = [view for view in given if view is not None]
        _check_alike(views, first_axis=int(collective.concatenates))
        shape, dtype = example.shape, example.dtype
        if self.takes_lists:
            lengths = rows.of_all_ranks(collective, [view.shape for view in views], counts, size)
        else:
            lengths = rows.of_one_rank(collective, shape, counts, self.ranks[0], self._names[0], size, is_output)
        if (collective.concatenates and counts is not None) or is_output:
            shape = (c.ANY_LENGTH if collective is Collective.ALL_TO_ALL else sum(lengths), *shape[1:])
        shown: Shown = ()
        if records.is_structured(dtype):
            if collective.reduces:
                raise ArgumentTypeError(
                    f'A structured array cannot be reduced. Reduce each field, as in comm.{collective}(a["x"]).'
                )
            shown = ("type", records.layout(dtype)), (IN_BYTES, True)
            shape, dtype = records.shape_in_bytes(shape, dtype), records.BYTE
        how = arithmetic.choose(dtype, op, self._deterministic) if collective.reduces else arithmetic.COPYING
        is_captured = self._buffers.are_captured(streams)
        op = str(op) if collective.reduces else "sum"
        key = CallKey(collective, op, root, dtype, how, 0, False, is_captured, shown)
        return Call(key, shape, lengths, counts is not None, streams, arrays, example, out, given * 2)

    def check_outputs(self, call: Call) -> None:
        """Completes a call, once it has the rows of every segment."""
        collective, root, dtype, local = call.key.collective, call.key.root, call.example.dtype, len(self.ranks)
        is_whole, views = not collective.splits and not collective.concatenates, call.views
        for position, rank in enumerate(self.ranks):
            view, output, stream = views[position], None, call.streams[position]
            if collective.receives(rank, root):
                shape = rows.output_shape(collective, call.example.shape, call.rows, rank, self.size)
                if call.out is not None:
                    output = self._output(call.out[position], position, stream, shape, dtype)
                elif not is_whole:
                    made = self._buffers.allocate(call.example.array, shape, dtype, position, stream)
                    output = self._output(made, position, stream, shape, dtype)
                else:
                    output = view
            call.results.append(output and output.array)
            if not collective.sends(rank, root):
                views[position] = None
            elif collective is Collective.BROADCAST and view and output and regions.same_elements(view, output):
                output = None
            views[local + position] = output
        row_bytes = math.prod(call.shape[1:]) * call.key.dtype.itemsize

        def may_alias(position: int, source: View, target: View) -> bool:
            if is_whole:
                return regions.same_elements(source, target)
            if collective is Collective.ALL_TO_ALL or not source.dense or not target.dense:
                return False
            part, whole = (target, source) if collective.splits else (source, target)
            return part.address == whole.address + sum(call.rows[: self.ranks[position]]) * row_bytes

        memory_checks.check(views, self._buffers.devices, self._names, may_alias, self.takes_lists)
        if records.is_structured(dtype):
            views = [view and records.as_bytes(view) for view in views]
        # Other processes cannot know this one's order of memory.
        call.regions = regions.regions_of(views, any_order=is_whole and local == self.size)
        nbytes = -(-sum(call.rows) * row_bytes // (self.size if collective is Collective.ALL_TO_ALL else 1))
        call.nbytes = nbytes
        call.key = call.key._replace(size_class=_native.size_class(nbytes, max(call.rows) * row_bytes))

    def check_transfer(self, array: object, stream: object, is_output: bool) -> tuple[View, int]:
        """The array and the stream of a send or a receive that no pair checks."""
        (handle,) = self._buffers.streams([array], stream)
        view = self.view(array, 0, handle, "array", is_transfer=True)
        if view.size and (problem := memory_checks.problem_with(view, self._buffers.devices[0], is_output, False)):
            raise ArgumentError(f"rank {self._names[0]}'s array {problem}. {UNCHANGED}")
        return view, handle

    def listed_outputs(self, collective: Collective, root: int | None, out: object) -> Sequence[object]:
        return self.listed("out", out, may_be_one=not collective.receives(-1, root))

    def output_on_host(self, array: object, position: int, shape: tuple[int, ...]) -> View:
        """For the result of a call on numbers."""
        view, subject = self.view(array, position, 0, "output"), f"rank {self._names[position]}'s output"
        if view.device is not None:
            raise ArgumentError(f"{subject} is on a GPU, but numbers stay on the host. Leave out= out. {UNCHANGED}")
        if problem := memory_checks.problem_with(view, None, True, self.takes_lists):
            raise ArgumentError(f"{subject} {problem}. {UNCHANGED}")
        if view.shape != shape:
            raise MismatchError(f"{subject} is {view.describe()}, but its result has the shape {shape}. {UNCHANGED}")
        return view

    def listed(self, name: str, arrays: object, may_be_one: bool) -> Sequence[object]:
        if not self.takes_lists or (may_be_one and not isinstance(arrays, list | tuple)):
            return [arrays] * len(self.ranks)
        if not isinstance(arrays, list | tuple):
            raise ArgumentTypeError(
                f"{name} must be a list with one array for each rank, not a {type(arrays).__name__}."
            )
        if len(arrays) != self.size:
            raise MismatchError(
                f"{name} has {counted(len(arrays), 'array')}, but the communicator has {counted(self.size, 'rank')}. "
                "Pass one for each."
            )
        return list(arrays)

    def view(self, array: object, position: int, stream: int, role: str, is_transfer: bool = False) -> View:
        try:
            # MPI.IN_PLACE passes for an empty buffer.
            if type(array).__name__ == "InPlaceType":
                raise ArgumentTypeError("it is no array")
            view = self._buffers.view(array, position, stream)
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            if isinstance(error, TopocommError) and not isinstance(error, ArgumentTypeError):
                raise
            subject = f"rank {self._names[position]}'s {role}, a {type(array).__name__},"
            is_no_array = isinstance(error, ArgumentTypeError)
            advice = is_no_array and mistakes.advice_for_array(array, is_transfer or self._is_pair)
            raise ArgumentTypeError(f"{subject} cannot be used: {error}. {advice or ''}".strip()) from None
        if view.dtype.hasobject:
            raise ArgumentTypeError(
                f"arrays of {view.dtype} hold Python objects, which are never pickled. Use numbers, or a structured "
                "type whose fields have fixed sizes."
            )
        if not arithmetic.scalar_of(view.dtype) and not records.is_structured(view.dtype):
            raise ArgumentTypeError(
                f"arrays of {view.dtype} are not supported. Use bool, an integer, float or complex type of up to "
                "64 bits for each part, or bfloat16, in this machine's byte order."
            )
        return view

    def _output(self, array: object, position: int, stream: int, shape: tuple[int, ...], dtype: DType) -> View:
        view = self.view(array, position, stream, "output")
        if view.shape != shape or view.dtype != dtype:
            expected = view._replace(shape=shape, dtype=dtype).describe()
            raise MismatchError(
                f"rank {self._names[position]}'s output is {view.describe()}, but its result is {expected}. "
                f"They need the same shape and type. {UNCHANGED}"
            )
        return view


def _check_alike(views: Sequence[View], first_axis: int) -> None:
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


def shape_and_type(shape: Any, dtype: Any) -> tuple[tuple[int, ...], DType]:
    """The arguments of `empty`."""
    lengths = tuple(whole_number("A length", each) for each in (shape if hasattr(shape, "__iter__") else [shape]))
    if min(lengths, default=0) < 0:
        raise ArgumentError(f"The shape {lengths} has a negative length.")
    try:
        kind = arithmetic.named_type(dtype)
    except (TypeError, ValueError):
        kind = None
    if kind is None or kind.hasobject or not (arithmetic.scalar_of(kind) or records.is_structured(kind)):
        raise ArgumentTypeError(f"dtype is {dtype!r}. Pass a NumPy type that collectives take, or its name.")
    return lengths, kind
