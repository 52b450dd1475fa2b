"""Runs a function of these tests' modules in a process for each rank.

A fresh interpreter imports the module once and forks the ranks, which is far quicker than starting each by itself.
"""

import gc
import importlib
import json
import os
import secrets
import select
import signal
import socket
import sys
import threading
import time
import traceback

from tests.support.commands import run, succeeded
from tools import vgpu

# Far below any time-out that a prompt answer must not have waited for, and far above what a busy machine needs.
PROMPT_SECONDS = 30


def on_ranks(function, ranks, *arguments, machine=None, flags=(), env=None, prefix=()):
    """Each rank's result, by way of JSON; None for one that was killed. A rank's failed assertion fails the test."""
    call = json.dumps([function.__module__, function.__name__, ranks, arguments])
    process = run("-m", __name__, call, machine=machine, flags=flags, env=env, prefix=prefix)
    return Outcome(json.loads(succeeded(process).splitlines()[-1]), process.stderr)


def alone(function, *arguments, **keywords):
    """For a function that starts its own `Job`s."""
    return on_ranks(function, 0, *arguments, **keywords)[0]


class Outcome(list):
    def __init__(self, results, stderr):
        super().__init__(results)
        self.stderr = stderr


class Job:
    def __init__(self, function, ranks, *arguments):
        self._shared = {"TOPOCOMM_JOB": secrets.token_hex(8), "WORLD_SIZE": str(ranks)}
        self._call, self.pids, self._pipes = (function, arguments), [0] * ranks, [0] * ranks
        for rank in range(ranks):
            self._start(rank)

    def restart(self, rank, signal_number):
        os.kill(self.pids[rank], signal_number)
        os.waitpid(self.pids[rank], 0)
        os.close(self._pipes[rank])
        self._start(rank)

    def _start(self, rank):
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            os.environ.update(self._shared, RANK=str(rank), LOCAL_RANK=str(rank))
            if machines := os.environ.get("MACHINES"):
                os.environ.update(TOPOCOMM_MACHINE=machines[rank])
            _be_rank(*self._call, writer)
        os.close(writer)
        self.pids[rank], self._pipes[rank] = pid, reader

    def results(self, seconds=200):
        deadline, results, statuses = time.monotonic() + seconds, [], []
        for pid, pipe in zip(self.pids, self._pipes, strict=True):
            if not select.select([pipe], [], [], max(0, deadline - time.monotonic()))[0]:
                os.kill(pid, signal.SIGKILL)
                statuses.append("hung")
            with open(pipe) as file:
                results.append(json.loads(file.readline() or "null"))
            statuses.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        assert set(statuses) <= {0, -signal.SIGKILL}, statuses
        return results


def _be_rank(function, arguments, pipe):
    status = 1
    try:
        os.write(pipe, json.dumps(function(*arguments)).encode() + b"\n")
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)


def rank():
    return int(os.environ["RANK"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_machines(function, machines, *arguments, env=None, **keywords):
    """`machines` has a letter for each rank. Those that differ are joined only by gloo, on loopback."""
    store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    variables = {**store, "MACHINES": machines, **(env or {})}
    return on_ranks(function, len(machines), *arguments, env=variables, **keywords)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at(name):
    """Kills this process when any thread first enters the function of that name."""

    def watch(frame, *_):
        if frame.f_code.co_qualname == name:
            die()

    threading.setprofile(watch)
    sys.setprofile(watch)


def raised(call, *arguments, **keywords):
    """The error's class and text."""
    try:
        call(*arguments, **keywords)
    except (Exception, KeyboardInterrupt) as error:
        return f"{type(error).__name__}: {error}"
    return "nothing"


if __name__ == "__main__":
    # Once, for all the ranks. Collecting garbage among the modules takes a fifth of their time, and more in a fork.
    gc.disable()
    import topocomm.api.process  # noqa: F401

    if vgpu.is_active():
        import cupy  # noqa: F401
    if os.environ.get("MACHINES"):
        import torch  # noqa: F401

    module, name, size, given = json.loads(sys.argv[1])
    target = getattr(importlib.import_module(module), name)
    gc.freeze()
    gc.enable()
    print(json.dumps(Job(target, size, *given).results() if size else [target(*given)]))
