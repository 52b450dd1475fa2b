"""`topocomm run`."""

import ctypes
import os
import signal
import subprocess
import sys
from typing import Annotated

import typer

from topocomm.errors import ArgumentError

SETTINGS = {"allow_interspersed_args": False}
_PASSED_ON = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_PR_SET_PDEATHSIG, _SI_KERNEL = 1, 0x80
_NOT_REACHED = (
    "topocomm: warning: the program made no NCCL communicator that topocomm could reach. Either it did not use NCCL, "
    "or it has NCCL linked in statically, or its workers were started without this command's variables."
)


def run(command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")]) -> None:
    """Run any NCCL program, and its children, with topocomm in front of NCCL."""
    from topocomm.config import Config
    from topocomm.core import _native
    from topocomm.integrations.nccl import library

    # A wrong variable is an error now, rather than a warning once the program has loaded its model.
    Config.read()
    reached = _native.anonymous_file()
    variables = {**os.environ, **library.variables(), "TOPOCOMM_REACHED": f"/proc/{os.getpid()}/fd/{reached}"}
    status = _supervise(command, variables)
    if not status and not os.fstat(reached).st_size:
        print(_NOT_REACHED, file=sys.stderr)
    raise typer.Exit(128 - status if status < 0 else status)


def _supervise(command: list[str], variables: dict[str, str]) -> int:
    """The program keeps this process's terminal and files."""
    watched, prctl = {*_PASSED_ON, signal.SIGCHLD}, ctypes.CDLL(None).prctl
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched)

    def in_child() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        try:
            program = subprocess.Popen(command, env=variables, close_fds=False, preexec_fn=in_child)
        except OSError as error:
            raise ArgumentError(f"Cannot start {command[0]!r}: {error.strerror}.") from None
        while program.poll() is None:
            # What the terminal sends has reached the program too.
            if (received := signal.sigwaitinfo(watched)).si_signo in _PASSED_ON and received.si_code != _SI_KERNEL:
                program.send_signal(received.si_signo)
        return program.returncode
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
