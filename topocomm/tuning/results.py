"""Measured times and the choices made from them, as they are stored. docs/formats.md describes the format."""

import math
import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from topocomm import config
from topocomm.collectives import Collective
from topocomm.config import EXACT, Config
from topocomm.core import _native
from topocomm.documents import Field
from topocomm.errors import ArgumentError
from topocomm.schedule.placement import Placement
from topocomm.schedule.staging import Staging
from topocomm.topology.machine import Topology, layout_of
from topocomm.topology.readers import nvml
from topocomm.tuning import cache
from topocomm.tuning.cache import Entry
from topocomm.tuning.candidates import Candidate, Subject

# Version 1 has no protocol, blocks or wire, and reads as pushing exact values on the model's blocks. Versions 1 and 2
# have no times in graphs, and only NCCL's default settings.
VERSION = 3
BY_TUNE, BY_JOB = "tune", "job"
# From this size on a call's time is its bandwidth, so the best of topocomm's candidates stays the same.
_LARGE_BYTES = 32 << 20
_MOST_ROWS, _MOST_FRUITLESS = 10_000, 32
_LIMITS = ("protocol", "max_blocks", "wire")


class Timing(NamedTuple):
    """One candidate's measured time, from medians over the rounds. `wrong` is None if nothing was checked."""

    candidate: Candidate
    seconds: float
    rounds: int
    wrong: int | None = None
    graph_seconds: float | None = None

    def to_dict(self) -> dict[str, Any]:
        times = {"time_us": _microseconds(self.seconds), "graph_time_us": _microseconds(self.graph_seconds)}
        return self.candidate.to_dict() | times | {"rounds": self.rounds, "wrong": self.wrong}


class Row(NamedTuple):
    """The times of one collective and size. The choice is the first of the `timings`, and the others follow by time.

    `host_seconds` is how long the measuring process waited for a call, which tells what larger sizes would cost.
    """

    collective: Collective
    nbytes: int
    source: str
    timings: tuple[Timing, ...]
    host_seconds: float | None = None

    @property
    def own(self) -> list[Timing]:
        """Those that are not NCCL's."""
        return [each for each in self.timings if not each.candidate.is_nccl]

    def timing_of(self, candidate: Candidate) -> Timing | None:
        return next((each for each in self.timings if each.candidate == candidate), None)

    def to_dict(self) -> dict[str, Any]:
        head = {"collective": str(self.collective), "bytes": self.nbytes, "by": self.source}
        return head | {"host_us": _microseconds(self.host_seconds), "candidates": [t.to_dict() for t in self.timings]}


def size_class(nbytes: int) -> int:
    """The nearest power of two, from 1 KiB up. Sizes of one class share a choice."""
    return _native.size_class(nbytes, 2**62)


class Results:
    """The rows of one set-up. `partial` lists the collectives whose last `topocomm tune` did not finish.

    `fruitless` has an entry for each time that a job has measured nothing: NCCL's settings, and the seconds it had.
    """

    def __init__(
        self, rows: Iterable[Row] = (), partial: Iterable[str] = (), fruitless: Iterable[tuple[str, float]] = ()
    ) -> None:
        self.rows = {(row.collective, row.nbytes): row for row in rows}
        self.partial, self.fruitless = set(partial), list(fruitless)[-_MOST_FRUITLESS:]

    def with_row(self, row: Row) -> "Results":
        """Adds its times to those of the same size. A job's brief timing never replaces a full one."""
        if there := self.rows.get((row.collective, row.nbytes)):
            is_weaker = (row.source, there.source) == (BY_JOB, BY_TUNE)
            main, other = (there, row) if there.own and (is_weaker or not row.own) else (row, there)
            newer_last = (*row.timings, *there.timings) if is_weaker else (*there.timings, *row.timings)
            nccl = {each.candidate: each for each in newer_last if each.candidate.is_nccl}
            row = main._replace(
                timings=(*main.own, *nccl.values()), host_seconds=main.host_seconds or other.host_seconds
            )
        return Results([*self.rows.values(), row], self.partial, self.fruitless)

    def find(self, subject: Subject) -> Row | None:
        """For a choice among topocomm's own candidates: the row of this size.

        Failing that, a full one of half or twice the size, or a large one for a larger.
        """
        size = size_class(subject.nbytes)
        rows = [row for row in self.rows.values() if row.collective is subject.collective and row.own]
        near = [
            row
            for row in rows
            if row.nbytes == size
            or (row.source == BY_TUNE and size // 2 <= row.nbytes <= size * 2)
            or _LARGE_BYTES <= row.nbytes <= size
        ]
        return min(
            near,
            key=lambda row: (row.source != BY_TUNE, abs(math.log2(row.nbytes / size)), -row.nbytes),
            default=None,
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "partial": sorted(self.partial),
            "fruitless": [{"nccl": settings, "seconds": seconds} for settings, seconds in self.fruitless],
            "rows": [self.rows[key].to_dict() for key in sorted(self.rows)],
        }

    @classmethod
    def parse(cls, root: Field) -> "Results":
        partial = (each.text() for each in root["partial"].elements(len(Collective)))
        tries = root["fruitless"].optional(lambda each: each.elements(_MOST_FRUITLESS)) or ()
        fruitless = ((each["nccl"].text(), each["seconds"].number(0, 1e15)) for each in tries)
        return cls(map(_row, root["rows"].elements(_MOST_ROWS)), partial, fruitless)

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> "Results":
        return cls.parse(Field(document, "", ArgumentError))


def _row(field: Field) -> Row:
    return Row(
        field["collective"].choice(list(Collective)),
        field["bytes"].integer(1, 2**62),
        field["by"].choice([BY_TUNE, BY_JOB]),
        tuple(map(_timing, field["candidates"].elements(_MOST_ROWS, 1))),
        field["host_us"].optional(_seconds),
    )


def _seconds(microseconds: Field) -> float:
    return microseconds.number(0.001, 1e15) / 1e6


def _microseconds(seconds: float | None) -> float | None:
    return seconds and max(0.001, round(seconds * 1e6, 3))


def _timing(field: Field) -> Timing:
    piece_bytes = field["chunk_bytes"].optional(lambda each: each.integer(1 << 10, 2**62))
    variant = field["variant"].optional(Field.text)
    protocol = field["protocol"].optional(Field.text) or Staging.PUSH.value
    blocks = field["blocks"].optional(lambda each: each.integer(1, 10**6))
    wire = field["wire"].optional(Field.text) or EXACT
    return Timing(
        Candidate(
            field["algorithm"].text(),
            variant or "",
            field["engine"].text(),
            piece_bytes or 0,
            protocol,
            blocks or 0,
            wire,
        ),
        _seconds(field["time_us"]),
        field["rounds"].integer(1, 10**9),
        field["wrong"].optional(lambda each: each.integer(0, 2**62)),
        field["graph_time_us"].optional(_seconds),
    )


def entry(
    ranks: Placement, processes: int, deterministic: bool, gpus: Sequence[str], software: Mapping[str, Any]
) -> Entry[Results]:
    """`gpus` names each rank's, and is empty on the host."""
    layout = layout_of(ranks.topology)
    links = [
        [*each.ends, each.lanes, each.generation, each.lane_gb_per_s, each.gb_per_s] for each in layout.connections
    ]
    key = {
        "devices": list(gpus) or ["cpu"] * len(ranks.gpus),
        "processes": processes,
        "deterministic": deterministic,
        "gpus": sorted(ranks.gpus),
        "links": sorted(" ".join(str(part) for part in each if part is not None) for each in links),
        "no_peer_access": sorted(two for two, allowed in layout.peer_access.items() if not allowed),
        "processor": _processor(),
        **({} if gpus else {"cores": len(os.sched_getaffinity(0))}),
        **software,
    }
    return Entry("tuning", VERSION, key, Results.parse)


def limits_of(settings: Config, is_on_gpus: bool) -> dict[str, Any]:
    """Part of a key, as what was timed within these limits does not hold without them."""
    names = _LIMITS if is_on_gpus else ["wire"]
    return {name: getattr(settings, name) for name in names if name in settings.origins}


def stored_for(machine: Topology, settings: Config) -> Results:
    """What was measured with a rank on each of these GPUs of this machine, in any number of processes.

    Of several rows for one size, that of the latest `topocomm tune` counts, or else that of the latest job.
    """
    gpus = sorted(f"{gpu.name} {gpu.bus_id}" for gpu in layout_of(machine).gpus)
    software = {"driver": nvml.driver_version(), "nccl_variables": config.nccl_variables()}
    limits, deterministic = dict.fromkeys(_LIMITS) | limits_of(settings, True), settings.deterministic
    own, rows = entry(Placement(machine, machine.gpus), 0, deterministic, gpus, software | limits).key, list[Row]()
    for key in reversed(list(cache.stored_keys("tuning"))):
        if all(key.get(name) == value for name, value in own.items() if name != "processes"):
            rows += (Entry("tuning", VERSION, key, Results.parse).read() or Results()).rows.values()
    return Results(sorted(rows, key=lambda row: row.source == BY_TUNE))


def _processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
