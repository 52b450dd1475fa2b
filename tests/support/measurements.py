"""Rows of measurements, for a communicator or its cache."""

from topocomm.api.base import world_of
from topocomm.collectives import Collective
from topocomm.tuning.results import BY_TUNE, Results, Row, Timing


def row(nbytes, *candidates, by=BY_TUNE):
    """Each candidate takes a microsecond longer than the one before, and was right."""
    timings = (Timing(each, (1 + index) * 1e-6, 5, 0) for index, each in enumerate(candidates))
    return Row(Collective.ALL_REDUCE, nbytes, by, tuple(timings))


def entry_of(comm):
    return world_of(comm).entry


def store(comm, *rows):
    """For the next communicator of this set-up."""
    return entry_of(comm).update(lambda stored: Results([*(stored or Results()).rows.values(), *rows]).to_dict())


def learn(comm, *rows):
    """For this one, before its first call."""
    world_of(comm).group.selector.results = Results(rows)
