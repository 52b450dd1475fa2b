"""This machine's topology, corrected by what `topocomm doctor` and jobs have found since it was booted."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import permutations

from topocomm.documents import Field
from topocomm.health import verdicts
from topocomm.health.verdicts import OK, Verdict
from topocomm.text import counted, listing, plural
from topocomm.topology.graph import gb_per_s
from topocomm.topology.layout import Connection, Medium, Origin, Pair
from topocomm.topology.machine import Topology, graph_of, layout_of, without_peer_access
from topocomm.topology.readers import nvml
from topocomm.tuning.cache import Entry

_FORMAT_VERSION = 1
# A link is slow below this part of its nominal rate. The others keep that rate in plans, which noise would change.
_SLOW_NVLINK, _SLOW = 0.7, 0.5


def store_rates(measured: Topology) -> None:
    """Keeps the rates that the doctor has measured. Those of links that it has not timed this time stay."""
    names = _link_names(measured)
    found = {names[each]: each.gb_per_s for each in names if each.origin is Origin.MEASURED}
    _rates_entry().update(lambda stored: {"gb_per_s": (stored or {}) | found})
    verdicts.remove_old("rates")


def failed_links(machine: Topology) -> dict[Pair, Verdict]:
    return {ends: each for ends, each in tested_links(machine).items() if each != OK}


def tested_links(machine: Topology) -> dict[Pair, Verdict]:
    """Each direction that has been tested."""
    known, gpus = verdicts.of_this_boot(nvml.driver_version() or ""), layout_of(machine).gpus
    names = {(a.id, b.id): verdicts.link_name(a.bus_id or "", b.bus_id or "") for a, b in permutations(gpus, 2)}
    return {ends: known[name] for ends, name in names.items() if name in known}


def without_failed_links(machine: Topology) -> Topology:
    failed = failed_links(machine)
    texts = (f"The link from GPU {a} to GPU {b} {each}, so jobs plan around it." for (a, b), each in failed.items())
    return _with_warnings(without_peer_access(machine, failed), *texts)


def with_measured_rates(machine: Topology) -> Topology:
    return _with_rates(machine, _stored_rates(machine))


def slow_links(machine: Topology) -> dict[Connection, float]:
    """Each with its measured rate."""
    return {
        link: rate
        for link, rate in _stored_rates(machine).items()
        if rate < (_SLOW_NVLINK if link.medium is Medium.NVLINK else _SLOW) * (gb_per_s(link) or 0)
    }


def is_slow(machine: Topology, ends: Pair, rate: float) -> bool:
    """Whether a copy between two peers is."""
    return graph_of(machine).is_direct(*ends) and rate < _SLOW * graph_of(machine).pair_gb_per_s(*ends)


def describe(machine: Topology, slow: Mapping[Connection, float]) -> str:
    named = [
        f"the {link.medium.label} link of {plural('GPU', gpus_of(machine, link))} copies {rate:g} GB/s"
        for link, rate in slow.items()
    ]
    return listing(named[:3] + [f"{counted(len(named) - 3, 'more link')} like those"] * (len(named) > 3))


def gpus_of(machine: Topology, link: Connection) -> list[int]:
    """Those at a link's ends, or below it."""
    ancestors = graph_of(machine).ancestors
    return [
        each.id for each in layout_of(machine).gpus if each.node in link.ends or link.ends[0] in ancestors(each.node)
    ]


def with_slow_links(machine: Topology) -> Topology:
    """The machine that plans are made for: only the links that were found to be slow have their measured rate."""
    if not (slow := slow_links(machine)):
        return machine
    text = (
        f"`topocomm doctor` has found that {describe(machine, slow)}, and plans allow for that. If another job was "
        "running then, run the doctor again."
    )
    return _with_warnings(_with_rates(machine, slow), text)


def _rates_entry() -> Entry[dict[str, float]]:
    def parse(root: Field) -> dict[str, float]:
        return {name: root["gb_per_s"][name].number(0.001, 1e6) for name in root["gb_per_s"].names()}

    return Entry("rates", _FORMAT_VERSION, {"boot": verdicts.boot(), "driver": nvml.driver_version()}, parse)


def _stored_rates(machine: Topology) -> dict[Connection, float]:
    stored = _rates_entry().read() or {}
    names = _link_names(machine) if stored else {}
    return {link: stored[name] for link, name in names.items() if name in stored and link.origin is not Origin.MEASURED}


def _link_names(machine: Topology) -> dict[Connection, str]:
    """Names by bus id, as a container numbers the GPUs and switches anew. A link up the tree is its lower end's."""
    layout, graph = layout_of(machine), graph_of(machine)
    ids = {gpu.node: gpu.bus_id for gpu in layout.gpus} | {node.name: node.bus_id for node in layout.nodes}
    return {
        link: " ".join([link.medium, *sorted(ids[end] or "" for end in ends)])
        for link in layout.connections
        if (ends := [end for end in link.ends if end == link.ends[0] or end not in graph.kinds]) and ids[ends[0]]
    }


def _with_rates(machine: Topology, rates: Mapping[Connection, float]) -> Topology:
    layout = layout_of(machine)
    links = (
        replace(each, gb_per_s=rates[each], origin=Origin.MEASURED) if each in rates else each
        for each in layout.connections
    )
    return Topology(replace(layout, connections=tuple(links)))


def _with_warnings(machine: Topology, *texts: str) -> Topology:
    return Topology(replace(layout_of(machine), warnings=(*layout_of(machine).warnings, *texts)))
