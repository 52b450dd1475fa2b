"""The structures and constants of the headers in this folder, as ctypes has them. So each is defined once, in C."""

import ctypes
import re
from collections.abc import Iterator, Sequence
from importlib.resources import files
from types import SimpleNamespace
from typing import Any

# Such as `c.Step(stage=1)` and `c.GRAIN_BYTES`.
c: Any = SimpleNamespace()

_TYPES: dict[str, Any] = {
    "char": ctypes.c_char,
    "unsigned char": ctypes.c_ubyte,
    "short": ctypes.c_short,
    "unsigned short": ctypes.c_ushort,
    "int": ctypes.c_int,
    "unsigned": ctypes.c_uint,
    "long long": ctypes.c_longlong,
    "unsigned long long": ctypes.c_ulonglong,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
}


def _fields(body: str) -> Iterator[tuple[str, Any]]:
    for kind, declarators in re.findall(r"\s*([\w ]+?) (\**\w+(?:\[\w+\])?(?:, [^;]+)?);", body):
        for stars, name, length in re.findall(r"(\**)(\w+)(?:\[(\w+)\])?", declarators):
            element = ctypes.c_void_p if stars else _TYPES.get(kind) or getattr(c, kind)
            yield name, element * int(getattr(c, length, length)) if length else element


for _header in ("table.h", "dispatch.h", "resources.h", "helper.h"):
    _text = re.sub(r"/\*.*?\*/", "", files(__package__).joinpath(_header).read_text(), flags=re.DOTALL)
    for _name, _value in re.findall(r"\b([A-Z_]+) = (-?\d+)(?=,|\s*})", _text):
        setattr(c, _name, int(_value))
    for _body, _name in re.findall(r"typedef struct \w* ?{(.*?)} (\w+);", _text, flags=re.DOTALL):
        setattr(c, _name, type(_name, (ctypes.Structure,), {"_fields_": list(_fields(_body))}))


def targets_of(value: Any) -> dict[int, Any]:
    """The ctypes objects that its pointers lead to, by the offset of each pointer. They live as long as it does."""
    targets: dict[int, Any] = vars(value).setdefault("targets", {})
    return targets


def point(structure: Any, **targets: Any) -> None:
    """Sets pointer fields to ctypes objects, or to copies of bytes."""
    for name, target in targets.items():
        kept = ctypes.create_string_buffer(target) if isinstance(target, bytes) else target
        targets_of(structure)[getattr(type(structure), name).offset] = kept
        setattr(structure, name, None if kept is None else ctypes.addressof(kept))


def copied(structure: Any) -> Any:
    """Its pointers lead to the same objects."""
    targets_of(copy := type(structure).from_buffer_copy(structure)).update(targets_of(structure))
    return copy


def array_of(kind: Any, values: Any) -> Any:
    listed = list(values)
    array = (kind * len(listed))(*listed)
    for index, each in enumerate(listed if issubclass(kind, ctypes.Structure) else ()):
        targets_of(array).update({index * ctypes.sizeof(kind) + at: target for at, target in targets_of(each).items()})
    return array


def pointers_to(targets: Sequence[Any]) -> Any:
    """An array of pointers to ctypes objects, or null for None."""
    array = array_of(ctypes.c_void_p, (each and ctypes.addressof(each) for each in targets))
    targets_of(array).update({index * ctypes.sizeof(ctypes.c_void_p): each for index, each in enumerate(targets)})
    return array
