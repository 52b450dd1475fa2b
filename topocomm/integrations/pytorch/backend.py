"""`Backend`: what topocomm does for one process group. Its public methods are torch's `c10d` operators."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from topocomm import config
from topocomm.api import base
from topocomm.config import EXACT
from topocomm.errors import ArgumentError
from topocomm.integrations.pytorch.operations import (
    COPY,
    MultiTensorOperation,
    Operation,
    Reduction,
    SparseSum,
    reduction_of,
)
from topocomm.integrations.pytorch.router import SEVERAL, OperationsOrReason, Router
from topocomm.integrations.pytorch.tensors import Tensors
from topocomm.integrations.pytorch.work import Work
from topocomm.text import checked_root

Lists = Sequence[Tensors]


class Backend(Router):
    """Turns the arguments of each collective into operations, which its `Router` then runs."""

    def all_reduce(
        self, tensors: Tensors, _: Any, op: Any, indices: Any, is_async: bool = True, timeout: int = -1
    ) -> Work | None:
        tensor = tensors[0]
        operations: OperationsOrReason
        if isinstance(how := reduction_of(op, tensor.dtype), str):
            operations = how
        elif tensor.is_sparse:
            is_sum = how.op in ("sum", "avg") and how.factor is None and len(tensors) == 1
            operations = [SparseSum(tensor, how)] if is_sum else "it is sparse"
        elif len(tensors) == 1:
            operations = [Operation(base.ALL_REDUCE, how, tensors, tensors)]
        else:
            operations = (
                SEVERAL
                if how.op == "avg"
                else [MultiTensorOperation(Operation(base.ALL_REDUCE, how, own := [tensor], own), tensors)]
            )
        is_average = not isinstance(how, str) and how.op == "avg"
        return self._run("all_reduce", operations, tensors, tensors, is_async, timeout, gloo_copies=is_average)

    def all_reduce_coalesced(
        self, tensors: Tensors, _: Any, op: Any, is_async: bool = True, timeout: int = -1
    ) -> Work | None:
        # In one call, unless a narrow wire would give a small tensor its neighbour's scale.
        is_exact = (config.variable("TOPOCOMM_WIRE") or EXACT) == EXACT
        runs = [list(run) for _, run in groupby(tensors, lambda each: each.dtype if is_exact else id(each))]
        operations = _reducing(
            op, [run[0] for run in runs], lambda at, how: Operation(base.ALL_REDUCE, how, runs[at], runs[at])
        )
        return self._run("all_reduce", operations, tensors, tensors, is_async, timeout, gloo_copies=True)

    def reduce(
        self, tensors: Tensors, _: Any, op: Any, root: int, position: int, is_async: bool = True, timeout: int = -1
    ) -> Work | None:
        operations = _reducing(op, tensors, lambda _, how: self._operations.reduce(tensors, how, root))
        return self._run("reduce", operations if len(tensors) == 1 else SEVERAL, tensors, tensors, is_async, timeout)

    def broadcast(
        self, tensors: Tensors, _: Any, root: int, position: int, is_async: bool = True, timeout: int = -1
    ) -> Work | None:
        operations: OperationsOrReason = [self._operations.broadcast(tensors, root)]
        if len(tensors) > 1:
            own = [tensors[checked_root(position, len(tensors), "rootTensor")]]
            operations = [MultiTensorOperation(Operation(base.BROADCAST, COPY, own, own, root), tensors)]
        return self._run("broadcast", operations, tensors, tensors, is_async, timeout)

    def all_gather(
        self, outputs: Lists, inputs: Tensors, _: Any, is_async: bool = True, timeout: int = -1
    ) -> Work | None:
        is_one = len(inputs) == len(outputs) == 1
        operations: OperationsOrReason = (
            [self._operations.all_gather(outputs[0], inputs[0], True)] if is_one else SEVERAL
        )
        return self._run("all_gather", operations, inputs, _joined(outputs), is_async, timeout, gloo_copies=True)

    def all_gather_coalesced(self, outputs: Lists, inputs: Tensors, _: Any, is_async: bool = True) -> Work | None:
        """`outputs` has a list for each rank."""
        _check_lengths(inputs, *outputs)
        operations = [
            self._operations.all_gather(parts, each, True) for each, *parts in zip(inputs, *outputs, strict=True)
        ]
        return self._run("all_gather", operations, inputs, _joined(outputs), is_async, -1, gloo_copies=True)

    def all_gather_single(
        self, output: Any, tensor: Any, _: Any, is_async: bool = True, timeout: int = -1
    ) -> Work | None:
        operations = [self._operations.all_gather([output], tensor, False)]
        return self._run("all_gather", operations, [tensor], [output], is_async, timeout, gloo_copies=True)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, _: Any, is_async: bool = True
    ) -> Work | None:
        _check_lengths(inputs, outputs)
        operations = [
            self._operations.all_gather([output], each, False) for output, each in zip(outputs, inputs, strict=True)
        ]
        return self._run("all_gather", operations, inputs, outputs, is_async, -1, gloo_copies=True)

    def gather(
        self, outputs: Lists, inputs: Tensors, _: Any, root: int, is_async: bool = True, timeout: int = -1
    ) -> Work | None:
        operations: OperationsOrReason = (
            [self._operations.gather(_joined(outputs), inputs[0], root, True)] if len(inputs) == 1 else SEVERAL
        )
        return self._run("gather", operations, inputs, _joined(outputs), is_async, timeout, gloo_copies=True)

    def gather_single(
        self, output: Any, tensor: Any, _: Any, root: int, is_async: bool = True, timeout: int = -1
    ) -> Work | None:
        operations = [self._operations.gather([output], tensor, root, False)]
        return self._run("gather", operations, [tensor], operations[0].outputs, is_async, timeout, gloo_copies=True)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Lists, _: Any, op: Any, is_async: bool = True, timeout: int = -1
    ) -> Work | None:
        _check_lengths(inputs, outputs)
        operations = _reducing(
            op, outputs, lambda at, how: self._operations.reduce_scatter(outputs[at], inputs[at], how, True)
        )
        return self._run("reduce_scatter", operations, _joined(inputs), outputs, is_async, timeout, gloo_copies=True)

    def reduce_scatter_single(
        self, output: Any, tensor: Any, _: Any, op: Any, is_async: bool = True, timeout: int = -1
    ) -> Work | None:
        return self.reduce_scatter_single_coalesced([output], [tensor], _, op, is_async, timeout)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, _: Any, op: Any, is_async: bool = True, timeout: int = -1
    ) -> Work | None:
        _check_lengths(inputs, outputs)
        operations = _reducing(
            op, outputs, lambda at, how: self._operations.reduce_scatter(outputs[at], [inputs[at]], how, False)
        )
        return self._run("reduce_scatter", operations, inputs, outputs, is_async, timeout, gloo_copies=True)

    def scatter(
        self, outputs: Tensors, inputs: Lists, _: Any, root: int, is_async: bool = True, timeout: int = -1
    ) -> Work | None:
        operations: OperationsOrReason = (
            [self._operations.scatter(outputs[0], _joined(inputs), root)] if len(outputs) == 1 else SEVERAL
        )
        return self._run("scatter", operations, _joined(inputs), outputs, is_async, timeout)

    def all_to_all(
        self, outputs: Tensors, inputs: Tensors, _: Any, is_async: bool = True, timeout: int = -1
    ) -> Work | None:
        return self._run(
            "all_to_all",
            [self._operations.all_to_all(outputs, inputs)],
            inputs,
            outputs,
            is_async,
            timeout,
            gloo_copies=True,
        )

    def all_to_all_single(
        self,
        output: Any,
        tensor: Any,
        _: Any,
        received: list[int],
        sent: list[int],
        is_async: bool = True,
        timeout: int = -1,
    ) -> Work | None:
        operations = [self._operations.all_to_all_single(output, tensor, received, sent)]
        return self._run("all_to_all", operations, [tensor], [output], is_async, timeout)


def _reducing(op: Any, examples: Tensors, make: Callable[[int, Reduction], Operation]) -> OperationsOrReason:
    """An operation for each example's position and type."""
    reductions = [reduction_of(op, each.dtype) for each in examples]
    if reasons := [each for each in reductions if isinstance(each, str)]:
        return reasons[0]
    return [make(at, how) for at, how in enumerate(reductions) if not isinstance(how, str)]


def _check_lengths(first: Sequence[Any], *others: Sequence[Any]) -> None:
    if any(len(each) != len(first) for each in others):
        raise ArgumentError("The lists of inputs and of outputs need the same length.")


def _joined(lists: Lists) -> list[Any]:
    return [tensor for each in lists for tensor in each]
