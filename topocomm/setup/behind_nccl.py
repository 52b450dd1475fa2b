"""Surveys and measures for the ranks of an NCCL program, each of which is a thread in its program's helper.

NCCL reads its settings when it makes a process's first communicator. So that one's ranks try to meet beforehand.
"""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from topocomm import config, devices
from topocomm.bootstrap import launch_env
from topocomm.bootstrap.base import Bootstrap, SingleProcess
from topocomm.config import Config, Reach
from topocomm.errors import DeviceError, TopocommError
from topocomm.health import known_links
from topocomm.health.check import LONGEST_SECONDS
from topocomm.health.paths import Circumstances, MachineHealth, allowed_paths
from topocomm.runtime.cuda import api, nccl
from topocomm.runtime.executor import Executor
from topocomm.schedule.staging import Staging
from topocomm.setup import measuring, survey
from topocomm.setup.gpus import GpuRanks
from topocomm.setup.survey import Setup
from topocomm.topology.builder import bus_id
from topocomm.topology.machine import Topology, layout_of
from topocomm.tuning import nccl_settings
from topocomm.tuning.candidates import NCCL, Candidate
from topocomm.tuning.programs import Programs
from topocomm.tuning.results import Results
from topocomm.tuning.selector import Paths, Selector

# How long the first communicator waits for its ranks: if a launcher says that all are here, if nothing does, and if the
# program has asked not to be kept waiting.
_SURE_SECONDS, _UNSURE_SECONDS, _BRIEF_SECONDS = 30.0, 10.0, 1.0
# Tells this helper's ranks from those of other programs.
_PROGRAM = secrets.token_hex(8)


class Place(NamedTuple):
    """A rank's GPU, as its program knows it."""

    ordinal: int
    bus_id: str


class Findings(NamedTuple):
    """`siblings` are the ranks of this program."""

    setup: Setup
    results: Results
    siblings: Sequence[int]

    @property
    def nccl(self) -> Candidate:
        return self.setup.paths.nccl_options.winner(self.results)

    def selector(self, ranks: GpuRanks, executors: Mapping[str, Executor]) -> Selector:
        chosen, paths = self.setup.config, self.setup.paths
        if nccl_settings.was_wrong(self.results, self.nccl):
            paths = replace(paths, no_nccl=nccl_settings.WAS_WRONG, nccl_fault=nccl_settings.WAS_WRONG)
        programs = Programs(ranks.placement, chosen.deterministic, Staging.PUSH, chosen.search, ranks.options)
        return Selector(programs, executors, paths, chosen.algorithm, self.results, self.nccl)


def patience(size: int, may_wait: bool) -> float:
    """The seconds to wait for the other ranks before NCCL starts. It is 0 if they cannot all be on this machine."""
    job = _job()
    with suppress(TopocommError):
        if size > max(len(Topology.load().gpus), (job and job.local_size) or 0):
            return 0
    if size == 1 or (job and job.is_spread and size >= job.size):
        return 0
    return _BRIEF_SECONDS if not may_wait else _SURE_SECONDS if is_job_on_one_machine() else _UNSURE_SECONDS


def before_nccl(bootstrap: Bootstrap, place: Place, chosen: Config) -> Findings | None:
    """Tests the links. It measures too, and gives what it has found, if these ranks may choose NCCL's settings."""
    return _find(bootstrap, place, chosen, only_to_tune=True)


def after_nccl(bootstrap: Bootstrap, place: Place, chosen: Config, early: Findings | None) -> Findings:
    """Also gives the bootstrap the ranks' numbers in the job, if a launcher has given each its own."""
    holds = early is not None and early.nccl.variant == nccl_settings.in_force()
    names, all_hold = zip(*bootstrap.all_gather([rank_in_job(bootstrap.rank), holds]), strict=True)
    if len(set(names)) == bootstrap.size:
        bootstrap.global_ranks = list(names)
    findings = early if all(all_hold) else _find(bootstrap, place, chosen, only_to_tune=False)
    assert findings is not None
    return findings


def safe_settings() -> Candidate:
    """They keep NCCL off every link between visible GPUs that is known to have failed, whichever ranks it will have."""
    with suppress(TopocommError):
        if known_links.failed_links(machine := Topology.load()):
            with suppress(DeviceError):
                visible = devices.visible_ordinals()
                machine = machine.select(gpu.id for gpu in layout_of(machine).gpus if gpu.bus_id in visible)
            health, given = MachineHealth(known_links.failed_links(machine)), Circumstances.of_this_environment()
            return allowed_paths(Config.read(), machine, given, health).nccl_options.untuned
    return NCCL


def selector_for_nccl(executors: Mapping[str, Executor]) -> Selector:
    """For a communicator that topocomm does not serve."""
    return Selector(Programs(devices.place_on_host(1, None), False, Staging.SHARED), executors, Paths((), None), "nccl")


def is_job_on_one_machine() -> bool:
    return bool((job := _job()) and job.local_size == job.size > 1 and not job.is_spread)


def rank_in_job(otherwise: int) -> int:
    return job.rank if (job := _job()) and job.size > 1 else otherwise


def nccl_version() -> str:
    code = nccl.version() or 0
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


def _find(bootstrap: Bootstrap, place: Place, chosen: Config, only_to_tune: bool) -> Findings | None:
    if devices.visible_ordinals().get(bus_id(place.bus_id)) != place.ordinal:
        raise DeviceError("CUDA_VISIBLE_DEVICES has changed since the program started CUDA.")
    programs, ordinals = zip(*bootstrap.all_gather([_PROGRAM, place.ordinal]), strict=True)
    siblings, count = [rank for rank, each in enumerate(programs) if each == _PROGRAM], len(set(programs))
    if len(siblings) > 1 and config.launches_block():
        raise DeviceError("With CUDA_LAUNCH_BLOCKING=1, one process cannot launch our kernels on several GPUs.")
    reach = min(map(Reach, bootstrap.all_gather(_reach(count, bootstrap.size))), key=list(Reach).index)
    chosen = replace(chosen, reach=reach)
    if count > 1:
        found = _survey_and_measure(bootstrap, [place.ordinal], chosen, only_to_tune)
        return found and Findings(*found, siblings)
    # As `topocomm tune` does without a launcher, so that each finds the other's results.
    with bootstrap.extended(LONGEST_SECONDS + chosen.tune_budget):
        found = None
        if bootstrap.rank == 0:
            found = _survey_and_measure(SingleProcess(chosen.timeout), ordinals, chosen, only_to_tune)
        shared = bootstrap.all_gather(found and [each.to_dict() for each in found])[0]
    return Findings(Setup.from_dict(shared[0]), Results.from_dict(shared[1]), siblings) if shared else None


def _survey_and_measure(
    bootstrap: Bootstrap, ordinals: Sequence[int], chosen: Config, only_to_tune: bool
) -> tuple[Setup, Results] | None:
    found = survey.survey(bootstrap, ordinals, config.topology(), chosen)
    if only_to_tune and found.paths.nccl_options.fixed is not None:
        return None
    return found, measuring.at_start(bootstrap, found, *survey.stored_results(bootstrap, found))


def _reach(programs: int, size: int) -> Reach:
    """Without a launcher, only a communicator of all the visible GPUs is sure to have all of this machine's ranks."""
    if (job := _job()) and job.size > 1:
        return {job.local_size: Reach.MACHINE, job.size: Reach.JOB}.get(programs, Reach.SOME_RANKS)
    return Reach.JOB if programs == 1 else Reach.MACHINE if size == api.device_count() else Reach.SOME_RANKS


def _job() -> launch_env.Job | None:
    with suppress(TopocommError):
        return launch_env.current(needs_key=False)
    return None
