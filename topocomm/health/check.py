"""The health check: finds out which links and paths of some GPUs work, and makes all the ranks agree on that."""

import secrets
from collections.abc import Mapping, Sequence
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
from topocomm.health.verdicts import OK, Outcome, Verdict, Verdicts
from topocomm.runtime.cuda import api, nccl
from topocomm.runtime.executor import COPY, FUSED, NCCL
from topocomm.schedule.placement import Placement
from topocomm.text import counted
from topocomm.topology.layout import Pair
from topocomm.topology.machine import graph_of, layout_of, without_peer_access
from topocomm.topology.readers import nvml
from topocomm.tuning.selector import Paths

# For one call of the self-test, with its compiling and NCCL's start.
STEP_SECONDS = 40.0
_MOST_HANGS = 2
# For the whole check. Every part of it has a shorter deadline.
LONGEST_SECONDS = 1200.0
NAMES = {FUSED: "The fused engine", COPY: "The copy engine", NCCL: "NCCL"}

_logged: set[str] = set()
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
        self._notes: list[str] = []

    def run(self, wanted: Paths) -> tuple[Placement, Paths]:
        """Returns the placement without the links that have failed, and the paths that have not."""
        with self._bootstrap.extended(LONGEST_SECONDS):
            no_nccl = self._drop_bad_links() or wanted.no_nccl
            found = self.try_paths([*wanted.engines, *[NCCL] * (not no_nccl)])
            if not no_nccl and found[NCCL] != OK:
                no_nccl = f"it {found[NCCL]}"
            if not _working(wanted.engines, found) and any(layout_of(self.placement.topology).peer_access.values()):
                self._note_failures(found, "is not used with peer access")
                self._avoid(list(layout_of(self.placement.topology).peer_access))
                self._notes.append("All data goes through host memory.")
                found = self.try_paths(wanted.engines)
        self._note_failures(found, "is not used")
        engines = _working(wanted.engines, found)
        if not engines and no_nccl:
            if self.verdicts:
                self.verdicts.store({}, forget_paths=True)
            raise self._bootstrap.unanimous(DeviceError(f"No path works on these GPUs. {' '.join(self._notes)}"))
        for note in self._notes if self._bootstrap.rank == 0 else ():
            if note not in _logged:
                _logged.add(note)
                config.logger().warning("%s", note)
        return self.placement, Paths(engines, no_nccl, (*wanted.overrides, *self._notes), is_complete=not self._notes)

    def try_paths(self, paths: Sequence[str], afresh: bool = False) -> dict[str, Verdict]:
        bootstrap, store = self._bootstrap, self.verdicts
        apart = sorted(two for two, allowed in layout_of(self.placement.topology).peer_access.items() if not allowed)
        conditions = [sorted(self._bus_id.items()), len(self._peers), bootstrap.size, apart, self._versions]
        names = {path: verdicts.path_name(path, conditions) for path in paths}
        stored = store.known if store and not afresh else {}
        known = {path: stored[name] for path, name in names.items() if name in stored}
        found = {path: _verdict(each) for path, each in bootstrap.all_gather(known)[0].items()}
        has_access = any(layout_of(self.placement.topology).peer_access.values())
        if self._inherits:
            found = self._inherited(paths, has_access) | found
        while left := [path for path in paths if path not in found]:
            config.logger().info("Testing %s with real data, once until the next boot.", counted(len(left), "path"))
            every = bootstrap.all_gather(self._run_self_test(left, bootstrap.all_gather(secrets.token_hex(8))[0]))
            # A rank whose peer has found the fault only sees that peer end.
            for path, heard in zip(left, zip(*every, strict=False), strict=False):
                found[path] = min(map(_verdict, heard), key=lambda each: (each == OK, not each.is_lasting))
            if store:
                store.store({names[path]: each for path, each in found.items()})
        if self._inherits:
            _paths_found.update({(path, has_access): each for path, each in found.items()})
        return found

    def _inherited(self, paths: Sequence[str], has_access: bool) -> dict[str, Verdict]:
        """For each path that all the ranks have tried before, the worst that any has found."""
        own = {path: OK for path in paths if _paths_found.get((path, True)) == OK}
        own |= {path: _paths_found[path, has_access] for path in paths if (path, has_access) in _paths_found}
        every = self._bootstrap.all_gather(own)
        known = (path for path in paths if all(path in each for each in every))
        return {path: min((_verdict(each[path]) for each in every), key=lambda each: each == OK) for path in known}

    def _drop_bad_links(self) -> str | None:
        """Takes failed links out of the placement. Returns why NCCL, which picks its own links, must not be used."""
        heard = self._bootstrap.all_gather(self._test_links() if self.verdicts else None)[0]
        bad = {(source, target): _verdict(verdict) for source, target, verdict in heard}
        if self._inherits:
            graph, ids = graph_of(self.placement.topology), self._bus_id
            for ends in (each for each in permutations(ids, 2) if graph.is_direct(*each)):
                _links_found[verdicts.link_name(ids[ends[0]], ids[ends[1]])] = bad.get(ends, OK)
        self._avoid(list(bad))
        if untested := [each for each in bad.values() if each.outcome is Outcome.UNTESTED]:
            self._notes.append(
                f"The links between GPUs {untested[0]}, so data goes through host memory. Run `topocomm doctor` before "
                "the job, or set TOPOCOMM_PROBE=0 to use them untested."
            )
        broken = {ends: each for ends, each in bad.items() if each.outcome is not Outcome.UNTESTED}
        alike: dict[Verdict, list[str]] = {}
        for (source, target), verdict in broken.items():
            alike.setdefault(verdict, []).append(f"GPU {source} to GPU {target}")
        self._notes += [
            f"The link from {', from '.join(names)} {verdict}, and is planned around. `topocomm doctor` says more."
            for verdict, names in alike.items()
        ]
        # The topology may have lost such a link before, as that of a parent communicator has.
        links_here = (verdicts.link_name(*ends) for ends in permutations(set(self._bus_id.values()), 2))
        was_broken = self.verdicts and any(self.verdicts.known.get(name, OK) != OK for name in links_here)
        has_failed = self._bootstrap.all_gather(bool(broken or was_broken))[0]
        return "it could use a link that has failed its test" if has_failed else None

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
        return [(ids[a], ids[b], each) for (a, b), each in sorted(found.items()) if each != OK]

    def _all_visible(self) -> str | None:
        """The GPUs that any rank sees, as CUDA_VISIBLE_DEVICES. A launcher may show each rank only its own."""
        lists = [peer.visible_devices for peer in self._peers]
        return ",".join(dict.fromkeys(",".join(filter(None, lists)).split(","))) if all(lists) else None

    def _run_self_test(self, paths: Sequence[str], job: str) -> list[Verdict]:
        """The verdicts up to the first failure, after which the child is of no more use."""
        bootstrap, found = self._bootstrap, list[Verdict]()
        own = self._peers if bootstrap.size == 1 else [self._peers[bootstrap.rank]]
        request = {
            "gpus": [peer.bus_id for peer in own],
            "topology": self.placement.topology.to_dict(),
            "paths": paths,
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

    def _avoid(self, pairs: Sequence[Pair]) -> None:
        machine = without_peer_access(self.placement.topology, pairs)
        self.placement = replace(self.placement, topology=machine)

    def _note_failures(self, found: Mapping[str, Verdict], consequence: str) -> None:
        for path, verdict in found.items():
            is_used = verdict.outcome is Outcome.UNTESTED and path != NCCL
            if verdict != OK:
                outcome = "is used all the same" if is_used else consequence
                self._notes.append(f"{NAMES[path]} {verdict}, and {outcome}.")


def _working(engines: Sequence[str], found: Mapping[str, Verdict]) -> tuple[str, ...]:
    """The engines to use. Where no child can have the GPUs, as in exclusive mode, an untested one beats none."""
    return tuple(each for each in engines if found[each].outcome in (Outcome.OK, Outcome.UNTESTED))


def _verdict(fields: Sequence[str]) -> Verdict:
    return Verdict(Outcome(fields[0]), fields[1])
