"""Makes a process group, and gives it to topocomm on all its ranks, or else on none, with a warning.

It imports the rest of topocomm only inside a `try`, so that a rank where that is broken can still tell the others.
"""

import sys
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from topocomm import config
from topocomm.bootstrap import launch_env
from topocomm.bootstrap.torch_store import name_job
from topocomm.integrations.pytorch import hook
from topocomm.text import counted, listing, plural, printable
from topocomm.version import VERSION

if TYPE_CHECKING:
    from topocomm.integrations.pytorch.job import Job

# A rank that has not come by then is taken not to have topocomm switched on.
_ARRIVAL_SECONDS = 120.0


# For each default group that topocomm was asked for: its job, or None after a problem that has been reported.
_jobs: weakref.WeakKeyDictionary[Any, "Job | None"] = weakref.WeakKeyDictionary()


def make_group(make: Callable[..., Any], given: Mapping[str, Any], asked: str) -> Any:
    """Stands in for `make`, torch's own function, whose arguments are `given`."""
    ranks, store = list(given["global_ranks_in_group"]), given["store"]
    if ranks and given["group_rank"] is None:
        return make(**given)
    # A subgroup of a job that has another back end asks its own ranks.
    is_known = bool(ranks) and dist.group.WORLD in _jobs
    job = _jobs[dist.group.WORLD] if is_known else _job_of(given, dist.PrefixStore(str(given["group_name"]), store))
    if job is None:
        made = make(**given)
        if not ranks:
            _jobs[made[0]] = None
        return made
    global_ranks = ranks or list(job.machines)
    machines = [job.machines[rank] for rank in global_ranks]
    # Under this job's name, gloo cannot find the addresses that an earlier attempt has left in the store.
    with config.gloo_on_loopback(len(set(job.machines.values())) == 1):
        group, own_store = make(**{**given, "store": dist.PrefixStore(job.name, store)})
    from topocomm.integrations.pytorch.backend import Backend
    from topocomm.integrations.pytorch.dispatch import BACKENDS
    from topocomm.integrations.pytorch.host import CPU

    if not ranks:
        _jobs[group] = job
    if type(group) is not dist.ProcessGroup or group in BACKENDS or CPU not in group._device_types:
        return group, own_store
    BACKENDS[group] = Backend(group, own_store, job, global_ranks, hook.NAME if asked == hook.NAME else None)
    if not ranks and given["group_rank"] == 0 and config.variable("TOPOCOMM_LOG") != "warning":
        where = f"{counted(len(machines), 'rank')} on {counted(len(set(machines)), 'machine')}"
        print(
            f"topocomm {VERSION}: {where}. It runs the collectives on CPU tensors, and gloo the rest.", file=sys.stderr
        )
    return group, own_store


def _job_of(given: Mapping[str, Any], store: Any) -> "Job | None":
    rank, problem = given["group_rank"], None
    try:
        from topocomm.integrations.pytorch import dispatch
        from topocomm.integrations.pytorch.job import Job

        config.Config.read()
        dispatch.install()
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    seconds = min(_ARRIVAL_SECONDS, given["timeout"].total_seconds())
    own = {"machine": launch_env.machine(), "problem": problem, "version": VERSION}
    call = name_job(dist.PrefixStore("topocomm", store), rank, given["group_size"], own, seconds)
    if call.absent:
        problem = f"{call.absent} did not come in {seconds:g} s, and may lack topocomm or TOPOCOMM=1."
    elif failed := [number for number, each in enumerate(call.values) if each["problem"]]:
        problem = f"on {plural('rank', failed)}, {call.values[failed[0]]['problem']}"
    elif len(versions := {each["version"] for each in call.values}) > 1:
        problem = f"the ranks have the versions {listing(sorted(versions))}."
    if problem is None:
        global_ranks = list(given["global_ranks_in_group"]) or range(given["group_size"])
        machines = {name: each["machine"] for name, each in zip(global_ranks, call.values, strict=True)}
        return Job(call.job, machines, global_ranks[rank], seconds)
    if rank == 0 or call.absent:
        print(f"topocomm: warning: the job goes on with its original back end: {printable(problem)}", file=sys.stderr)
    return None
