"""The work of `topocomm doctor`: every test afresh, the links' speeds, and what may be behind a fault."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from topocomm import devices
from topocomm.bootstrap.base import SingleProcess
from topocomm.devices import PeerInfo
from topocomm.errors import DeviceError
from topocomm.health import causes, check, known_links, link_probe, link_speeds, verdicts
from topocomm.health.child import START_SECONDS
from topocomm.health.link_speeds import Speeds
from topocomm.health.paths import NAMES, obstacle_to_nccl
from topocomm.health.verdicts import OK, Outcome, Verdict, Verdicts
from topocomm.runtime.executor import COPY, FUSED, NCCL
from topocomm.text import listing, ranges
from topocomm.topology.assumptions import Hints
from topocomm.topology.findings import Finding, findings
from topocomm.topology.layout import Pair, pair
from topocomm.topology.link_faults import lost_lanes
from topocomm.topology.machine import Topology, discover, graph_of, layout_of, without_peer_access
from topocomm.topology.readers import nvml

_OF_THE_LAYOUT = ("narrow_slot", "narrow_uplink", "unusable_nvlink")


@dataclass
class Diagnosis:
    """What the doctor has found. `machine` lacks the failed links.

    `problems` fail the machine. `warnings` say that it works, but worse than it should, and `notes` only describe it.
    """

    machine: Topology
    links: dict[Pair, Verdict] = field(default_factory=dict)
    paths: dict[str, Verdict] = field(default_factory=dict)
    speeds: Speeds = field(default_factory=Speeds)
    problems: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)


def diagnose(machine: Topology, asked: Sequence[int], announce: Callable[[str], None]) -> Diagnosis:
    """Runs every test on `machine`, which is this one, unless all the GPUs that were `asked` for are lost."""
    found = Diagnosis(machine)
    if set(asked) & set(machine.gpus):
        _test(found, announce)
    _check_whole_machine(found, asked)
    return found


def _test(found: Diagnosis, announce: Callable[[str], None]) -> None:
    nominal = found.machine
    try:
        peers = _peers(found)
    except DeviceError as error:
        found.problems.append(Finding("missing_library", (), f"No link was tested. {error}"))
    else:
        announce("Sending data over every link")
        _test_links(found, peers)
        announce("Timing copies")
        ids, failed = list(peers), {pair(*ends) for ends, verdict in found.links.items() if verdict != OK}
        working = (two for two in combinations(ids, 2) if pair(*two) not in failed)
        found.speeds = link_speeds.measure(ids, [peer.bus_id for peer in peers.values()], working)
        known_links.store_rates(link_speeds.measured_topology(found.machine, found.speeds))
        announce("Trying collectives")
        _test_paths(found, peers)
    for each in _remarks(found, nominal):
        (found.warnings if each.kind in ("slow_link", "untimed") else found.notes).append(each)


def _check_whole_machine(found: Diagnosis, asked: Sequence[int]) -> None:
    """Looks for lost GPUs and lanes. A part of a machine has uneven lanes anyway, so that takes all of it."""
    whole, tested = discover(Hints()), set(asked)
    for gpu, error in nvml.lost_gpus().items():
        text = f"GPU {gpu} is lost: NVML says '{error}'. Look for Xid 79 in dmesg. It usually takes a reboot."
        is_problem = gpu in tested or tested.issuperset(whole.gpus)
        (found.problems if is_problem else found.warnings).append(Finding("lost_gpu", (gpu,), text))
    layout, graph = layout_of(whole), graph_of(whole)
    certain = {each.gpus for each in lost_lanes(layout, graph)}
    for each in findings(layout, graph):
        if each.kind == "uneven_link" and tested.issuperset(each.gpus):
            (found.warnings if each.gpus in certain else found.notes).append(each)


def _peers(found: Diagnosis) -> dict[int, PeerInfo]:
    ordinals = devices.visible_ordinals()
    gpus = layout_of(found.machine).gpus
    if hidden := [gpu.id for gpu in gpus if gpu.bus_id not in ordinals]:
        if len(hidden) == len(gpus):
            raise DeviceError("CUDA shows none of these GPUs.")
        text = f"NVML lists GPUs {ranges(hidden)}, but CUDA does not."
        found.problems.append(Finding("hidden_gpu", tuple(hidden), text))
    return {gpu.id: PeerInfo.of(ordinals[gpu.bus_id]) for gpu in gpus if gpu.bus_id in ordinals}


def _test_links(found: Diagnosis, peers: dict[int, PeerInfo]) -> None:
    ids, bus_ids, graph = list(peers), [peer.bus_id for peer in peers.values()], graph_of(found.machine)
    heard = link_probe.probe(bus_ids, combinations(range(len(ids)), 2), {}, most_hangs=2 * len(ids))
    found.links = {(ids[a], ids[b]): verdict for (a, b), verdict in sorted(heard.items())}
    store = Verdicts(check.software()["driver"], (peer.name for peer in peers.values()))
    store.store({verdicts.link_name(bus_ids[a], bus_ids[b]): each for (a, b), each in heard.items()}, forget_paths=True)
    if untested := [each for each in heard.values() if each.outcome is Outcome.UNTESTED]:
        found.problems.append(Finding("untested", (), f"The links {untested[0]}."))
    failed = {ends: each for ends, each in found.links.items() if each.outcome not in (Outcome.OK, Outcome.UNTESTED)}
    for (source, target), verdict in failed.items():
        is_direct = graph.is_direct(source, target)
        way = graph.label(source, target) if is_direct else "through host memory"
        advice = "Look for Xid errors in dmesg. " * way.startswith("NV") + "Jobs plan around it." * is_direct
        text = f"The link from GPU {source} to GPU {target} ({way}) {verdict}. {advice}".rstrip()
        found.problems.append(Finding(f"link_{verdict.outcome}", (source, target), text))
    found.machine = without_peer_access(found.machine, (pair(*ends) for ends in failed))


def _test_paths(found: Diagnosis, peers: dict[int, PeerInfo]) -> None:
    """Tries collectives over the links that work. NCCL picks its own, so it is tried only if all do."""
    # One GPU is tried with two ranks on it.
    ranks = list(peers.values()) * (1 + (len(peers) == 1))
    placement = devices.place_on_gpus(ranks, found.machine.select(peers), are_local=True)
    no_nccl = "a link has failed" if any(each != OK for each in found.links.values()) else obstacle_to_nccl(ranks)
    health = check.HealthCheck(SingleProcess(START_SECONDS), placement, ranks, check.software())
    found.paths = health.try_paths([FUSED, COPY, *[NCCL] * (not no_nccl)], afresh=True)
    for path, verdict in found.paths.items():
        if verdict != OK:
            found.problems.append(Finding("failed_path", (), f"{NAMES[path]} {verdict}."))
    if ranks[0].nccl is None:
        text = "NCCL is not installed, so jobs cannot fall back to it. Install PyTorch, or nvidia-nccl-cu12 or -cu13."
        found.notes.append(Finding("missing_library", (), text))
    elif no_nccl:
        found.notes.append(Finding("no_nccl", (), f"NCCL was not tried: {no_nccl}."))


def _remarks(found: Diagnosis, nominal: Topology) -> Iterator[Finding]:
    layout, graph, measured = layout_of(nominal), graph_of(nominal), found.speeds
    if measured.problem:
        yield Finding("untimed", (), f"Not every copy was timed: {measured.problem}.")
    shares = {two: rate / graph.pair_gb_per_s(*two) for two, rate in measured.alone.items() if graph.is_direct(*two)}
    if slow := sorted({pair(*ends) for ends, share in shares.items() if share < known_links.SLOW}):
        named = listing([f"{a}-{b}" for a, b in slow] if len(slow) <= 8 else [f"{len(slow)} pairs"])
        text = f"Copies are slow for {named}: down to {min(shares.values()):.0%} of nominal. Is another job running?"
        yield Finding("slow_link", tuple(sorted({gpu for two in slow for gpu in two})), text)
    links = {link: tuple(known_links.gpus_of(nominal, link)) for link in known_links.slow_links(nominal)}
    if others := {link: rate for link, rate in known_links.slow_links(nominal).items() if links[link] not in slow}:
        text = f"Copies are far below their nominal rate: {known_links.describe(nominal, others)}."
        yield Finding("slow_link", tuple(sorted({gpu for link in others for gpu in links[link]})), text)
    for group in measured.sharing():
        both = min(measured.both_to_host[two] for two in combinations(group, 2))
        alone = max(measured.to_host[gpu] for gpu in group)
        text = f"GPUs {ranges(group)} share a way to the host: {alone:.3g} GB/s alone, {both / 2:.3g} each for two."
        yield Finding("shared_uplink", tuple(group), text)
    yield from (each for each in findings(layout, graph) if each.kind in _OF_THE_LAYOUT)
    yield from (Finding("warning", (), each) for each in layout.warnings)
    suspects = [*slow, *(ends for ends, each in found.links.items() if each.is_lasting and each != OK)]
    on_pcie = any(graph.is_direct(*ends) and not graph.lanes(*ends) for ends in suspects)
    yield from causes.of_pcie({gpu.id: gpu.bus_id for gpu in layout.gpus if gpu.bus_id}, on_pcie)
    yield from causes.of_shared_memory()
