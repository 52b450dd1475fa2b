"""PyTorch's operations as calls of a communicator. Making one checks this rank's arguments, and moves nothing.

Calls that only move data count in bytes, since the original back ends compare no types between ranks.
"""

import array
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from topocomm.api import base
from topocomm.errors import ArgumentError, MismatchError
from topocomm.group.group import Group
from topocomm.integrations.pytorch import cpp_objects
from topocomm.integrations.pytorch import tensors as staging
from topocomm.integrations.pytorch.tensors import BYTES, Tensors, is_one_array, is_plain, type_of
from topocomm.runtime.arithmetic import DType
from topocomm.text import checked_root, counted, format_size

_KINDS = dist.ReduceOp.RedOpType
_NAMES = {each.value: name for name, each in _KINDS.__members__.items()}
_PREMULTIPLIED = _KINDS.PREMUL_SUM.value
_OPS = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max", "PREMUL_SUM": "sum"}


class Reduction(NamedTuple):
    op: str
    dtype: DType
    # What each rank multiplies its input by.
    factor: Any = None


COPY = Reduction("sum", BYTES)
_reductions: dict[tuple[int, Any], Reduction | str] = {}


def sum_of(dtype: Any) -> Reduction | None:
    return None if (known := type_of(dtype)) is None else Reduction("sum", known)


def reduction_of(boxed_op: Any, dtype: Any) -> Reduction | str:
    """The reduction for one of torch's ops on this type, or else why topocomm has none."""
    kind = cpp_objects.kind_of(boxed_op)
    if (found := _reductions.get((kind, dtype))) is None:
        name, known = _NAMES.get(kind, str(kind)), type_of(dtype)
        is_undefined = (dtype.is_complex and name != "SUM") or (
            name in ("AVG", "PREMUL_SUM") and not dtype.is_floating_point
        )
        has_it = name in _OPS and known is not None and not is_undefined
        found = Reduction(_OPS[name], known or BYTES) if has_it else f"topocomm has no {name} of {dtype}"
        _reductions[kind, dtype] = found
    if kind == _PREMULTIPLIED and not isinstance(found, str):
        return found._replace(factor=cpp_objects.factor_of(boxed_op))
    return found


class Operation:
    """One collective. It reads `inputs` and writes `outputs`, each as one array. In place, they are the same list."""

    __slots__ = ("_source", "_target", "code", "counts", "how", "inputs", "is_direct", "outputs", "root")

    def __init__(
        self,
        code: int,
        how: Reduction,
        inputs: Tensors,
        outputs: Tensors,
        root: int | None = None,
        counts: Any = None,
        may_overlap: bool = False,
    ) -> None:
        self.code, self.how, self.inputs, self.outputs, self.root, self.counts = (
            code,
            how,
            inputs,
            outputs,
            root,
            counts,
        )
        # The tensors themselves, where the communicator can take them as they are.
        self._target = self._source = outputs[0] if is_one_array(outputs) else None
        if inputs is not outputs:
            is_usable = (
                is_one_array(inputs) and how.factor is None and (may_overlap or not _overlap(inputs[0], self._target))
            )
            self._source = inputs[0] if is_usable else None
        # Whether nothing is left for Python to do once the call has started.
        self.is_direct = (
            (self._target is not None or not outputs)
            and (self._source is not None or not inputs)
            and how.factor is None
        )

    def allocate(self) -> None:
        if self._target is None and self.outputs:
            self._target = staging.scratch(self.outputs)
        if self._source is None and self.inputs:
            self._source = self._target if self.inputs is self.outputs else staging.scratch(self.inputs)

    def keep_memory(self) -> None:
        """For a call that outlasts its caller: holds on to the memory, whatever is assigned to the tensors' `data`."""
        aliases = {id(each): each.detach() for each in (*self.inputs, *self.outputs)}
        self._source, self._target = (aliases.get(id(each), each) for each in (self._source, self._target))
        is_in_place, self.outputs = self.inputs is self.outputs, [aliases[id(each)] for each in self.outputs]
        self.inputs = self.outputs if is_in_place else [aliases[id(each)] for each in self.inputs]

    def run(self, group: Group, is_async: bool = False) -> Any:
        """Only one that `is_direct` may be asynchronous, and then this gives the communicator's `Work`."""
        source, target, (op, dtype, factor) = self._source, self._target, self.how
        if not self.is_direct:
            if self.inputs and source is not self.inputs[0]:
                staging.read(source, self.inputs)
            if factor is not None:
                staging.scale(source, self.inputs[0], factor)
        array = None if source is None else staging.memory(source, dtype)
        out = None if target is None or self.inputs is self.outputs else staging.memory(target, dtype)
        work = group.dispatcher.call(self.code, op, self.root, array, out, self.counts, None, is_async)
        if not self.is_direct and self.outputs and target is not self.outputs[0]:
            staging.write(self.outputs, target)
        return work


class Exchange(Operation):
    """An all-to-all whose ranks first tell each other how many bytes they send to each, and expect of each."""

    __slots__ = ("_sizes",)

    def __init__(self, outputs: Tensors, inputs: Tensors, sent: Sequence[int], expected: Sequence[int]) -> None:
        super().__init__(base.ALL_TO_ALL, COPY, inputs, outputs)
        self._sizes, self.is_direct = [*sent, *expected], False

    def run(self, group: Group, is_async: bool = False) -> Any:
        size, global_ranks = group.size, group.members.global_ranks
        every = array.array(
            "q", group.all_gather_bytes(bytes(array.array("q", self._sizes)), "all_to_all with split sizes")
        )
        if min(every) != max(every):
            self.counts = self._sizes[:size]
            for sender, receiver in ((one, other) for one in range(size) for other in range(size)):
                sent, expected = every[2 * size * sender + receiver], every[2 * size * receiver + size + sender]
                if sent != expected:
                    raise MismatchError(
                        f"all_to_all: rank {global_ranks[sender]} sends {sent} bytes to rank "
                        f"{global_ranks[receiver]}, whose split sizes expect {expected}. No tensor was changed."
                    )
        return super().run(group)


class SparseSum(Operation):
    """The all-reduce of a sparse tensor. It gathers only the rows that the ranks have touched."""

    def __init__(self, tensor: Any, how: Reduction) -> None:
        super().__init__(base.ALL_REDUCE, how, (), ())
        self._source, self.is_direct = tensor, False

    def run(self, group: Group, is_async: bool = False) -> Any:
        tensor: Any = self._source
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            own = tensor.coalesce()
            indices, values = own.indices().t().contiguous(), own.values().contiguous()
            counts, kinds = zip(
                *group.all_gather(
                    [len(values), f"{own.dtype}{list(own.shape)}, {own.sparse_dim()}"], "sparse all_reduce"
                ),
                strict=True,
            )
            if len(set(kinds)) > 1:
                raise MismatchError(
                    f"all_reduce: this rank's sparse tensor is {own.dtype}{list(own.shape)}, and another's differs."
                )
            gathered = [each.new_empty(sum(counts), *each.shape[1:]) for each in (indices, values)]
            for part, whole in zip((indices, values), gathered, strict=True):
                stated = [count * math.prod(part.shape[1:]) * part.element_size() for count in counts]
                Operation(base.ALL_GATHER, COPY, [part], [whole], counts=stated).run(group)
            # Every rank adds the rows up in the same order.
            total = torch.sparse_coo_tensor(gathered[0].t(), gathered[1], own.shape, check_invariants=False).coalesce()
            tensor.copy_(total / group.size if self.how.op == "avg" else total)


class MultiTensorOperation(Operation):
    """An all-reduce or a broadcast of several tensors on the CPU, as gloo has. Each gets the result."""

    def __init__(self, operation: Operation, tensors: Tensors) -> None:
        """`operation` works in place on one of the `tensors`."""
        if len({(each.dtype, each.shape) for each in tensors}) > 1:
            raise ArgumentError("The tensors of one rank need the same type and shape.")
        super().__init__(operation.code, operation.how, operation.inputs, operation.outputs, operation.root)
        self._others, self.is_direct = [each for each in tensors if each is not operation.inputs[0]], False

    def run(self, group: Group, is_async: bool = False) -> Any:
        (own,) = self.outputs
        combine = {"prod": torch.mul, "min": torch.minimum, "max": torch.maximum}.get(self.how.op, torch.add)
        with torch.inference_mode():
            for other in self._others if self.code == base.ALL_REDUCE else ():
                combine(own, other, out=own)
            super().run(group)
            for other in self._others:
                other.copy_(own)


class Operations:
    """Makes the operations of one rank of a group."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size

    def reduce(self, tensors: Tensors, how: Reduction, root: int) -> Operation:
        is_root = checked_root(root, self._size) == self._rank
        return Operation(base.REDUCE, how, tensors, tensors if is_root else (), root)

    def broadcast(self, tensors: Tensors, root: int) -> Operation:
        operation = Operation(base.BROADCAST, COPY, tensors, tensors, checked_root(root, self._size))
        if root == self._rank and not operation.is_direct:
            # Nothing is written back, as the elements of the root's tensor may share memory.
            return Operation(base.BROADCAST, COPY, tensors, (), root)
        return operation

    def all_gather(self, outputs: Tensors, tensor: Any, is_list: bool) -> Operation:
        """Into one output for all, or a list with one for each rank."""
        counts, is_in_place = self._parts(outputs, tensor, is_list, 1)
        return _staged_if_need_be(Operation(base.ALL_GATHER, COPY, [tensor], outputs, None, counts, is_in_place))

    def gather(self, outputs: Tensors, tensor: Any, root: int, is_list: bool) -> Operation:
        if checked_root(root, self._size) != self._rank:
            return Operation(base.GATHER, COPY, [tensor], (), root)
        counts, is_in_place = self._parts(outputs, tensor, is_list, 1)
        _check_even("gather", counts)
        return _staged_if_need_be(Operation(base.GATHER, COPY, [tensor], outputs, root, None, is_in_place))

    def reduce_scatter(self, output: Any, inputs: Tensors, how: Reduction, is_list: bool) -> Operation:
        counts, is_in_place = self._parts(inputs, output, is_list, how.dtype.itemsize)
        return _staged_if_need_be(Operation(base.REDUCE_SCATTER, how, inputs, [output], None, counts, is_in_place))

    def scatter(self, output: Any, inputs: Tensors, root: int) -> Operation:
        if checked_root(root, self._size) != self._rank:
            return Operation(base.SCATTER, COPY, (), [output], root)
        counts, is_in_place = self._parts(inputs, output, True, 1)
        _check_even("scatter", counts)
        return _staged_if_need_be(Operation(base.SCATTER, COPY, inputs, [output], root, None, is_in_place))

    def all_to_all(self, outputs: Tensors, inputs: Tensors) -> Operation:
        for each in (outputs, inputs):
            self._check_list(each, inputs[0])
        return Exchange(outputs, inputs, [each.nbytes for each in inputs], [each.nbytes for each in outputs])

    def all_to_all_single(self, output: Any, tensor: Any, received: Sequence[int], sent: Sequence[int]) -> Operation:
        _check_alike(output, tensor)
        sizes = self._split(tensor, sent, "input"), self._split(output, received, "output")
        return Exchange([output], [tensor], *sizes)

    def _split(self, tensor: Any, rows: Sequence[int], role: str) -> list[int]:
        """The bytes of a tensor that belong to each rank."""
        length = len(tensor) if tensor.dim() else 1
        rows = rows or [length // self._size] * self._size
        if len(rows) != self._size or min(rows) < 0 or sum(rows) != length:
            parts = f"{list(rows)} for {counted(self._size, 'rank')}"
            raise ArgumentError(f"The {role} has {counted(length, 'row')}, which do not split into {parts}.")
        return [each * tensor.nbytes // max(1, length) for each in rows]

    def _check_list(self, tensors: Tensors, like: Any) -> None:
        if len(tensors) != self._size:
            raise ArgumentError(
                f"A list has {counted(len(tensors), 'tensor')}, but the group has {counted(self._size, 'rank')}."
            )
        for each in tensors:
            _check_alike(each, like)

    def _parts(self, whole: Tensors, own: Any, is_list: bool, itemsize: int) -> tuple[list[int] | None, bool]:
        """The items of each rank's part unless those are even, and whether `own` is this rank's part of the whole."""
        if is_list:
            self._check_list(whole, own)
            counts = [each.nbytes // itemsize for each in whole]
            if whole[self._rank].nbytes == own.nbytes:
                return counts if len(set(counts)) > 1 else None, False
            problem = f"its part of the list has {whole[self._rank].numel()}"
        else:
            _check_alike(whole[0], own)
            if whole[0].nbytes == self._size * own.nbytes:
                return None, own.data_ptr() == whole[0].data_ptr() + self._rank * own.nbytes
            problem = f"the tensor for all {self._size} ranks has {whole[0].numel()}"
        raise ArgumentError(f"This rank's tensor has {counted(own.numel(), 'element')}, but {problem}.")


def _staged_if_need_be(operation: Operation) -> Operation:
    """A group of one rank has lists of one tensor, which are not taken for arrays unless they are plain."""
    if not all(map(is_plain, (*operation.inputs, *operation.outputs))):
        operation._source = operation._target = None
        operation.is_direct = False
    return operation


def _overlap(one: Any, other: Any) -> bool:
    return other is not None and -one.nbytes < one.data_ptr() - other.data_ptr() < other.nbytes


def _check_alike(one: Any, other: Any) -> None:
    if one.dtype != other.dtype or one.device != other.device:
        raise ArgumentError(
            f"One tensor is of {one.dtype} on {one.device}, and another of {other.dtype} on {other.device}."
        )


def _check_even(name: str, counts: Sequence[int] | None) -> None:
    if counts:
        sizes = f"from {format_size(min(counts))} to {format_size(max(counts))}"
        raise ArgumentError(f"The tensors of a {name} need one size, but have {sizes}.")
