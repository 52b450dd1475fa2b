"""Which paths may run, from the configuration and the machine's health."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from topocomm.config import P2P_LEVELS, Config, Reach, ignored_by_nccl, nccl_variables, p2p_level, peer_access_disabled
from topocomm.devices import PeerInfo
from topocomm.errors import ArgumentError
from topocomm.health.verdicts import OK, Outcome, Verdict
from topocomm.runtime.executor import COPY, FUSED, NCCL
from topocomm.topology.layout import NVSWITCH, Pair, pair
from topocomm.topology.machine import Topology, graph_of, layout_of, p2p_levels, without_peer_access
from topocomm.tuning import candidates
from topocomm.tuning.nccl_settings import LEVEL, NcclOptions
from topocomm.tuning.selector import Paths

NAMES = {FUSED: "The fused engine", COPY: "The copy engine", NCCL: "NCCL"}
_USUAL_LEVEL = P2P_LEVELS.index("PXB")
# NCCL takes 2 to 4 channels over PCIe by itself, and more over NVLink.
_CHANNELS_OVER_PCIE, _CHANNELS_OVER_NVLINK = (8, 16), (16, 32)
_CHANNEL_VARIABLES = {f"NCCL_{end}_{name}" for end in ("MIN", "MAX") for name in ("NCHANNELS", "CTAS", "NRINGS")}


@dataclass(frozen=True)
class MachineHealth:
    """What the tests have found, of each direction between two GPUs and of each path. One that is absent may be used.

    If no engine has worked with peer access, that is in `with_peer_access`, and `paths` were tried without.
    """

    links: Mapping[Pair, Verdict] = field(default_factory=dict)
    paths: Mapping[str, Verdict] = field(default_factory=dict)
    with_peer_access: Mapping[str, Verdict] = field(default_factory=dict)

    @property
    def failed_links(self) -> dict[Pair, Verdict]:
        return {ends: each for ends, each in self.links.items() if each.outcome not in (Outcome.OK, Outcome.UNTESTED)}

    def is_usable(self, engine: str) -> bool:
        """Where no child can have the GPUs, as in exclusive mode, an untested engine beats none."""
        return self.paths.get(engine, OK).outcome in (Outcome.OK, Outcome.UNTESTED)

    def usable_part(self, machine: Topology) -> Topology:
        avoided = layout_of(machine).peer_access if self.with_peer_access else ()
        return without_peer_access(machine, [*avoided, *(ends for ends, each in self.links.items() if each != OK)])

    def warnings(self) -> list[str]:
        untested = [each for each in self.links.values() if each.outcome is Outcome.UNTESTED]
        found = [
            f"The links between GPUs {each}, so data goes through host memory. Run `topocomm doctor` before the job, "
            "or set TOPOCOMM_PROBE=0 to use them untested."
            for each in untested[:1]
        ]
        alike: dict[Verdict, list[str]] = {}
        for (source, target), verdict in self.failed_links.items():
            alike.setdefault(verdict, []).append(f"GPU {source} to GPU {target}")
        for verdict, names in alike.items():
            links = ", from ".join(names)
            found.append(f"The link from {links} {verdict}, and is planned around. `topocomm doctor` says more.")
        found += [
            f"{NAMES[path]} {each}, and is not used with peer access." for path, each in self.with_peer_access.items()
        ]
        found += ["All data goes through host memory."] * bool(self.with_peer_access)
        for path, verdict in self.paths.items():
            outcome = "is used all the same" if path != NCCL and self.is_usable(path) else "is not used"
            found += [f"{NAMES[path]} {verdict}, and {outcome}."] * (verdict != OK)
        return found


class Circumstances(NamedTuple):
    """What else decides, once the ranks have compared it. `variables` and `p2p_level` are the user's, for NCCL."""

    variables: Mapping[str, str]
    p2p_level: str | None
    engines: Sequence[str] = (FUSED, COPY)
    obstacle_to_nccl: str | None = None
    # The settings that an earlier group of these processes has given NCCL.
    in_force: str | None = None
    # False if the topology was given, or NVML has not shown how far apart the GPUs are.
    knows_distances: bool = True
    # One process may go on to use NCCL on other GPUs, whose links nobody has tested.
    has_other_gpus: bool = False
    has_one_work_queue: bool = False

    @classmethod
    def of_this_environment(cls) -> "Circumstances":
        return cls(nccl_variables(), "LOC" if peer_access_disabled() else p2p_level())


def obstacle_to_nccl(peers: Sequence[PeerInfo]) -> str | None:
    if len({each.bus_id for each in peers}) < max(2, len(peers)):
        return "it needs two or more ranks, each on its own GPU"
    if len(versions := {each.nccl for each in peers}) > 1:
        return "the ranks have different versions of it"
    return "it is not installed" if None in versions else None


def allowed_paths(config: Config, machine: Topology, given: Circumstances, health: MachineHealth) -> Paths:
    if config.engine not in ("auto", *given.engines):
        raise ArgumentError("A GPU has fewer multiprocessors than ranks, so it cannot hold them. Use engine='copy'.")
    engine, notes = FUSED if config.protocol != "auto" and FUSED in given.engines else config.engine, []
    if engine == "auto" and FUSED in given.engines and given.has_one_work_queue:
        # The other's chain of kernels would keep the job's other streams waiting.
        engine, notes = FUSED, ["CUDA_DEVICE_MAX_CONNECTIONS=1 is in force, so the copy engine is not used."]
    engines = tuple(each for each in given.engines if engine in ("auto", each) and health.is_usable(each))
    options = _nccl_options(config, machine, given, health)
    fault = _risk_to_nccl(machine, given, health, options)
    if not fault and health.paths.get(NCCL, OK) != OK:
        fault = f"it {health.paths[NCCL]}"
    no_nccl = _forbids_nccl(config) or given.obstacle_to_nccl or fault
    is_untested = health.paths.get(NCCL, OK).outcome is Outcome.UNTESTED and not health.failed_links
    return Paths(engines, no_nccl, tuple(notes), options, None if is_untested else fault)


def warnings_about_nccl(machine: Topology, given: Circumstances, health: MachineHealth) -> Iterator[str]:
    yield from ignored_by_nccl()
    level = given.p2p_level or candidates.NCCL._replace(variant=given.in_force or "").variables.get(LEVEL)
    if level in P2P_LEVELS and P2P_LEVELS.index(level) > (safe := _safe_level(machine, given, health)):
        yield (
            f"With {LEVEL}={level}, NCCL would use a link that has failed its test, and could hang or give "
            f"wrong results. Unset the variable, or set it to {P2P_LEVELS[safe]}."
        )


def _forbids_nccl(config: Config) -> str | None:
    asked = [each for each in (config.algorithm, config.engine, config.protocol) if each != "auto"]
    if config.deterministic:
        return "it does not add the ranks from left to right"
    if not config.peer_access:
        return "it would use peer access"
    if config.max_blocks:
        return "it would not keep to max_blocks"
    return f"{asked[0]} was asked for" if asked and config.algorithm != "nccl" else None


def _safe_level(machine: Topology, given: Circumstances, health: MachineHealth) -> int:
    """The highest that leaves out every link that has failed, by its place among `P2P_LEVELS`."""
    levels = p2p_levels(machine)
    below = (P2P_LEVELS.index(levels[pair(*ends)]) - 1 if given.knows_distances else 0 for ends in health.failed_links)
    return min(below, default=len(P2P_LEVELS) - 1)


def _nccl_options(config: Config, machine: Topology, given: Circumstances, health: MachineHealth) -> NcclOptions:
    safe, level, graph = candidates.NCCL, None, graph_of(machine)
    if given.p2p_level is None:
        if health.failed_links:
            safe = safe.with_variable(LEVEL, P2P_LEVELS[min(_USUAL_LEVEL, _safe_level(machine, given, health))])
        level = _wider_level(machine, given, health)
    if safe.variables.get(LEVEL) == "LOC" and NVSWITCH in graph.kinds and "NCCL_NVLS_ENABLE" not in given.variables:
        # Reducing in the switch needs no peer access.
        safe = safe.with_variable("NCCL_NVLS_ENABLE", 0)
    channels = _CHANNELS_OVER_PCIE if len(graph.nvlink_islands()) > 1 else _CHANNELS_OVER_NVLINK
    # All the machines of a job must have the same channels, and all the processes of a machine the same level.
    may_set_channels = config.reach is Reach.JOB and not _CHANNEL_VARIABLES & given.variables.keys()
    fixed = given.in_force
    if fixed is None and (config.reach is Reach.SOME_RANKS or given.has_other_gpus):
        fixed = "" if config.reach is Reach.SOME_RANKS else safe.variant
    return NcclOptions(safe.variant, level, channels if may_set_channels else (), fixed)


def _wider_level(machine: Topology, given: Circumstances, health: MachineHealth) -> str | None:
    """One above NCCL's own, within which every link has passed."""
    levels = {two: P2P_LEVELS.index(each) for two, each in p2p_levels(machine).items()}
    passed = {(a, b) for a, b in levels if health.links.get((a, b)) == health.links.get((b, a)) == OK}
    for name in ("SYS", "PHB")[: 1 + given.knows_distances] if not health.with_peer_access else ():
        within = {two for two, level in levels.items() if level <= P2P_LEVELS.index(name)}
        if within <= passed and (any(levels[two] > _USUAL_LEVEL for two in within) or not given.knows_distances):
            return name
    return None


def _risk_to_nccl(machine: Topology, given: Circumstances, health: MachineHealth, options: NcclOptions) -> str | None:
    if not health.failed_links:
        return None
    own = candidates.NCCL._replace(variant=options.safe if options.fixed is None else options.fixed)
    level = given.p2p_level or own.variables.get(LEVEL)
    is_safe = level in P2P_LEVELS and P2P_LEVELS.index(level) <= _safe_level(machine, given, health)
    return None if is_safe else "it could use a link that has failed its test"
