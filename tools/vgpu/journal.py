"""Read the problems and counters that each process keeps on disk (native/journal.h)."""

import struct
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

_COUNTER = struct.Struct("120sQ")


@dataclass
class Counters:
    calls: Counter[str] = field(default_factory=Counter)
    link_bytes: Counter[tuple[str, str]] = field(default_factory=Counter)


def read_counters(files: Iterable[Path]) -> Counters:
    total = Counters()
    for file in files:
        for name, value in _COUNTER.iter_unpack(file.read_bytes()):
            if not value:
                continue
            match name.rstrip(b"\0").decode().split("\t"):
                case [function]:
                    total.calls[function] += value
                case [source, target]:
                    total.link_bytes[source, target] += value
    return total


def read_problems(files: Iterable[Path]) -> list[str]:
    return [line for file in sorted(files) for line in file.read_text(errors="replace").splitlines()]
