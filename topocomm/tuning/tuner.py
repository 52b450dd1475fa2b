"""The tuner: it works through an agenda in a process of its own, for a job's start or for `topocomm tune`."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from statistics import median

from topocomm.config import EXACT
from topocomm.tuning import agenda, choices, entrants, measure, statistics
from topocomm.tuning.agenda import Agenda
from topocomm.tuning.candidates import Candidate, Subject
from topocomm.tuning.measure import Harness
from topocomm.tuning.results import BY_JOB, BY_TUNE, Results, Row, Timing
from topocomm.tuning.selector import Selector
from topocomm.tuning.stopwatch import NoRoomError, Stopwatch, TunedGroup, case_of, largest
from topocomm.tuning.tournament import Tournament

# A machine favours one candidate for seconds at a time, so in `tune` the finalists of each size meet again.
_PASSES, _FIRST_PASS_SHARE, _MOST_FINALISTS = 4, 0.6, 4
# How far behind the choice a finalist may be, how far one of the favourites, and how far one that is timed in graphs.
_FINALIST, _FAVOURITE, _WORTH_A_GRAPH = 1.3, 3.0, 2.0
_MOST_ROUNDS, _BRIEF_ROUNDS = 11, 3
_TURN_SECONDS, _BRIEF_TURN_SECONDS = 4e-3, 1e-3
# A size's part of the budget is that of its bytes plus these, which stand for what does not grow with the size.
_FIXED_BYTES = 8 << 20
# A job checks a larger size's program on so much data, as making and comparing that takes far longer than the call.
_BRIEFLY_CHECKED_BYTES = 2 << 20


class _OutOfTimeError(Exception):
    pass


@dataclass
class _Size:
    """What is known of one subject so far."""

    subject: Subject
    queued: Tournament = field(default_factory=Tournament)
    replayed: Tournament = field(default_factory=Tournament)
    wrong: dict[Candidate, int] = field(default_factory=dict)
    finalists: list[Candidate] = field(default_factory=list)
    host_seconds: float | None = None


class Tuner:
    """`known` has what need not be measured again. `deadline` is a `time.monotonic()`, which `tune` may overrun."""

    def __init__(self, selector: Selector, group: TunedGroup, wanted: Agenda, known: Results, deadline: float) -> None:
        self._selector, self._group, self._deadline = selector, group, deadline
        self._wanted, self._known, self._is_thorough = wanted, known, wanted.is_thorough
        self._nccl = None if selector.paths.no_nccl else selector.nccl

    def rows(self) -> Iterator[Row]:
        """A row for each size, and for `tune` then better ones for the same sizes."""
        with suppress(_OutOfTimeError):
            for row in self._thorough_rows() if self._is_thorough else self._brief_rows():
                self._known = self._known.with_row(row)
                yield row

    def _brief_rows(self) -> Iterator[Row]:
        tried = set[Subject]()
        while left := [s for s in self._wanted.missing(self._known, self._nccl, self._left()) if s not in tried]:
            tried.add(subject := left[0])
            with suppress(NoRoomError):
                yield self._measure(_Size(subject), 0, 0)

    def _thorough_rows(self) -> Iterator[Row]:
        sizes = [_Size(each) for each in self._wanted.missing(self._known, self._nccl, inf)]
        weights = [each.subject.nbytes + _FIXED_BYTES for each in sizes]
        for number in range(_PASSES):
            # The seconds that are to be left after this pass.
            kept = self._left() * (1 - (1 / (_PASSES - number) if number else _FIRST_PASS_SHARE))
            for index, size in enumerate(sizes):
                if (left := self._left()) <= 0 and (number or index):
                    return
                if not number or len(size.finalists) > 1:
                    yield self._measure(size, number, left - (left - kept) * weights[index] / sum(weights[index:]))

    def _left(self) -> float:
        """The seconds, which are the same on every process."""
        return -largest(self._group, time.monotonic() - self._deadline)[0]

    def _measure(self, size: _Size, pass_number: int, seconds_to_leave: float) -> Row:
        subject = size.subject
        has_own = bool(self._selector.paths.engines) and (pass_number or agenda.lacks_own(self._known, subject))
        favourites = self._favourites(subject) if has_own else []
        if pass_number:
            size.queued.running = size.finalists
        elif has_own:
            offers = self._selector.own_offers(subject)
            size.queued.enter((entrants.all_that_may_win if self._is_thorough else entrants.best_few)(offers))
        size.queued.enter([*favourites * (not pass_number), *filter(None, [self._nccl])])
        turn_seconds = _TURN_SECONDS if self._is_thorough else _BRIEF_TURN_SECONDS
        with closing(Stopwatch(self._group, subject, turn_seconds)) as watch:
            self._play(size.queued, watch.queued, pass_number, seconds_to_leave, subject)
            if watch.is_on_gpus and not pass_number:
                size.replayed.enter(_worth_a_graph(size.queued))
                self._play(size.replayed, watch.replayed, 0, seconds_to_leave)
            size.host_seconds = median(watch.host_seconds.values())
        return self._decide(size, favourites)

    def _favourites(self, subject: Subject) -> list[Candidate]:
        """Noise should not flip a choice. So the stored one is favoured, then those of the sizes around, and then the
        model's. A job enters the sizes around only for one between them."""
        selector, rows = self._selector, self._known.rows.values()
        smaller = [row for row in rows if row.collective is subject.collective and row.nbytes < subject.nbytes]
        around = smaller[-1:] if self._is_thorough else choices.rows_around(self._known, subject, selector.nccl)
        earlier = (row for row in (selector.results.rows.get(subject[:2]), *around) if row)
        best = (each.candidate for row in earlier for each in choices.ranked(row, is_captured=False)[:1])
        return [*(each for each in best if selector.can_serve(each, subject)), selector.best_by_model(subject)]

    def _play(
        self,
        tournament: Tournament,
        time_of: Callable[[Candidate], float],
        pass_number: int,
        seconds_to_leave: float,
        refined: Subject | None = None,
    ) -> None:
        """In `tune`, the leader for a subject that is `refined` enters again in other forms."""
        rounds = _MOST_ROUNDS if self._is_thorough and refined else _BRIEF_ROUNDS
        before = self._left()
        for number in range(pass_number * rounds, (pass_number + 1) * rounds):
            timed = len(tournament.running)
            tournament.play(number, partial(self._in_time, time_of))
            if not pass_number:
                tournament.eliminate()
            own = [each for each in tournament.leaders if not each.is_nccl]
            if self._is_thorough and refined and own and number == 1:
                others = entrants.refinements(self._selector, refined, own[0])
                tournament.enter(each for each in others if each not in tournament.rounds)
            left, running = self._left(), tournament.running
            is_late = left - (before - left) * len(running) / timed < seconds_to_leave
            if all(each in tournament.rounds for each in running) and (is_late or (len(running) == 1 and number)):
                return
            before = left

    def _in_time(self, time_of: Callable[[Candidate], float], candidate: Candidate) -> float:
        if not self._is_thorough and self._left() <= 0:
            raise _OutOfTimeError
        return time_of(candidate)

    def _decide(self, size: _Size, favourites: Sequence[Candidate]) -> Row:
        """It checks all that may serve: the best when queued, in graphs and without a narrow wire, and NCCL."""
        subject, wrong, rounds = size.subject, size.wrong, size.queued.rounds
        blocks = partial(self._selector.programs.blocks, subject=subject)
        in_graphs = statistics.usual_seconds(size.replayed.rounds) if size.replayed.rounds else {}

        def first_right(among: Sequence[Candidate], pick: Callable[[list[Candidate]], Candidate]) -> Candidate | None:
            while left := [each for each in among if not wrong.get(each)]:
                if (picked := pick(left)) not in wrong:
                    wrong[picked] = self._count_wrong(subject, picked, seed=len(wrong) + 1)
                if not wrong[picked]:
                    return picked
            return None

        def best(among: list[Candidate]) -> Candidate:
            return statistics.choice({each: rounds[each] for each in among}, favourites, blocks)

        own = [each for each in rounds if not each.is_nccl]
        chosen = first_right(own, best)
        first_right([each for each in own if each.wire == EXACT], best)
        first_right([each for each in own if each in in_graphs], partial(min, key=in_graphs.__getitem__))
        first_right([each for each in rounds if each.is_nccl], best)
        timings = [
            Timing(each, seconds, len(rounds[each]), wrong.get(each), in_graphs.get(each))
            for each, seconds in statistics.usual_seconds(rounds).items()
        ]
        timings.sort(key=lambda each: (each.candidate != chosen, each.seconds))
        behind = {each.candidate: each.seconds / timings[0].seconds for each in timings if not each.wrong}
        near = [each for each, ratio in behind.items() if ratio < _FINALIST][:_MOST_FINALISTS]
        size.finalists = list(dict.fromkeys([*near, *(f for f in favourites if behind.get(f, inf) < _FAVOURITE)]))
        source = BY_TUNE if self._is_thorough else BY_JOB
        return Row(subject.collective, subject.nbytes, source, tuple(timings), size.host_seconds)

    def _count_wrong(self, subject: Subject, candidate: Candidate, seed: int) -> int:
        group = self._group
        checked = case = case_of(subject, group.size)
        if not self._is_thorough and subject.nbytes > _BRIEFLY_CHECKED_BYTES:
            checked = replace(case, count=case.count * _BRIEFLY_CHECKED_BYTES // subject.nbytes)

        def bind(_: object, arrays: list[object], out: list[object]) -> measure.Run:
            return group.bind(case, arrays, out, force=candidate)

        harness = Harness(group.devices, bind, group.synchronize, candidate.wire)
        return sum(group.all_gather(measure.count_wrong(checked, case.can_be_in_place, harness, seed), "measuring"))


def _worth_a_graph(queued: Tournament) -> list[Candidate]:
    seconds = statistics.usual_seconds(queued.rounds)
    own = [each for each in queued.leaders if not each.is_nccl]
    near = [each for each in own if seconds[each] < _WORTH_A_GRAPH * seconds[own[0]]]
    return [*near[: _MOST_FINALISTS + 1], *(each for each in seconds if each.is_nccl)]
