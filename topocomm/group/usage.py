"""Counts this process's calls by their path, for the summary at its exit, which says whether topocomm has paid."""

import atexit
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from topocomm.config import logger
from topocomm.text import counted, format_size, format_time

CAPTURED = ", captured in a graph"


class Kind(NamedTuple):
    """One line of the summary. `why` is given if the calls were left to another library."""

    rank: int
    collective: str
    path: str
    why: str | None = None


# The measured seconds of one call by its path and by NCCL, if there are any.
Times = Callable[[], tuple[float, float] | None]

_counters: list[tuple[Kind, Any, Times]] = []
_totals = defaultdict[Kind, Counter[str]](Counter)
os.register_at_fork(after_in_child=_counters.clear)
os.register_at_fork(after_in_child=_totals.clear)


def count(kind: Kind, counter: Any, times: Times = lambda: None) -> None:
    """`counter` has the attributes `calls` and `bytes`, which go on growing."""
    if logger().isEnabledFor(logging.INFO):
        _counters.append((kind, counter, times))


def add(kind: Kind, calls: int, nbytes: int, times: Times) -> None:
    if calls:
        _totals[kind].update(calls=calls, bytes=nbytes)
        if seconds := times():
            own, nccl = (round(calls * each * 1e9) for each in seconds)
            _totals[kind].update(timed=calls, nanoseconds=own, nccl_nanoseconds=nccl)


def take_summary(only_rank: int | None = None) -> str | None:
    """Of the calls since the last one."""
    for kind, counter, times in _counters:
        add(kind, counter.calls, counter.bytes, times)
        counter.calls = counter.bytes = 0
    ranks = sorted({kind.rank for kind in _totals if only_rank in (None, kind.rank)})
    lines = [f"rank {rank}: {line}" for rank in ranks for line in _lines(rank)]
    _totals.clear()
    return "\n  ".join(["Summary of calls:", *lines]) if lines else None


@atexit.register
def summarise() -> None:
    if summary := take_summary():
        logger().info("%s", summary)


def _lines(rank: int) -> Iterator[str]:
    own = {kind: total for kind, total in _totals.items() if kind.rank == rank}
    for kind, total in sorted(own.items(), key=lambda item: -item[1]["bytes"]):
        line = f"{kind.collective}: {counted(total['calls'], 'call')}, {format_size(total['bytes'])}, by {kind.path}"
        if total["timed"]:
            line += f"; measured at {_gain(total):.2f} times NCCL's speed for {total['timed']} of them"
        yield f"{line}, as {kind.why}" if kind.why else line
    if (whole := sum(own.values(), Counter[str]()))["timed"]:
        saved, usual = (whole["nccl_nanoseconds"] - whole["nanoseconds"]) / 1e9, whole["nccl_nanoseconds"] / 1e9
        yield (
            f"{'saved' if saved >= 0 else 'lost'} {format_time(abs(saved))} against NCCL's {format_time(usual)} for "
            f"{counted(whole['timed'], 'call')}, as estimated from the stored measurements"
        )
    elif all(kind.why for kind in own):
        yield "saved no time, as topocomm made none of these calls"


def _gain(total: Counter[str]) -> float:
    return total["nccl_nanoseconds"] / max(1, total["nanoseconds"])
