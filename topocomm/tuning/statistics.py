"""Turns the rounds of a tournament into a choice that noise does not flip.

Two candidates are compared only in the rounds that both ran in, so that a slow spell of the machine falls on both.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median

from topocomm.tuning.candidates import Candidate

# A candidate's seconds, by the number of the round.
Times = Mapping[int, float]
Rounds = Mapping[Candidate, Times]

# A gain counts if it is this large, and was seen in this part of the rounds.
_CLEAR = ((1.03, 0.74), (1.07, 0.6))
# After so many rounds, a candidate drops out if it was this much behind some other in every one of them.
_HOPELESS = ((5, 1.08), (3, 1.2), (2, 1.6), (1, 4.0))
_POLISHES = 6


def _ratios(one: Times, other: Times) -> list[float]:
    shared = [one[number] / other[number] for number in one if number in other]
    return shared or [median(one.values()) / median(other.values())]


def is_clearly_faster(challenger: Times, favourite: Times) -> bool:
    gains = _ratios(favourite, challenger)
    wins = sum(gain > 1 for gain in gains) / len(gains)
    return any(median(gains) >= gain and wins >= share for gain, share in _CLEAR)


def choice(
    rounds: Rounds, favourites: Iterable[Candidate], blocks: Callable[[Candidate], int | None] = lambda _: None
) -> Candidate:
    """The first of the `favourites` that nothing clearly beats, or else the fastest.

    The same on fewer `blocks` is better still if nothing clearly beats it, as it leaves more of the GPU to the job.
    """
    last = max(max(times) for times in rounds.values())
    finishers = [each for each, times in rounds.items() if last in times]
    finishers.sort(key=usual_seconds(rounds).__getitem__)
    unbeaten = [one for one in finishers if not any(is_clearly_faster(rounds[each], rounds[one]) for each in finishers)]
    chosen = next((each for each in favourites if each in unbeaten), finishers[0])
    alike = (each for each in unbeaten if each._replace(blocks=chosen.blocks) == chosen)
    return min([chosen, *alike], key=lambda each: blocks(each) or 0)


def usual_seconds(rounds: Rounds) -> dict[Candidate, float]:
    """Each candidate's median, once the speed of the machine in each round is taken out: Tukey's median polish."""
    speeds = {number: 1.0 for times in rounds.values() for number in times}
    for _ in range(_POLISHES):
        usual = {each: median(times[n] / speeds[n] for n in times) for each, times in rounds.items()}
        speeds = {n: median(times[n] / usual[each] for each, times in rounds.items() if n in times) for n in speeds}
    return {each: seconds * median(speeds.values()) for each, seconds in usual.items()}


def still_in(rounds: Rounds, running: Sequence[Candidate]) -> list[Candidate]:
    def is_hopeless(each: Candidate, rival: Candidate) -> bool:
        ratios = _ratios(rounds[each], rounds[rival])
        return any(len(ratios) >= count and min(ratios[-count - 1 :]) > factor for count, factor in _HOPELESS)

    return [each for each in running if not any(is_hopeless(each, rival) for rival in running)] or list(running)
