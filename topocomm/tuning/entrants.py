"""Which of topocomm's candidates are worth timing."""

from collections.abc import Sequence

from topocomm.tuning.candidates import Candidate, Offer, Subject
from topocomm.tuning.selector import Selector

# For `tune`, a shape is left out if the model finds it this much slower than another of its family.
_PRUNED = 1.5
# A job times so many at most, and none that the model finds this much slower than its best.
_BEST_FEW, _MOST_SLOWDOWN = 4, 2.5


def best_few(offers: Sequence[Offer]) -> list[Candidate]:
    """The model's best with each engine, protocol and wire format, and then its best of other algorithms."""
    near = [each for each, seconds in offers if (seconds or 0) <= _MOST_SLOWDOWN * (offers[0].seconds or 0)]
    by_way, by_family = dict[object, Candidate](), dict[str, Candidate]()
    for each in near:
        by_way.setdefault((each.engine, each.protocol, each.wire), each)
        by_family.setdefault(each.family, each)
    return list(dict.fromkeys([*by_way.values(), *by_family.values()]))[:_BEST_FEW]


def all_that_may_win(offers: Sequence[Offer]) -> list[Candidate]:
    """Every family and protocol stays, as does each place of the parameter server. The topology may be wrong."""
    best: dict[object, float] = {}
    return [
        candidate
        for candidate, seconds in offers
        for family in [candidate if candidate.family == "ps" else candidate.family]
        if (seconds or 0)
        <= _PRUNED * best.setdefault((family, candidate.engine, candidate.protocol, candidate.wire), seconds or 0)
    ]


def refinements(selector: Selector, subject: Subject, leader: Candidate) -> list[Candidate]:
    """The same with other lengths of pieces, numbers of blocks and engines."""
    plain, programs = leader._replace(piece_bytes=0, blocks=0), selector.programs
    engines = (Candidate(plain.algorithm, plain.variant, each, wire=plain.wire) for each in selector.paths.engines[1:])
    others = [*programs.with_other_pieces(plain, subject), *programs.with_other_blocks(plain, subject)]
    return [plain, *others, *(each for each in engines if selector.can_serve(each, subject))]
