"""A tournament: the candidates for one size take turns, round after round, and those that fall behind drop out."""

import random
from collections.abc import Callable, Iterable
from statistics import median

from topocomm.tuning import statistics
from topocomm.tuning.candidates import Candidate


class Tournament:
    def __init__(self) -> None:
        # Each candidate's seconds for a call, by the number of the round.
        self.rounds: dict[Candidate, dict[int, float]] = {}
        self.running: list[Candidate] = []

    @property
    def leaders(self) -> list[Candidate]:
        """Those that have been timed, the fastest first."""
        return sorted(self.rounds, key=lambda each: median(self.rounds[each].values()))

    def enter(self, candidates: Iterable[Candidate]) -> None:
        self.running = list(dict.fromkeys([*self.running, *candidates]))

    def play(self, number: int, time: Callable[[Candidate], float]) -> None:
        # So that none always follows the same other.
        for each in random.Random(number).sample(self.running, len(self.running)):
            self.rounds.setdefault(each, {})[number] = time(each)

    def eliminate(self) -> None:
        """The best of topocomm's own stays even if NCCL is far ahead, as it serves the types that NCCL lacks."""
        kept = {*statistics.still_in(self.rounds, self.running)}
        if all(each.is_nccl for each in kept):
            kept.update([each for each in self.leaders if not each.is_nccl][:1])
        self.running = [each for each in self.running if each in kept]
