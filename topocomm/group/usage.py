"""Counts this process's calls by their path, for traces and for the summary that TOPOCOMM_LOG=info prints at exit."""

import atexit
import json
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from topocomm.config import logger
from topocomm.core.structs import point
from topocomm.runtime.executor import Prepared
from topocomm.text import counted, format_size


class Kind(NamedTuple):
    """One line of the summary. `why` is given if the calls were left to another library."""

    rank: int
    collective: str
    path: str
    why: str | None = None


# The measured seconds of one call by its path and by NCCL, if there are any.
Times = Callable[[], tuple[float, float] | None]

_counters: list[tuple[Kind, Any, Times]] = []
os.register_at_fork(after_in_child=_counters.clear)


def count(kind: Kind, counter: Any, times: Times = lambda: None) -> None:
    """`counter` has the attributes `calls` and `bytes`, which go on growing."""
    if logger().isEnabledFor(logging.INFO):
        _counters.append((kind, counter, times))


def follow(prepared: Prepared, kind: Kind, fields: Mapping[str, object], times: Times = lambda: None) -> Prepared:
    """Makes the C core count and trace a user's call. `fields` go into its events, beside the path."""
    point(prepared, trace_fields=json.dumps({"path": kind.path, **fields})[1:-1].encode())
    count(kind, prepared, times)
    return prepared


@atexit.register
def summarise() -> None:
    """Logs the calls since the last summary."""
    kinds: dict[Kind, list[tuple[int, int, tuple[float, float] | None]]] = {}
    for kind, counter, times in _counters:
        if counter.calls:
            kinds.setdefault(kind, []).append((counter.calls, counter.bytes, times()))
            counter.calls = counter.bytes = 0
    lines = []
    for kind, parts in sorted(kinds.items(), key=lambda item: (item[0].rank, -sum(each[1] for each in item[1]))):
        calls, nbytes = sum(each[0] for each in parts), sum(each[1] for each in parts)
        line = f"rank {kind.rank}: {kind.collective}: {counted(calls, 'call')}, {format_size(nbytes)}, by {kind.path}"
        if timed := [(number, *times) for number, _, times in parts if times]:
            ours, theirs = (sum(each[0] * each[column] for each in timed) for column in (1, 2))
            line += f"; measured at {theirs / ours:.2f} times NCCL's speed for {sum(each[0] for each in timed)} of them"
        lines.append(f"{line}, as {kind.why}" if kind.why else line)
    if lines:
        logger().info("Summary of calls:\n  %s", "\n  ".join(lines))
