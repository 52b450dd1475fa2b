"""A team of processes with all that it needs to make calls: the whole communicator, or a sender and its receiver."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from topocomm.collectives import Collective
from topocomm.communicator.programs import Programs, Recent
from topocomm.communicator.requests import Reception, Request
from topocomm.runtime import _native
from topocomm.runtime.background import Background
from topocomm.runtime.cuda import api
from topocomm.runtime.cuda.fused import ZERO_COPY_BYTES, FusedEngine, Prepared
from topocomm.runtime.cuda.peers import Peers
from topocomm.runtime.cuda.repeats import Repeats
from topocomm.runtime.engine import Pending
from topocomm.runtime.host import rounds
from topocomm.runtime.host.team import Team, signed
from topocomm.runtime.regions import UNWANTED
from topocomm.schedule.program import Program
from topocomm.schedule.transport import Transport

Description = Mapping[str, object]
# The collective, op, root, array and out.
Arguments = tuple[Collective, Any, Any, Any, Any]

# A place for an array that a call does not have, which keeps nobody from addressing the other.
_NO_ARRAY = 2**63 - 1


def _with_plan(description: Description, program: Program, pieces: int = 0) -> Description:
    """Every rank plans for itself, so that no call waits for a plan to be sent. This makes sure that they agree."""
    return {
        **description,
        "plan": hashlib.blake2b(f"{program.fingerprint} {pieces}".encode(), digest_size=6).hexdigest(),
    }


class Circle:
    """On the host."""

    def __init__(self, team: Team, programs: Programs, reception: Reception) -> None:
        self.team, self.reception, self.background = team, reception, Background()
        self._programs = programs
        self._calls: Recent[_native.Call] = Recent()
        self.repeat: Callable[..., bool] = team.core.repeat

    def agree(self, description: Description) -> None:
        """A call that moves nothing."""
        self.team.core.agree(self._calls.get(tuple(description.items()), lambda: _native.Call(*signed(description))))

    def call(self, request: Request, description: Description) -> _native.Call:
        core, message = self.team.core, request.message
        in_heap = (
            not axes and (not address or 0 <= address - core.heap < core.heap_bytes)
            for address, axes in request.regions
        )
        is_shared = bool(core.heap) and message.nbytes >= rounds.LONG_BYTES and all(in_heap)

        def prepare() -> _native.Call:
            program = self._programs.choose(message, Transport.PULL).program
            shared = self._programs.choose(message, Transport.SHARED).program if is_shared else None
            return rounds.prepare(self.team, program, message, _with_plan(description, program), shared)

        return self._calls.get((message, is_shared, *description.values()), prepare)

    def remember(self, arguments: Arguments, request: Request, description: Description) -> None:
        """Lets `repeat` make the call that has just been made."""
        collective, _, _, array, out = arguments
        if type(array if out is None else out) is np.ndarray:
            source, target = (0 if view is None else view.size * view.dtype.itemsize for view in request.views)
            use = (bool(source), bool(target), not collective.splits and not collective.concatenates, source, target)
            self.team.core.remember(*arguments, self.call(request, description), use, np.ndarray)

    def run(self, request: Request, description: Description, stream: int, blocking: bool) -> Pending | None:
        self.team.core.run(self.call(request, description), *request.regions)
        return None


class _OnGpus(NamedTuple):
    call: _native.Call
    staged: Prepared
    zero_copy: Prepared | None


class GpuCircle(Circle):
    """The hosts compare their calls, and only then does each launch its kernel."""

    def __init__(
        self, team: Team, programs: Programs, reception: Reception, engine: FusedEngine, peers: Peers | None
    ) -> None:
        """Without `peers`, all arrays go through scratch."""
        super().__init__(team, programs, reception)
        self.engine, self._peers = engine, peers
        self._prepared: Recent[_OnGpus] = Recent()
        self.repeats, self.repeat = Repeats(engine, team.leave), self._repeat

    def _repeat(self, collective: Collective, op: object, root: object, array: Any, out: Any) -> bool:
        if self.team.core.queued or type(op) is not str or not (root is None or type(root) is int):
            return False
        arrays = (array,)
        return self.repeats.repeat((collective, op, root), arrays, arrays if out is None else (out,))

    def remember(self, arguments: Arguments, request: Request, description: Description) -> None:
        collective, op, root, array, out = arguments
        found = self._prepared.peek((request.message, False, False, *description.values()))
        if found and not self._may_skip_copy(request):
            arrays, agree = (array,), partial(self.team.core.agree, found.call)
            may_be_one = not collective.splits and not collective.concatenates
            outputs = arrays if out is None else (out,)
            self.repeats.remember(
                (collective, op, root), arrays, outputs, request.views, found.staged, may_be_one, agree
            )

    def run(self, request: Request, description: Description, stream: int, blocking: bool) -> Pending | None:
        team, message = self.team, request.message
        captured = self.reception.intake.are_captured([stream])
        places = self._places(request)

        def prepare() -> _OnGpus:
            _, program, pieces = self._programs.choose(message, Transport.PUSH, captured)
            shared = places and self._programs.choose(message, Transport.ZERO_COPY, captured).program
            return _OnGpus(
                _native.Call(*signed(_with_plan(description, program, pieces))),
                self.engine.prepare(program, message, pieces),
                self.engine.prepare(shared, message, pieces) if shared else None,
            )

        self.engine.check()
        call, prepared, zero_copy = self._prepared.get(
            (message, captured, bool(places), *description.values()), prepare
        )
        team.core.agree(call, *places)
        size = len(team.ranks)
        regions = [UNWANTED] * (2 * size)
        regions[team.member], regions[size + team.member] = request.regions
        try:
            if zero_copy and self._peers:
                theirs = [team.core.notice(member)[2] for member in range(size)]
                if all(each[0] >= 0 for each in theirs):
                    prepared = zero_copy
                    for index in prepared.launches[0].arrays:
                        if (member := index % size) != team.member and (
                            place := theirs[member][index // size]
                        ) != _NO_ARRAY:
                            regions[index] = (self._peers.address_of(member, place), ())
            return self.engine.start(prepared, request.views, regions, [stream], blocking, captured)
        except BaseException:
            # The others have launched, and their kernels would wait for this one.
            self.team.leave()
            raise

    def run_later(self, request: Request, description: Description, stream: int) -> Pending:
        """The caller's host goes on at once, as it must for two ranks to send to each other."""
        side = self.engine.side_stream(request.views, stream)

        def run() -> Pending | None:
            api.cupy().cuda.runtime.setDevice(self.reception.intake.devices[0])
            return self.run(request, description, side, blocking=False)

        return self.background.submit(run)

    def _may_skip_copy(self, request: Request) -> bool:
        return self._peers is not None and not self._peers.heap.is_empty and request.message.nbytes >= ZERO_COPY_BYTES

    def _places(self, request: Request) -> Sequence[int]:
        if self._peers is None or not self._may_skip_copy(request):
            return ()
        places = [
            None if axes else self._peers.place_of(address) if address else _NO_ARRAY
            for address, axes in request.regions
        ]
        return [place for place in places if place is not None] if None not in places else ()
