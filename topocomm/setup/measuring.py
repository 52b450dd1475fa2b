"""Measures topocomm against NCCL in child processes: briefly at a job's start, and thoroughly for `topocomm tune`.

Rank 0 decides what to measure, and stores the rows. The other ranks only run their children.
"""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from topocomm.bootstrap.base import Bootstrap
from topocomm.health import other_users
from topocomm.health.child import START_SECONDS, Child, ChildFailedError, ChildSilentError
from topocomm.setup.measuring_display import Display
from topocomm.setup.survey import Setup
from topocomm.tuning import agenda, choices, nccl_settings
from topocomm.tuning.agenda import Agenda
from topocomm.tuning.cache import Entry
from topocomm.tuning.candidates import Candidate
from topocomm.tuning.results import Results, Row

# A child takes at least this long to start. It should stop this long before a job's deadline, and is killed in between.
_LEAST_START_SECONDS, _STOPPING_SECONDS, _ENDING_SECONDS = 1.0, 1.0, 0.5
# For one size of `tune`.
_LONGEST_SILENCE_SECONDS = 600.0
# While other settings of NCCL wait for their turn.
_FIRST_SHARE = 0.6
# A job gives up on what earlier ones have tried so often, with about as much time.
_MOST_TRIES, _MORE_TIME = 2, 1.5
# Slower sizes are left to `tune`. Otherwise job after job would spend its whole budget on one of them.
_MOST_ROW_SHARE = 0.2
_BUSY = "other processes are using these GPUs"

# What this process's groups have taken of the job's budget.
_spent_seconds = 0.0


def at_start(bootstrap: Bootstrap, found: Setup, entry: Entry[Results] | None, stored: Results) -> Results:
    """Adds what is missing, within the job's budget. Only rank 0 has the `entry`."""
    global _spent_seconds
    budget, paths = found.config.tune_budget, found.paths
    if not budget or paths.no_nccl or not paths.engines or found.config.algorithm != "auto":
        return stored
    # A rank that was not in an earlier group has waited for it all the same.
    before, started = max(bootstrap.all_gather(_spent_seconds)), time.monotonic()
    wanted = agenda.OF_A_JOB._replace(most_row_seconds=_MOST_ROW_SHARE * budget)
    measuring = Measuring(bootstrap, found, entry, wanted, budget - before, stored)
    try:
        return measuring.run()
    finally:
        _spent_seconds = before + time.monotonic() - started


class Measuring:
    """`known` has what need not be measured, and gains the new rows in rank 0. `problems` say what has cut it short."""

    def __init__(
        self,
        bootstrap: Bootstrap,
        found: Setup,
        entry: Entry[Results] | None,
        wanted: Agenda,
        seconds: float,
        known: Results,
    ) -> None:
        self._bootstrap, self._found, self._entry, self._wanted = bootstrap, found, entry, wanted
        self.known, self.problems, self._options = known, list[str](), found.paths.nccl_options
        self._deadline, self._start_seconds = time.monotonic() + seconds, _LEAST_START_SECONDS
        self._bus_ids = Counter(each.bus_id for each in found.peers)
        self._display = Display(found, seconds, wanted.is_thorough)
        self._has_begun, self._pids = False, set[int]()

    def run(self) -> Results:
        """Gives all the ranks what is stored afterwards."""
        bootstrap, requests = self._bootstrap, self._requests() if self._entry else iter(())
        longest = self._left() + _LONGEST_SILENCE_SECONDS * self._wanted.is_thorough + START_SECONDS
        with bootstrap.extended(longest), self._display:
            while request := bootstrap.all_gather(next(requests, None))[0]:
                self._serve(request)
            stored = (self._has_begun and self._entry and self._entry.read()) or self.known
            self._display.conclude(stored, self.problems)
            return Results.from_dict(bootstrap.all_gather(stored.to_dict() if self._entry else None)[0])

    def _left(self) -> float:
        return self._deadline - time.monotonic()

    def _requests(self) -> Iterator[dict[str, Any]]:
        """One for each child. A wider level can double NCCL's speed, so that comes before most of the sizes."""
        options, wanted = self._options, self._wanted
        if self._found.paths.no_nccl:
            yield from self._request(None, wanted)
            return
        if wanted.is_thorough:
            has_others = options.widened or options.channels
            yield from self._request(options.untuned, wanted, _FIRST_SHARE if has_others else 1)
        elif options.widened:
            yield from self._request(
                options.untuned, wanted.only(nccl_settings.key_subjects(wanted.subjects)), _FIRST_SHARE
            )
        if options.widened:
            yield from self._trial(options.widened, options.untuned)
        # The sizes in between can wait for the channels, which may change what they are compared with.
        first = wanted.only(wanted.subjects) if options.channels else wanted
        yield from self._request(best := options.winner(self.known), first)
        for each in options.with_more_channels(self.known):
            yield from self._trial(each, best)
            if options.winner(self.known) != each and not wanted.is_thorough:
                break
        if (winner := options.winner(self.known)) != best or first != wanted:
            yield from self._request(winner, wanted)

    def _trial(self, nccl: Candidate, rival: Candidate) -> Iterator[dict[str, Any]]:
        subjects = nccl_settings.key_subjects(nccl_settings.timed_with(self.known, rival))
        return self._request(nccl, self._wanted.only(subjects))

    def _request(self, nccl: Candidate | None, wanted: Agenda, share: float = 1) -> Iterator[dict[str, Any]]:
        """None unless a child could add something."""
        settings, left = nccl.variant if nccl else "", self._left()
        usable = left - self._start_seconds - _STOPPING_SECONDS
        if wanted.is_thorough:
            is_promising = usable > 0 or not self._has_begun
        else:
            tries = [had for each, had in self.known.fruitless if each == settings and had * _MORE_TIME > left]
            is_promising = len(tries) < _MOST_TRIES
        if not is_promising or _BUSY in self.problems or not wanted.missing(self.known, nccl, usable):
            return
        if not self._has_begun and self._bus_ids and not other_users.are_idle(list(self._bus_ids)):
            self.problems.append(_BUSY)
            return
        self._has_begun, before = True, self.known
        self._display.show("starting" + f" NCCL with {settings}" * bool(settings))
        yield {
            "key": secrets.token_hex(8),
            "nccl": settings,
            "agenda": wanted,
            "known": self.known.to_dict(),
            "left": self._left(),
            "seconds": share * self._left(),
        }
        if self.known is before and not wanted.is_thorough and _BUSY not in self.problems:
            self._store(lambda old: Results(old.rows.values(), old.partial, [*old.fruitless, (settings, left)]))

    def _serve(self, request: dict[str, Any]) -> None:
        """Runs this process's child to its end. `tune` gives that its seconds once it has started."""
        bootstrap, started, is_thorough = self._bootstrap, time.monotonic(), self._wanted.is_thorough
        end = started + request["left"] - _ENDING_SECONDS
        deadline = None if is_thorough else min(started + request["seconds"], end + _ENDING_SECONDS - _STOPPING_SECONDS)
        own = {"setup": self._found.to_dict(), "rank": bootstrap.rank, "size": bootstrap.size, "deadline": deadline}
        child, problem = Child("topocomm.setup.measuring_child", request | own, {}, bootstrap.check_peers), None
        pending, since = list[tuple[float, Row]](), time.time()

        def next_message() -> dict[str, Any]:
            return child.next(_LONGEST_SILENCE_SECONDS if is_thorough else end - time.monotonic())

        with ExitStack() as stack:
            try:
                stack.enter_context(child)
                next_message()
            except ChildFailedError as error:
                problem = error
            self._start_seconds, since = max(_LEAST_START_SECONDS, time.monotonic() - started), time.time()
            try:
                self._pids = set(bootstrap.all_gather(0 if problem else child.pid))
                is_running = 0 not in self._pids
                while is_running and not (message := next_message()).get("done"):
                    pending += [(time.monotonic(), row) for row in Results.from_dict(message["rows"]).rows.values()]
                    self._display.show_row(pending[-1][1])
                    is_running = self._accept(pending, since)
            except ChildFailedError as error:
                problem = error
            if pending and self._bus_ids:
                time.sleep(max(0, pending[-1][0] + other_users.LAG_SECONDS - time.monotonic()))
            self._accept(pending, since)
        # A job's child that is silent has only run out of time.
        is_problem = problem and (is_thorough or not isinstance(problem, ChildSilentError))
        heard = [each for each in bootstrap.all_gather(str(problem) if is_problem else None) if each]
        self.problems += heard[:1] if _BUSY not in self.problems else []

    def _accept(self, pending: list[tuple[float, Row]], since: float) -> bool:
        """Stores the rows that no other process can have disturbed. False, with all dropped, if one has come."""
        old_enough = time.monotonic() - other_users.LAG_SECONDS * bool(self._bus_ids)
        if (
            pending
            and self._bus_ids
            and other_users.have_worked(list(self._bus_ids), since, self._pids, max(self._bus_ids.values()))
        ):
            pending.clear()
            self.problems.append(_BUSY)
            return False
        while pending and pending[0][0] <= old_enough:
            self._store_row(pending.pop(0)[1])
        return True

    def _store_row(self, row: Row) -> None:
        def with_row(old: Results) -> Results:
            new = old.with_row(row)
            if self._wanted.is_thorough:
                sizes = (each for each in self._wanted.subjects if each.collective is row.collective)
                is_whole = all(each[:2] in self.known.rows or each.nbytes == row.nbytes for each in sizes)
                (new.partial.discard if is_whole else new.partial.add)(row.collective)
            return new if self._found.paths.no_nccl else choices.with_choices_first(new, self._options.winner(new))

        self._store(with_row)

    def _store(self, change: Callable[[Results], Results]) -> None:
        assert self._entry is not None
        self._entry.update(lambda stored: change(stored or Results()).to_dict())
        self.known = change(self.known)
