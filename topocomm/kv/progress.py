"""How far each worker of `dist_async` has come, and so whom another must wait for."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, get_args

import numpy as np

from topocomm.kv.keys import Array

Wait = Literal["init", "barrier", "staleness", "was_there"]
WAITS: tuple[Wait, ...] = get_args(Wait)
COUNTERS = 6


class LastBarrier(NamedTuple):
    """The number of a worker's last barrier, and the pushes that it had made by then."""

    number: int
    pushes: int


class WorkerProgress:
    """`counters` has `COUNTERS` rows, and a column for each worker. A clock counts pushes, to bound staleness."""

    def __init__(self, counters: Array, is_alive: Callable[[int], bool]) -> None:
        self.counters, self._is_alive = counters, is_alive
        self.has_joined, self.will_restart, self.clocks, self.barriers = counters[:4]
        # The pushes at the last even barrier, and at the last odd one.
        self._pushes_at = counters[4:]

    def join(self, rank: int, will_restart: bool) -> LastBarrier | None:
        """None for a worker that has not been here before."""
        last = LastBarrier(number := int(self.barriers[rank]), int(self._pushes_at[number % 2, rank]))
        if is_restarted := bool(self.has_joined[rank]):
            # So that the others do not have to wait for it to catch up.
            others = self._expected(np.arange(len(self.clocks)) != rank)
            self.clocks[rank] = min(self.clocks[others], default=self.clocks[rank])
        self.has_joined[rank], self.will_restart[rank] = 1, will_restart
        return last if is_restarted else None

    def note_ended(self, ranks: Iterable[int]) -> None:
        """Nobody waits for these any more, once they are gone."""
        for rank in (each for each in ranks if each < len(self.clocks)):
            self.has_joined[rank], self.will_restart[rank] = 1, 0

    def reach_barrier(self, rank: int, number: int, pushes: int) -> None:
        """A restarted worker passes the barriers of its set-up again, and those have been counted."""
        if number > self.barriers[rank]:
            self._pushes_at[number % 2, rank], self.barriers[rank] = pushes, number

    def awaited(self, rank: int, wait: Wait, number: int, pushes: int) -> list[int]:
        """The workers that keep this one waiting. `number` is that of the barrier, or the bound on staleness.

        `was_there` asks instead for the workers that reached that barrier after exactly so many `pushes`.
        """
        if wait == "barrier":
            return self._expected(self.barriers < number)
        if wait == "staleness":
            # One that waits for this worker at a barrier cannot catch up.
            return self._expected((self.clocks < self.clocks[rank] - number) & (self.barriers <= self.barriers[rank]))
        if wait == "was_there":
            is_recent = (self.barriers == number) | (self.barriers == number + 1)
            return list(np.flatnonzero(is_recent & (self._pushes_at[number % 2] == pushes)).tolist())
        return self._expected(np.array([rank != 0]))

    def _expected(self, among: Array) -> list[int]:
        """Those that live, have yet to come, or are being restarted by the launcher."""
        ranks = np.flatnonzero(among).tolist()
        return [each for each in ranks if not self.has_joined[each] or self.will_restart[each] or self._is_alive(each)]
