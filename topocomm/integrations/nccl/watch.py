"""Looks after a communicator between the program's calls: it says why one waits, and why it has failed."""

import time
from typing import Any

from topocomm.config import logger
from topocomm.core.structs import c
from topocomm.errors import CollectiveTimeoutError, DeviceError, MismatchError, TopocommError
from topocomm.group import description
from topocomm.integrations.nccl.state import ProgramState
from topocomm.text import listing

_LONGEST_SILENCE_SECONDS = 300.0


class Watch:
    def __init__(self, state: ProgramState) -> None:
        self._state, self._name, self._has_told = state, state.global_ranks[state.process], False
        # The first call that some rank has yet to make, since when that is so, and whether the user has been told.
        self._awaited, self._since, self._has_warned = 0, 0.0, False

    def look(self) -> None:
        if failure := self._failure():
            self._tell(failure)
            return
        state, latest = self._state, [log.latest for log in self._state.logs]
        if (awaited := min(latest) + 1) > latest[state.process] or awaited != self._awaited:
            self._awaited, self._since, self._has_warned = awaited, time.monotonic(), False
        waited, timeout = time.monotonic() - self._since, state.native.timeout
        who = state.who(sum(1 << rank for rank, number in enumerate(latest) if number < awaited))
        if waited > timeout:
            text = f"Call #{awaited}: {who} did not make this call within {timeout:g} s. {state.last_calls()}"
            state.fail(CollectiveTimeoutError(text))
        elif waited > min(_LONGEST_SILENCE_SECONDS, timeout / 2) and not self._has_warned:
            self._has_warned = True
            logger().warning("Call #%d: rank %d has waited %.3g s for %s.", awaited, self._name, waited, who)

    def explain(self, call: str, descriptions: bytes) -> dict[str, Any]:
        """The fields of an answer. With a `call`, the ranks' descriptions of it differ, and that is the failure."""
        state = self._state
        if call:
            state.fail(failure := description.mismatch(call, descriptions, state.global_ranks, has_launched=True))
        return self.answer(failure if call else self._failure() or state.fail(DeviceError("A call was cut short.")))

    def answer(self, failure: TopocommError) -> dict[str, Any]:
        self._tell(failure)
        codes = {MismatchError: c.NCCL_INVALID_USAGE, DeviceError: c.NCCL_CUDA_ERROR}
        code = next((code for kind, code in codes.items() if isinstance(failure, kind)), c.NCCL_REMOTE_ERROR)
        return {"error": code, "text": str(failure)}

    def _failure(self) -> TopocommError | None:
        """A kernel names only one of two ranks that differ. The call logs have both, unless they replayed graphs."""
        if not isinstance(failure := self._state.failure, MismatchError):
            return failure
        logs = dict(zip(self._state.global_ranks, self._state.logs, strict=True))
        latest = max(log.latest for log in logs.values())
        for number in range(max(1, latest - c.LOGGED_CALLS + 2), latest + 1):
            calls = {log.words[number % c.LOGGED_CALLS]: rank for rank, log in logs.items() if log.latest >= number}
            if len(calls) > 1:
                ranks = listing(f"rank {each}" for each in sorted(calls.values()))
                return MismatchError(f"{failure} At call #{number}, {ranks} made different calls.")
        return failure

    def _tell(self, failure: TopocommError) -> None:
        """Many programs never ask NCCL for its errors."""
        if not self._has_told:
            self._has_told = True
            logger().error("The communicator of rank %d has failed. %s", self._name, failure)
