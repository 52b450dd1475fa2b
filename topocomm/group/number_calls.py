"""Collectives on numbers. The hosts gather all the ranks' numbers, and each works the result out by itself.

So a GPU is never waited for, and every rank sees an overflow, or that another rank has passed another type.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from topocomm.collectives import Collective
from topocomm.errors import ArgumentError, MismatchError, TopocommError
from topocomm.group import mistakes
from topocomm.group.arguments import Reader
from topocomm.group.description import NUMBER, UNCHANGED
from topocomm.runtime import scalars
from topocomm.runtime.arrays import View
from topocomm.runtime.executor import CallFields
from topocomm.runtime.flat import HostFlat
from topocomm.runtime.scalars import is_number
from topocomm.text import checked_root, counted

_NEEDS_ROWS = (Collective.REDUCE_SCATTER, Collective.ALL_TO_ALL)
_FROM_ROOT = (Collective.BROADCAST, Collective.SCATTER)


def has_numbers(collective: Collective, given: Any, out: Any, counts: Any, takes_lists: bool) -> bool:
    """Whether the call is one on numbers. A rank that only receives may pass None."""
    if counts is not None or collective in _NEEDS_ROWS or (collective is Collective.SCATTER and out is not None):
        return False
    may_be_none = collective in _FROM_ROOT and out is None
    if isinstance(given, list | tuple) and (takes_lists or collective is Collective.SCATTER):
        may_hold_none = may_be_none and collective is Collective.BROADCAST
        return all(is_number(each) or (may_hold_none and each is None) for each in given)
    return not takes_lists and (is_number(given) or (may_be_none and given is None))


@dataclass
class NumberCall:
    """A call on numbers whose arguments have been checked. Lists have an entry for each local rank."""

    collective: Collective
    op: str
    root: int | None
    reader: Reader
    given: Sequence[Any]
    # What this process adds to those of the others. In a scatter, that is a number for each rank.
    own: list[Any]
    out: Any
    outputs: list[View | None]

    @classmethod
    def checked(
        cls, reader: Reader, collective: Collective, op: Any, root: Any, given: Any, out: Any, stream: Any
    ) -> "NumberCall":
        mistakes.check_op_and_root(collective, op, root)
        root = checked_root(root, reader.size) if collective.rooted else None
        if stream is not None:
            raise ArgumentError("stream= is for arrays on GPUs. Numbers stay on the host, so leave it out.")
        given = reader.listed("arrays", given, may_be_one=False)
        if collective is Collective.SCATTER and not reader.takes_lists:
            own = _to_scatter(given[0], reader.size) if root in reader.ranks else [False] * reader.size
        elif collective is Collective.BROADCAST:
            own = [each if rank == root else False for rank, each in zip(reader.ranks, given, strict=True)]
        else:
            own = list(given)
        if any(each is None for each in own):
            raise ArgumentError("The root passed None. It must pass what it sends: only the other ranks may pass None.")
        own = list(map(scalars.plain, own))
        for each in own if collective.reduces else ():
            scalars.check_op(each, op)
        outputs: list[View | None] = [None] * len(given)
        shape = (reader.size,) if collective.concatenates else ()
        for position, each in enumerate(() if out is None else reader.listed_outputs(collective, root, out)):
            if collective.receives(reader.ranks[position], root):
                outputs[position] = reader.output_on_host(each, position, shape)
        return cls(collective, op, root, reader, given, own, out, outputs)

    @property
    def own_fields(self) -> CallFields:
        op = str(self.op) if self.collective.reduces else None
        return ("collective", self.collective), ("root", self.root), ("type", NUMBER), ("op", op)

    def packed(self) -> bytes:
        return b"".join(map(scalars.pack, self.own))

    def result(self, numbers: Sequence[Any]) -> Any:
        """What the public method returns. `numbers` holds every process's `own`."""
        try:
            results = self._results(numbers)
            for output, result in zip(self.outputs, results, strict=True):
                if output and output.dtype != (dtype := np.asarray(result).dtype):
                    raise MismatchError(f"out is {output.describe()}, but the result is {dtype}. {UNCHANGED}")
        except TopocommError as error:
            raise type(error)(f"{self.collective}: {error}") from None
        for output, result in zip(self.outputs, results, strict=True):
            if output:
                HostFlat().of(output, output.dtype)[...] = result
        if self.reader.takes_lists:
            return results if self.out is None else self.out
        return results[0] if self.out is None or results[0] is None else self.out

    def _results(self, numbers: Sequence[Any]) -> list[Any]:
        collective, root, ranks = self.collective, self.root, self.reader.ranks
        if collective is Collective.SCATTER:
            first = 0 if self.reader.takes_lists else (root or 0) * self.reader.size
            return [numbers[first + rank] for rank in ranks]
        if collective is Collective.BROADCAST:
            return [numbers[root or 0]] * len(ranks)
        if collective.concatenates:
            array = scalars.as_array(numbers)
            return [array.copy() if collective.receives(rank, root) else None for rank in ranks]
        total = scalars.reduce(numbers, self.op)
        return [total if collective.receives(rank, root) else own for rank, own in zip(ranks, self.given, strict=True)]


def _to_scatter(given: Any, ranks: int) -> list[Any]:
    if not isinstance(given, list | tuple) or len(given) != ranks:
        passed = counted(len(given), "number") if isinstance(given, list | tuple) else repr(given)
        raise ArgumentError(
            f"The root passed {passed}. Pass an array, or a list with a number for each of {counted(ranks, 'rank')}."
        )
    return list(given)
