"""Fills in what a source does not say, and records each guess."""

import math
from dataclasses import dataclass, replace
from itertools import combinations

from topocomm.errors import TopologyError
from topocomm.text import listing
from topocomm.topology import hardware
from topocomm.topology.graph import Graph
from topocomm.topology.hardware import GPU_MODELS, GpuModel
from topocomm.topology.layout import NVSWITCH, Connection, Gpu, Layout, Medium, Node, NodeKind, Origin, Pair, pair

FABRICS = ("switch", "mesh")
PEER_ACCESS = {
    "all": "every pair",
    "socket": "over NVLink, and within a socket",
    "nvlink": "over NVLink only",
    "none": "no pair",
}


@dataclass(frozen=True)
class Hints:
    """What the user knows about the machine. It overrides the source."""

    gpu_model: str | None = None
    nvlink_speed: float | None = None
    pcie_generation: int | None = None
    fabric: str | None = None
    peer_access: str | None = None

    def __post_init__(self) -> None:
        if self.gpu_model is not None:
            hardware.model_named(str(self.gpu_model))
        speed = self.nvlink_speed
        if speed is not None and not (isinstance(speed, int | float) and 0.001 <= speed <= 1e6):
            raise TopologyError(f"The NVLink speed is {speed!r}. Give the GB/s of one lane in one direction, as in 25.")
        for subject, value, choices in (
            ("PCIe generation", self.pcie_generation, tuple(hardware.PCIE_GIGATRANSFERS)),
            ("fabric", self.fabric, FABRICS),
            ("peer access", self.peer_access, tuple(PEER_ACCESS)),
        ):
            if value is not None and value not in choices:
                raise TopologyError(f"The {subject} is {value!r}. Choose {listing(choices, 'or')}.")


def complete(layout: Layout, hints: Hints) -> Layout:
    """A layout in which every GPU has a model, every connection a rate and every pair a verdict on peer access."""
    layout = _with_models(layout, hints)
    layout = _with_fabric(layout, hints)
    layout = _with_rates(layout, hints)
    return _with_peer_access(layout, hints)


def _assuming(layout: Layout, subject: str, text: str | None) -> Layout:
    others = {key: value for key, value in layout.assumptions.items() if key != subject}
    return replace(layout, assumptions=others if text is None else {**layout.assumptions, subject: text})


def _model(gpu: Gpu) -> GpuModel:
    return GPU_MODELS[gpu.model or "generic"]


def _with_models(layout: Layout, hints: Hints) -> Layout:
    if hints.gpu_model is not None:
        key = hardware.model_named(hints.gpu_model).key
        layout = _forget_guesses(replace(layout, gpus=tuple(replace(gpu, model=key) for gpu in layout.gpus)))
        return _assuming(layout, "gpu_model", None)
    gpus = [replace(gpu, model=gpu.model or _key_of(gpu.name)) for gpu in layout.gpus]
    if all(gpu.model for gpu in gpus):
        return replace(layout, gpus=tuple(gpus))
    guess = _guess_model(layout)
    layout = replace(layout, gpus=tuple(replace(gpu, model=gpu.model or guess) for gpu in gpus))
    reason = "the source does not name a known one" if guess == "generic" else "going by the NVLink lanes"
    return _assuming(layout, "gpu_model", f"GPU model {guess}: {reason}.")


def _key_of(name: str | None) -> str | None:
    model = hardware.recognise(name or "")
    return model.key if model else None


def _forget_guesses(layout: Layout) -> Layout:
    """Drops what a saved topology derived from its earlier model, so that a new model can decide again."""
    connections = tuple(
        replace(each, generation=None, lane_gb_per_s=None) if each.origin is Origin.ASSUMED else each
        for each in layout.connections
    )
    peer_access = {} if "peer_access" in layout.assumptions else layout.peer_access
    layout = replace(layout, connections=connections, peer_access=peer_access)
    return _assuming(_assuming(layout, "nvlink_speed", None), "pcie_generation", None)


def _guess_model(layout: Layout) -> str:
    """The oldest model that has this many lanes."""
    graph, ids = Graph(layout), [gpu.id for gpu in layout.gpus]
    rows = [[lanes for other in ids if other != gpu and (lanes := graph.lanes(gpu, other))] for gpu in ids]
    widest = max((lanes for row in rows for lanes in row), default=0)
    if not widest:
        return "generic"
    if widest == 4 and all(len(row) <= 1 for row in rows):
        return "a6000"
    if widest == 1 and all(len(row) <= 4 for row in rows):
        return "p100"
    switched = NVSWITCH in graph.kinds or _looks_switched(layout, lanes_each=None)
    total = widest if switched else max(sum(row) for row in rows)
    return next((key for key in ("v100", "a800", "a100") if total <= GPU_MODELS[key].nvlink_lanes), "h100")


def _direct_lanes(layout: Layout) -> list[Connection]:
    gpus = {gpu.node for gpu in layout.gpus}
    return [each for each in layout.connections if gpus.issuperset(each.ends)]


def _is_clique(layout: Layout) -> bool:
    return len(layout.gpus) > 1 and len(_direct_lanes(layout)) == math.comb(len(layout.gpus), 2)


def _ports(direct: list[Connection]) -> dict[str, Connection]:
    """Each GPU's widest connection. Behind a switch, that is its port."""
    return {end: each for each in sorted(direct, key=lambda each: each.lanes or 0) for end in each.ends}


def _fits_a_switch(layout: Layout) -> bool:
    """Whether every pair has the lanes of its narrower port, as pairs behind a switch do."""
    direct = _direct_lanes(layout)
    ports = _ports(direct)
    return _is_clique(layout) and all(each.lanes == min(ports[end].lanes or 0 for end in each.ends) for each in direct)


def _looks_switched(layout: Layout, lanes_each: int | None) -> bool:
    """Whether a matrix shows more lanes than a GPU has, which means that they are the same lanes for every peer."""
    if len(layout.gpus) < 3 or not _fits_a_switch(layout):
        return False
    direct = _direct_lanes(layout)
    most = max(sum(each.lanes or 0 for each in direct if gpu.node in each.ends) for gpu in layout.gpus)
    return most > (lanes_each or max(model.nvlink_lanes for model in GPU_MODELS.values()))


def _with_fabric(layout: Layout, hints: Hints) -> Layout:
    """A matrix shows a switch as a clique. Readers of matrices say so with an assumption on the fabric."""
    switched = any(node.kind is NodeKind.NVSWITCH for node in layout.nodes)
    if hints.fabric is not None:
        layout = _assuming(layout, "fabric", None)
        if switched == (hints.fabric == "switch"):
            return layout
        return _as_mesh(layout) if switched else _as_switch(layout)
    if "fabric" not in layout.assumptions or (layout.assumptions["fabric"] and hints.gpu_model is None):
        return layout
    layout = _as_mesh(layout) if switched else layout
    if len(layout.gpus) < 3 or not _fits_a_switch(layout):
        return _assuming(layout, "fabric", None)
    if _looks_switched(layout, _model(layout.gpus[0]).nvlink_lanes):
        text = "NVSwitch: a direct mesh would need more lanes than these GPUs have."
        return _assuming(_as_switch(layout), "fabric", text)
    return _assuming(layout, "fabric", "A direct NVLink mesh: the GPUs have enough lanes for one.")


def _as_switch(layout: Layout) -> Layout:
    if not _fits_a_switch(layout):
        raise TopologyError(
            "The fabric cannot be a switch: behind one, NVLink joins every pair of GPUs with all their lanes."
        )
    direct = _direct_lanes(layout)
    widest = _ports(direct)
    ports = [replace(widest[gpu.node], ends=(gpu.node, NVSWITCH)) for gpu in layout.gpus]
    replaced = set(direct)
    return replace(
        layout,
        nodes=(*layout.nodes, Node(NVSWITCH, NodeKind.NVSWITCH)),
        connections=(*(each for each in layout.connections if each not in replaced), *ports),
    )


def _as_mesh(layout: Layout) -> Layout:
    ports = [each for each in layout.connections if NVSWITCH in each.ends]
    direct = [
        replace(min(one, other, key=lambda port: port.lanes or 0), ends=(one.ends[0], other.ends[0]))
        for one, other in combinations(ports, 2)
    ]
    return replace(
        layout,
        nodes=tuple(node for node in layout.nodes if node.name != NVSWITCH),
        connections=(*(each for each in layout.connections if NVSWITCH not in each.ends), *direct),
    )


def _with_rates(layout: Layout, hints: Hints) -> Layout:
    models = {gpu.node: _model(gpu) for gpu in layout.gpus}
    stated = [each.generation for each in layout.connections if each.generation and each.ends[0] in models]
    generation = hints.pcie_generation or max(stated or [model.pcie_generation for model in models.values()])
    lane_origin = Origin.ASSUMED if "gpu_model" in layout.assumptions else Origin.NOMINAL
    guesses: dict[str, str] = {}

    def nvlink(each: Connection) -> Connection:
        if hints.nvlink_speed is not None:
            return replace(each, lane_gb_per_s=float(hints.nvlink_speed), gb_per_s=None, origin=Origin.NOMINAL)
        if each.lane_gb_per_s is not None:
            return each
        known = models[each.ends[0]].lane_gb_per_s
        rate, origin = (known, lane_origin) if known else (hardware.COMMON_LANE_GB_PER_S, Origin.ASSUMED)
        if origin is Origin.ASSUMED:
            guesses["nvlink_speed"] = f"NVLink lanes carry {rate:.4g} GB/s each way."
        return replace(each, lane_gb_per_s=float(rate), origin=origin)

    def pcie(each: Connection) -> Connection:
        if hints.pcie_generation is not None:
            each = replace(each, generation=hints.pcie_generation, gb_per_s=None)
        if each.generation is None:
            guesses["pcie_generation"] = f"PCIe generation {generation}, where the source does not say."
            each = replace(each, generation=generation, origin=Origin.ASSUMED)
        if each.lanes is None:
            guesses["pcie_width"] = f"PCIe links are x{hardware.PCIE_FULL_WIDTH}, where the source does not say."
            each = replace(each, lanes=hardware.PCIE_FULL_WIDTH, origin=Origin.ASSUMED)
        return each

    def fill(each: Connection) -> Connection:
        if each.medium is Medium.NVLINK:
            return nvlink(each)
        if each.medium is Medium.PCIE:
            return pcie(each)
        if each.gb_per_s is not None or each.medium is Medium.ON_CHIP:
            return each
        if each.medium is Medium.C2C:
            return replace(each, gb_per_s=hardware.C2C_GB_PER_S)
        guesses["host"] = "Memory and socket links have the rates that are usual with this PCIe generation."
        return replace(each, gb_per_s=hardware.host_gb_per_s(each.medium, generation), origin=Origin.ASSUMED)

    connections = tuple(fill(each) for each in layout.connections)
    layout = replace(layout, connections=connections, assumptions={**layout.assumptions, **guesses})
    for subject, hint in (("nvlink_speed", hints.nvlink_speed), ("pcie_generation", hints.pcie_generation)):
        layout = layout if hint is None else _assuming(layout, subject, None)
    return layout


def _with_peer_access(layout: Layout, hints: Hints) -> Layout:
    graph = Graph(layout)
    pairs = [pair(one.id, other.id) for one, other in combinations(layout.gpus, 2)]

    def allowed(two: Pair, rule: str) -> bool:
        if rule in ("all", "none"):
            return rule == "all"
        coherent = all(graph.cpu_link(gpu) for gpu in two)
        local = rule == "socket" and graph.socket(two[0]) == graph.socket(two[1])
        return bool(graph.lanes(*two)) or coherent or local

    if hints.peer_access is not None:
        layout = replace(layout, peer_access={two: allowed(two, hints.peer_access) for two in pairs})
        return _assuming(layout, "peer_access", None)
    if all(two in layout.peer_access for two in pairs):
        return layout
    rule = "socket" if all(_model(gpu).pcie_peer_access for gpu in layout.gpus) else "nvlink"
    layout = replace(layout, peer_access={two: layout.peer_access.get(two, allowed(two, rule)) for two in pairs})
    return _assuming(layout, "peer_access", f"Peer access: {PEER_ACCESS[rule]}.")
