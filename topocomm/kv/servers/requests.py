"""Reads the parts of a request that touch values. Nothing in it is trusted until it has been checked here."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from topocomm.documents import Field
from topocomm.errors import ArgumentError
from topocomm.kv.checkpoint import IDS
from topocomm.kv.compression import Compression
from topocomm.kv.history import NamedCall
from topocomm.kv.keys import ID, LAST_PUSH, MOST_KEYS, STATES, VALUES, Array, Edit, Spec, are_distinct
from topocomm.kv.optimizers import Optimizer
from topocomm.kv.rules import compression_in
from topocomm.kv.table import Table
from topocomm.runtime.arithmetic import DType

_KINDS = ("push", "set", "states", "delete", "evict")
_BYTE = np.dtype(np.uint8)


class Gradient(NamedTuple):
    """A push to one key. A dense one may be in several `blocks`. With `compression`, the only one has packed codes."""

    spec: Spec
    ids: Array | None
    blocks: Sequence[Array]
    compression: Compression | None
    optimizer: Optimizer | None

    def decoded(self) -> Sequence[Array]:
        if (compression := self.compression) is None:
            return self.blocks
        wide = compression.decode(compression.unpack(self.blocks[0], self.spec.size), self.spec.wide)
        return [wide.astype(self.spec.dtype, copy=False)]


class Write(NamedTuple):
    """An edit with a `call` is skipped if it is a repeat."""

    place: int
    what: Gradient | Edit
    call: NamedCall | None = None


class Put(NamedTuple):
    """A part of a key that is being made or loaded. New states have the place of their key, and their epoch."""

    place: int
    spec: Spec
    counters: Mapping[str, int]
    ids: Array | None
    planes: dict[int, Array]


class Read(NamedTuple):
    """Whole rows of one plane. For a dense key, that is the only row."""

    table: Table
    plane: int
    rows: slice

    @property
    def nbytes(self) -> int:
        dtype, width = (ID, 1) if self.plane == IDS else self.table.spec.row_of(self.plane)
        return int(self.rows.stop - self.rows.start) * width * dtype.itemsize


def count_in(field: Field) -> int:
    return field.integer(0, 2**63)


def writes_in(field: Field, arrays: Sequence[Array], tables: Mapping[int, Table]) -> list[Write]:
    """Those to places that are not there are left out."""
    found = []
    for entry, own in _with_arrays(field, arrays):
        if (table := tables.get(place := count_in(entry["place"]))) is None:
            continue
        kind, spec = entry["kind"].choice(_KINDS), table.spec
        if not spec.is_table and kind not in ("push", "states"):
            entry["kind"].refuse("push or states, for a key that is not a table")
        ids = _distinct_ids(own) if spec.is_table and kind != "evict" else None
        count = spec.size * (1 if ids is None else len(ids))
        if kind == "push":
            if (compression := compression_in(entry["compression"])) and (spec.is_table or not spec.is_float):
                entry["compression"].refuse("null, for this key")
            if compression:
                blocks = [_take(own, _BYTE, compression.packed_length(count))]
            else:
                blocks = [_take(own, spec.dtype) for _ in range(1 if spec.is_table else len(own))]
                if sum(map(len, blocks)) != count:
                    raise ArgumentError(f"A push to {spec} does not have {count} values.")
            optimizer = entry["optimizer"].optional(Optimizer.parse) if spec.is_table else None
            found.append(Write(place, Gradient(spec, ids, blocks, compression, optimizer)))
        else:
            numbers = {"set": (VALUES,), "states": STATES[: len(own)]}.get(kind, ())
            planes = [_take(own, spec.row_of(each)[0], count) for each in numbers]
            edit = Edit(kind, spec, ids, planes, count_in(entry["number"]))  # type: ignore[arg-type]
            found.append(Write(place, edit, entry["call"].optional(NamedCall.parse)))
        _check_none_left(own)
    return found


def pulls_in(
    field: Field, arrays: Sequence[Array], tables: Mapping[int, Table]
) -> list[tuple[Table, Array | None, bool]] | None:
    """Each pull's table, its ids, and whether it makes missing rows. None if a place is not there."""
    found: list[tuple[Table, Array | None, bool]] = []
    for entry, own in _with_arrays(field, arrays):
        if (table := tables.get(count_in(entry["place"]))) is None:
            return None
        found.append((table, _take(own, ID), entry["create"].flag()) if table.spec.is_table else (table, None, False))
        _check_none_left(own)
    return found


def puts_in(field: Field, arrays: Sequence[Array]) -> list[Put]:
    found = []
    for entry, own in _with_arrays(field, arrays):
        spec = Spec.parse(entry["spec"])
        if spec.is_table and not (spec.is_float and len(spec.shape) == 1 and 0 < spec.size < 2**31):
            entry["spec"].refuse("that of a table of floats")
        ids = _distinct_ids(own) if spec.is_table else None
        numbers = [
            each.integer(VALUES, LAST_PUSH if spec.is_table else STATES[-1]) for each in entry["planes"].elements(4)
        ]
        rows = 1 if ids is None else len(ids)
        planes = {each: _take(own, spec.row_of(each)[0], rows * spec.row_of(each)[1]) for each in numbers}
        counters = {name: count_in(entry[name]) for name in ("step", "pushes", "epoch")}
        found.append(Put(count_in(entry["place"]), spec, counters, ids, planes))
        _check_none_left(own)
    return found


def put_of(put: Put) -> tuple[dict[str, object], list[Array]]:
    """The entry and the arrays that `puts_in` reads."""
    arrays = [*([] if put.ids is None else [put.ids]), *put.planes.values()]
    entry = {"place": put.place, "spec": put.spec.to_dict(), **put.counters, "planes": list(put.planes)}
    return entry | {"arrays": len(arrays)}, arrays


def reads_in(field: Field, tables: Mapping[int, Table]) -> list[Read]:
    found = []
    for entry in field.elements(MOST_KEYS):
        if (table := tables.get(count_in(entry["place"]))) is None:
            entry["place"].refuse("one that this server has")
        plane = entry["plane"].integer(*((IDS, LAST_PUSH) if table.spec.is_table else (VALUES, STATES[-1])))
        first = entry["first"].integer(0, table.header.rows)
        found.append(Read(table, plane, slice(first, entry["end"].integer(first, table.header.rows))))
    return found


def array_count(field: Field) -> int:
    """How many arrays these entries have."""
    return sum(count_in(each["arrays"]) for each in field.elements(MOST_KEYS))


def _with_arrays(field: Field, arrays: Sequence[Array]) -> Iterator[tuple[Field, list[Array]]]:
    end = 0
    for entry in field.elements(MOST_KEYS):
        yield entry, list(arrays[end : (end := end + count_in(entry["arrays"]))])
    if end != len(arrays):
        raise ArgumentError(f"The request has {len(arrays)} arrays, and lists {end}.")


def _take(arrays: list[Array], dtype: DType, count: int | None = None) -> Array:
    if not arrays or len(arrays[0]) % dtype.itemsize or count not in (None, len(arrays[0]) // dtype.itemsize):
        raise ArgumentError(f"An array of the request is missing, or is not {dtype}[{'' if count is None else count}].")
    # Ids go to C code, which needs them aligned. NumPy takes the values as they lie.
    array: Array = np.require(arrays.pop(0).view(dtype), requirements="A" if dtype == ID else None)
    return array


def _distinct_ids(arrays: list[Array]) -> Array:
    if not are_distinct(ids := _take(arrays, ID)):
        raise ArgumentError("An id repeats in a write.")
    return ids


def _check_none_left(arrays: list[Array]) -> None:
    if arrays:
        raise ArgumentError("An entry of the request has too many arrays.")
