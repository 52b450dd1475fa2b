"""Reads a folder of traces, and works out what the calls were and which rank the others waited for."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from topocomm.documents import Field
from topocomm.errors import ArgumentError
from topocomm.text import format_size

_FORMAT = "topocomm.trace"
_MAX_FILE_BYTES = 1 << 30
# A rank is named only if it is late for this share of the traced time, and for this much longer than it waits.
_LEAST_SHARE, _LEAST_RATIO = 0.05, 2


class TracedGroup(NamedTuple):
    id: str
    name: str
    ranks: tuple[int, ...]


class Event(NamedTuple):
    """One rank's part in one call. Times are in seconds, on its machine's clock."""

    group: TracedGroup
    rank: int
    machine: str
    name: str
    type: str | None
    path: str | None
    why: str | None
    error: str | None
    # Its place among the collectives of its group. A send has none, and nor has a call that another library made.
    number: int | None
    nbytes: int
    start: float
    seconds: float


def read(folder: str) -> list[Event]:
    """The events of all the measured traces in the folder. Other files are passed over."""
    try:
        files = sorted(each for each in Path(folder).expanduser().iterdir() if each.match("rank*.json"))
    except OSError as error:
        raise ArgumentError(f"Cannot read the folder {folder!r}: {error.strerror}.") from None
    if not (events := [event for file in files for event in _events(file)]):
        raise ArgumentError(f"{folder!r} has no traced calls. Run the job with TOPOCOMM_TRACE set to that folder.")
    return events


def _events(file: Path) -> Iterator[Event]:
    try:
        if file.stat().st_size > _MAX_FILE_BYTES:
            raise ArgumentError(f"It is larger than {format_size(_MAX_FILE_BYTES)}. Trace a shorter run.")
        document = Field(json.loads(file.read_bytes()), "", ArgumentError)
        if not isinstance(document.value, dict) or document["format"].value != _FORMAT:
            return
        document.check_format(_FORMAT, 1)
        machine, group = document["machine"].optional(Field.text) or "", document["group"].optional(_group)
        for each in document["traceEvents"].elements(_MAX_FILE_BYTES):
            if each["ph"].value == "X":
                yield _event(each, group or TracedGroup("", "", ()), machine)
    except OSError as error:
        raise ArgumentError(f"Cannot read {file}: {error.strerror}.") from None
    except ArgumentError as error:
        raise ArgumentError(f"{file}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{file} is cut off or damaged, or a job is still writing it: {error}") from None


def _group(field: Field) -> TracedGroup:
    ranks = tuple(each.integer(0, 2**31) for each in field["ranks"].elements(2**20))
    return TracedGroup(field["id"].text(), field["name"].text(), ranks)


def _event(field: Field, group: TracedGroup, machine: str) -> Event:
    details = field["args"]
    kind, path, why, error = (details[name].optional(Field.text) for name in ("type", "path", "why", "error"))
    number = None if details["pair"].value else details["number"].optional(lambda each: each.integer(0, 2**63))
    start, seconds = (field[name].number(0, 1e18) / 1e6 for name in ("ts", "dur"))
    rank, name, nbytes = field["pid"].integer(0, 2**31), field["name"].text(), details["bytes"].integer(0, 2**63)
    return Event(group, rank, machine, name, kind, path, why, error, number, nbytes, start, seconds)


def calls(events: Iterable[Event]) -> list[dict[str, Any]]:
    """A row for each kind of call, with the slowest first. Its figures are those of the rank that has the most."""
    totals = defaultdict[tuple[Any, ...], dict[int, Counter[str]]](lambda: defaultdict(Counter))
    for each in events:
        total = totals[each.group.name, each.group.ranks, each.name, each.type, each.path, each.why][each.rank]
        total.update(calls=1, bytes=each.nbytes, nanoseconds=round(each.seconds * 1e9), errors=bool(each.error))
    rows = []
    for (group, members, name, kind, path, why), ranks in totals.items():
        most = {key: max(each[key] for each in ranks.values()) for key in ("calls", "bytes", "errors", "nanoseconds")}
        what = {"group": group, "ranks": list(members or sorted(ranks)), "call": name, "type": kind}
        seconds = most.pop("nanoseconds") / 1e9
        rows.append({**what, "path": path, "why": why, **most, "seconds": seconds})
    return sorted(rows, key=lambda row: -row["seconds"])


class Arrivals:
    """When the ranks came to the collectives that they made together."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.late, self.waiting = defaultdict[int, float](float), defaultdict[int, float](float)
        self.times_last = Counter[int]()
        together, spans = defaultdict[tuple[TracedGroup, int], list[Event]](list), dict[int, tuple[float, float]]()
        for each in events:
            if each.number is not None:
                together[each.group, each.number].append(each)
            first, last = spans.get(each.rank, (each.start, each.start))
            spans[each.rank] = min(first, each.start), max(last, each.start + each.seconds)
        self.seconds = max(last - first for first, last in spans.values())
        self._failed: dict[TracedGroup, list[Event]] = {}
        for (group, _), parts in sorted(together.items()):
            if any(each.error for each in parts):
                self._failed.setdefault(group, parts)
            elif len(parts) > 1:
                self._add(parts)

    def _add(self, parts: list[Event]) -> None:
        # Machines have different clocks, but there the ranks leave a call at about the same time.
        is_one_clock = len({each.machine for each in parts}) == 1
        came = {each.rank: each.start if is_one_clock else -each.seconds for each in parts}
        first, last = min(came.values()), max(came.values())
        for rank, time in came.items():
            self.late[rank] += time - first
            self.waiting[rank] += last - time
        self.times_last[max(came, key=came.__getitem__)] += 1

    @property
    def late_ranks(self) -> list[int]:
        """A rank that is late because it has waited in another group is not among them."""
        least = _LEAST_SHARE * self.seconds
        return [
            rank for rank, late in sorted(self.late.items()) if late > max(least, _LEAST_RATIO * self.waiting[rank])
        ]

    @property
    def failures(self) -> list[dict[str, Any]]:
        """The first call of each group that failed, and the ranks that have no trace of it."""
        return [
            {
                "group": group.name,
                "call": parts[0].name,
                "number": parts[0].number,
                "error": next(each.error for each in parts if each.error),
                "absent": sorted(set(group.ranks) - {each.rank for each in parts}),
            }
            for group, parts in self._failed.items()
        ]
