"""What a key holds, and what is pushed to it."""

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from topocomm.documents import Field
from topocomm.errors import ArgumentError, ArgumentTypeError
from topocomm.runtime.arithmetic import TYPE_NAMES, DType, named_type

if TYPE_CHECKING:
    from topocomm.kv.optimizers import Optimizer

Key = int | str
Array = np.ndarray[Any, Any]

INITIALIZERS = ("zeros", "uniform", "normal")
MOST_KEYS = 10_000_000
# The planes of a key: its values, the optimizer's states, the push that last wrote each row, and then any residuals.
VALUES, STATES, LAST_PUSH, RESIDUALS = 0, (1, 2), 3, 4
ID = np.dtype(np.uint64)


class Spec(NamedTuple):
    """A key with its shape and type. A table has an `initializer`, and its `shape` is that of a row."""

    key: Key
    shape: tuple[int, ...]
    dtype: DType
    initializer: str | None = None
    scale: float = 0
    seed: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_table(self) -> bool:
        return self.initializer is not None

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f" or self.dtype.name == "bfloat16"

    @property
    def wide(self) -> DType:
        """The type of its optimizer's state and arithmetic."""
        return np.dtype(np.float64 if self.dtype == np.float64 else np.float32)

    def row_of(self, plane: int) -> tuple[DType, int]:
        """The type and the number of the elements in a row of that plane."""
        return (ID, 1) if plane == LAST_PUSH else (self.wide if plane else self.dtype, self.size)

    def __str__(self) -> str:
        rows = f", a table that starts as {self.initializer} with scale {self.scale:g} and seed {self.seed}"
        return f"{self.key!r} ({self.dtype}{list(self.shape)}{rows * self.is_table})"

    def to_dict(self) -> dict[str, Any]:
        found = {"key": self.key, "shape": list(self.shape), "dtype": self.dtype.name}
        return self._asdict() | found if self.is_table else found

    @classmethod
    def parse(cls, field: Field) -> "Spec":
        return cls(
            key_in(field["key"]),
            tuple(each.integer(0, 2**62) for each in field["shape"].elements(64)),
            named_type(field["dtype"].choice(TYPE_NAMES)),
            field["initializer"].optional(lambda each: each.choice(INITIALIZERS)),
            field["scale"].optional(lambda each: each.number(0, math.inf)) or 0,
            field["seed"].optional(lambda each: each.integer(0, 2**64 - 1)) or 0,
        )


class Push(NamedTuple):
    """What is pushed to one key: an array from each device, or for a table one array, in which no id repeats.

    The step of a torch optimizer brings its current settings as `optimizer`.
    """

    spec: Spec
    values: list[Any]
    ids: Array | None = None
    optimizer: "Optimizer | None" = None


class Pull(NamedTuple):
    """What is read from one key. For a table there is one output, dense and in host memory, with a row for each id."""

    spec: Spec
    outputs: Sequence[Any]
    ids: Array | None = None
    create: bool = True


class Edit(NamedTuple):
    """A write to a key that is not a push. No id repeats.

    `set` has the rows' values in `planes`. `delete` has only ids. `evict` removes the rows that have been idle for
    `number` pushes. `states` has the optimizer's planes and its step, and is only in servers' logs of version 1.
    """

    kind: Literal["set", "states", "delete", "evict"]
    spec: Spec
    ids: Array | None = None
    planes: Sequence[Array] = ()
    number: int = 0
    part_of: "ModuleState | None" = None


class ModuleState(NamedTuple):
    """What a torch module loads, in several edits. `saved_by` is as in a checkpoint's manifest."""

    checksum: str
    saved_by: str | None


def key_in(field: Field) -> Key:
    return field.value if type(field.value) is int else field.text()


def checked_key(key: Any) -> Key:
    if isinstance(key, str):
        return str(key)
    if isinstance(key, bool) or not hasattr(key, "__index__"):
        raise ArgumentTypeError(f"The key is {key!r}. Keys are integers or strings.")
    return int(operator.index(key))


def paired(key: Any, given: Any, name: str) -> list[tuple[Key, list[Any]]]:
    """Each key with its arrays. One key takes an array or a list of them, and a list of keys one of those each."""
    if not isinstance(key, list | tuple):
        key, given = [key], [given]
    elif not isinstance(given, list | tuple) or len(given) != len(key):
        raise ArgumentError(
            f"There are {len(key)} keys, so {name} must be a list of {len(key)}: an array or a list for each."
        )
    pairs = [
        (checked_key(k), list(each) if isinstance(each, list | tuple) else [each])
        for k, each in zip(key, given, strict=True)
    ]
    if empty := [k for k, arrays in pairs if not arrays]:
        raise ArgumentError(f"{name} is an empty list for the key {empty[0]!r}.")
    return pairs


def are_distinct(ids: Array) -> bool:
    # A module's ids come sorted, and seeing that takes a tenth of the time of sorting them.
    if (ids[1:] > ids[:-1]).all():
        return True
    return bool(((ordered := np.sort(ids))[1:] != ordered[:-1]).all())


def summed_duplicates(ids: Array, rows: Array, wide: DType) -> tuple[Array, Array]:
    if are_distinct(ids):
        return ids, rows
    order = np.argsort(ids, kind="stable")
    starts = np.flatnonzero(np.concatenate([[True], (ordered := ids[order])[1:] != ordered[:-1]]))
    return ordered[starts], np.add.reduceat(rows[order].astype(wide, copy=False), starts).astype(rows.dtype, copy=False)


def last_of_duplicates(ids: Array, rows: Array) -> tuple[Array, Array]:
    distinct, from_the_end = np.unique(ids[::-1], return_index=True)
    return distinct, rows[len(ids) - 1 - from_the_end]


def owners(ids: Array, count: int) -> Array:
    """The worker or server that holds each id. With the index's own hash, each would fill few of its slots."""
    spread = (ids ^ ids >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    found: Array = ((spread >> np.uint64(32)) * np.uint64(count) >> np.uint64(32)).astype(np.intp)
    return found
