"""Makes a process group, and gives it to topocomm on all its ranks, or else on none, with a warning.

It imports the rest of topocomm only inside a `try`, so that a rank where that is broken can still tell the others.
"""

import importlib
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from topocomm import config
from topocomm.bootstrap import launch_env
from topocomm.bootstrap.torch_store import StoreBootstrap, name_job
from topocomm.errors import TopocommError
from topocomm.text import counted, listing, plural, printable
from topocomm.version import VERSION

if TYPE_CHECKING:
    from topocomm.integrations.pytorch.job import Job

# A rank that has not come by then is taken not to have topocomm switched on.
_ARRIVAL_SECONDS = 120.0


# For each default group that topocomm was asked for: its job, or None after a problem that has been reported.
_jobs: weakref.WeakKeyDictionary[Any, "Job | None"] = weakref.WeakKeyDictionary()


def make_group(make: Callable[..., Any], given: Mapping[str, Any], title: str) -> Any:
    """Stands in for `make`, torch's own function, whose arguments are `given`. The profiler shows the `title`."""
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
    if not ranks:
        _jobs[group] = job
    if not _serve(group, own_store, job, global_ranks, title, given["timeout"]):
        return group, own_store
    if not ranks and given["group_rank"] == 0 and config.variable("TOPOCOMM_LOG") != "warning":
        where = f"{counted(len(machines), 'rank')} on {counted(len(set(machines)), 'machine')}"
        print(
            f"topocomm {VERSION}: {where}. It runs the collectives on CPU tensors, and gloo the rest.", file=sys.stderr
        )
    return group, own_store


def _serve(group: Any, store: Any, job: "Job", global_ranks: Sequence[int], title: str, timeout: timedelta) -> bool:
    from topocomm.integrations.pytorch import backend, served
    from topocomm.integrations.pytorch.members import GroupRanks

    native, cpu = backend.load(), torch.device("cpu")
    if type(group) is not dist.ProcessGroup or cpu not in group._device_types:
        return False
    if type(group._get_backend(cpu)) is native.Backend:
        return True
    label = f"group {group.group_name[:8]}" + f" ({group.group_desc})" * (group.group_desc != "undefined")
    key = f"{job.name}/{group.group_name}"
    members = GroupRanks(key, label, dist.PrefixStore("topocomm", store), group.rank(), global_ranks, job)
    try:
        # gloo connects when its group is made, so that no call waits for that.
        if world := members.start(timeout.total_seconds()):
            native.serve(group, served.Served(members, world).number, title, timeout)
    except TopocommError as error:
        raise dist.DistBackendError(f"topocomm: {served.in_torchs_words(error)}") from error
    return world is not None


def _problem_with(step: Callable[[], object]) -> str | None:
    try:
        step()
    except Exception as error:
        return str(error) if isinstance(error, TopocommError) else f"{type(error).__name__}: {error}"
    return None


def _first_of(problems: Sequence[str | None]) -> str | None:
    failed = [rank for rank, each in enumerate(problems) if each]
    return f"on {plural('rank', failed)}: {problems[failed[0]]}" if failed else None


def _check_installation() -> None:
    importlib.import_module("topocomm.integrations.pytorch.backend")
    config.Config.read()


def _job_of(given: Mapping[str, Any], store: Any) -> "Job | None":
    rank, size, store = given["group_rank"], given["group_size"], dist.PrefixStore("topocomm", store)
    seconds = min(_ARRIVAL_SECONDS, given["timeout"].total_seconds())
    own = {"machine": launch_env.machine(), "problem": _problem_with(_check_installation), "version": VERSION}
    call = name_job(store, rank, size, own, seconds)
    problem = _first_of([each["problem"] for each in call.values])
    if call.absent:
        problem = f"{call.absent} did not come in {seconds:g} s, and may lack topocomm or TOPOCOMM=1."
    elif len(versions := {each["version"] for each in call.values}) > 1:
        problem = f"the ranks have the versions {listing(sorted(versions))}."
    if problem is None:
        from topocomm.integrations.pytorch import backend, builder
        from topocomm.integrations.pytorch.job import Job

        # After all have come, as one machine may have to build while another does not.
        loading = StoreBootstrap(dist.PrefixStore(call.job, store), rank, size, builder.LONGEST_SECONDS + seconds)
        if (problem := _first_of(loading.all_gather(_problem_with(backend.load)))) is None:
            global_ranks = list(given["global_ranks_in_group"]) or range(size)
            machines = {name: each["machine"] for name, each in zip(global_ranks, call.values, strict=True)}
            return Job(call.job, machines, global_ranks[rank], seconds)
    if rank == 0 or call.absent:
        print(f"topocomm: warning: the job goes on with its original back end: {printable(problem)}", file=sys.stderr)
    return None
