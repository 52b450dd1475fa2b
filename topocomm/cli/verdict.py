"""Whether topocomm will help: the lines that `plan` opens with, and the figure that `pick` and `predict` lead with."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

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
from topocomm.topology.alternatives import Alternative, alternatives
from topocomm.topology.drawing import captions
from topocomm.topology.layout import Origin
from topocomm.topology.machine import Topology, graph_of, layout_of
from topocomm.tuning import results
from topocomm.tuning.explanation import Explanation, Seconds
from topocomm.tuning.forecast import forecast
from topocomm.tuning.selector import CLEAR_GAIN, Paths, Selector

SIZES = (16 << 10, 1 << 20, 32 << 20, LARGE_BYTES)
_ORIGINS = {"scaled": "scaled from a measured size"}
_LEAST_CHANGE, _NEGLIGIBLE_SHARE = 0.01, 0.1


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


def report(
    by_size: Sequence[Explanation], no_nccl: str | None, assumption: "MainAssumption | None"
) -> Iterator[RenderableType]:
    if no_nccl:
        yield f"NCCL will not be used: {no_nccl}."
    else:
        yield from Gains.of_calls(by_size).sentences(by_size)
        for text, sizes in _exceptions(by_size).items():
            if 0 < len(sizes) < len(by_size):
                yield f"At {listing(format_size(each.nbytes) for each in sizes)}, {text}."
    yield from [str(assumption)] if assumption else []
    yield ""
    headings = ["Size", "topocomm", "NCCL", "NCCL tuned", "Over NCCL", "Over tuned", "Times are", "Expected choice"]
    yield output.table(headings, map(_row, by_size))


def _exceptions(by_size: Sequence[Explanation]) -> dict[str, list[Explanation]]:
    return {
        "it will not help": [each for each in by_size if not each.helps],
        "NCCL's settings are the whole gain": [
            each for each in by_size if Gains.of_calls([each]).are_all_from_settings
        ],
    }


class Gains(NamedTuple):
    """The least and the most speed-up. The most is the model's, and the least allows for the model's known errors."""

    over_nccl: tuple[float, float]
    over_tuned: tuple[float, float]

    @classmethod
    def of(cls, modelled: Sequence[Seconds], at_worst: Sequence[Seconds]) -> "Gains":
        def span(rival: str) -> tuple[float, float]:
            likely, worst = ([getattr(each, rival) / each.topocomm for each in one] for one in (modelled, at_worst))
            return min(likely + worst), max(likely)

        return cls(span("nccl"), span("tuned"))

    @classmethod
    def of_calls(cls, calls: Sequence[Explanation]) -> "Gains":
        return cls.of([each.seconds() for each in calls], [each.seconds(at_worst=True) for each in calls])

    def from_none(self) -> "Gains":
        """For a job that may gain nothing."""
        return Gains((1, self.over_nccl[1]), (1, self.over_tuned[1]))

    @property
    def are_all_from_settings(self) -> bool:
        return self.over_nccl[1] >= CLEAR_GAIN and self.over_tuned[1] - 1 <= _NEGLIGIBLE_SHARE * (self.over_nccl[1] - 1)

    def to_dict(self) -> dict[str, Any]:
        spans = {"over_nccl": self.over_nccl, "over_tuned_nccl": self.over_tuned}
        rounded = {name: [round(each, 3) for each in span] for name, span in spans.items()}
        return rounded | {"settings_are_the_whole_gain": self.are_all_from_settings}

    def sentences(self, calls: Sequence[Explanation], claim: str = "topocomm is") -> Iterator[str]:
        origins = {time.origin == "modelled" for each in calls for time in (each.time, each.nccl) if time}
        origin = "partly measured" if len(origins) > 1 else "from measured times" if False in origins else "modelled"
        if self.over_nccl[1] < CLEAR_GAIN:
            yield f"topocomm will not help here: NCCL with its defaults is about as fast ({origin})."
            return
        yield f"{claim} {_range(self.over_nccl)} times as fast as NCCL with its defaults ({origin})."
        settings = next((each.tuned.candidate.variant for each in calls if each.tuned), "")
        if self.are_all_from_settings:
            yield f"NCCL's settings are the whole gain. `topocomm env --nccl-only` gives any program {settings}."
        elif settings:
            yield f"Against NCCL tuned with {settings}, it is {_range(self.over_tuned)} times as fast."
        else:
            yield "The same holds against tuned NCCL, as no setting is known to help it here."
        if True in origins:
            yield "The top of a range is the model's figure, and the bottom allows for the model's known errors."


class MainAssumption(NamedTuple):
    """An assumption, with the gain over NCCL's defaults if it holds and if not. `scope` is such as `at 1 MiB`."""

    alternative: Alternative
    gain: float
    gain_instead: float
    scope: str

    def to_dict(self) -> dict[str, Any]:
        gains = {"gain": round(self.gain, 3), "gain_otherwise": round(self.gain_instead, 3)}
        return {"subject": self.alternative.subject, "text": str(self), **gains}

    def __str__(self) -> str:
        subject, assumed, instead, _ = self.alternative
        flag = f"Set it with --{subject.replace('_', '-')}."
        return (
            f"The assumption that matters most is that {assumed}. {instead[0].upper()}{instead[1:]}, the model's gain "
            f"{self.scope} is {self.gain_instead:.2f} in place of {self.gain:.2f}. "
            f"{flag if subject in captions.FLAGGED else 'Run `topocomm tune` there to measure the gain.'}"
        )


def main_assumption(
    machine: Topology, gain_on: Callable[[Topology], float | None], gain: float, scope: str
) -> MainAssumption | None:
    """That which would take the most from a clear gain, or failing that move it the most. None if none would."""
    found = [
        MainAssumption(each, gain, other, scope)
        for each in alternatives(machine)
        if (other := gain_on(each.machine)) and abs(other - gain) >= _LEAST_CHANGE and max(gain, other) >= CLEAR_GAIN
    ]
    if losses := [each for each in found if gain >= CLEAR_GAIN * each.gain_instead]:
        # Of those that would leave no clear gain, the first is the easiest to find out.
        return min(losses, key=lambda each: max(each.gain_instead, CLEAR_GAIN))
    return max(found, key=lambda each: abs(each.gain_instead - gain), default=None)


def _range(gains: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{each:.2f}" for each in gains))


def _row(expected: Explanation) -> list[str]:
    times = (expected.own, expected.nccl, expected.tuned)
    gains = Gains.of_calls([expected]) if expected.nccl else None
    return [
        format_size(expected.nbytes),
        *(format_time(each.seconds) if each else "-" for each in times),
        *(map(_range, gains) if gains else "--"),
        " / ".join(dict.fromkeys(each.origin for each in times if each)),
        "NCCL" if expected.choice.is_nccl else str(expected.choice),
    ]
