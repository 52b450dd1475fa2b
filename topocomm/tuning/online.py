"""The online tuner: times the sizes that a job repeats, briefly, between the job's own calls.

Processes must change their choice at the same call. So this counts only calls that all of them report, takes every
decision from gathered figures, and never changes the choice for a size once that is settled.
"""

import time
from collections import Counter
from collections.abc import Sequence
from functools import partial

from topocomm.collectives import Collective
from topocomm.config import logger
from topocomm.runtime.cuda.kernels import without_new_short_kernels
from topocomm.runtime.executor import HOST
from topocomm.text import format_size
from topocomm.tuning import statistics
from topocomm.tuning.cache import Entry
from topocomm.tuning.candidates import NCCL, Candidate, Offer, Subject
from topocomm.tuning.results import BY_JOB, LARGE_BYTES, Results, size_class
from topocomm.tuning.selector import Selector
from topocomm.tuning.tournament import Tournament, TunedGroup, largest

REPEATS = 8
_ROUNDS, _MOST_CALLS, _TURN_SECONDS = 4, 10, 1e-3
# The model may be wrong by a lot, but hardly by this.
_MOST_MODEL_ERROR = 10
# On the host, the usual choice for larger calls is not in doubt, and timing them would take much memory.
_MOST_HOST_BYTES = 1 << 20

_Size = tuple[Collective, int]


class OnlineTuner:
    """Tunes one group, and holds its job up for at most `budget` seconds. Only one process has the cache `entry`."""

    def __init__(
        self, selector: Selector, budget: float = 0, entry: Entry[Results] | None = None, stores: bool = False
    ) -> None:
        self.selector, self.entry, self._stores = selector, entry, stores
        self.budget = budget if selector.algorithm == "auto" and len(selector.programs.placement.gpus) > 1 else 0
        self._calls = Counter[_Size]()
        self._given_up: set[_Size] = set()
        self._tournament: Tournament | None = None
        # Of the round that has been started: each candidate's calls, and how long the host took to start them all.
        self._started: tuple[dict[Candidate, int], float] | None = None

    def is_settled(self, collective: Collective, nbytes: int) -> bool:
        """Until then, such calls must be reported to `after`."""
        if not self.budget or not nbytes or _size(collective, nbytes) in self._given_up:
            return True
        is_left_alone = HOST in self.selector.paths.engines and size_class(nbytes) > _MOST_HOST_BYTES
        return is_left_alone or self.selector.results.find(Subject.of(collective, nbytes)) is not None

    def after(self, collective: Collective, nbytes: int, group: TunedGroup, streams: Sequence[int]) -> None:
        """Starts at most one round, and never waits for a GPU."""
        self._calls[size := _size(collective, nbytes)] += 1
        if self._tournament is None and self._calls[size] >= REPEATS:
            self._tournament = self._open(Subject.of(*size), group)
        if (tournament := self._tournament) is None or not tournament.collect():
            return
        if self._started:
            calls, host_seconds = self._started
            timed = sum((1 + count) * tournament.running[each] for each, count in calls.items())
            self._spend(max(timed, largest(group, host_seconds)[0]))
            tournament.eliminate()
            self._started = None
        finished = max(map(len, tournament.rounds.values()), default=0)
        if len(tournament.running) < 2 or finished == _ROUNDS or not self._start_round(tournament, finished, streams):
            self._tournament = None
            self._close(tournament)

    def _spend(self, seconds: float) -> None:
        self.budget = max(0, self.budget - seconds)

    def _open(self, subject: Subject, group: TunedGroup) -> Tournament:
        """With many ranks, compiling a candidate can take longer than the whole budget. Such a one stays out."""
        started, programs = time.perf_counter(), self.selector.programs
        offers = _shortlist(self.selector.offers(subject, brief=True), self.selector.by_model(subject))
        for best, seconds in [each for each in offers if each.candidate != NCCL][:1]:
            # Half the model's blocks, if it has more than one.
            fewer = [
                each
                for each in programs.with_other_blocks(best, subject)
                if each.blocks < (programs.blocks(best, subject) or 0)
            ]
            offers += [Offer(each, seconds) for each in fewer[-1:]]
        costs = [programs.seconds_to_compile(each, subject) for each, _ in offers]
        spent, *costs = largest(group, time.perf_counter() - started, *costs)
        self._spend(spent)
        affordable, left = [], self.budget / 2
        for (candidate, seconds), cost in zip(offers, costs, strict=True):
            if cost <= left:
                left -= cost
                affordable.append((candidate, seconds or _TURN_SECONDS))
        tournament = Tournament(group, subject)
        tournament.enter(affordable if len(affordable) > 1 else ())
        return tournament

    def _start_round(self, tournament: Tournament, number: int, streams: Sequence[int]) -> bool:
        started, most, expected = time.perf_counter(), _MOST_CALLS if number else 2, tournament.running
        calls = {each: max(1, min(most, int(_TURN_SECONDS / seconds))) for each, seconds in expected.items()}
        if sum((1 + calls[each]) * expected[each] for each in calls) > self.budget or not tournament.allocate(streams):
            return False
        with without_new_short_kernels():
            tournament.start_round(number, calls)
        tournament.release()
        self._started = calls, time.perf_counter() - started
        return True

    def _close(self, tournament: Tournament) -> None:
        collective, nbytes, _ = subject = tournament.subject
        if not tournament.rounds:
            self._given_up.add((collective, nbytes))
            return
        blocks = partial(self.selector.programs.blocks, subject=subject)
        row = tournament.row(
            BY_JOB, statistics.choice(tournament.rounds, [self.selector.by_model(subject)], blocks), {}
        )
        self.selector.learn(row)
        listed = "; ".join(f"{each.candidate} {each.seconds * 1e6:.1f} us" for each in row.timings)
        logger().info("Measured %s of %s: %s", collective, format_size(nbytes), listed)
        if self.entry and self._stores and self.selector.paths.is_complete:
            self.entry.update(lambda stored: (stored or Results()).with_row(row).to_dict())


def _size(collective: Collective, nbytes: int) -> _Size:
    return collective, min(size_class(nbytes), LARGE_BYTES)


def _shortlist(offers: Sequence[Offer], favourite: Candidate) -> list[Offer]:
    """The model's best of each family, and of each engine, protocol and wire format.

    It compares neither the parameter server's places nor the host's shapes well, so each of those counts as a family.
    """
    kept: dict[object, Offer] = {}
    least = offers[0].seconds or 0
    for offer in sorted(offers, key=lambda offer: offer.candidate != favourite):
        candidate, seconds = offer
        if candidate in (favourite, NCCL) or (seconds or 0) <= _MOST_MODEL_ERROR * least:
            is_distinct = candidate.family == "ps" or (seconds is None and candidate.family == "direct")
            kept.setdefault(candidate[:2] if is_distinct else candidate.family, offer)
            kept.setdefault((candidate.engine, candidate.protocol, candidate.wire), offer)
    return list(dict.fromkeys(kept.values()))
