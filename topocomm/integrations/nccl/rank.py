"""The helper's thread for one rank of the program: it answers that rank's questions, from signing in to leaving."""

import ctypes
import secrets
import threading
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from topocomm import config
from topocomm.bootstrap.unix import UnixBootstrap
from topocomm.config import logger
from topocomm.core.structs import array_of, c, copied, point
from topocomm.errors import ArgumentError, PeerLostError, TopocommError
from topocomm.group import replays
from topocomm.group.trace import Trace
from topocomm.group.world import ABANDONED
from topocomm.integrations.nccl import start
from topocomm.integrations.nccl.calls import FORWARDERS, Calls
from topocomm.integrations.nccl.program import Program, ProgramLeftError
from topocomm.integrations.nccl.state import ProgramState
from topocomm.integrations.nccl.tally import Tally
from topocomm.integrations.nccl.watch import Watch
from topocomm.runtime.cuda.gpus import Gpus
from topocomm.setup import behind_nccl, machine
from topocomm.setup.behind_nccl import Findings
from topocomm.setup.gpus import GpuRanks
from topocomm.tuning.selector import Selector
from topocomm.version import VERSION

_LOOK_SECONDS, _FIRST_NAP_SECONDS, _LONGEST_NAP_SECONDS = 0.2, 0.002, 1.0
_NOT_STARTED = "topocomm did not start"


class Rank:
    """It takes none of the GPU's memory until some rank makes the first call that topocomm serves."""

    def __init__(self, program: Program) -> None:
        self._program, self._concluding = program, threading.Lock()
        self._tally: Tally | None = None
        self._trace: Trace | None = None
        self._ranks: GpuRanks | None = None
        self._gpus: Gpus | None = None
        # Open until the ranks have connected their GPUs, or have failed to. The other then has the outcome.
        self._bootstrap: UnixBootstrap | None = None
        self._connected: Selector | str = _NOT_STARTED

    def serve(self) -> None:
        # The others must not take the program's end for a failure to start.
        with ExitStack() as self._meeting, suppress(ProgramLeftError):
            with start.Start(self._program, self._program.question()) as started:
                self._program.answer()
                is_counted = self._join(started, self._program.question())
            if not is_counted:
                return self._program.answer()
            config, ledger = self._state.place(self._native), self._state.ledger_address
            self._program.answer(config=config, ledger=ledger, may_serve=self._calls.may_serve)
            while (question := self._next_question()).topic != c.LEAVE:
                self._program.answer(**(self._prepare if question.topic == c.PREPARE else self._explain)(question))
            self._leave(question)
        return None

    def conclude(self) -> None:
        """Adds its calls to the summary. Any thread may call it."""
        with self._concluding:
            if self._tally:
                self._watch.look()
                self._tally.add_to_summary()
            if self._trace:
                self._trace.native.error = self._state.copy_of(self._trace.native).error
                self._trace.close()
            self._tally = self._trace = None

    def _join(self, started: start.Start, question: Any) -> bool:
        """False if the calls cannot even be counted."""
        self._device, outcome = question.device, _NOT_STARTED
        try:
            with ExitStack() as stack:
                if isinstance(joined := started.join(question, stack), str):
                    outcome = joined
                else:
                    self._serve_with(*joined)
                    self._meeting.push(stack.pop_all())
                    return True
        except ProgramLeftError:
            raise
        except TopocommError as error:
            start.warn_of_fall_back(str(error), question.rank)
        with suppress(TopocommError, OSError):
            self._only_count(question.rank, question.size, outcome)
            return True
        return False

    def _serve_with(self, bootstrap: UnixBootstrap, findings: Findings) -> None:
        found, rank, names = findings.setup, bootstrap.rank, bootstrap.global_ranks
        state, self._findings = ProgramState(bootstrap, self._program), findings
        ranks = GpuRanks(bootstrap, found, state, {rank: self._device}, names, self._program.resources, has_sends=False)
        selector = findings.selector(ranks, FORWARDERS)
        self._open(state, found.config, names, rank, found.token)
        self._native.agreement, self._native.logs, self._native.is_watched = c.DEFERRED, state.logs_address, True
        self._native.queues_gpu_calls, self._native.orders_replays = True, found.config.orders_replays
        point(self._native, processes=array_of(ctypes.c_int, range(bootstrap.size)))
        # Only after this is it certain that every rank has its memory and its lock, and so looks alive.
        bootstrap.all_gather(None)
        assert self._tally is not None
        self._bootstrap, self._ranks = bootstrap, ranks
        self._calls = Calls(selector, names, rank, found.config.deterministic, self._tally, self._connect)
        if names[rank] == 0:
            start.announce(f"topocomm {VERSION} stands in front of NCCL {behind_nccl.nccl_version()}.")

    def _only_count(self, rank: int, size: int, why: str) -> None:
        """For a communicator whose calls all go to NCCL."""
        names = list(range(size))
        names[rank] = behind_nccl.rank_in_job(rank)
        chosen = start.read_config_leniently()
        state = ProgramState(UnixBootstrap("", 0, 1, chosen.timeout, [names[rank]]), self._program)
        self._open(state, chosen, names, rank, secrets.token_hex(8))
        assert self._tally is not None
        selector = behind_nccl.selector_for_nccl(FORWARDERS)
        self._calls = Calls(selector, names, rank, chosen.deterministic, self._tally, lambda: why, why)

    def _open(self, state: ProgramState, chosen: config.Config, names: list[int], rank: int, token: str) -> None:
        state.set_timeout(chosen.timeout)
        state.map()
        self._state, self._watch, self._trace = state, Watch(state), None
        if chosen.trace_folder:
            trace = machine.trace_of(chosen, names[rank], self._device, token, names)
            state.place(trace.native)
            state.copy_of(trace.native).file, self._trace = self._program.keep(trace.native.file), trace
        self._native, self._tally = machine.native_config(state, self._trace, len(names), [rank], ""), Tally(state)

    def _next_question(self) -> Any:
        while True:
            is_asked, is_called = self._program.wait(_LOOK_SECONDS, self._bootstrap.links if self._bootstrap else [])
            if is_asked:
                return self._program.question()
            self._connect() if is_called else self._watch.look()

    def _prepare(self, question: Any) -> dict[str, Any]:
        try:
            prepared = self._calls.prepare(question.kind)
            if prepared.kind != c.FORWARDED:
                self._native = self._native_with_gpu
            return {"prepared": self._state.place(prepared), "config": self._state.place(self._native)}
        except ArgumentError as error:
            # Every rank refuses alike, and the communicator stays usable.
            start.refuse(str(error))
            return {"error": c.NCCL_INVALID_USAGE, "text": str(error)}
        except TopocommError as error:
            name = self._state.global_ranks[self._state.process]
            return self._watch.answer(self._state.fail(type(error)(f"Rank {name}: {error}")))

    def _explain(self, question: Any) -> dict[str, Any]:
        nbytes = self._native.size * ctypes.sizeof(c.Description)
        return self._watch.explain(question.call.decode(), self._program.data(nbytes) if question.call else b"")

    def _connect(self) -> Selector | str:
        """The first rank that needs the GPUs' memory calls the others' helpers, so it waits for no other program."""
        if not (bootstrap := self._bootstrap) or not (ranks := self._ranks):
            return self._connected
        self._bootstrap, state, resources = None, self._state, self._program.resources
        try:
            with self._meeting.pop_all():
                bootstrap.gather_round()
                self._native_with_gpu = native = copied(self._native)
                self._gpus = Gpus(resources, ranks.ordinals, native)
                counters = resources.pin(self._device, state.ledger_address, c.Ledger.replays.size)
                ranks.connect(bootstrap, self._findings.siblings)
                state.in_program.abort_on_gpus, state.ledger.replays_on_gpus = state.native.abort_on_gpus, counters
                self._connected = self._findings.selector(ranks, {**FORWARDERS, **ranks.engines(self._gpus, native)})
        except TopocommError as error:
            self._gpus = None
            # A rank that has left had no call for topocomm. If this one has, the call log reports that.
            if not isinstance(error, PeerLostError):
                start.warn_of_fall_back(str(error), bootstrap.rank)
            with suppress(TopocommError):
                resources.release()
        return self._connected

    def _leave(self, question: Any) -> None:
        """The memory goes once no graph and no peer can use it. The program waits for neither."""
        self._meeting.close()
        self.conclude()
        self._state.declare(c.CLOSING)
        if not question.has_stopped:
            ABANDONED.append(self)
            self._program.answer()
            return
        is_free = threading.Event()
        if question.is_abort:
            self._program.answer()
        if self._gpus and self._state.has_graphs:
            with suppress(TopocommError):
                self._gpus.spoil_replays()
        if not self._free(is_free):
            replays.free_later(partial(self._free, is_free))
        if not question.is_abort:
            # Those of the ranks that this program has destroyed before may have waited only for this one.
            replays.free_leftovers()
            self._program.answer()
        nap = _FIRST_NAP_SECONDS
        while not is_free.wait(nap := min(_LONGEST_NAP_SECONDS, 1.2 * nap)):
            replays.free_leftovers()

    def _free(self, is_free: threading.Event) -> bool:
        try:
            if self._gpus and self._ranks and not self._ranks.memory.close(0):
                return False
            self._state.declare(c.CLOSED)
            self._program.drop_files()
        except TopocommError as error:
            logger().debug("A communicator's memory was not freed: %s", error)
        self._state.close()
        is_free.set()
        return True
