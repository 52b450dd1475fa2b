"""Whether topocomm will help: the lines that `plan` opens with, and the figure that `pick` and `predict` lead with."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from topocomm import devices
from topocomm.cli import output
from topocomm.collectives import Collective
from topocomm.config import Config
from topocomm.health import known_links
from topocomm.health.paths import Circumstances, MachineHealth, allowed_paths
from topocomm.health.verdicts import OK, Outcome, Verdict
from topocomm.prediction.chooser import LARGE_BYTES
from topocomm.text import format_size, format_time, listing
from topocomm.topology import link_faults
from topocomm.topology.layout import Medium, Origin
from topocomm.topology.machine import Topology, graph_of, layout_of
from topocomm.tuning import results
from topocomm.tuning.explanation import Explanation
from topocomm.tuning.forecast import forecast
from topocomm.tuning.selector import CLEAR_GAIN, Paths, Selector

SIZES = (16 << 10, 1 << 20, 32 << 20, LARGE_BYTES)
_ORIGINS = {"scaled": "scaled from a measured size"}
_LINKS = {Medium.SOCKET: "the link between the sockets", Medium.MEMORY: "host memory"}


def forecast_for(machine: Topology, is_live: bool, deterministic: bool = False, wire: str | None = None) -> Selector:
    """For a job with a rank on each of these GPUs, and this process's variables. A live machine has stored results."""
    machine, settings = devices.within_peer_limit(machine), Config.read(deterministic=deterministic or None, wire=wire)
    layout = layout_of(machine)
    # The job will test the links, and they will most likely pass.
    links = {ends: OK for two, has_access in layout.peer_access.items() if has_access for ends in (two, two[::-1])}
    if is_live:
        links |= known_links.failed_links(machine)
    elif any(each.origin is Origin.MEASURED for each in layout.connections):
        # That is how a failed NVLink appears in a file that the doctor has saved.
        links |= dict.fromkeys(link_faults.without_access(layout, graph_of(machine)), Verdict(Outcome.FAILS))
    stored = results.stored_for(machine, settings) if is_live else results.Results()
    return forecast(machine, settings, paths_for(machine, settings, MachineHealth(links)), stored)


def paths_for(machine: Topology, settings: Config, health: MachineHealth) -> Paths:
    """Those of a new process with this one's variables."""
    return allowed_paths(settings, machine, Circumstances.of_this_environment(), health)


def headline(expected: Explanation, collective: str = Collective.ALL_REDUCE) -> str:
    rate, origin = expected.gb_per_s or 0, _ORIGINS.get(expected.time.origin, expected.time.origin)
    return (
        f"Expect {rate:.{1 if rate >= 1 else 3}f} GB/s for {collective} of {format_size(expected.nbytes)} ({origin})."
    )


def report(by_size: Sequence[Explanation], no_nccl: str | None) -> Iterator[RenderableType]:
    yield f"NCCL will not be used: {no_nccl}." if no_nccl else conclusion(by_size)
    yield from caveat(by_size)
    yield from _share_of_settings(by_size)
    yield ""
    headings = ["Size", "topocomm", "NCCL", "NCCL tuned", "Gain", "Times are", "Expected choice"]
    yield output.table(headings, map(_row, by_size))


def conclusion(by_size: Sequence[Explanation]) -> str:
    if not (gains := [each.speed_up for each in by_size if each.helps and each.speed_up]):
        return "topocomm will not help here: NCCL is about as fast, or faster."
    others = listing((format_size(each.nbytes) for each in by_size if not each.helps), "or")
    origins = {time.origin == "modelled" for each in by_size if each.helps for time in (each.time, each.nccl) if time}
    origin = "partly measured" if len(origins) > 1 else "modelled" if True in origins else "from measured times"
    gain = f"topocomm is {_range(gains)} times as fast as NCCL ({origin})"
    return gain + f", but will not help at {others}" * bool(others) + "."


def _share_of_settings(by_size: Sequence[Explanation]) -> Iterator[str]:
    times = [(each.nccl, each.tuned) for each in by_size if each.nccl and each.tuned]
    if (gains := [usual.seconds / tuned.seconds for usual, tuned in times]) and max(gains) >= CLEAR_GAIN:
        settings = times[0][1].candidate.variant
        yield f"That is over NCCL's defaults. topocomm sets {settings}, which alone gives {_range(gains)} times."
        yield "The table's gains are over NCCL with that setting."


def caveat(explanations: Sequence[Explanation]) -> Iterator[str]:
    links = (link for each in explanations if each.helps for link in each.assumed_links)
    if kinds := dict.fromkeys(_LINKS.get(each.medium, each.medium.label) for each in links):
        yield f"That gain rests on an assumed rate for {listing(kinds)}. Run `topocomm tune` there to measure it."


def _range(gains: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{each:.2f}" for each in (min(gains), max(gains))))


def _row(expected: Explanation) -> list[str]:
    times, gain = (expected.own, expected.nccl, expected.tuned), expected.gain_over(expected.tuned)
    return [
        format_size(expected.nbytes),
        *(format_time(each.seconds) if each else "-" for each in times),
        f"{gain:.2f}x" if gain else "-",
        " / ".join(dict.fromkeys(each.origin for each in times if each)),
        "NCCL" if expected.choice.is_nccl else str(expected.choice),
    ]
