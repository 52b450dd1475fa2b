"""What is still to be measured, the most important first."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from topocomm.collectives import Collective
from topocomm.tuning import choices
from topocomm.tuning.candidates import Candidate, Subject
from topocomm.tuning.nccl_settings import KEY_SIZES
from topocomm.tuning.results import Results, size_class

_OTHER_SIZES = (1 << 10, 128 << 10, 4 << 20, 256 << 20)
_COLLECTIVES = (Collective.ALL_REDUCE, Collective.ALL_GATHER, Collective.REDUCE_SCATTER)
# About so many go into a row of a large size, and into one that only adds NCCL.
_CALLS_IN_A_ROW, _CALLS_OF_NCCL = 40, 12


class Agenda(NamedTuple):
    """`subjects` are in order. With `bisects`, so are the sizes between two whose choices differ."""

    subjects: Sequence[Subject]
    is_thorough: bool = False
    bisects: bool = False
    most_row_seconds: float = math.inf

    def missing(self, results: Results, nccl: Candidate | None, seconds: float) -> list[Subject]:
        """Those that lack a time of topocomm's or of `nccl`, and that should take no longer."""
        between = _between_differing(results, nccl) if self.bisects and nccl else ()
        lacking = (
            each
            for each in dict.fromkeys([*self.subjects, *between])
            if not ((row := results.rows.get(each[:2])) and choices.compares(row, nccl))
        )
        seconds = min(seconds, self.most_row_seconds)
        return [each for each in lacking if self.is_thorough or _seconds_to_measure(results, each) < seconds]

    def only(self, subjects: Sequence[Subject]) -> "Agenda":
        return self._replace(subjects=subjects, bisects=False)

    @classmethod
    def from_list(cls, fields: Sequence[Any]) -> "Agenda":
        return cls([Subject(Collective(kind), *rest) for kind, *rest in fields[0]], *fields[1:])


OF_A_JOB = Agenda(
    [Subject(each, size) for sizes in (KEY_SIZES, _OTHER_SIZES) for each in _COLLECTIVES for size in sizes],
    bisects=True,
)


def lacks_own(results: Results, subject: Subject) -> bool:
    return not ((row := results.rows.get(subject[:2])) and choices.has_checked_own(row))


def _between_differing(results: Results, nccl: Candidate) -> Iterator[Subject]:
    for collective in _COLLECTIVES:
        rows = [row for (kind, _), row in sorted(results.rows.items()) if kind is collective]
        for low, high in pairwise(row for row in rows if choices.compares(row, nccl)):
            won = ({choices.faster_than(nccl, [row], in_graph) for row in (low, high)} for in_graph in (False, True))
            if high.nbytes > 2 * low.nbytes and any(len(each) > 1 for each in won):
                yield Subject(collective, size_class(int((low.nbytes * high.nbytes) ** 0.5)))


def _seconds_to_measure(results: Results, subject: Subject) -> float:
    """A call takes no longer than a larger one, nor than a smaller one that is repeated to make up its size."""
    known = [row for row in results.rows.values() if row.host_seconds]
    # Collectives differ in the bytes that they move, which shows from the middle sizes on.
    own = [row for row in known if row.collective is subject.collective and row.nbytes >= KEY_SIZES[1]]
    guides = own if own and subject.nbytes > KEY_SIZES[1] else known
    one_call = min(((row.host_seconds or 0) * max(1, subject.nbytes / row.nbytes) for row in guides), default=0)
    return one_call * (_CALLS_IN_A_ROW if lacks_own(results, subject) else _CALLS_OF_NCCL)
