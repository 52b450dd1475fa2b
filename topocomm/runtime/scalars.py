"""Numbers as the arguments of a call: how they travel, and how they are combined."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from topocomm.core.structs import c
from topocomm.errors import ArgumentError
from topocomm.runtime import arithmetic
from topocomm.runtime.arithmetic import DType
from topocomm.runtime.flat import HostFlat

# A byte for the type, and then the value. This much shares a cache line with a call's flag.
PACKED_BYTES: int = c.TINY_BYTES
_VALUE_BYTES = PACKED_BYTES - 1
# Each holds those before it. In a packed number, NumPy's types follow these.
_PYTHON_TYPES: tuple[type, ...] = (bool, int, float, complex)
_INT, _FLOAT = _PYTHON_TYPES.index(int), _PYTHON_TYPES.index(float)
_INTEGER_OPS: dict[str, Any] = {"sum": sum, "min": min, "max": max, "prod": math.prod}
_HOST = HostFlat()


class NumberOverflowError(ArgumentError, OverflowError):
    """A number, or a result, does not fit its type."""


def is_number(value: object) -> bool:
    if isinstance(value, np.generic):
        return arithmetic.scalar_of(value.dtype) is not None
    return isinstance(value, _PYTHON_TYPES)


def plain(number: Any) -> Any:
    """Without its subclass, such as an enum."""
    if isinstance(number, np.generic) or type(number) in _PYTHON_TYPES:
        return number
    return next(kind(number) for kind in _PYTHON_TYPES if isinstance(number, kind))


def pack(number: Any) -> bytes:
    """For a plain number."""
    if isinstance(number, np.generic):
        code, value = len(_PYTHON_TYPES) + arithmetic.TYPE_NAMES.index(number.dtype.name), number.tobytes()
    elif (code := _PYTHON_TYPES.index(type(number))) > _INT:
        value = struct.pack("2d", number.real, number.imag)
    elif number.bit_length() < 8 * _VALUE_BYTES:
        value = number.to_bytes(_VALUE_BYTES, signed=True)
    else:
        raise NumberOverflowError(
            f"An integer has {number.bit_length()} bits, and the most is {8 * _VALUE_BYTES - 1}. Pass it as a float."
        )
    return bytes([code]) + value.ljust(_VALUE_BYTES, b"\0")


def unpack(packed: bytes) -> list[Any]:
    """Numbers that were packed one after another."""
    return [_unpacked(packed[at], packed[at + 1 : at + PACKED_BYTES]) for at in range(0, len(packed), PACKED_BYTES)]


def check_op(number: Any, op: Any) -> None:
    """Unlike arrays, integers have an average, as the result need not have their type."""
    arithmetic.choose(np.dtype(complex if isinstance(number, complex | np.complexfloating) else float), op, True)


def reduce(numbers: Sequence[Any], op: str) -> Any:
    """Integers are exact, and a sum counts bools. Floats get the bits that `deterministic=True` gives arrays."""
    numbers = _of_one_type(numbers)
    kind = type(numbers[0])
    is_numpy = issubclass(kind, np.generic)
    if op == "avg" and issubclass(kind, int | np.integer | np.bool_):
        return (np.float64 if is_numpy else float)(sum(map(int, numbers)) / len(numbers))
    if op == "sum" and kind in (bool, np.bool_):
        return (np.int64 if is_numpy else int)(sum(map(int, numbers)))
    if kind is int or issubclass(kind, np.integer):
        exact = _INTEGER_OPS[op](map(int, numbers))
        if is_numpy and not np.iinfo(kind).min <= exact <= np.iinfo(kind).max:
            raise NumberOverflowError(f"The {op} does not fit {np.dtype(kind)}. Pass int(x), whose result is exact.")
        return kind(exact)
    rows, ranks = np.array(numbers, kind), len(numbers)
    how, result = arithmetic.choose(rows.dtype, op, deterministic=True), np.empty(1, rows.dtype)
    _HOST.combine(result, rows, how, [1 / ranks] * ranks, ranks if how.divides else 1)
    return result[0] if is_numpy else result.item()


def as_array(numbers: Sequence[Any]) -> np.ndarray[Any, Any]:
    """It refuses a number that the array would change."""
    alike = _of_one_type(numbers)
    dtype: DType = np.dtype(type(alike[0]))
    for given, held in zip(numbers, alike, strict=True):
        is_rounded = isinstance(given, int | np.integer) and int(given) != held
        if is_rounded or (type(held) is int and not -(2**63) <= held < 2**63):
            raise NumberOverflowError(f"An array of {dtype} cannot hold {given}. Pass NumPy numbers of one type.")
    return np.array(alike, dtype)


def _unpacked(code: int, value: bytes) -> Any:
    if code >= len(_PYTHON_TYPES):
        return np.frombuffer(value, arithmetic.named_type(arithmetic.TYPE_NAMES[code - len(_PYTHON_TYPES)]), 1)[0]
    if code <= _INT:
        return _PYTHON_TYPES[code](int.from_bytes(value, signed=True))
    real, imaginary = struct.unpack_from("2d", value)
    return real if code == _FLOAT else complex(real, imaginary)


def _of_one_type(numbers: Sequence[Any]) -> Sequence[Any]:
    """Numbers of several types become Python's, as NumPy's rules would round an int64 that meets a uint64."""
    if len(set(map(type, numbers))) == 1:
        return numbers
    values = [each.item() if isinstance(each, np.generic) else each for each in numbers]
    return list(map(max(map(type, values), key=_PYTHON_TYPES.index), values))
