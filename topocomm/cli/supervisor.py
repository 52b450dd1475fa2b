"""Runs the processes of `topocomm launch`."""

import ctypes
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from topocomm.core import _native
from topocomm.errors import ArgumentError

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
_WATCHED = {*_ENDING, *_PASSED_ON, signal.SIGCHLD, signal.SIGTSTP}
_PR_SET_PDEATHSIG = 1


class Supervisor:
    """The parent of the ranks. Each leads its own session, so that a signal reaches it once, and its children too."""

    def __init__(self, command: Sequence[str], grace_seconds: float, keeps_going: bool, most_restarts: int) -> None:
        self._command, self._grace = command, grace_seconds
        self._keeps_going, self._most_restarts, self._restarts = keeps_going, most_restarts, Counter[int]()
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._status, self._is_ending = 0, False
        # A line for each rank that has ended for good, by which the others of an asynchronous store stop waiting.
        self._ended = _native.anonymous_file()
        # The signals that end the ranks, each with its time.
        self._escalation: list[tuple[float, signal.Signals]] = []

    def run(self, ranks: int) -> int:
        """The status of the first rank to fail for good, or 0."""
        # PyTorch's own variables, so that its scripts run too. topocomm itself uses no port.
        self._variables = {"MASTER_ADDR": "127.0.0.1", **os.environ}
        self._variables["MASTER_PORT"] = os.environ.get("MASTER_PORT") or _free_port()
        self._variables |= {
            "TOPOCOMM_JOB": secrets.token_hex(16),
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
            "TOPOCOMM_ENDED_RANKS": f"/proc/{os.getpid()}/fd/{self._ended}",
        }
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
        try:
            for rank in range(ranks):
                self._start(rank)
            while self._running:
                self._handle(self._next_signal())
        finally:
            self._signal(signal.SIGKILL)
            for process in self._running.values():
                process.wait()
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        return self._status

    def _start(self, rank: int) -> None:
        launcher, prctl = os.getpid(), ctypes.CDLL(None).prctl

        def in_child() -> None:
            # Even if the launcher is killed outright, no rank outlives it.
            prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
            if os.getppid() != launcher:
                os._exit(1)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

        own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "TOPOCOMM_RESTART_COUNT": str(self._restarts[rank])}
        own["TOPOCOMM_RESTARTS_LEFT"] = str(self._most_restarts - self._restarts[rank])
        try:
            self._running[rank] = subprocess.Popen(
                self._command,
                env=self._variables | own,
                stdin=subprocess.DEVNULL if rank else None,
                start_new_session=True,
                preexec_fn=in_child,
            )
        except OSError as error:
            raise ArgumentError(f"Cannot start {self._command[0]!r}: {error.strerror}.") from None

    def _next_signal(self) -> int | None:
        if not self._escalation:
            return signal.sigwaitinfo(_WATCHED).si_signo
        received = signal.sigtimedwait(_WATCHED, max(0, self._escalation[0][0] - time.monotonic()))
        return received and received.si_signo

    def _handle(self, number: int | None) -> None:
        if number is None:
            self._signal(self._escalation.pop(0)[1])
        elif number == signal.SIGCHLD:
            self._reap()
        elif number == signal.SIGTSTP:
            self._signal(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self._signal(signal.SIGCONT)
        else:
            self._signal(number)
            # A rank may be saving a checkpoint, so it gets longer, unless the signal comes again.
            if number in _ENDING and self._is_ending:
                self._end([signal.SIGKILL])
            elif number in _ENDING:
                self._status = 128 + number
                self._end([signal.SIGKILL], delay=10)

    def _reap(self) -> None:
        ended = {}
        for rank, process in list(self._running.items()):
            # Looked at without reaping, so that its number still names its group when what it left behind is ended.
            if os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                ended[rank] = self._running.pop(rank).wait()
        # Of ranks that end together, one that was killed is the likelier cause.
        for rank, status in sorted(ended.items(), key=lambda each: each[1]):
            if status and not self._is_ending:
                self._on_failure(rank, status)
            if rank not in self._running:
                os.write(self._ended, b"%d\n" % rank)

    def _on_failure(self, rank: int, status: int) -> None:
        how = (
            f"exited with status {status}"
            if status > 0
            else f"was ended by {signal.strsignal(-status)} (signal {-status})"
        )
        if self._restarts[rank] < self._most_restarts:
            self._restarts[rank] += 1
            count = f"{self._restarts[rank]} of {self._most_restarts}"
            print(f"topocomm: rank {rank} {how}. Starting it again ({count}).", file=sys.stderr)
            self._start(rank)
            return
        others = "The others go on." if self._keeps_going else "Ending the others."
        print(f"topocomm: rank {rank} {how}.", *[others] * bool(self._running), file=sys.stderr)
        self._status = self._status or (status if status > 0 else 128 - status)
        if not self._keeps_going:
            self._end([signal.SIGTERM, signal.SIGKILL])

    def _end(self, signals: Sequence[signal.Signals], delay: int = 1) -> None:
        now, self._is_ending = time.monotonic(), True
        self._escalation = [(now + self._grace * delay * step, each) for step, each in enumerate(signals, 1)]

    def _signal(self, number: int) -> None:
        for process in self._running.values():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)


def _free_port() -> str:
    try:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return str(probe.getsockname()[1])
    except OSError:
        return "29500"
