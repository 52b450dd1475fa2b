"""The process that measures, beside each process of a job. NCCL reads its settings once, so each set needs its own."""

import time
from dataclasses import replace
from typing import Any

from topocomm.bootstrap.unix import UnixBootstrap
from topocomm.errors import DeviceError
from topocomm.health import child, peer_access
from topocomm.setup import machine
from topocomm.setup.survey import Setup
from topocomm.tuning import agenda
from topocomm.tuning.agenda import Agenda
from topocomm.tuning.results import Results
from topocomm.tuning.tuner import Tuner


def _work(request: dict[str, Any], report: child.Report) -> None:
    found, rank, size = Setup.from_dict(request["setup"]), request["rank"], request["size"]
    wanted, known = Agenda.from_list(request["agenda"]), Results.from_dict(request["known"])
    if found.peers:
        peer_access.ordinals_of([each.bus_id for each in (found.peers if size == 1 else [found.peers[rank]])])
    report(ready=True)
    has_own = wanted.bisects or any(agenda.lacks_own(known, each) for each in wanted.subjects)
    # Its graphs are on one stream, so they need no nodes that would slow the queued calls too.
    config = replace(found.config, orders_replays=False, only_nccl=not has_own)
    config = replace(config, algorithm="auto", tune_budget=0, trace_folder=None, timeout=child.START_SECONDS)
    paths = replace(found.paths, nccl_options=found.paths.nccl_options._replace(fixed=request["nccl"]))
    with UnixBootstrap(request["key"], rank, size, config.timeout) as bootstrap:
        world = machine.build(bootstrap, replace(found, config=config, paths=paths), takes_lists=size == 1)
    selector = world.group.selector
    if selector.paths.no_nccl != paths.no_nccl:
        raise DeviceError(f"NCCL cannot be timed: {selector.paths.no_nccl}")
    deadline = request["deadline"] or time.monotonic() + request["seconds"]
    for row in Tuner(selector, world.group, wanted, known, deadline).rows():
        if rank == 0:
            report(rows=Results([row]).to_dict())
    world.group.barrier()
    report(done=True)


if __name__ == "__main__":
    child.serve(_work)
