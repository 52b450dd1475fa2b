"""Chooses the candidate for each call, and is the one place that falls back from one path to another.

Every process of a communicator has a selector, gives it the same inputs, and so gets the same choices.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from topocomm.config import EXACT, logger
from topocomm.errors import DeviceError
from topocomm.planning.planner import SHAPES
from topocomm.runtime import executor
from topocomm.runtime.arithmetic import named_type
from topocomm.runtime.cuda.resources import PeerAccessRefusedError
from topocomm.runtime.executor import HOST, NETWORK, CallKey, Executor, Prepared
from topocomm.schedule.staging import Staging
from topocomm.text import format_size
from topocomm.tuning import choices
from topocomm.tuning.candidates import NCCL, Candidate, Offer, Subject
from topocomm.tuning.measure import Case
from topocomm.tuning.nccl_settings import NcclOptions
from topocomm.tuning.programs import Programs
from topocomm.tuning.results import BY_TUNE, Results, Row, size_class

# One model times both libraries, so most of its errors cancel. In a near tie, NCCL is the known quantity.
CLEAR_GAIN = 1.05


@dataclass(frozen=True)
class Paths:
    """What may serve: topocomm's own `engines`, the usual one first, and NCCL unless there is a reason why not."""

    engines: tuple[str, ...]
    no_nccl: str | None
    # What was switched off or forced, in words.
    overrides: tuple[str, ...] = ()
    nccl_options: NcclOptions = field(default_factory=NcclOptions)
    # Why NCCL's results could be wrong, if so. It is then also the reason in `no_nccl`, unless that has another.
    nccl_fault: str | None = None


def key_of_sum(subject: Subject) -> CallKey:
    case = Case(subject.collective, "sum", subject.root or 0, named_type("float32"), 0, 1)
    return case.key(False)._replace(size_class=subject.nbytes)


class Choice(NamedTuple):
    """`rows` are the measurements that it rests on."""

    candidate: Candidate
    reason: str
    rows: Sequence[Row] = ()


class Selector:
    """`executors` are by the name of their engine. `nccl` is NCCL with the settings in force.

    Only a forecast `trusts_model`: it asks what a job would find, where nothing has been measured yet.
    """

    def __init__(
        self,
        programs: Programs,
        executors: Mapping[str, Executor],
        paths: Paths,
        algorithm: str,
        results: Results | None = None,
        nccl: Candidate = NCCL,
        trusts_model: bool = False,
    ) -> None:
        self.programs, self.executors, self.paths, self.algorithm = programs, executors, paths, algorithm
        self.results, self.nccl, self._trusts_model = results or Results(), nccl, trusts_model
        # Runs when CUDA has refused peer access, after which all plans are made anew.
        self.on_change: Callable[[], None] = lambda: None
        self._said: set[str] = set()

    def no_nccl_for(self, key: CallKey) -> str | None:
        return self.paths.no_nccl or self.executors[executor.NCCL].unsupported(key)

    @property
    def may_beat_nccl(self) -> bool:
        """False only if NCCL gets every call that it can make, and it can be used."""
        if self.paths.no_nccl or self._trusts_model or self.algorithm != "auto":
            return bool(self.paths.no_nccl) or self.algorithm != "nccl"
        rows = self.results.rows.values()
        return any(
            choices.faster_than(self.nccl, [row], each)
            for row in rows
            if row.timing_of(self.nccl)
            for each in (False, True)
        )

    def choose(self, key: CallKey) -> Choice:
        return self._choose(key, self.no_nccl_for(key))

    def choose_for_sum(self, subject: Subject, is_captured: bool = False) -> Choice:
        """For a float32 sum, which NCCL can always make. It needs no executor."""
        return self._choose(key_of_sum(subject)._replace(is_captured=is_captured), self.paths.no_nccl)

    def _choose(self, key: CallKey, no_nccl: str | None) -> Choice:
        subject = Subject(key.collective, size_class(key.size_class), key.root)
        if self.algorithm == "nccl" and not no_nccl:
            return Choice(self.nccl, "it was asked for")
        if not self.paths.engines:
            if no_nccl:
                raise DeviceError(f"No path can make this call: {no_nccl}. {' '.join(self.paths.overrides)}")
            return Choice(self.nccl, "it alone has passed its test")
        engine, wire = self.paths.engines[0], self.programs.options.wire
        wire = wire if key.allows(wire) else EXACT
        if engine == NETWORK:
            return Choice(Candidate("shards", "", NETWORK, wire=wire), "the ranks are on several machines")
        if self.algorithm not in ("auto", "nccl"):
            own = self.programs.best(self.algorithm, subject, self.paths.engines, wire)
            return Choice(own.candidate, "it was asked for")
        if self.algorithm == "nccl":
            self._say_once(f"The algorithm nccl was asked for, but {no_nccl}, so other paths serve.", engine != HOST)
        return self._best_own(key, subject, wire) if no_nccl else self._against_nccl(key, subject, wire)

    def _against_nccl(self, key: CallKey, subject: Subject, wire: str) -> Choice:
        if rows := choices.rows_around(self.results, subject, self.nccl):
            where = " and ".join(format_size(row.nbytes) for row in rows)
            if own := choices.faster_than(self.nccl, rows, key.is_captured, partial(self._may_take, key, subject)):
                gain = min(choices.gain(row, own, self.nccl, key.is_captured) for row in rows)
                return Choice(own, f"it was measured at {gain:.2f} times NCCL's speed at {where}", rows)
            return Choice(self.nccl, f"nothing was measured to be faster at {where}", rows)
        if not self._trusts_model:
            return Choice(
                self.nccl, "`topocomm tune` or a job has yet to measure this size, or a smaller and a larger one"
            )
        best, seconds = self.programs.best("auto", subject, self.paths.engines, wire)
        if (gain := (self.programs.modelled(self.nccl, subject).seconds or 0) / (seconds or 1)) >= CLEAR_GAIN:
            return Choice(best, f"the model finds it {gain:.2f} times as fast as NCCL")
        return Choice(self.nccl, f"the model finds nothing {CLEAR_GAIN} times as fast")

    def best_own(self, subject: Subject) -> Choice:
        """For a float32 sum, if NCCL could not serve."""
        return self._best_own(key_of_sum(subject), subject, self.programs.wire_for(subject))

    def _best_own(self, key: CallKey, subject: Subject, wire: str) -> Choice:
        row = self.results.find(subject)
        for timing in choices.ranked(row, key.is_captured) if row else ():
            if row and self._may_take(key, subject, timing.candidate):
                by = "`topocomm tune`" if row.source == BY_TUNE else "a job"
                return Choice(timing.candidate, f"{by} measured it at {format_size(row.nbytes)}", [row])
        best, seconds = self.programs.best("auto", subject, self.paths.engines, wire)
        if row and any(each.wrong and each.candidate == best for each in row.timings):
            raise DeviceError(
                f"{best} gave wrong results when it was measured, and no path that was right can make this call. "
                "Run `topocomm doctor`, and then `topocomm tune`."
            )
        return Choice(best, "the model finds it the fastest" if seconds else "it is the usual one for this size")

    def _may_take(self, key: CallKey, subject: Subject, candidate: Candidate) -> bool:
        return key.allows(candidate.wire) and self.can_serve(candidate, subject)

    def prepare(self, key: CallKey, candidate: Candidate) -> tuple[Prepared, str]:
        """Also returns a name of its program, by which ranks can compare theirs."""
        chosen, key = self.executors[candidate.engine], key.with_wire(candidate.wire)
        chosen.start(key)
        if candidate.engine in (executor.NCCL, NETWORK):
            return chosen.prepare(key, None), f"of {candidate}"
        subject = Subject(key.collective, size_class(key.size_class), key.root)
        skips_copy = key.is_in_heap and key.size_class >= (chosen.zero_copy_bytes or 1 << 63)
        while True:
            schedule = self.programs.schedule(candidate, subject, self.algorithm if skips_copy else None)
            if not chosen.can_run(schedule.program):
                self._say_once(f"{candidate} has too many steps for that protocol, so it is pushed.", False)
                candidate = candidate._replace(protocol=Staging.PUSH.value)
                continue
            try:
                name = f"{schedule.program.fingerprint[:12]}/{schedule.pieces}/{schedule.blocks}"
                return chosen.prepare(key, schedule), name
            except PeerAccessRefusedError as error:
                logger().warning("%s, so their data goes through host memory.", error)
                self.programs = self.programs.without_peer_access(*error.ranks)
                self.on_change()
            if not self.programs.has(candidate, subject):
                candidate = self.programs.best(
                    candidate.algorithm, subject, [candidate.engine], candidate.wire
                ).candidate

    def measured_seconds(self, key: CallKey, candidate: Candidate) -> float | None:
        """At this size, or on the line between the nearest size on each side."""
        rows = choices.rows_around(self.results, Subject(key.collective, size_class(key.size_class)), self.nccl)
        timings = [timing for row in rows if (timing := row.timing_of(candidate))]
        if not rows or len(timings) < len(rows):
            return None
        seconds = [(key.is_captured and each.graph_seconds) or each.seconds for each in timings]
        return float(np.interp(key.size_class, [row.nbytes for row in rows], seconds))

    def times_beside_nccl(self, key: CallKey, candidate: Candidate) -> tuple[float, float] | None:
        """The measured seconds of a candidate, and of NCCL: untuned, where that has been timed."""
        rivals = (each for each in (self.paths.nccl_options.untuned, self.nccl) if each != candidate)
        theirs = next(filter(None, (self.measured_seconds(key, each) for each in rivals)), None)
        return (own, theirs) if theirs and (own := self.measured_seconds(key, candidate)) else None

    def best_by_model(self, subject: Subject) -> Candidate:
        """Of topocomm's own, for a float32 sum."""
        return self.programs.best("auto", subject, self.paths.engines, self.programs.wire_for(subject)).candidate

    def can_serve(self, candidate: Candidate, subject: Subject) -> bool:
        if candidate.is_nccl:
            return candidate == self.nccl and not self.paths.no_nccl
        is_known = candidate.engine in self.paths.engines and candidate.algorithm in SHAPES
        return is_known and self.programs.has(candidate, subject)

    def own_offers(self, subject: Subject) -> list[Offer]:
        """Every shape of plan, the fastest by the model first."""
        return self.programs.offers("auto", subject, self.paths.engines) if self.paths.engines else []

    def _say_once(self, text: str, is_warning: bool) -> None:
        if text not in self._said:
            self._said.add(text)
            (logger().warning if is_warning else logger().info)("%s", text)
