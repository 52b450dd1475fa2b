"""Converts the arguments of a call that the C core could not read, and has the core apply its rules to them."""

import array
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from topocomm.collectives import Collective
from topocomm.core import _native
from topocomm.errors import ArgumentError, ArgumentTypeError, MismatchError, TopocommError
from topocomm.group import mistakes, refusals
from topocomm.group.description import IN_BYTES, UNCHANGED
from topocomm.runtime import arithmetic, records, regions
from topocomm.runtime.arithmetic import DType
from topocomm.runtime.arrays import View
from topocomm.runtime.buffers import Buffers
from topocomm.runtime.executor import CODES, CallFields, CallKey
from topocomm.runtime.regions import Region
from topocomm.text import checked_root, counted, whole_number


@dataclass
class Call:
    """A call that is ready to be prepared and launched. Lists have an entry for each local rank."""

    key: CallKey
    # The shape on which the ranks must agree, and the rows of each segment as 64-bit integers.
    shape: tuple[int, ...]
    rows: bytes
    has_counts: bool
    streams: list[int]
    # These three are known once the outputs have been read. `views` keeps the arrays alive.
    nbytes: int = 0
    regions: list[Region] = field(default_factory=list)
    views: Sequence[View | None] = ()


class Arguments:
    """One call's. It is the C core's `Converter`, whose positions count the inputs and then the outputs."""

    def __init__(
        self,
        reader: "Reader",
        collective: Collective,
        op: Any,
        root: Any,
        arrays: Any,
        out: Any,
        counts: Any,
        stream: Any,
    ) -> None:
        self._reader, self._collective, is_scatter = reader, collective, collective is Collective.SCATTER
        mistakes.check_op_and_root(collective, op, root)
        root = checked_root(root, reader.size) if collective.rooted else None
        self._has_only_output = is_scatter and arrays is None and root not in reader.ranks
        arrays = reader.listed("arrays", out if self._has_only_output else arrays, is_scatter)
        self._out = None if out is None else reader.listed_outputs(collective, root, out)
        only = root if is_scatter and reader.takes_lists else None
        self.arrays: Sequence[object] = arrays if only is None else [arrays[only]] * reader.size
        streams, role = reader.buffers.streams(self.arrays, stream), "output" if self._has_only_output else "array"
        positions = range(len(self.arrays)) if only is None else [only]
        self._inputs = [reader.view(self.arrays[each], each, streams[each], role) for each in positions]
        self._inputs *= len(self.arrays) // len(positions)
        self._outputs: list[View | None] = [None] * len(self.arrays)
        self._counts = _whole_numbers(counts, reader.takes_lists and collective is Collective.ALL_TO_ALL)
        self._numbers: dict[object, int] = {(): 0}
        self._for_core = (CODES[collective], root or 0, list(map(self._converted, self._inputs)), self._has_only_output)
        rows, length = reader.dispatcher.parse_inputs(self, *self._for_core, self._counts)
        shape, dtype = (*array.array("q", length), *self._inputs[0].shape[1:]), self._inputs[0].dtype
        own_fields: CallFields = ()
        if records.is_structured(dtype):
            if collective.reduces:
                raise ArgumentTypeError(
                    f'A structured array cannot be reduced. Reduce each field, as in comm.{collective}(a["x"]).'
                )
            own_fields = ("type", records.layout(dtype)), (IN_BYTES, True)
            shape, dtype = records.shape_in_bytes(shape, dtype), records.BYTE
        chosen = arithmetic.choose(dtype, op, reader.deterministic) if collective.reduces else arithmetic.COPYING
        op, is_captured = str(op) if collective.reduces else "sum", reader.buffers.are_captured(streams)
        key = CallKey(collective, op, root, dtype, chosen, 0, False, is_captured, own_fields)
        self.call = Call(key, shape, rows, counts is not None, streams)

    @property
    def results(self) -> list[Any]:
        return [each and each.array for each in self._outputs]

    def read_outputs(self) -> None:
        """Completes the call, once that has the rows of every segment."""
        call, reader = self.call, self._reader
        is_used, call.nbytes, size_class = reader.dispatcher.parse_outputs(self, *self._for_core, call.rows)
        call.views = views = [each if used else None for each, used in zip(self._views, is_used, strict=True)]
        for position, view in enumerate(views):
            if view and (not view.dense or call.key.own_fields):
                refusals.check_unusual(self._name(position), view, is_output=position >= len(self.arrays))
        if call.key.own_fields:
            views = [view and records.as_bytes(view) for view in views]
        # Other processes cannot know this one's order of memory.
        call.regions = regions.regions_of(views, any_order=self._is_whole and len(self.arrays) == reader.size)
        call.key = call.key._replace(size_class=size_class, is_in_heap=reader.dispatcher.are_in_heap(call.regions))

    def output(self, rank: int, shape: tuple[int, ...]) -> "_native.ConvertedArray":
        view, reader, stream = self._inputs[rank], self._reader, self.call.streams[rank]
        self._result = view._replace(shape=shape)
        if self._out is not None:
            view = reader.view(self._out[rank], rank, stream, "output")
        elif not self._is_whole:
            made = reader.buffers.allocate(self._inputs[0].array, shape, view.dtype, rank, stream)
            view = reader.view(made, rank, stream, "output")
        self._outputs[rank] = view
        return self._converted(view)

    def share_memory(self, first: int, second: int) -> bool:
        one, other = self._views[first], self._views[second]
        return bool(one and other and regions.share_memory(one, other))

    def refuse(self, rule: str, first: int, second: int) -> NoReturn:
        reader, view, rank = self._reader, self._views[first], first % len(self.arrays)
        assert view is not None
        if rule == "overlap":
            raise refusals.of_overlap(self._name(first), self._name(second))
        if rule == "wrong output":
            raise refusals.of_output(self._name(first), view, self._result)
        if rule in ("wrong device", "read-only", "unaligned"):
            raise refusals.of_memory(rule, self._name(first), view, reader.buffers.devices[rank], reader.takes_lists)
        who = reader.ranks[rank], reader.global_ranks[rank], reader.size
        raise refusals.of_inputs(rule, self._collective, self._inputs, first, self._counts, *who)

    @property
    def _is_whole(self) -> bool:
        return not self._collective.splits and not self._collective.concatenates

    @property
    def _views(self) -> list[View | None]:
        return [*self._inputs, *self._outputs]

    def _name(self, position: int) -> str:
        rank = position % len(self.arrays)
        role = "array" if self._views[position] is self._inputs[rank] else "output"
        return f"rank {self._reader.global_ranks[rank]}'s {role}"

    def _converted(self, view: View) -> "_native.ConvertedArray":
        kind, layout = (
            self._numbers.setdefault(each, len(self._numbers)) for each in (view.dtype, regions.layout(view))
        )
        return _converted(view, kind, layout)


class Reader:
    """Reads the arrays of the local ranks, from `first` on. `global_ranks` are what errors call them."""

    dispatcher: _native.Dispatcher

    def __init__(
        self,
        buffers: Buffers,
        first: int,
        global_ranks: Sequence[int],
        size: int,
        takes_lists: bool,
        deterministic: bool,
        is_pair: bool,
    ) -> None:
        self.buffers, self.ranks, self.global_ranks = buffers, range(first, first + len(global_ranks)), global_ranks
        self.size, self.takes_lists, self.deterministic = size, takes_lists, deterministic
        self._is_pair = is_pair

    def check_transfer(self, array: object, stream: object, is_output: bool) -> tuple[View, int]:
        """The array and the stream of a send or a receive that no pair checks."""
        (handle,) = self.buffers.streams([array], stream)
        view = self.view(array, 0, handle, "array", is_transfer=True)
        self._check_memory(f"rank {self.global_ranks[0]}'s array", view, self.buffers.devices[0], is_output)
        return view, handle

    def _check_memory(self, subject: str, view: View, device: int | None, is_output: bool) -> None:
        if rule := _native.refusal_of_memory(_converted(view), -1 if device is None else device, is_output):
            raise refusals.of_memory(rule, subject, view, device, self.takes_lists)
        if view.size:
            refusals.check_unusual(subject, view, is_output)

    def listed_outputs(self, collective: Collective, root: int | None, out: object) -> Sequence[object]:
        return self.listed("out", out, may_be_one=not collective.receives(-1, root))

    def output_on_host(self, array: object, position: int, shape: tuple[int, ...]) -> View:
        """For the result of a call on numbers."""
        view, subject = self.view(array, position, 0, "output"), f"rank {self.global_ranks[position]}'s output"
        if view.device is not None:
            raise ArgumentError(f"{subject} is on a GPU, but numbers stay on the host. Leave out= out. {UNCHANGED}")
        self._check_memory(subject, view, None, is_output=True)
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
            view = self.buffers.view(array, position, stream)
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            if isinstance(error, TopocommError) and not isinstance(error, ArgumentTypeError):
                raise
            subject = f"rank {self.global_ranks[position]}'s {role}, a {type(array).__name__},"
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


def _converted(view: View, kind: int = 0, layout: int = 0) -> "_native.ConvertedArray":
    itemsize, device = view.dtype.itemsize, -1 if view.device is None else view.device
    # Records move as bytes.
    alignment = 1 if records.is_structured(view.dtype) else itemsize
    return view.address, tuple(view.shape), kind, itemsize, alignment, device, view.writable, layout


def _whole_numbers(counts: Any, may_be_nested: bool) -> list[Any] | None:
    def is_list(value: Any) -> bool:
        return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0

    def flat(values: Any) -> list[int]:
        try:
            return [int(operator.index(each)) for each in values]
        except TypeError:
            raise ArgumentTypeError(f"counts is {values!r}. Pass a list of integers, one for each rank.") from None

    if counts is None:
        return None
    return list(map(flat, counts)) if may_be_nested and is_list(counts) and any(map(is_list, counts)) else flat(counts)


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
