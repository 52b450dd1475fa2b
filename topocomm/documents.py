"""Internal: reads the files that people give, and JSON that they may have edited, with errors that name the field."""

import json
import math
import os
import re
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from topocomm.errors import TopocommError
from topocomm.text import format_size, listing

T = TypeVar("T")

_MAX_BYTES = 16 << 20


def read_text(path: str | os.PathLike[str], error: type[TopocommError]) -> str:
    """The text of a file, or for `-` of standard input, whichever system or editor has saved it."""
    import ftfy

    name = os.fsdecode(path)[:200]
    try:
        if path == "-":
            data = sys.stdin.buffer.read(_MAX_BYTES + 1)
        else:
            with open(os.path.expanduser(path), "rb") as file:
                data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise error(f"Cannot read {name!r}: it is larger than {format_size(_MAX_BYTES)}, which is the limit.")
        text = ftfy.guess_bytes(data)[0]
    except (OSError, ValueError) as failure:
        raise error(f"Cannot read {name!r}: {getattr(failure, 'strerror', failure)}.") from None
    # A terminal that was logged ends its lines with two returns.
    return re.sub(r"\r++\n?", "\n", text.replace("\0", "").replace("\ufeff", "").rstrip("\x1a"))


@dataclass(frozen=True)
class Field:
    """A value in a document, and where it is."""

    value: Any
    path: str
    error: type[TopocommError]

    @classmethod
    def parse(cls, text: str, error: type[TopocommError]) -> "Field":
        """The first object in the text, which may have prose or a code fence around it."""

        def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            if len(found := dict(pairs)) < len(pairs):
                repeated = next(key for key, value in pairs if found[key] is not value or pairs.count((key, value)) > 1)
                raise error(f"The JSON has the key {repeated[:40]!r} twice in one object. Keep one.")
            return found

        start = re.search(r"""\{\s*["'/]""", text)
        try:
            value, end = json.JSONDecoder(object_pairs_hook=without_repeats).raw_decode(
                text, start.start() if start else 0
            )
        except json.JSONDecodeError as failure:
            cut_off = not text[failure.pos :].strip() or failure.msg.startswith("Unterminated")
            cause = "is cut off" if cut_off else f"is damaged at column {failure.colno} ({failure.msg})"
            raise error(f"Line {failure.lineno}: the JSON {cause}.") from None
        except (RecursionError, ValueError):
            raise error("The JSON is nested too deeply, or has a number that is too long.") from None
        if '"format"' in text[end:]:
            raise error(f"Another document follows line {text.count(chr(10), 0, end) + 1}. Keep one.")
        return cls(value, "", error)

    def check_format(self, name: str, newest: int) -> int:
        """Returns the document's version."""
        if (found := self["format"].value) != name:
            raise self.error(f"Its format is {str(found)[:40]!r}, not {name!r}.")
        if (version := self["version"].integer(1, 10**6)) > newest:
            raise self.error(f"It is of version {version}, and this topocomm reads up to {newest}. Upgrade topocomm.")
        return version

    def refuse(self, rule: str) -> NoReturn:
        found = "missing" if self.value is None else json.dumps(self.value)[:60]
        raise self.error(f"{self.path or 'The document'} is {found}. It must be {rule}.")

    def __getitem__(self, key: str) -> "Field":
        if not isinstance(self.value, dict):
            self.refuse("an object")
        return Field(self.value.get(key), f"{self.path}.{key}".lstrip("."), self.error)

    def optional(self, read: Callable[["Field"], T]) -> T | None:
        return None if self.value is None else read(self)

    def names(self) -> list[str]:
        """An object's keys. A missing object has none."""
        if not isinstance(self.value, dict | None):
            self.refuse("an object")
        return list(self.value or ())

    def elements(self, most: int, least: int = 0) -> list["Field"]:
        """A list's elements. A missing list has none."""
        if not isinstance(self.value, list | None) or not least <= len(self.value or ()) <= most:
            self.refuse(f"a list of {least}" + (f" to {most}" if most > least else ""))
        return [Field(value, f"{self.path}[{index}]", self.error) for index, value in enumerate(self.value or ())]

    def text(self) -> str:
        return self.value if isinstance(self.value, str) else self.refuse("a string")

    def flag(self) -> bool:
        return bool(self.value) if self.value in (True, False) else self.refuse("true or false")

    def choice(self, choices: Collection[T]) -> T:
        found = [choice for choice in choices if choice == self.value and not isinstance(self.value, bool)]
        return found[0] if found else self.refuse(listing(choices, "or"))

    def number(self, least: float, most: float) -> float:
        if type(self.value) not in (int, float) or not least <= self.value <= most or math.isinf(self.value):
            self.refuse(f"a number from {least:g} to {most:g}")
        return float(self.value)

    def integer(self, least: int, most: int) -> int:
        if type(self.value) not in (int, float) or not least <= self.value <= most or self.value % 1:
            self.refuse(f"a whole number from {least} to {most}")
        return int(self.value)
