"""Runs `topocomm tune`, and prints what it has found."""

import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from rich.console import RenderableType
from rich.text import Text

from topocomm.bootstrap.base import Bootstrap
from topocomm.cli import output
from topocomm.cli.bench_ranks import Bench
from topocomm.cli.drawing import tuning_svg
from topocomm.collectives import Collective
from topocomm.errors import ArgumentError, DeviceError
from topocomm.setup.cluster import on_this_machine
from topocomm.setup.machine import MachineWorld
from topocomm.setup.measuring import Measuring
from topocomm.setup.measuring_display import gain_of_settings
from topocomm.text import counted, format_size, printable
from topocomm.tuning.agenda import Agenda
from topocomm.tuning.cache import Entry
from topocomm.tuning.candidates import Subject
from topocomm.tuning.explanation import Explanation
from topocomm.tuning.results import Results, Row, Timing
from topocomm.tuning.selector import Paths


class Request(NamedTuple):
    collectives: Sequence[Collective]
    sizes: Sequence[int]
    budget: float
    plot: str | None
    as_json: bool


class _GroupBootstrap(Bootstrap):
    """The communicator's own has been closed."""

    def __init__(self, world: MachineWorld, processes: int) -> None:
        super().__init__(world.state.process, processes, world.config.timeout)
        self._world = world

    def all_gather(self, value: Any) -> list[Any]:
        self._world.set_timeout(self.timeout)
        return self._world.group.all_gather(value, "tune")

    def check_peers(self) -> None:
        self._world.state.check_alive(range(self.size))


def tune(bench: Bench, request: Request) -> int:
    """Tunes, and returns the exit status. Each size is stored as it is done, so that a killed run keeps what it has."""
    if not isinstance(world := bench.world, MachineWorld):
        raise ArgumentError(
            "The ranks are on several machines. Tune each machine by itself, with the ranks that it will have."
        )
    bootstrap, entry, is_interrupted = _GroupBootstrap(world, bench.processes), world.entry, False
    problem = entry and entry.update(lambda stored: (stored or Results()).to_dict())
    if any(bootstrap.all_gather(bool(problem))):
        raise ArgumentError(f"The results would be lost. {problem or 'Rank 0 cannot write them.'}")
    # The children's NCCL is not bound by the settings of this process.
    paths = replace(world.setup.paths, nccl_options=world.setup.paths.nccl_options._replace(fixed=None))
    wanted = Agenda([Subject.of(each, size) for each in request.collectives for size in request.sizes], True)
    measuring = Measuring(bootstrap, replace(world.setup, paths=paths), entry, wanted, request.budget, Results())
    try:
        with _terminating_as_interrupt():
            measuring.run()
    except KeyboardInterrupt:
        is_interrupted = True
    if entry:
        _publish(bench, entry, request, _summary(bench, entry, measuring.known, paths, request), {})
    if is_interrupted:
        # Passed on, so that the communicator does not wait for a call that the other ranks have left.
        raise KeyboardInterrupt
    if entry and measuring.problems:
        raise DeviceError(f"Measuring has stopped: {measuring.problems[0]}.")
    return int(any(timing.wrong for row in measuring.known.rows.values() for timing in row.timings))


def show(bench: Bench, request: Request) -> int:
    if entry := on_this_machine(bench.world).entry:
        explained = [bench.communicator.explain(size, each) for each in request.collectives for size in request.sizes]
        more: dict[str, object] = {"explanations": [each.to_dict() for each in explained]}
        _publish(bench, entry, request, _listing(bench, entry, explained), more)
    # So that no rank leaves while rank 0 is still planning.
    bench.communicator.barrier()
    return 0


def _publish(
    bench: Bench, entry: Entry[Results], request: Request, parts: Iterator[RenderableType], more: dict[str, object]
) -> None:
    results = entry.read() or Results()
    if request.as_json:
        output.write(output.as_json(entry.document(results.to_dict() | more)), None)
    else:
        output.show(parts)
    if request.plot is not None:
        if not (rows := [row for key, row in sorted(results.rows.items()) if key[0] in request.collectives]):
            raise ArgumentError("Nothing has been measured, so there is nothing to plot.")
        output.write(tuning_svg.chart(f"Measured on {bench.place}", rows), request.plot)


def _summary(
    bench: Bench, entry: Entry[Results], found: Results, paths: Paths, request: Request
) -> Iterator[RenderableType]:
    yield Text(printable(f"Measured on {bench.place}"), "bold")
    rows, untuned, tuned = list(found.rows.values()), paths.nccl_options.untuned, paths.nccl_options.winner(found)
    rivals = {"NCCL (us)": untuned, "NCCL tuned": tuned} if not paths.no_nccl else {}
    lines = []
    for (collective, choice), group in groupby(rows, lambda row: (row.collective, row.timings[0].candidate)):
        ends = (run := list(group))[0], run[-1]
        sizes = " to ".join(dict.fromkeys(format_size(row.nbytes) for row in ends))
        times = [_times(row.timing_of(each) for row in ends) for each in rivals.values()]
        times.append(_times(next(iter(row.own), None) for row in ends))
        name = "nccl" if choice.is_nccl else str(choice)
        lines.append([collective, sizes, name, *times, _gain(run, "nccl" if rivals else "ps")])
    headings = ["Collective", "Sizes", "Choice", *rivals, "topocomm (us)", "Over tuned NCCL" if rivals else "Over ps"]
    yield output.table(headings, lines)
    yield Text()
    yield from (
        Text(printable(each)) for each in filter(None, [gain_of_settings(found, tuned, untuned), *paths.overrides])
    )
    if paths.no_nccl:
        yield Text(printable(f"NCCL is no candidate: {paths.no_nccl}."))
    for row in rows:
        for each in (each for each in row.timings if each.wrong):
            text = f"WRONG: {each.candidate} gave {each.wrong} wrong values at {format_size(row.nbytes)}."
            yield Text(text, "bold red")
    if left := len(request.sizes) * len(request.collectives) - len(rows):
        yield Text(f"Partial: {counted(left, 'size')} left unmeasured.", "bold")
    yield Text(printable(f"Stored in {entry.path}"))


def _times(timings: Iterable[Timing | None]) -> str:
    return " to ".join(dict.fromkeys(f"{each.seconds * 1e6:.1f}" if each else "-" for each in timings))


def _gain(rows: Sequence[Row], family: str) -> str:
    rivals = [(row, [each.seconds for each in row.timings if each.candidate.family == family]) for row in rows]
    return _range([min(times) / row.timings[0].seconds for row, times in rivals if times])


def _listing(bench: Bench, entry: Entry[Results], explanations: Sequence[Explanation]) -> Iterator[RenderableType]:
    yield Text(printable(f"Choices on {bench.place}"), "bold")
    yield _choices([each.to_dict() for each in explanations])
    remarks: dict[str, None] = {}
    for explanation in explanations:
        heading, *lines = str(explanation).split("\n")
        own = [line for line in lines if line.startswith(("* ", "  ", "NCCL takes", "In a graph"))]
        yield Text(f"\n{heading}", "bold")
        yield from map(Text, own)
        remarks |= dict.fromkeys(line for line in lines if line not in own)
    yield Text()
    yield from map(Text, remarks)
    yield Text(printable(f"Stored in {entry.path}" if entry.path.exists() else "Nothing is stored for this set-up."))


def _choices(explanations: Sequence[dict[str, Any]]) -> RenderableType:
    """A row for each run of sizes that have the same choice."""

    def gain(explanation: dict[str, Any]) -> list[float]:
        own = explanation["choice"]
        rivals = (each for each in explanation["candidates"] if each["engine"] == "nccl")
        return sorted(each["time_us"] / own["time_us"] for each in rivals if each["origin"] == own["origin"])[:1]

    def origin_of(explanation: dict[str, Any]) -> str | None:
        own = explanation["choice"]
        return own["origin"] if own["bytes"] == explanation["bytes"] else f"of {format_size(own['bytes'])}, measured"

    lines = []
    for (collective, name, origin), group in groupby(
        explanations, lambda each: (each["collective"], each["choice"]["name"], origin_of(each))
    ):
        run = list(group)
        sizes = " to ".join(dict.fromkeys(format_size(each["bytes"]) for each in (run[0], run[-1])))
        lines.append([collective, sizes, name, origin or "not timed", _range([g for each in run for g in gain(each)])])
    return output.table(["Collective", "Sizes", "Choice", "Times are", "Over tuned NCCL"], lines)


def _range(gains: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{each:.2f}x" for each in (min(gains), max(gains)))) if gains else "-"


@contextmanager
def _terminating_as_interrupt() -> Iterator[None]:
    """Turns SIGTERM into KeyboardInterrupt, as a scheduler's time limit is an interruption too."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
