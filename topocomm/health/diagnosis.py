"""What `topocomm doctor` finds, and the part of it that needs only NVML and so disturbs no job."""

import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from topocomm.errors import TopologyError
from topocomm.health import causes, known_links
from topocomm.health.link_speeds import Speeds
from topocomm.health.verdicts import Outcome, Verdict
from topocomm.topology.assumptions import Hints
from topocomm.topology.findings import Finding, findings, nominal_gb_per_s, slot_rates
from topocomm.topology.layout import Medium, Origin, Pair
from topocomm.topology.link_faults import lost_lanes
from topocomm.topology.machine import Topology, discover, graph_of, layout_of
from topocomm.topology.readers import nvml

T = TypeVar("T")

# Without persistence mode, the driver takes seconds to wake each GPU.
_NVML_SECONDS = 60.0
# An x8 slot is common and half the card's rate. An x4 slot, or one that is two generations older, is a quarter.
_FAR_BELOW = 0.3
_NOTED_FINDINGS = ("narrow_slot", "narrow_uplink", "unusable_nvlink")


@dataclass
class Diagnosis:
    """`machine` lacks the failed links, and is None if it could not be read.

    `problems` fail the machine. `warnings` say that it works, but worse than it should, and `notes` only describe it.
    """

    machine: Topology | None = None
    links: dict[Pair, Verdict] = field(default_factory=dict)
    paths: dict[str, Verdict] = field(default_factory=dict)
    speeds: Speeds = field(default_factory=Speeds)
    problems: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)


def _within_deadline(read: Callable[[], T]) -> T:
    """A GPU that has hung can make NVML hang too. The thread is then left behind."""
    answers = queue.SimpleQueue[T | Exception]()

    def run() -> None:
        try:
            answers.put(read())
        except Exception as error:
            answers.put(error)

    threading.Thread(target=run, name="topocomm NVML", daemon=True).start()
    try:
        answer = answers.get(timeout=_NVML_SECONDS)
    except queue.Empty:
        raise TopologyError(f"NVML has not answered in {_NVML_SECONDS:g} s. Look for Xid errors in dmesg.") from None
    if isinstance(answer, Exception):
        raise answer
    return answer


@dataclass(frozen=True)
class Survey:
    """Every GPU that NVML shows, and its error for each one that is lost and each query that has failed."""

    whole: Topology
    lost: dict[int, str]
    failed_queries: dict[str, str]

    @classmethod
    def take(cls) -> "Survey":
        return _within_deadline(lambda: cls(discover(Hints()), nvml.lost_gpus(), nvml.failed_queries()))


def inspect(found: Diagnosis, survey: Survey, machine: Topology, asked: Sequence[int]) -> None:
    """Looks for lost GPUs and lanes, and at the slots. A part of a machine has uneven lanes anyway."""
    for gpu, error in survey.lost.items():
        text = f"GPU {gpu} is lost: NVML says '{error}'. Look for Xid 79 in dmesg. It usually takes a reboot."
        is_problem = gpu in asked or set(asked).issuperset(survey.whole.gpus)
        (found.problems if is_problem else found.warnings).append(Finding("lost_gpu", (gpu,), text))
    for function, error in survey.failed_queries.items() if not survey.lost else ():
        found.warnings.append(Finding("nvml_error", (), f"{function} fails with '{error}', so its answer is assumed."))
    layout, graph = layout_of(survey.whole), graph_of(survey.whole)
    certain = {each.gpus for each in lost_lanes(layout, graph)}
    for each in findings(layout, graph):
        if each.kind == "uneven_link" and set(asked).issuperset(each.gpus):
            (found.warnings if each.gpus in certain else found.notes).append(each)
    if set(asked) & set(machine.gpus):
        _inspect_pcie(found, machine)


def _inspect_pcie(found: Diagnosis, machine: Topology) -> None:
    layout, graph, warned = layout_of(machine), graph_of(machine), set()
    for gpu, slot, full in slot_rates(layout, graph):
        above = (graph.uplinks.get(node) for node in graph.ancestors(gpu.node))
        stated = [each for each in above if each and each.medium is Medium.PCIE and each.origin is not Origin.ASSUMED]
        link = min([slot, *stated], key=nominal_gb_per_s)
        if (rate := nominal_gb_per_s(link)) < _FAR_BELOW * full:
            text = (
                f"GPU {gpu.id} is {'in a slot' if link is slot else 'behind a switch'} of PCIe {link.generation}.0 "
                f"x{link.lanes}, which carries {rate:.3g} GB/s where its card can take {full:.3g}. Check the "
                "slot, and the seating of the card and its riser."
            )
            found.warnings.append(Finding("narrow_slot", (gpu.id,), text))
            warned.add(gpu.id)
    found.notes += (
        each
        for each in findings(layout, graph)
        if each.kind in _NOTED_FINDINGS and not (each.kind.startswith("narrow") and warned.issuperset(each.gpus))
    )
    found.notes += (Finding("warning", (), each) for each in layout.warnings)
    suspects = [ends for ends, each in found.links.items() if each.is_lasting and each.outcome is not Outcome.OK]
    suspects += [two for two, rate in found.speeds.alone.items() if known_links.is_slow(machine, two, rate)]
    on_pcie = any(graph.is_direct(*ends) and not graph.lanes(*ends) for ends in suspects)
    found.notes += causes.of_pcie({gpu.id: gpu.bus_id for gpu in layout.gpus if gpu.bus_id}, on_pcie)
    found.notes += causes.of_shared_memory()


def add_earlier_results(found: Diagnosis, machine: Topology) -> None:
    """Adds what earlier tests have found since the boot, so that a failed link does not look healthy."""
    for (source, target), verdict in known_links.failed_links(machine).items():
        if verdict.outcome is not Outcome.UNTESTED:
            text = f"In an earlier test, the link from GPU {source} to GPU {target} {verdict}. Jobs plan around it."
            found.problems.append(Finding(f"link_{verdict.outcome}", (source, target), text))
    if slow := known_links.slow_links(machine):
        gpus = tuple(sorted({gpu for link in slow for gpu in known_links.gpus_of(machine, link)}))
        found.warnings.append(Finding("slow_link", gpus, f"In an earlier test, {known_links.describe(machine, slow)}."))
