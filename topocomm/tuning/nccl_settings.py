"""The variables that topocomm may set for NCCL, which of them have won, and those that this process has."""

import math
from collections.abc import Iterable, Iterator
from statistics import geometric_mean
from typing import NamedTuple

from topocomm import config
from topocomm.collectives import Collective
from topocomm.tuning.candidates import NCCL, Candidate, Subject
from topocomm.tuning.results import Results

LEVEL, CHANNELS = "NCCL_P2P_LEVEL", "NCCL_MIN_NCHANNELS"
# A token of an LLM, a layer's activations and a bucket of gradients.
KEY_SIZES = (16 << 10, 1 << 20, 32 << 20)
# Settings win by this much on average. Two processes' times of one call differ by less than the loss that is allowed.
_LEAST_MEAN_GAIN, _LEAST_GAIN = 1.05, 0.95
WAS_WRONG = "it gave wrong results when it was measured. Run `topocomm doctor`, and then `topocomm tune`"


class NcclOptions(NamedTuple):
    """NCCL's settings for some GPUs, each as the `variant` of a candidate.

    `safe` keeps it off the links that have failed. A wider `level` and these `channels` are worth trying. If settings
    are `fixed`, this group cannot have any others.
    """

    safe: str = ""
    level: str | None = None
    channels: tuple[int, ...] = ()
    fixed: str | None = None

    @property
    def untuned(self) -> Candidate:
        return NCCL._replace(variant=self.safe)

    @property
    def widened(self) -> Candidate | None:
        return self.untuned.with_variable(LEVEL, self.level) if self.level and self.fixed is None else None

    def with_more_channels(self, results: Results) -> list[Candidate]:
        best = _winner(results, self.untuned, filter(None, [self.widened]))
        return [best.with_variable(CHANNELS, each) for each in self.channels if self.fixed is None]

    def winner(self, results: Results) -> Candidate:
        if self.fixed is not None:
            return NCCL._replace(variant=self.fixed)
        return _winner(results, self.untuned, filter(None, [self.widened, *self.with_more_channels(results)]))


def key_subjects(subjects: Iterable[Subject]) -> list[Subject]:
    """Those by which NCCL's settings are judged."""

    def nearest(size: int) -> Subject:
        return min(every, key=lambda s: (s.collective is not Collective.ALL_REDUCE, abs(math.log(s.nbytes / size)), s))

    return list(dict.fromkeys(map(nearest, KEY_SIZES))) if (every := list(subjects)) else []


def timed_with(results: Results, *candidates: Candidate) -> Iterator[Subject]:
    return (Subject.of(*key) for key, row in results.rows.items() if all(map(row.timing_of, candidates)))


def gains(results: Results, tuned: Candidate, over: Candidate) -> list[float]:
    """At each of the key sizes."""
    rows = (results.rows[each.collective, each.nbytes] for each in key_subjects(timed_with(results, tuned, over)))
    return [
        one.seconds / other.seconds for row in rows if (one := row.timing_of(over)) and (other := row.timing_of(tuned))
    ]


def was_wrong(results: Results, candidate: Candidate) -> bool:
    return any(timing.wrong for row in results.rows.values() if (timing := row.timing_of(candidate)))


def _winner(results: Results, best: Candidate, challengers: Iterable[Candidate]) -> Candidate:
    for each in challengers:
        found = gains(results, each, best)
        is_faster = found and geometric_mean(found) >= _LEAST_MEAN_GAIN and min(found) >= _LEAST_GAIN
        best = each if is_faster and not was_wrong(results, each) else best
    return best


_in_force: str | None = None


def in_force() -> str | None:
    """NCCL reads its variables once in a process. These are the settings that topocomm has fixed for it, if any.

    So are those that the process has inherited, from `topocomm env` or a job, as NCCL may have read them already.
    """
    return config.marked_as_own(config.own_nccl_variables()).get(config.OWN_NCCL_SETTINGS, _in_force)


def apply(candidate: Candidate) -> None:
    global _in_force
    if in_force() is None:
        _in_force = candidate.variant
        config.set_nccl_variables(candidate.variables)
