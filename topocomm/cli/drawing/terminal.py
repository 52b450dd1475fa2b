"""A machine for the terminal: the matrix, the PCIe tree, the findings and what was assumed."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text
from rich.tree import Tree

from topocomm.cli.drawing.tables import Blocks, bullets
from topocomm.text import printable
from topocomm.topology.drawing import captions
from topocomm.topology.drawing.marks import faulty_pairs
from topocomm.topology.findings import findings
from topocomm.topology.graph import Graph
from topocomm.topology.layout import NVSWITCH, Layout, Medium, NodeKind, Origin, pair

_COLOURS = {"NV": "green", "PI": "cyan", "PX": "cyan", "PH": "yellow", "NO": "yellow", "SY": "red"}
_THROUGH_HOST, _FAULTY = "h", "!"


def machine(layout: Layout, graph: Graph) -> Iterator[RenderableType]:
    yield Text(captions.title(layout), "bold")
    yield Text()
    yield from _matrix(layout, graph)
    yield Text()
    yield from _tree(layout, graph)
    yield from section("Findings", [each.text for each in findings(layout, graph)])
    yield from section("Warnings", list(layout.warnings))
    yield from assumptions(layout)


def section(heading: str, lines: list[str]) -> Iterator[RenderableType]:
    if lines:
        yield Text(f"\n{heading}", "bold")
        yield bullets(map(printable, lines))


def assumptions(layout: Layout) -> Iterator[RenderableType]:
    flags = {subject: f" Set it with --{subject.replace('_', '-')}." for subject in captions.FLAGGED}
    lines = [text + flags.get(subject, "") for subject, text in layout.assumptions.items()]
    return section(f"Assumed ({captions.ASSUMED})", lines)


def _matrix(layout: Layout, graph: Graph) -> Iterator[RenderableType]:
    ids, faulty = [gpu.id for gpu in layout.gpus], faulty_pairs(layout, graph)

    def cell(source: int, target: int) -> Text:
        if source == target:
            return Text("X", "dim")
        label, route = graph.label(source, target), graph.route(source, target)
        marks = captions.ASSUMED * any(link.origin is Origin.ASSUMED for link in route)
        marks += _THROUGH_HOST * (not layout.peer_access[pair(source, target)])
        figure = captions.number(graph.pair_gb_per_s(source, target))
        if pair(source, target) in faulty:
            return Text(f"{label} {figure}{marks}{_FAULTY}", "bold reverse red")
        return Text.assemble((label, f"bold {_COLOURS[label[:2]]}"), (f" {figure}{marks}", _COLOURS[label[:2]]))

    rows = ([Text(f"GPU{source}", "bold"), *(cell(source, target) for target in ids)] for source in ids)
    yield Blocks(["", *(f"GPU{gpu}" for gpu in ids)], rows)
    if len(ids) == 1:
        return
    measured = any(each.origin is Origin.MEASURED for each in layout.connections)
    basis = "from measured and nominal link rates" if measured else "from nominal link rates, not measured"
    yield Text(f"\nFigures are GB/s for one copy on an idle machine, {basis}.", "dim")
    if NVSWITCH in graph.kinds:
        yield Text("NVLinks lead to an NVSwitch: each GPU shares its lanes among all its peers.", "dim")
    if not all(layout.peer_access.values()):
        yield Text(f"{_THROUGH_HOST}: no peer access, so through host memory.", "dim")
    if faulty:
        yield Text(f"{_FAULTY}: the NVLink is down, short of lanes or without peer access. See the findings.", "red")


def _tree(layout: Layout, graph: Graph) -> Iterator[Tree]:
    below, gpus = captions.children(layout), {gpu.node: gpu for gpu in layout.gpus}
    nodes = {node.name: node for node in layout.nodes}

    def caption(name: str) -> Text:
        if gpu := gpus.get(name):
            identity = [printable(gpu.name or "") or captions.model(layout, gpu), gpu.bus_id]
            details = [*identity, captions.link(graph.uplinks[name])]
            if link := graph.cpu_link(gpu.id):
                details.append(f"{captions.link(link)} to the CPU")
            return Text.assemble((f"GPU{gpu.id}", "bold green"), "  ", "  ".join(filter(None, details)))
        node, details = nodes[name], []
        if node.kind is NodeKind.PCIE_SWITCH:
            details = [printable(node.bus_id or ""), captions.link(graph.uplinks[name])]
        elif node.kind is NodeKind.NUMA_NODE:
            cpus = next((each.cpus for each in layout.gpus if each.cpus and graph.numa_node(each.id) == name), None)
            memory = graph.between(graph.memory(name), name)
            details = [cpus and f"CPUs {printable(cpus)}", f"memory {captions.rate(memory)}" if memory else None]
        elif node.kind is NodeKind.SOCKET:
            rates = (captions.rate(e) for e in layout.connections if e.medium is Medium.SOCKET and name in e.ends)
            details = [f"{rate} between sockets" for rate in dict.fromkeys(rates)]
        return Text.assemble((captions.node_name(node), "bold"), "  ", "  ".join(filter(None, details)))

    def branch(name: str) -> Tree:
        tree = Tree(caption(name), guide_style="dim")
        tree.children = [branch(child) for child in below.get(name, ())]
        return tree

    return map(branch, below[None])
