"""The rule by which topocomm takes a call from NCCL: it was measured to be faster, at that size or on both sides."""

from collections.abc import Callable
from math import prod

from topocomm.tuning.candidates import Candidate, Subject
from topocomm.tuning.results import Results, Row, Timing

# In a nearer tie, NCCL is the known quantity.
LEAST_GAIN = 1.03


def rows_around(results: Results, subject: Subject, nccl: Candidate) -> list[Row]:
    """The row of this size, or the nearest on each side, or none. Only rows that compare topocomm with `nccl` count."""
    rows = [row for row in results.rows.values() if row.collective is subject.collective and compares(row, nccl)]
    below = max((row for row in rows if row.nbytes <= subject.nbytes), key=lambda row: row.nbytes, default=None)
    above = min((row for row in rows if row.nbytes >= subject.nbytes), key=lambda row: row.nbytes, default=None)
    return list(dict.fromkeys([below, above])) if below and above else []


def compares(row: Row, nccl: Candidate | None) -> bool:
    return has_checked_own(row) and (nccl is None or row.timing_of(nccl) is not None)


def has_checked_own(row: Row) -> bool:
    return any(each.wrong is not None for each in row.own)


def ranked(row: Row, is_captured: bool) -> list[Timing]:
    """topocomm's candidates that were not wrong, the best first."""
    right = [each for each in row.own if not each.wrong]
    return sorted(right, key=lambda each: each.graph_seconds or float("inf")) if is_captured else right


def gain(row: Row, candidate: Candidate, nccl: Candidate, is_captured: bool = False) -> float:
    """NCCL's time over the candidate's, or 0 if one of the two was not timed so. Old rows have no times in graphs."""
    own, theirs = row.timing_of(candidate), row.timing_of(nccl)
    if not own or not theirs or own.wrong:
        return 0
    if is_captured and any(each.graph_seconds for each in row.timings):
        return (theirs.graph_seconds or 0) / own.graph_seconds if own.graph_seconds else 0
    return theirs.seconds / own.seconds


def faster_than(
    nccl: Candidate, rows: list[Row], is_captured: bool = False, is_usable: Callable[[Candidate], bool] = bool
) -> Candidate | None:
    """The best of topocomm's candidates that has beaten NCCL in all the rows, and whose values were checked."""
    checked = dict.fromkeys(each.candidate for row in rows for each in ranked(row, is_captured) if each.wrong == 0)
    gains = {each: [gain(row, each, nccl, is_captured) for row in rows] for each in checked}
    faster = [each for each in checked if min(gains[each]) >= LEAST_GAIN]
    if len(rows) > 1:
        faster.sort(key=lambda each: -prod(gains[each]))
    return next(filter(is_usable, faster), None)


def with_choices_first(results: Results, nccl: Candidate) -> Results:
    """As the rows are stored."""

    def ordered(row: Row) -> Row:
        first = faster_than(nccl, [row]) or nccl
        others = sorted((each for each in row.timings if each.candidate.is_nccl), key=lambda each: each.seconds)
        is_rival = (theirs := row.timing_of(nccl)) and not theirs.wrong
        return row._replace(
            timings=tuple(sorted([*row.own, *others], key=lambda t: bool(is_rival) and t.candidate != first))
        )

    return Results(map(ordered, results.rows.values()), results.partial, results.fruitless)
