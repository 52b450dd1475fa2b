"""Chooses the path for each kind of call that a rank of the program makes, and prepares it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from topocomm.config import logger
from topocomm.core.structs import c
from topocomm.errors import ArgumentError
from topocomm.group import description
from topocomm.group.preparer import Preparer
from topocomm.integrations.nccl import kinds
from topocomm.integrations.nccl.tally import Tally
from topocomm.runtime.executor import NCCL, CallKey, Executor, Prepared, Schedule
from topocomm.schedule.staging import Staging
from topocomm.text import format_size
from topocomm.tuning.selector import Selector

# The low-latency kernels that serve any size serve one of these.
_SHORT_SIZES = [1 << shift for shift in range(10, 22, 2)]
_CIRCUMSTANCES = {
    c.AMONG_MANY: "NCCL makes the calls of one group together",
    c.WITH_WINDOWS: "NCCL was not measured with the windows that this program has registered",
}


class Forwarder(Executor):
    """The program's own NCCL, which it has asked for every reduction."""

    def prepare(self, key: CallKey, schedule: Schedule | None) -> Prepared:
        return Prepared.of(c.FORWARDED, key)


FORWARDERS = {NCCL: Forwarder()}


class Calls:
    """For a rank among `global_ranks`. With a `why_not`, every call goes to NCCL.

    `connect` is called before our first kernel. It gives the selector that has the engines, or why there is none.
    """

    def __init__(
        self,
        selector: Selector,
        global_ranks: Sequence[int],
        rank: int,
        deterministic: bool,
        tally: Tally,
        connect: Callable[[], Selector | str],
        why_not: str | None = None,
    ) -> None:
        self._selector, self._size, self._deterministic = selector, len(global_ranks), deterministic
        self._preparer = Preparer(selector, global_ranks, rank, count=tally.count)
        self._goes_by_times = not selector.paths.no_nccl and selector.algorithm == "auto"
        self.may_serve = not why_not and selector.may_beat_nccl
        self._connect, self._why_not, self._loaded = connect, why_not, set[object]()

    def prepare(self, kind: Any) -> Prepared:
        """Every rank gets the same path for a `CallKind`. It raises `ArgumentError` if no path may make the call."""
        key, why = kinds.key_of(kind, self._deterministic)
        why = self._why_not or why or (_CIRCUMSTANCES.get(kind.circumstance) if self._goes_by_times else None)
        if why:
            return self._forwarded(key, why)
        # First by the selector that needs no connection, as the ranks are connected at different points of their calls.
        if (choice := self._selector.choose(key)).candidate.is_nccl:
            return self._forwarded(key, choice.reason)
        if isinstance(connected := self._connect(), str):
            return self._forwarded(key, connected)
        self._preparer.selector, (candidate, reason, _) = connected, connected.choose(key)
        if candidate.is_nccl:
            return self._forwarded(key, reason)
        logger().info("%s of about %s: %s, as %s", key.collective, format_size(key.size_class), candidate, reason)
        self._load_short_kernels(connected, key)
        prepared = self._preparer.prepare(key, candidate)
        if self._goes_by_times:
            times = (connected.measured_seconds(key, each) or 0 for each in (candidate, connected.nccl))
            prepared.seconds, prepared.nccl_seconds = times
        return prepared

    def _load_short_kernels(self, selector: Selector, key: CallKey) -> None:
        """A load waits for the GPU. So only the first call of a type and op does, and no later one of another size."""
        if (family := (key.collective, key.root, key.arithmetic)) in self._loaded:
            return
        self._loaded.add(family)
        keys = (key._replace(size_class=size, is_captured=each) for size in _SHORT_SIZES for each in (False, True))
        for candidate, each in {selector.choose(each).candidate: each for each in keys}.items():
            if candidate.protocol == Staging.LOW_LATENCY:
                self._preparer.prepare(each, candidate)

    def _forwarded(self, key: CallKey, why: str) -> Prepared:
        selector, name = self._selector, str(dict(key.own_fields).get("collective", key.collective))
        if self._deterministic and key.collective.reduces and self._size > 1:
            raise ArgumentError(f"TOPOCOMM_DETERMINISTIC is set, but only NCCL could make this {name}: {why}.")
        if fault := selector.paths.nccl_fault:
            raise ArgumentError(
                f"Only NCCL could make this {name} ({why}), but {fault}. Unset NCCL_P2P_LEVEL if it is set, run "
                "`topocomm doctor`, and start the job again."
            )
        if key.size_class:
            logger().info("%s of about %s: NCCL, as %s", name, format_size(key.size_class), why)
        prepared = description.described(FORWARDERS[NCCL].prepare(key, None), self._preparer.fields(key, "of NCCL"))
        if self._size > c.MAX_RANKS:
            prepared.collective = c.BROADCAST
        return self._preparer.followed(
            prepared, name, NCCL, key, why, partial(selector.times_beside_nccl, key, selector.nccl)
        )
