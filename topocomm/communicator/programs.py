"""Chooses and compiles the program for each kind of call, and keeps what an engine has prepared from it."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, lru_cache
from typing import Generic, NamedTuple, TypeVar

from topocomm import settings
from topocomm.collectives import Collective
from topocomm.communicator.devices import Seating
from topocomm.planning.demand import Demand
from topocomm.planning.plan import Plan
from topocomm.planning.planner import Planner
from topocomm.prediction.chooser import Chooser
from topocomm.runtime.engine import Message
from topocomm.schedule.compiler import compile_plan
from topocomm.schedule.placement import Placement
from topocomm.schedule.program import Program
from topocomm.schedule.transport import Transport
from topocomm.text import counted, format_size

# In host memory, a second round costs more than reading this much from the other ranks. Measured, with two.
_ONE_SHOT_BYTES = 16 << 10

Value = TypeVar("Value")


class Choice(NamedTuple):
    plan: Plan
    program: Program
    pieces: int


class Programs:
    def __init__(self, seating: Seating, algorithm: str, deterministic: bool) -> None:
        self._seating, self._algorithm, self._deterministic = seating, algorithm, deterministic
        self._choosers = cache(self._chooser)
        # Programs do not depend on the size or type of a message, so many calls share one.
        self._compiled = lru_cache(128)(compile_plan)

    def choose(self, message: Message, transport: Transport, captured: bool = False) -> Choice:
        seating, collective, root = self._seating, message.collective, message.root
        gpus = tuple(sorted(seating.topology.gpus))
        unreduced = self._deterministic and collective.reduces
        demand = Demand(collective, gpus, None if root is None else seating.gpus[root], unreduced)
        # A graph cannot tell the CPU to take part.
        chooser = self._choosers(transport is Transport.COPY, not captured and transport is not Transport.COPY)
        if seating.is_one_memory and self._algorithm == "auto":
            plans = chooser.planner.plans("direct", demand)
            plan = plans[0 if _pays_to_slice(message, len(gpus), transport) else -1]
        else:
            plan = chooser.plan(self._algorithm, demand, message.nbytes)
        _log(plan, message.nbytes)
        sizeless = replace(plan, nbytes=None, seconds=None, pieces=None)
        program = self._compiled(sizeless, Placement(seating.topology, seating.gpus, root), transport)
        return Choice(plan, program, plan.pieces or 1)

    def _chooser(self, copies: bool, hosts_reduce: bool) -> Chooser:
        transport = Transport.COPY if copies else Transport.PUSH
        return Chooser(Planner(self._seating.topology, hosts_reduce=hosts_reduce), transport)


def _pays_to_slice(message: Message, ranks: int, transport: Transport) -> bool:
    """Whether each rank should reduce a slice, rather than one or all of them the whole."""
    if transport is Transport.SHARED or not message.collective.reduces:
        return False
    return message.nbytes * (ranks - 1) > _ONE_SHOT_BYTES and (ranks > 2 or message.collective is Collective.ALL_REDUCE)


def _log(plan: Plan, nbytes: int) -> None:
    log = settings.logger()
    shape = ", ".join(filter(None, (plan.algorithm, plan.variant, counted(len(plan.trees), "tree"))))
    log.info("%s of %s: %s", plan.collective, format_size(nbytes), shape)
    if log.isEnabledFor(logging.DEBUG):
        for tree in plan.trees:
            log.debug("  root %d, share %.3f: up %s, down %s", tree.root, tree.share, tree.reduce, tree.broadcast)


class Recent(Generic[Value]):
    """Enough for one call for each layer of a large model. Beyond it the least recently used are prepared again."""

    _KEPT = 512

    def __init__(self) -> None:
        self._values: OrderedDict[Hashable, Value] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if (value := self._values.get(key)) is None:
            value = self._values[key] = make()
            if len(self._values) > self._KEPT:
                self._values.popitem(last=False)
        self._values.move_to_end(key)
        return value

    def peek(self, key: Hashable) -> Value | None:
        return self._values.get(key)

    def clear(self) -> None:
        self._values.clear()
