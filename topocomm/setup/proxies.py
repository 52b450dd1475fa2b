"""Decides how many threads reduce for each NUMA node's GPUs, and on which CPUs. core/src/proxy.h has the threads."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from topocomm.core.structs import c
from topocomm.prediction.costs import THREAD_BYTES_PER_SECOND
from topocomm.runtime.cuda.scratch_layout import ScratchLayout
from topocomm.schedule.placement import Placement
from topocomm.topology.machine import graph_of

# A thread takes at least one channel, and a plan on PCIe has at most eight.
_MOST_THREADS = 8
_NODES, _CGROUPS = Path("/sys/devices/system/node"), Path("/sys/fs/cgroup")


def cpu_quota() -> float:
    """The CPUs' worth of time that this process's control group, and those above it, allow."""
    quotas = [float("inf")]
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().splitlines()[-1].rpartition(":/")[2])
        for folder in (own, *own.parents):
            for files in (
                [folder / "cpu.max"],
                [Path("cpu", folder, f"cpu.cfs_{each}_us") for each in ("quota", "period")],
            ):
                with suppress(OSError, ValueError):
                    quota, period = map(int, " ".join((_CGROUPS / each).read_text() for each in files).split())
                    quotas += [quota / period] * (quota > 0)
    return min(quotas)


def cpus_near(host: int) -> set[int]:
    """Those of a NUMA node that this process may use, or else all that it may."""
    allowed = os.sched_getaffinity(0)
    return {cpu for cpu in allowed if (_NODES / f"node{-1 - host}" / f"cpu{cpu}").exists()} or allowed


def _threads_to_keep_up(placement: Placement, host: int) -> int:
    """Enough to read all that the node's GPUs can send."""
    graph = graph_of(placement.topology)
    gpus = (gpu for gpu in placement.topology.gpus if graph.nearest_host(gpu) == host)
    return min(
        _MOST_THREADS, math.ceil(sum(graph.pair_gb_per_s(gpu, host) for gpu in gpus) * 1e9 / THREAD_BYTES_PER_SECOND)
    )


def proxy_configs(
    layout: ScratchLayout, leaders: Mapping[int, int], own_ranks: Mapping[int, int], placement: Placement
) -> list[Any]:
    """A `ProxyConfig` for each thread of this process. They leave half of the CPUs, and of the quota, to the job."""
    configs = []
    for node, host in enumerate(host for host, rank in leaders.items() if rank in own_ranks):
        cpus = cpus_near(host)
        threads = max(1, int(min(_threads_to_keep_up(placement, host), len(cpus) / 2, cpu_quota() / 2 / len(leaders))))
        words = tuple(sum(1 << cpu % 64 for cpu in cpus if cpu // 64 == word) for word in range(c.CPU_WORDS))
        configs += [
            c.ProxyConfig(layout.request(host, on_cpu=True), words, node, each, threads) for each in range(threads)
        ]
    return configs
