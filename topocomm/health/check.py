"""The health check: finds out which links and paths of some GPUs work, and makes all the ranks agree on that."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import combinations, permutations
from typing import Any

from topocomm import config
from topocomm.bootstrap.base import Bootstrap
from topocomm.devices import PeerInfo
from topocomm.errors import DeviceError
from topocomm.health import link_probe, verdicts
from topocomm.health.child import START_SECONDS, Child, ChildFailedError
from topocomm.health.paths import MachineHealth
from topocomm.health.verdicts import OK, Outcome, Verdict, Verdicts
from topocomm.runtime.cuda import api, nccl
from topocomm.runtime.executor import NCCL
from topocomm.schedule.placement import Placement
from topocomm.text import counted
from topocomm.topology.layout import Pair
from topocomm.topology.machine import graph_of, layout_of
from topocomm.topology.readers import nvml
from topocomm.tuning.selector import Paths

# For one call of the self-test, with its compiling and NCCL's start.
STEP_SECONDS = 40.0
_MOST_HANGS = 2
# For the whole check. Every part of it has a shorter deadline.
LONGEST_SECONDS = 1200.0

# What the groups of this process have found: of links by their names, and of paths with and without peer access.
_links_found: dict[str, Verdict] = {}
_paths_found: dict[tuple[str, bool], Verdict] = {}


def software() -> dict[str, Any]:
    cupy = api.cupy()
    return {
        "driver": nvml.driver_version() or str(cupy.cuda.runtime.driverGetVersion()),
        "cupy": cupy.__version__,
        "cuda": cupy.cuda.runtime.runtimeGetVersion(),
        "nccl": nccl.version(),
        "nccl_variables": config.nccl_variables(),
    }


class HealthCheck:
    """The tests of whatever the cache has no verdict on. Rank 0 keeps the verdicts and tests the links.

    With `inherits`, what the ranks have found in earlier groups stands for this one, even if its GPUs are others.
    """

    def __init__(
        self,
        bootstrap: Bootstrap,
        placement: Placement,
        peers: Sequence[PeerInfo],
        versions: Mapping[str, Any],
        inherits: bool = False,
    ) -> None:
        self._inherits = inherits
        self._bootstrap, self.placement, self._peers, self._versions = bootstrap, placement, peers, versions
        self._bus_id = dict(zip(placement.gpus, (peer.bus_id for peer in peers), strict=True))
        self.verdicts = Verdicts(versions["driver"], (peer.name for peer in peers)) if bootstrap.rank == 0 else None

    def run(self, allowed: Callable[[MachineHealth], Paths]) -> MachineHealth:
        """`allowed` gives the paths that a machine of some health may use. Only those are tested."""
        with self._bootstrap.extended(LONGEST_SECONDS):
            wanted = allowed(health := MachineHealth(self._links()))
            self._avoid_failures(health)
            nccl = wanted.nccl_options.untuned
            found = self.try_paths([*wanted.engines, *[NCCL] * (not wanted.no_nccl)], nccl.variant)
            health = replace(health, paths=found)
            if not allowed(health).engines and any(layout_of(self.placement.topology).peer_access.values()):
                health = replace(health, with_peer_access={each: found[each] for each in wanted.engines})
                self._avoid_failures(health)
                health = replace(health, paths=found | self.try_paths(wanted.engines))
        if not (left := allowed(health)).engines and left.no_nccl:
            if self.verdicts:
                self.verdicts.store({}, forget_paths=True)
            raise self._bootstrap.unanimous(DeviceError(f"No path works on these GPUs. {' '.join(health.warnings())}"))
        return health

    def try_paths(self, paths: Sequence[str], nccl_settings: str = "", afresh: bool = False) -> dict[str, Verdict]:
        bootstrap, store = self._bootstrap, self.verdicts
        apart = sorted(two for two, allowed in layout_of(self.placement.topology).peer_access.items() if not allowed)
        conditions = [sorted(self._bus_id.items()), len(self._peers), bootstrap.size, apart, self._versions]
        extra = {NCCL: [nccl_settings] * bool(nccl_settings)}
        names = {path: verdicts.path_name(path, conditions + extra.get(path, [])) for path in paths}
        stored = store.known if store and not afresh else {}
        known = {path: stored[name] for path, name in names.items() if name in stored}
        found = {path: _verdict(each) for path, each in bootstrap.all_gather(known)[0].items()}
        has_access = any(layout_of(self.placement.topology).peer_access.values())
        if self._inherits:
            found = self._inherited(paths, has_access) | found
        while left := [path for path in paths if path not in found]:
            config.logger().info("Testing %s with real data, once until the next boot.", counted(len(left), "path"))
            job = bootstrap.all_gather(secrets.token_hex(8))[0]
            every = bootstrap.all_gather(self._run_self_test(left, nccl_settings, job))
            # A rank whose peer has found the fault only sees that peer end.
            for path, heard in zip(left, zip(*every, strict=False), strict=False):
                found[path] = min(map(_verdict, heard), key=lambda each: (each == OK, not each.is_lasting))
            if store:
                store.store({names[path]: each for path, each in found.items()})
        _paths_found.update({(path, has_access): each for path, each in found.items()})
        return found

    def _inherited(self, paths: Sequence[str], has_access: bool) -> dict[str, Verdict]:
        """For each path that all the ranks have tried before, the worst that any has found."""
        own = {path: OK for path in paths if _paths_found.get((path, True)) == OK}
        own |= {path: _paths_found[path, has_access] for path in paths if (path, has_access) in _paths_found}
        every = self._bootstrap.all_gather(own)
        known = (path for path in paths if all(path in each for each in every))
        return {path: min((_verdict(each[path]) for each in every), key=lambda each: each == OK) for path in known}

    def _links(self) -> dict[Pair, Verdict]:
        heard = self._bootstrap.all_gather(self._test_links() if self.verdicts else None)[0]
        found, ids = {(source, target): _verdict(verdict) for source, target, verdict in heard}, self._bus_id
        _links_found.update({verdicts.link_name(ids[a], ids[b]): each for (a, b), each in found.items()})
        return found

    def _test_links(self) -> list[tuple[int, int, Verdict]]:
        assert self.verdicts is not None
        graph, store = graph_of(self.placement.topology), self.verdicts
        ids, bus_ids = list(self._bus_id), list(self._bus_id.values())
        distinct = ((a, b) for a, b in combinations(range(len(ids)), 2) if bus_ids[a] != bus_ids[b])
        pairs = [(a, b) for a, b in distinct if graph.is_direct(ids[a], ids[b])]
        names = {(a, b): verdicts.link_name(bus_ids[a], bus_ids[b]) for two in pairs for a, b in permutations(two)}
        known = (_links_found if self._inherits else {}) | store.known
        found = {ends: known[name] for ends, name in names.items() if name in known}
        if new := [(a, b) for a, b in pairs if not {(a, b), (b, a)} <= found.keys()]:
            config.logger().info("Testing %s with real data, once until the next boot.", counted(len(new), "link"))
            variables = {"CUDA_VISIBLE_DEVICES": self._all_visible()}
            found |= link_probe.probe(bus_ids, new, variables, _MOST_HANGS, self._bootstrap.check_peers)
            store.store({names[ends]: each for ends, each in found.items()})
        # The topology may have lost a failed link before, as that of a parent communicator has.
        for a, b in permutations(range(len(ids)), 2):
            if (earlier := known.get(verdicts.link_name(bus_ids[a], bus_ids[b]), OK)) != OK:
                found.setdefault((a, b), earlier)
        return [(ids[a], ids[b], each) for (a, b), each in sorted(found.items())]

    def _all_visible(self) -> str | None:
        """The GPUs that any rank sees, as CUDA_VISIBLE_DEVICES. A launcher may show each rank only its own."""
        lists = [peer.visible_devices for peer in self._peers]
        return ",".join(dict.fromkeys(",".join(filter(None, lists)).split(","))) if all(lists) else None

    def _run_self_test(self, paths: Sequence[str], nccl_settings: str, job: str) -> list[Verdict]:
        """The verdicts up to the first failure, after which the child is of no more use."""
        bootstrap, found = self._bootstrap, list[Verdict]()
        own = self._peers if bootstrap.size == 1 else [self._peers[bootstrap.rank]]
        request = {
            "gpus": [peer.bus_id for peer in own],
            "topology": self.placement.topology.to_dict(),
            "paths": paths,
            "nccl": nccl_settings,
            "key": job,
            "rank": bootstrap.rank,
            "size": bootstrap.size,
        }
        # A verdict holds for every job, whatever its limits.
        variables = dict.fromkeys(("TOPOCOMM_MAX_BLOCKS", "TOPOCOMM_PROTOCOL", "TOPOCOMM_WIRE"))
        child, problem = Child("topocomm.setup.self_test", request, variables, bootstrap.check_peers), None
        with ExitStack() as stack:
            try:
                stack.enter_context(child)
                child.next(START_SECONDS)
            except ChildFailedError as error:
                problem = str(error)
            if problems := list(filter(None, bootstrap.all_gather(problem))):
                return [Verdict(Outcome.UNTESTED, problems[0])] * len(paths)
            try:
                while len(found) < len(paths) and all(each == OK for each in found):
                    if (message := child.next(STEP_SECONDS))["is_last"]:
                        found.append(_verdict(message["verdict"]))
            except ChildFailedError as error:
                # Even silence may only be a slow disk or a suspended job. A hang that lasts is the child's to report.
                found.append(Verdict(Outcome.FAILS, str(error)))
        return found

    def _avoid_failures(self, health: MachineHealth) -> None:
        self.placement = replace(self.placement, topology=health.usable_part(self.placement.topology))


def _verdict(fields: Sequence[str]) -> Verdict:
    return Verdict(Outcome(fields[0]), fields[1])
