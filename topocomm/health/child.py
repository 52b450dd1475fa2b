"""Runs a test or a measurement in a child process, which can be killed if a GPU hangs. It reports in JSON."""

import json
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self

from topocomm import config
from topocomm.core import _native
from topocomm.text import printable

# For importing CuPy, making contexts and compiling, on a busy machine with a slow disk.
START_SECONDS = 120.0
# A process that is stuck in the driver may not die at once. It is then left behind.
_DYING_SECONDS = 5.0
_CHECK_MILLISECONDS = 100

Report = Callable[..., None]


class ChildFailedError(Exception):
    """The child ended, or said that it cannot go on."""


class ChildSilentError(ChildFailedError):
    pass


class Child:
    """A process that runs a module, which must call `serve`. `check` runs now and then during a wait, and may raise."""

    def __init__(
        self,
        module: str,
        request: Mapping[str, Any],
        variables: Mapping[str, str | None],
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self._check = check
        self._module, self._request, self._variables, self._unread = module, request, variables, b""

    def __enter__(self) -> Self:
        # It must find the same packages, wherever this process got them from.
        path = os.pathsep.join(each or os.getcwd() for each in sys.path if isinstance(each, str))
        unset = dict.fromkeys(("TOPOCOMM_TRACE", "TOPOCOMM_LOG", "CUDA_LAUNCH_BLOCKING"))
        variables = {"PYTHONPATH": path, **unset, **self._variables}
        # Not by standard output, where libraries and start-up files print too.
        self._errors, (self._reports, channel) = _native.anonymous_file(), os.pipe()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", self._module, str(channel)],
                stdin=subprocess.PIPE,
                stdout=self._errors,
                pass_fds=[channel],
                stderr=self._errors,
                env=config.for_child(variables),
                start_new_session=True,
            )
        except (OSError, TypeError, ValueError) as error:
            self._close_files()
            raise ChildFailedError(f"no process could be started: {error}") from None
        finally:
            os.close(channel)
        assert self._process.stdin is not None
        self._input = self._process.stdin
        # In a thread, as a long request fills the pipe, and the child might never read.
        threading.Thread(target=self._send, name="topocomm request", daemon=True).start()
        return self

    @property
    def pid(self) -> int:
        return self._process.pid

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_DYING_SECONDS)
            with suppress(OSError):
                self._input.close()
        self._close_files()

    def _close_files(self) -> None:
        os.close(self._errors)
        os.close(self._reports)

    def next(self, seconds: float) -> dict[str, Any]:
        pipe, poll, deadline = self._reports, select.poll(), time.monotonic() + seconds
        poll.register(pipe, select.POLLIN)
        while b"\n" not in self._unread:
            while not poll.poll(max(0, min(_CHECK_MILLISECONDS, (deadline - time.monotonic()) * 1e3 + 1))):
                self._check()
                if time.monotonic() > deadline:
                    raise ChildSilentError(f"no answer in {seconds:g} s")
            if not (data := os.read(pipe, 1 << 16)):
                raise ChildFailedError(self._cause_of_end())
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        message: dict[str, Any] = json.loads(line)
        if "error" in message:
            raise ChildFailedError(printable(message["error"]))
        return message

    def _send(self) -> None:
        with suppress(OSError, ValueError):
            self._input.write(json.dumps(self._request).encode() + b"\n")
            self._input.flush()

    def _cause_of_end(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_DYING_SECONDS)
        length = os.fstat(self._errors).st_size
        lines = os.pread(self._errors, 400, max(0, length - 400)).decode(errors="replace").strip().splitlines()
        return printable(": ".join([f"the child process ended with status {self._process.returncode}", *lines[-1:]]))


def serve(work: Callable[[dict[str, Any], Report], None]) -> None:
    """The child's main function."""
    os.set_inheritable(number := int(sys.argv[1]), False)
    channel = os.fdopen(number, "w")

    def report(**fields: object) -> None:
        print(json.dumps(fields), file=channel, flush=True)

    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    request = json.loads(sys.stdin.readline())
    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        work(request, report)
    except Exception as error:
        report(error=" ".join(str(error).split()).removesuffix(".") or type(error).__name__)
    # A normal exit would wait for GPUs that may hang.
    os._exit(0)
