"""The first steps of setting up on one machine: the processes agree on settings, GPUs and the paths that work."""

import os
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from functools import partial
from typing import Any

from topocomm import devices
from topocomm.bootstrap.base import Bootstrap
from topocomm.config import Config, Reach, TreeSearch, has_one_work_queue, launches_block, logger, p2p_level
from topocomm.devices import PeerInfo
from topocomm.errors import ArgumentError, DeviceError, MismatchError
from topocomm.health import check, known_links
from topocomm.health.paths import Circumstances, MachineHealth, allowed_paths, obstacle_to_nccl, warnings_about_nccl
from topocomm.runtime.cuda import api
from topocomm.runtime.cuda.gpus import most_channels
from topocomm.runtime.executor import COPY, FUSED, HOST
from topocomm.schedule.placement import Placement
from topocomm.text import counted, listing, plural
from topocomm.topology.machine import Topology, from_dict, layout_of, without_peer_access
from topocomm.topology.sources import Source
from topocomm.tuning import nccl_settings, results
from topocomm.tuning.cache import Entry
from topocomm.tuning.nccl_settings import NcclOptions
from topocomm.tuning.results import Results
from topocomm.tuning.selector import Paths

_warned: set[str] = set()


@dataclass(frozen=True)
class Setup:
    """What the processes have agreed on. Rank 0's machine, cache and settings for testing and tuning serve for all."""

    config: Config
    # Of this process's ranks: CUDA ordinals, or None for the host.
    ordinals: Sequence[int | None]
    # Of every rank. There are none on the host.
    peers: Sequence[PeerInfo]
    placement: Placement
    paths: Paths
    # The versions of CUDA's parts, in rank 0.
    software: Mapping[str, Any]
    # Whether there are more processes than cores, and the size of the machine's memory.
    is_crowded: bool
    memory_bytes: int
    # Rank 0's NCCL_P2P_LEVEL.
    p2p_level: str | None
    # Tells the group's traces from those of any other.
    token: str

    def to_dict(self) -> dict[str, Any]:
        """For a process that builds the same group."""
        placement = [self.placement.topology.to_dict(), self.placement.gpus, self.placement.is_one_memory]
        return vars(self) | {"config": asdict(self.config), "placement": placement, "paths": astuple(self.paths)}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Setup":
        given, (document, gpus, is_one_memory) = fields["config"], fields["placement"]
        named = {"search": TreeSearch(**given["search"]), "reach": Reach(given["reach"])}
        engines, no_nccl, overrides, options, nccl_fault = fields["paths"]
        parsed = {
            "config": Config(**given | named),
            "peers": [PeerInfo(*each) for each in fields["peers"]],
            "placement": Placement(from_dict(document), tuple(gpus), is_one_memory=is_one_memory),
            "paths": Paths(tuple(engines), no_nccl, tuple(overrides), NcclOptions(*options), nccl_fault),
        }
        return cls(**{**fields, **parsed})


def survey(
    bootstrap: Bootstrap, ordinals: Sequence[int | None], topology: Topology | Source | None, config: Config
) -> Setup:
    on_gpus = [each for each in ordinals if each is not None]
    if len(set(on_gpus)) > 1 and launches_block():
        raise DeviceError(
            "With CUDA_LAUNCH_BLOCKING=1, one process cannot drive several GPUs: the first launch would wait for a "
            "peer that has not been launched. Unset the variable, or use a process for each GPU."
        )
    own = {
        "choices": {
            "device": "cuda" if on_gpus else "cpu",
            "algorithm": config.algorithm,
            "deterministic": config.deterministic,
            "wire": config.wire,
            **{name: (on_gpus and getattr(config, name)) or None for name in ("engine", "protocol", "max_blocks")},
        },
        "settings": [config.probes, config.tune_budget, config.overrides(bool(on_gpus)), p2p_level()],
        "nccl": [nccl_settings.in_force(), *Circumstances.of_this_environment()[:2]] if on_gpus else None,
        "has_one_queue": has_one_work_queue(),
        "token": secrets.token_hex(8),
        "cpus": sorted(os.sched_getaffinity(0)),
        "memory": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        "peers": list(map(PeerInfo.of, on_gpus)),
    }
    heard = bootstrap.all_gather(own)
    check_alike(bootstrap, [each["choices"] for each in heard])
    probes, budget, overrides, level = heard[0]["settings"]
    config = replace(config, probes=probes, tune_budget=budget)
    peers = [PeerInfo(*peer) for each in heard for peer in each["peers"]]
    placement = _place(bootstrap, bootstrap.size * len(ordinals), peers, topology, config)
    paths, software = Paths((HOST,), "the ranks are on the host"), {}
    if on_gpus:
        if (sharing := max(Counter(on_gpus).values())) > (config.max_blocks or sharing):
            raise ArgumentError(
                f"max_blocks is {config.max_blocks}, but {sharing} ranks share a GPU and need a block each."
            )
        software = check.software() if bootstrap.rank == 0 else {}
        if any(each["nccl"][1] != heard[0]["nccl"][1] for each in heard):
            # What is found with these must not serve a job whose ranks all have rank 0's.
            software["nccl_variables"] = [each["nccl"][1] for each in heard]
        given = _circumstances(heard, on_gpus, peers, placement.topology)
        placement, paths = _test(bootstrap, config, placement, peers, software, given)
        if (name := placement.topology.name) != "this machine":
            overrides.append(f"The topology {name} is in force.")
    paths = replace(paths, overrides=(*overrides, *paths.overrides))
    is_crowded = len({cpu for each in heard for cpu in each["cpus"]}) < bootstrap.size
    memory, token = heard[0]["memory"], heard[0]["token"]
    return Setup(config, ordinals, peers, placement, paths, software, is_crowded, memory, level, token)


def _circumstances(
    heard: Sequence[Mapping[str, Any]], ordinals: Sequence[int], peers: Sequence[PeerInfo], machine: Topology
) -> Circumstances:
    """If any rank has a variable of the user's, or has fixed its settings, that counts for all."""
    in_force, variables, levels = zip(*(each["nccl"] for each in heard), strict=True)
    fixed, obstacle = set(in_force) - {None}, obstacle_to_nccl(peers)
    if any(fixed) and len(set(in_force)) > 1:
        obstacle = "the ranks have started it with different settings"
    return Circumstances(
        {name: value for each in variables for name, value in each.items()},
        next(filter(None, levels), None),
        [FUSED] * bool(most_channels(ordinals)) + [COPY],
        obstacle,
        min(fixed, default=None),
        knows_distances=machine.name == "this machine" and all(gpu.bus_id for gpu in layout_of(machine).gpus),
        has_other_gpus=len(heard) == 1 and len(set(ordinals)) < api.device_count(),
        has_one_work_queue=any(each["has_one_queue"] for each in heard),
    )


def _test(
    bootstrap: Bootstrap,
    config: Config,
    placement: Placement,
    peers: Sequence[PeerInfo],
    software: Mapping[str, Any],
    given: Circumstances,
) -> tuple[Placement, Paths]:
    """The placement without the links that have failed, and the paths that have not."""
    machine, health = placement.topology, MachineHealth()
    allowed = partial(allowed_paths, config, machine, given)
    if config.probes and len(peers) > 1:
        health = check.HealthCheck(bootstrap, placement, peers, software, config.inherits_verdicts).run(allowed)
    warnings, paths = [*health.warnings(), *warnings_about_nccl(machine, given, health)], allowed(health)
    for text in (each for each in warnings if bootstrap.rank == 0 and each not in _warned):
        _warned.add(text)
        logger().warning("%s", text)
    paths = replace(paths, overrides=(*paths.overrides, *warnings))
    return replace(placement, topology=health.usable_part(machine)), paths


def check_alike(bootstrap: Bootstrap, choices: Sequence[Mapping[str, object]]) -> None:
    """`choices` has each rank's."""
    for name, value in choices[0].items():
        others: dict[str, list[int]] = {}
        for rank, each in enumerate(choices):
            if each[name] != value:
                others.setdefault(f"{name}={each[name]}", []).append(bootstrap.global_ranks[rank])
        if others:
            differing = ", and ".join(f"{plural('rank', ranks)} {setting}" for setting, ranks in others.items())
            raise bootstrap.unanimous(
                MismatchError(
                    f"Setting up: rank {bootstrap.global_ranks[0]} has {name}={value}, but {differing}. "
                    "Every rank needs the same."
                )
            )


def stored_results(bootstrap: Bootstrap, found: Setup) -> tuple[Entry[Results] | None, Results]:
    """The cache's file, in rank 0 only, and what that holds."""
    entry = None
    if bootstrap.rank == 0 and len(found.placement.gpus) > 1:
        gpus = sorted(f"{each.name} {each.bus_id}" for each in found.peers)
        limits = results.limits_of(found.config, bool(gpus))
        entry = results.entry(
            found.placement, bootstrap.size, found.config.deterministic, gpus, {**found.software, **limits}
        )
    return entry, Results.from_dict(bootstrap.all_gather(((entry and entry.read()) or Results()).to_dict())[0])


def _place(
    bootstrap: Bootstrap, ranks: int, peers: Sequence[PeerInfo], topology: Topology | Source | None, config: Config
) -> Placement:
    shared = None
    if bootstrap.rank == 0:
        machine = topology if isinstance(topology, Topology | None) else Topology.load(topology)
        placement = (
            devices.place_on_gpus(peers, machine, bootstrap.size == 1)
            if peers
            else devices.place_on_host(ranks, machine)
        )
        if peers and machine is None and config.probes:
            placement = replace(placement, topology=known_links.with_slow_links(placement.topology))
        machine = placement.topology
        for warning in layout_of(machine).warnings:
            logger().warning("%s", warning)
        logger().info("%s as GPUs %s of %s", counted(ranks, "rank"), listing(placement.gpus), machine.name)
        if peers and not config.peer_access:
            placement = replace(placement, topology=without_peer_access(machine, layout_of(machine).peer_access))
        if bootstrap.size == 1:
            return placement
        shared = [placement.topology.to_dict(), placement.gpus, placement.is_one_memory]
    document, gpus, is_one_memory = bootstrap.all_gather(shared)[0]
    return Placement(from_dict(document), tuple(gpus), is_one_memory=is_one_memory)
