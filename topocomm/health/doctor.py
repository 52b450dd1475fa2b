"""The tests of `topocomm doctor`: every link and path afresh, and the links' speeds."""

from collections.abc import Callable, Iterator
from itertools import combinations

from topocomm import devices
from topocomm.bootstrap.base import SingleProcess
from topocomm.devices import PeerInfo
from topocomm.errors import DeviceError
from topocomm.health import check, known_links, link_probe, link_speeds, verdicts
from topocomm.health.child import START_SECONDS
from topocomm.health.diagnosis import Diagnosis
from topocomm.health.link_speeds import Speeds
from topocomm.health.paths import NAMES, obstacle_to_nccl
from topocomm.health.verdicts import OK, Outcome, Verdicts
from topocomm.runtime.executor import COPY, FUSED, NCCL
from topocomm.text import listing, ranges
from topocomm.topology.findings import Finding
from topocomm.topology.layout import Pair, pair
from topocomm.topology.machine import Topology, graph_of, layout_of, without_peer_access


def test(found: Diagnosis, nominal: Topology, announce: Callable[[str], None]) -> None:
    """Runs every test on these GPUs of this machine. `found.machine` then has the measured rates."""
    try:
        peers = _peers(found, nominal)
    except DeviceError as error:
        found.problems.append(Finding("missing_library", (), f"No link was tested. {error}"))
        return
    announce("Sending data over every link")
    failed = _test_links(found, nominal, peers)
    announce("Timing copies")
    ids, working = list(peers), without_peer_access(nominal, failed)
    passed = (two for two in combinations(ids, 2) if found.links.get(two, OK) == found.links.get(two[::-1], OK) == OK)
    found.speeds = speeds = link_speeds.measure(ids, [peer.bus_id for peer in peers.values()], passed)
    found.machine = link_speeds.measured_topology(working, speeds)
    known_links.store_rates(found.machine)
    announce("Trying collectives")
    _test_paths(found, working, peers)
    for each in _remarks(speeds, nominal):
        (found.notes if each.kind == "shared_uplink" else found.warnings).append(each)


def _peers(found: Diagnosis, machine: Topology) -> dict[int, PeerInfo]:
    ordinals = devices.visible_ordinals()
    gpus = layout_of(machine).gpus
    if hidden := [gpu.id for gpu in gpus if gpu.bus_id not in ordinals]:
        if len(hidden) == len(gpus):
            raise DeviceError("CUDA shows none of these GPUs.")
        text = f"NVML lists GPUs {ranges(hidden)}, but CUDA does not."
        found.problems.append(Finding("hidden_gpu", tuple(hidden), text))
    return {gpu.id: PeerInfo.of(ordinals[gpu.bus_id]) for gpu in gpus if gpu.bus_id in ordinals}


def _test_links(found: Diagnosis, machine: Topology, peers: dict[int, PeerInfo]) -> list[Pair]:
    """Returns those that fail."""
    ids, bus_ids, graph = list(peers), [peer.bus_id for peer in peers.values()], graph_of(machine)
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
    return list(failed)


def _test_paths(found: Diagnosis, machine: Topology, peers: dict[int, PeerInfo]) -> None:
    """Tries collectives over the links that work. NCCL picks its own, so it is tried only if all do."""
    # One GPU is tried with two ranks on it.
    ranks = list(peers.values()) * (1 + (len(peers) == 1))
    placement = devices.place_on_gpus(ranks, machine.select(peers), are_local=True)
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


def _remarks(measured: Speeds, nominal: Topology) -> Iterator[Finding]:
    graph = graph_of(nominal)
    if measured.problem:
        yield Finding("untimed", (), f"Not every copy was timed: {measured.problem}.")
    shares = {two: rate / graph.pair_gb_per_s(*two) for two, rate in measured.alone.items() if graph.is_direct(*two)}
    if slow := sorted(
        {pair(*ends) for ends, rate in measured.alone.items() if known_links.is_slow(nominal, ends, rate)}
    ):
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
