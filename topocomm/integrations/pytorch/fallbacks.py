"""Counts and traces the calls that a process group leaves to its original back end."""

import time
from dataclasses import dataclass

from topocomm import config
from topocomm.group import usage
from topocomm.group.trace import Trace
from topocomm.integrations.pytorch.members import GroupRanks
from topocomm.integrations.pytorch.tensors import Tensors


@dataclass
class _Counter:
    calls: int = 0
    bytes: int = 0


class Fallbacks:
    def __init__(self, members: GroupRanks) -> None:
        self._members, self._folder = members, config.variable("TOPOCOMM_TRACE")
        self._counters: dict[usage.Kind, _Counter] = {}
        self._trace: Trace | None = None

    def add(self, name: str, tensors: Tensors, original: str, why: str) -> None:
        members, nbytes = self._members, sum(each.numel() * each.element_size() for each in tensors)
        kind = usage.Kind(members.global_ranks[members.rank], name, original, why)
        if (counter := self._counters.get(kind)) is None:
            usage.count(kind, counter := self._counters.setdefault(kind, _Counter()))
        counter.calls, counter.bytes = counter.calls + 1, counter.bytes + nbytes
        if self._folder:
            group = {"id": members.key, "name": members.label, "ranks": list(members.global_ranks)}
            self._trace = self._trace or Trace(self._folder, kind.rank, True, group)
            types = {"type": str(tensors[0].dtype).removeprefix("torch.")} if tensors else {}
            self._trace.add(name, time.monotonic_ns(), {"bytes": nbytes, "path": original, "why": why, **types})

    def close(self) -> None:
        if self._trace:
            self._trace.close()
