"""`Explanation`: how a call is made and why, with its time beside NCCL's. It serves jobs and forecasts alike."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from topocomm.planning.plan import Plan, gb_per_s
from topocomm.prediction.costs import GpuCosts
from topocomm.prediction.known_errors import worst_errors
from topocomm.runtime.executor import HOST
from topocomm.text import format_size, format_time, printable
from topocomm.topology.layout import Link, Origin
from topocomm.tuning.candidates import Candidate, Subject
from topocomm.tuning.results import Row, size_class
from topocomm.tuning.selector import CLEAR_GAIN, Selector


class Time(NamedTuple):
    """`origin` is `measured`, `modelled`, or `scaled` for a measured time that the model has taken to another size."""

    candidate: Candidate
    seconds: float
    origin: str

    def to_dict(self) -> dict[str, Any]:
        return {"time_us": round(self.seconds * 1e6, 2), "origin": self.origin, "name": str(self.candidate)}

    def __str__(self) -> str:
        return f"{format_time(self.seconds)} ({self.origin})"


class Seconds(NamedTuple):
    """With topocomm switched on, with NCCL's defaults, and with NCCL tuned."""

    topocomm: float
    nccl: float
    tuned: float


class Explanation:
    """The result of `explain`. Print it, or read it through `to_dict`."""

    def __init__(self, selector: Selector, subject: Subject, notes: Sequence[str] = ()) -> None:
        self._selector, self._subject, self._notes, self.nbytes = selector, subject, notes, subject.nbytes
        self.choice, self._reason, self._rows = selector.choose_for_sum(subject)
        self._has_model = HOST not in selector.paths.engines

    @cached_property
    def own(self) -> Time | None:
        """That of topocomm's best path."""
        if self.choice.is_nccl and not self._selector.paths.engines:
            return None
        return self._time(self._selector.best_own(self._subject).candidate if self.choice.is_nccl else self.choice)

    @cached_property
    def nccl(self) -> Time | None:
        """With its default settings, but for any that keep it off a failed link. None if it may not serve."""
        paths = self._selector.paths
        return None if paths.no_nccl else self._time(paths.nccl_options.untuned)

    @cached_property
    def tuned(self) -> Time | None:
        """NCCL with the settings that topocomm gives it."""
        return self.nccl and self._time(self._selector.nccl)

    @property
    def time(self) -> Time:
        """That of the choice, on GPUs."""
        found = self.tuned if self.choice.is_nccl else self.own
        assert found is not None
        return found

    def seconds(self, at_worst: bool = False) -> Seconds:
        """`at_worst`, each modelled time is as wrong in topocomm's favour as the model has been seen to be."""
        if not self.nccl or not self.tuned:
            return Seconds(*[self.time.seconds] * 3)
        if not at_worst:
            return Seconds(self.time.seconds, self.nccl.seconds, self.tuned.seconds)
        errors = worst_errors(self._selector.programs.chooser.planner.topology, self.nbytes)
        tuned = self.tuned.seconds / (errors.nccl if self.tuned.origin == "modelled" else 1)
        own = self.time.seconds / (errors.topocomm if self.time.origin == "modelled" else 1)
        # Some versions of NCCL find the better routes by themselves. A job leaves a call to NCCL if that is faster.
        return Seconds(min(own, tuned), tuned if self.nccl.origin == "modelled" else self.nccl.seconds, tuned)

    @property
    def gb_per_s(self) -> float | None:
        return gb_per_s(self.nbytes / self.time.seconds)

    def gain_over(self, nccl: Time | None) -> float | None:
        """NCCL's time over that of topocomm's best path."""
        return nccl and self.own and nccl.seconds / self.own.seconds

    @property
    def speed_up(self) -> float | None:
        """Of the choice, over NCCL by default."""
        return self.nccl and self.nccl.seconds / self.time.seconds

    @property
    def helps(self) -> bool:
        return self.speed_up is None or self.speed_up >= CLEAR_GAIN

    @cached_property
    def assumed_links(self) -> tuple[Link, ...]:
        """Those on which a modelled gain rests, and whose rates are only assumed.

        They limit NCCL, or would undo the gain if they had half their rate.
        """
        if not self.nccl or not self.own or "modelled" not in (self.nccl.origin, self.own.origin):
            return ()
        own, nccl = (self._selector.programs.modelled(each.candidate, self._subject) for each in (self.own, self.nccl))
        efficiency, rival = GpuCosts.of(own.topology).efficiency, nccl.seconds or 0

        def busy(plan: Plan, link: Link) -> float:
            return (plan.nbytes or 0) * plan.load[link] / (link.bytes_per_second * efficiency(link, (link,)))

        longest = max(busy(nccl, each) for each in nccl.load)
        found = [each for each in nccl.load if busy(nccl, each) >= max(0.99 * longest, rival / 2)]
        found += [each for each in own.load if 2 * busy(own, each) > rival / CLEAR_GAIN]
        return tuple(dict.fromkeys(each for each in found if each.origin is Origin.ASSUMED))

    def summary(self) -> dict[str, Any]:
        """As `plan` and `pick` give it, on GPUs."""
        return {
            "bytes": self.nbytes,
            "auto": str(self.choice),
            "expected_gb_per_s": self.gb_per_s,
            "origin": self.time.origin,
            **self._three_times(),
            "gain": (gain := self.gain_over(self.nccl)) and round(gain, 3),
            "gain_over_tuned": (gain := self.gain_over(self.tuned)) and round(gain, 3),
            "assumed_links": [[each.source, each.target] for each in self.assumed_links],
        }

    def to_dict(self) -> dict[str, Any]:
        selector, subject = self._selector, self._subject
        choice = next(each for each in self._candidates if each["chosen"])
        notes = [f"NCCL is no candidate: {selector.paths.no_nccl}."] if selector.paths.no_nccl else []
        if self._rows and subject.collective in selector.results.partial:
            notes.append("The last `topocomm tune` did not finish.")
        return {
            "format": "topocomm.explanation",
            "version": 1,
            "origin": "measured" if self._rows else "modelled",
            "collective": str(subject.collective),
            "bytes": subject.nbytes,
            "expected_gb_per_s": choice["time_us"] and gb_per_s(choice["bytes"] / choice["time_us"] * 1e6),
            "choice": choice,
            "reason": self._reason,
            "in_a_graph": str(selector.choose_for_sum(subject, is_captured=True).candidate)
            if self._has_model
            else None,
            **self._three_times(),
            "candidates": self._candidates,
            "overrides": list(selector.paths.overrides),
            "notes": [*notes, *self._notes],
        }

    def __repr__(self) -> str:
        document = self.to_dict()

        def where(each: dict[str, Any]) -> str:
            return f" at {format_size(each['bytes'])}" if each["bytes"] != self.nbytes else ""

        choice = document["choice"]
        lines = [f"{document['collective']} of {format_size(self.nbytes)}: {self.choice}, as {self._reason}."]
        if rate := document["expected_gb_per_s"]:
            lines[0] += f" Expect {rate:.3g} GB/s ({choice['origin']}{where(choice)})."
        if self.nccl:
            lines.append(f"NCCL takes {self.nccl} by default and {self.tuned} tuned. topocomm takes {self.own}.")
        width = max(len(each["name"]) for each in self._candidates)
        for each in self._candidates:
            time = "not timed" if each["time_us"] is None else f"{each['time_us']:12.1f} us {each['origin']}"
            in_graph = f", {each['graph_time_us']:.1f} us in a graph" if each["graph_time_us"] else ""
            mark, fault = "*" if each["chosen"] else " ", " WRONG" * bool(each["wrong"])
            lines.append(f"{mark} {each['name']:{width}}  {time}{where(each)}{in_graph}{fault}")
        if document["in_a_graph"] not in (None, choice["name"]):
            lines.append(f"In a graph, the choice is {document['in_a_graph']}.")
        return "\n".join(map(printable, [*lines, *document["overrides"], *document["notes"]]))

    def _three_times(self) -> dict[str, Any]:
        times = {"topocomm": self.own, "nccl": self.nccl, "nccl_tuned": self.tuned}
        return {name: each and each.to_dict() for name, each in times.items()}

    @cached_property
    def _nearest_row(self) -> Row | None:
        own_size, results = size_class(self.nbytes), self._selector.results
        nearest = min(self._rows, key=lambda row: max(row.nbytes / own_size, own_size / row.nbytes), default=None)
        return results.rows.get((self._subject.collective, own_size)) or nearest or results.find(self._subject)

    def _time(self, candidate: Candidate) -> Time | None:
        subject, row = self._subject, self._nearest_row
        timing = row and row.timing_of(candidate)
        if row and timing and row.nbytes == subject.nbytes:
            return Time(candidate, timing.seconds, "measured")
        if not self._has_model:
            return None
        modelled = self._selector.programs.modelled(candidate, subject).seconds or 0
        if not row or not timing:
            return Time(candidate, modelled, "modelled")
        there = self._selector.programs.modelled(candidate, subject._replace(nbytes=row.nbytes)).seconds or modelled
        return Time(candidate, timing.seconds * modelled / there, "scaled")

    @cached_property
    def _candidates(self) -> list[dict[str, Any]]:
        """The measured ones, and then the others by their modelled times."""
        selector, subject, row = self._selector, self._subject, self._nearest_row
        modelled = dict(selector.own_offers(subject))
        for each in (self.choice, *(time.candidate for time in (self.nccl, self.tuned) if time)):
            if each not in modelled:
                modelled[each] = selector.programs.modelled(each, subject).seconds if self._has_model else None

        def listed(candidate: Candidate) -> dict[str, Any]:
            timing = row and row.timing_of(candidate)
            seconds = timing.seconds if timing else modelled[candidate]
            can_serve = selector.can_serve(candidate, subject)
            return {
                "name": str(candidate),
                **candidate.to_dict(),
                "blocks": selector.programs.blocks(candidate, subject) if can_serve else None,
                "time_us": seconds and round(seconds * 1e6, 3),
                "graph_time_us": timing.to_dict()["graph_time_us"] if timing else None,
                "origin": "measured" if timing else seconds and "modelled",
                "bytes": row.nbytes if row and timing else subject.nbytes,
                "wrong": timing.wrong if timing else None,
                "chosen": candidate == self.choice,
            }

        measured = [each.candidate for each in row.timings] if row else []
        return list(map(listed, dict.fromkeys([*measured, *sorted(modelled, key=lambda each: modelled[each] or 0)])))
