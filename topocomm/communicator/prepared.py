"""Plans, compiles and prepares each kind of call once."""

import logging
from collections import OrderedDict
from dataclasses import replace
from typing import Any

from topocomm import settings
from topocomm.collectives import Collective
from topocomm.communicator.devices import Seating
from topocomm.planning.plan import Plan
from topocomm.planning.planner import Planner
from topocomm.runtime.engine import Engine, Message
from topocomm.schedule.compiler import Compiler, Placement
from topocomm.text import counted, format_size

# Enough for one call for each layer of a large model. Beyond it the least recently used are prepared again.
_KEPT = 512

Windows = list[tuple[Any, int]]


class PreparedCalls:
    def __init__(
        self, planner: Planner, seating: Seating, engine: Engine, deterministic: bool, arena_bytes: int | None
    ) -> None:
        """`arena_bytes` is None for an engine whose ranks read each other's arrays."""
        self._planner, self._seating, self._engine, self._arena_bytes = planner, seating, engine, arena_bytes
        self._compiler = Compiler(deterministic)
        self._calls: OrderedDict[tuple[Collective, int | None, Message], Windows] = OrderedDict()

    def plan(self, collective: Collective, root: int | None, nbytes: int) -> Plan:
        return self._planner.plan(collective, None if root is None else self._seating.gpus[root], nbytes)

    def get(self, collective: Collective, root: int | None, message: Message) -> Windows:
        """The prepared programs that cover a message, each with the element that it starts at."""
        key = (collective, root, message)
        windows = self._calls.get(key)
        if windows is None:
            windows = self._calls[key] = self._prepare(collective, root, message)
            if len(self._calls) > _KEPT:
                self._calls.popitem(last=False)
        self._calls.move_to_end(key)
        return windows

    def clear(self) -> None:
        self._calls.clear()

    def _prepare(self, collective: Collective, root: int | None, message: Message) -> Windows:
        plan = self.plan(collective, root, message.count * message.itemsize)
        _log(plan)
        placement = Placement(self._seating.gpus, root)
        if self._arena_bytes is None:
            return [(self._engine.prepare(self._compiler.direct(plan, placement), message), 0)]

        program, window_bytes = self._compiler.staged(plan, placement, self._arena_bytes)
        window = min(message.count, window_bytes // message.itemsize)
        graph = self._engine.prepare(program, replace(message, count=window))
        whole, rest = divmod(message.count, window)
        tail = self._prepare(collective, root, replace(message, count=rest)) if rest else []
        return [(graph, index * window) for index in range(whole)] + [
            (each, whole * window + first) for each, first in tail
        ]


def _log(plan: Plan) -> None:
    log = settings.logger()
    size = format_size(plan.nbytes or 0)
    log.info("%s of %s: %s, %s", plan.collective, size, plan.algorithm, counted(len(plan.trees), "tree"))
    if log.isEnabledFor(logging.DEBUG):
        for tree in plan.trees:
            log.debug("  root %d, share %.3f: up %s, down %s", tree.root, tree.share, tree.reduce, tree.broadcast)
