"""Reads the arguments of the store's calls into pushes and pulls. It raises before anything has been changed."""

import json
import math
import numbers
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from topocomm.documents import Field
from topocomm.errors import ArgumentError, ArgumentTypeError, UnknownKeyError
from topocomm.kv import values
from topocomm.kv.backend import Backend
from topocomm.kv.keys import INITIALIZERS, Array, Key, Pull, Push, Spec, checked_key, paired, summed_duplicates
from topocomm.kv.values import ArrayReader
from topocomm.runtime import arrays
from topocomm.runtime.arithmetic import named_type
from topocomm.text import check_choice, format_size, whole_number

_TABLE_TYPES = ("float32", "float64", "float16", "bfloat16")
_MOST_METADATA_BYTES = 1 << 20


class Arguments:
    """The arguments of one call."""

    def __init__(self, backend: Backend, reader: ArrayReader) -> None:
        self._backend, self.reader = backend, reader
        self.has_sparse = False
        # Outputs of rows that the back end cannot write itself, each with the array that it writes instead.
        self._staged: list[tuple[Any, Array, Array | None]] = []

    def spec(self, key: Any) -> Spec:
        if (name := checked_key(key)) not in self._backend.catalogue.specs:
            self._backend.refresh()
        if (spec := self._backend.catalogue.specs.get(name)) is None:
            raise UnknownKeyError.of(name)
        return spec

    def dense(self, key: Any) -> Spec:
        if (spec := self.spec(key)).is_table:
            raise ArgumentError(f"{spec.key!r} is a table. Use push with row_ids, and row_sparse_pull.")
        return spec

    def table(self, key: Any) -> Spec:
        if not (spec := self.spec(key)).is_table:
            raise ArgumentError(f"{spec} is not a table, and has no row_ids. Make one with init_table.")
        return spec

    def rows(self, spec: Spec, given: Any, row_ids: Any) -> tuple[Array, Array]:
        """Ids with a row for each, flat and in host memory."""
        ids = self.reader.ids(row_ids)
        (taken,) = self.reader.matching([given], spec, (*ids.shape, *spec.shape), "value")
        return ids.reshape(-1), values.placed(taken, None).reshape(-1, spec.size)

    def pushes(self, key: Any, value: Any, priority: Any, row_ids: Any, is_step: bool = False) -> list[Push]:
        pairs = paired(key, value, "value")
        priorities, every_ids = _one_for_each_key(key, priority, "priorities"), _ids_of_each_key(key, row_ids)
        specs, taken, urgency = dict[Key, Spec](), dict[Key, list[Any]](), dict[Key, int]()
        for (name, given), own_ids, own_priority in zip(pairs, every_ids, priorities, strict=True):
            spec = specs[name] = self.spec(name)
            urgency[name], own = whole_number("priority", own_priority), taken.setdefault(name, [])
            if not spec.is_float and self._backend.catalogue.rules.of(name).optimizer:
                raise ArgumentTypeError(f"An optimizer needs floats, and cannot update {spec}.")
            if spec.is_table and not is_step and self._backend.catalogue.rules.is_stepped(name):
                raise ArgumentError(
                    f"A torch optimizer trains the table {name!r}, so a push has no rule. Call the store's "
                    "set_optimizer, or write rows with set_rows."
                )
            self.has_sparse |= any(map(_is_sparse, given))
            if own_ids is not None:
                own += map(self.rows, [self.table(name)] * len(given), given, _for_each(own_ids, len(given)))
            elif spec.is_table and all(map(_is_sparse, given)):
                own += (self.rows(spec, *_rows_of_sparse(spec, each)) for each in given)
            else:
                whole = [each.to_dense() if _is_sparse(each) else each for each in given]
                own += self.reader.matching(whole, self.dense(name) if spec.is_table else spec, spec.shape, "value")
        # Not in the caller's order, which may differ between workers.
        names = sorted(taken, key=lambda name: (-urgency[name], str(name), isinstance(name, str)))
        return [
            _row_push(specs[name], taken[name]) if specs[name].is_table else Push(specs[name], taken[name])
            for name in names
        ]

    def pulls(self, key: Any, out: Any, row_ids: Any = None) -> list[Pull]:
        """For dense keys, and for tables that have `row_ids`."""
        dense, rows = dict[Key, Pull](), list[Pull]()
        for (name, given), ids in zip(paired(key, out, "out"), _ids_of_each_key(key, row_ids), strict=True):
            if any(map(_is_sparse, given)):
                raise ArgumentTypeError(f"The output of {name!r} is a sparse tensor. Pass a dense one as out.")
            if ids is None:
                taken = self.reader.matching(given, spec := self.dense(name), spec.shape, "output")
                dense[name] = Pull(spec, [*dense[name].outputs, *taken] if name in dense else taken)
            else:
                each_ids = map(self.reader.ids, _for_each(ids, len(given)))
                rows += map(self._row_pull, [self.table(name)] * len(given), each_ids, given)
        # Workers pull rows together, so in one order.
        return [*dense.values(), *sorted(rows, key=lambda each: repr(each.spec.key))]

    def row_pulls(self, key: Any, out: Any, row_ids: Any, create: bool) -> tuple[list[Pull], list[Any]]:
        """For `row_sparse_pull`, with each key's result."""
        pulls, results = [], []
        for name, given, outputs in _rows_asked(key, row_ids, out):
            spec, own = self.spec(name), []
            if not spec.is_table and not spec.shape:
                raise ArgumentError(f"{spec} has no rows.")
            for each, output in zip(given, outputs or [None] * len(given), strict=True):
                ids = self.reader.ids(each)
                if not spec.is_table and (ids >= spec.shape[0]).any():
                    raise ArgumentError(f"row_ids goes beyond the rows of {spec}. For any ids, use init_table.")
                own.append(self.reader.like(each).empty(_shape(spec, ids), spec.dtype) if output is None else output)
                pulls.append(self._row_pull(spec, ids, own[-1], create))
            results.append(own if len(own) > 1 else own[0])
        return pulls, results

    def fill_outputs(self) -> None:
        """Ends the pulls of rows."""
        for out, pulled, positions in self._staged:
            with values.on(device := values.device_of(out)):
                values.copy(out, pulled if positions is None else pulled[values.placed(positions, device)])

    def _row_pull(self, spec: Spec, ids: Array, output: Any, create: bool = True) -> Pull:
        (out,), ids = self.reader.matching([output], spec, _shape(spec, ids), "output"), ids.reshape(-1)
        if not spec.is_table:
            whole = values.empty(spec.shape, spec.dtype, values.device_of(out))
            self._staged.append((out, whole, ids.astype(np.int64)))
            return Pull(spec, [whole])
        if isinstance(out, np.ndarray) and out.flags.c_contiguous:
            return Pull(spec, [out.reshape(len(ids), spec.size)], ids, create)
        self._staged.append((out, rows := np.empty((len(ids), spec.size), spec.dtype), None))
        return Pull(spec, [rows], ids, create)


def table_spec(key: Key, dim: int, initializer: str, scale: float, seed: int | None, dtype: Any) -> Spec:
    seed = zlib.crc32(repr(key).encode()) if seed is None else seed
    check_choice("initializer", initializer, INITIALIZERS)
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    check_choice("type of a table", name, _TABLE_TYPES)
    if whole_number("dim", dim) < 1 or not 0 <= whole_number("seed", seed) < 2**64:
        raise ArgumentError(f"dim is {dim} and seed is {seed}. dim is 1 or more, and seed fits 64 bits.")
    if not isinstance(scale, numbers.Real) or not 0 <= float(scale) < math.inf:
        raise ArgumentError(f"scale is {scale!r}. It must be a number from 0.")
    return Spec(key, (int(dim),), named_type(name), initializer, float(scale), int(seed))


def key_list(keys: Any) -> list[Key] | None:
    if keys is None:
        return None
    return [checked_key(each) for each in (keys if isinstance(keys, list | tuple | range) else [keys])]


def file_name(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"The path is {path!r}. Pass a string or a Path.")
    return os.fsdecode(path)


def checked_metadata(given: Any) -> dict[str, Any]:
    """A copy as it will be loaded."""

    def plain(value: Any, depth: int) -> Any:
        if depth > 32:
            raise ArgumentError("metadata is nested over 32 levels deep.")
        if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
            return {name: plain(each, depth + 1) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return [plain(each, depth + 1) for each in value]
        if isinstance(value := value.item() if isinstance(value, np.generic) else value, str | int | float | None):
            return value
        raise ArgumentTypeError(
            f"metadata holds a {type(value).__name__}. It takes numbers, strings, lists, and dicts with string keys."
        )

    if not isinstance(given, Mapping | None):
        raise ArgumentTypeError(f"metadata is a {type(given).__name__}. Pass a dict.")
    if len(text := json.dumps(plain(given or {}, 0))) > _MOST_METADATA_BYTES:
        raise ArgumentError(f"metadata is over {format_size(_MOST_METADATA_BYTES)}. Keep large arrays as keys.")
    return dict(Field.parse(text, ArgumentError).value)


def _shape(spec: Spec, ids: Array) -> tuple[int, ...]:
    return (*ids.shape, *spec.shape[not spec.is_table :])


def _row_push(spec: Spec, parts: Sequence[tuple[Array, Array]]) -> Push:
    ids, rows = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
    ids, rows = summed_duplicates(ids, rows, spec.wide)
    return Push(spec, [rows], ids)


def _is_sparse(given: Any) -> bool:
    return type(given) is not np.ndarray and arrays.is_tensor(given) and given.is_sparse


def _rows_of_sparse(spec: Spec, gradient: Any) -> tuple[Any, Any]:
    if gradient.sparse_dim() != 1:
        raise ArgumentError(f"The sparse value of {spec.key!r} must be sparse by rows, as an Embedding's gradient is.")
    return gradient._values(), gradient._indices()[0]


def _one_for_each_key(key: Any, given: Any, name: str) -> Sequence[Any]:
    count = len(key) if isinstance(key, list | tuple) else 1
    if isinstance(given, list | tuple) and len(given) != count:
        raise ArgumentError(f"There are {count} keys, so a list of {name} needs one for each.")
    return given if isinstance(given, list | tuple) else [given] * count


def _ids_of_each_key(key: Any, row_ids: Any) -> Sequence[Any]:
    if not isinstance(key, list | tuple):
        return [row_ids]
    if not isinstance(row_ids, list | tuple | None):
        raise ArgumentError(f"There are {len(key)} keys, so row_ids must be a list with an entry for each.")
    return _one_for_each_key(key, row_ids, "row_ids")


def _is_several(row_ids: Any) -> bool:
    """Whether it is a list of arrays, rather than a list of ids."""
    return isinstance(row_ids, list | tuple) and bool(row_ids) and all(getattr(each, "ndim", 0) for each in row_ids)


def _for_each(row_ids: Any, count: int) -> list[Any]:
    listed = list(row_ids) if _is_several(row_ids) else [row_ids]
    if len(listed) not in (1, count):
        raise ArgumentError(
            f"There are {len(listed)} arrays of row_ids for {count}. Pass one for each, or one for all."
        )
    return listed * (count // len(listed))


def _rows_asked(key: Any, row_ids: Any, out: Any) -> Iterator[tuple[Key, list[Any], list[Any] | None]]:
    """Each key with its arrays of ids, and as many outputs if there are any."""
    if row_ids is None:
        raise ArgumentError("row_sparse_pull needs row_ids.")
    keys, every_ids = key if isinstance(key, list | tuple) else [key], _ids_of_each_key(key, row_ids)
    outputs = [None] * len(keys) if out is None else [each for _, each in paired(key, out, "out")]
    for name, ids, own in zip(keys, every_ids, outputs, strict=True):
        yield checked_key(name), _for_each(ids, len(own) if own else len(ids) if _is_several(ids) else 1), own
