"""The helper: a process beside an NCCL program, with a thread for each of its ranks. It has no context on any GPU."""

import gc
import logging
import os
import resource
import socket
import sys
import threading
from contextlib import suppress

from topocomm import config
from topocomm.errors import TopocommError
from topocomm.group import usage
from topocomm.integrations.nccl.program import Program
from topocomm.integrations.nccl.rank import Rank
from topocomm.runtime.cuda import nccl

_ranks: set[Rank] = set()


def serve(nccl_path: str) -> None:
    """Until the program ends."""
    os.environ[config.PROGRAMS_NCCL] = nccl_path
    # Before CuPy can load another.
    nccl.version()
    resource.setrlimit(resource.RLIMIT_NOFILE, (most := resource.getrlimit(resource.RLIMIT_NOFILE)[1], most))
    level = _start_log()
    gc.freeze()
    control = socket.socket(fileno=0)
    with suppress(ConnectionError):
        while files := socket.recv_fds(control, 1, 2)[1]:
            for each in files:
                os.set_inheritable(each, False)
            threading.Thread(target=_serve_rank, args=files, daemon=True).start()
    for rank in list(_ranks):
        rank.conclude()
    # By default one rank speaks for all, as their calls are alike.
    if level != "warning" and (summary := usage.take_summary(only_rank=None if level else 0)):
        print(f"topocomm: {summary}", file=sys.stderr, flush=True)
    os._exit(0)


def _serve_rank(questions: int, orders: int) -> None:
    with Program(questions, orders) as program:
        _ranks.add(rank := Rank(program))
        try:
            rank.serve()
        except OSError as error:
            config.logger().warning("The helper has had to give up a rank: %s", error)
        finally:
            rank.conclude()
            _ranks.discard(rank)
    # Its shared memory goes with it, which nothing else would make the idle interpreter do.
    del rank
    gc.collect()


def _start_log() -> str | None:
    """Returns the level that the user has asked for, if any."""
    (handler := logging.StreamHandler()).setFormatter(logging.Formatter("topocomm: %(message)s"))
    logging.getLogger("topocomm").addHandler(handler)
    try:
        config.logger()
    except TopocommError as error:
        del os.environ["TOPOCOMM_LOG"]
        config.logger().warning("%s", error)
    return (config.variable("TOPOCOMM_LOG") or "").lower() or None
