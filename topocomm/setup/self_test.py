"""The self-test: a child process that tries paths with real data, before the job's own process does."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from topocomm.bootstrap.base import Bootstrap
from topocomm.bootstrap.unix import UnixBootstrap
from topocomm.collectives import Collective
from topocomm.config import Config
from topocomm.group import harness
from topocomm.group.world import ABANDONED
from topocomm.health import child, peer_access
from topocomm.health.check import STEP_SECONDS
from topocomm.health.verdicts import OK, Outcome, Verdict
from topocomm.runtime.cuda import api
from topocomm.runtime.executor import COPY, FUSED, NCCL
from topocomm.setup import machine
from topocomm.topology.machine import from_dict
from topocomm.tuning import candidates, measure, nccl_settings
from topocomm.tuning.measure import Case

_HANG_SECONDS = STEP_SECONDS / 4
# Algorithms and protocols, with calls of this many bytes. Between them they cross every link and the host's memory, and
# use each library's protocols for small and for larger messages.
_ALGORITHMS, _CALL = ("direct", "ps"), [(Collective.ALL_REDUCE, 32 << 10)]
_CALLS = {
    COPY: {(algorithm, "auto"): _CALL for algorithm in _ALGORITHMS},
    FUSED: {
        **{(algorithm, "push"): _CALL for algorithm in _ALGORITHMS},
        ("direct", "low-latency"): [(Collective.ALL_REDUCE, 4 << 10)],
    },
    NCCL: {
        ("nccl", "auto"): [
            (Collective.ALL_REDUCE, 1 << 10),
            (Collective.ALL_REDUCE, 1 << 20),
            (Collective.ALL_TO_ALL, 32 << 10),
        ]
    },
}


class _HangError(Exception):
    pass


def _wait(ordinals: list[int]) -> None:
    """Sooner than the communicator would give up, whose deadline must allow for the other ranks' compiling."""
    events = []
    for ordinal in ordinals:
        with api.guarded("waiting for a test", ordinal):
            events.append(api.cupy().cuda.get_current_stream().record())
    if not peer_access.wait(events, _HANG_SECONDS):
        raise _HangError


def _steps(bootstrap: Bootstrap, request: dict[str, Any], ordinals: list[int], path: str) -> Iterator[Verdict]:
    for (algorithm, protocol), calls in _CALLS[path].items():
        config = Config.read(
            algorithm=algorithm,
            deterministic=False,
            timeout=child.START_SECONDS,
            engine="auto" if path == NCCL else path,
        )
        config = replace(config, protocol=protocol, probes=False, tune_budget=0)
        topology, is_alone = from_dict(request["topology"]), bootstrap.size == 1
        world = machine.join(bootstrap, ordinals, topology, config, is_alone)
        # It is closed only if all went well, since closing waits for the GPUs.
        ABANDONED.append(world)
        driven, size = harness.harness_of(world)._replace(settle=lambda: _wait(ordinals)), world.group.size
        for collective, nbytes in calls:
            case = Case(collective, "sum", 0, np.dtype(np.float32), nbytes // 4 // collective.parts(size), size)
            try:
                wrong = measure.count_wrong(case, False, driven, seed=0)
            except _HangError:
                yield Verdict(Outcome.HANGS, f"{collective} by {algorithm}")
                return
            if path == NCCL and (why := harness.obstacle_to_nccl(world, case)):
                yield Verdict(Outcome.FAILS, why)
            yield Verdict(Outcome.CORRUPTS, f"{collective} by {algorithm}") if wrong else OK
        world.close(wait=True)


def _work(request: dict[str, Any], report: child.Report) -> None:
    ordinals = peer_access.ordinals_of(request["gpus"])
    for ordinal in ordinals:
        with api.cupy().cuda.Device(ordinal) as device:
            device.synchronize()
    report(ready=True)
    nccl_settings.apply(candidates.NCCL._replace(variant=request["nccl"]))
    with UnixBootstrap(request["key"], request["rank"], request["size"], child.START_SECONDS) as bootstrap:
        for path in request["paths"]:
            for own in _steps(bootstrap, request, ordinals, path):
                failures = [each for each in bootstrap.all_gather(own) if each[0] != Outcome.OK]
                report(verdict=failures[0] if failures else OK, is_last=bool(failures))
                if failures:
                    return
            report(verdict=OK, is_last=True)


if __name__ == "__main__":
    child.serve(_work)
