"""Fills in what a source does not say, and records each guess."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, cycle
from typing import cast

from topocomm.errors import TopologyError
from topocomm.text import counted, listing
from topocomm.topology import fabric, hardware, products
from topocomm.topology.graph import Graph
from topocomm.topology.hardware import GPU_MODELS, model_of
from topocomm.topology.layout import NVSWITCH, UNDECIDED, Connection, Gpu, Layout, Medium, Origin, Pair, pair

FABRICS = ("switch", "mesh")
PEER_ACCESS = {
    "all": "every pair",
    "socket": "over NVLink, and within a socket",
    "nvlink": "over NVLink only",
    "none": "no pair",
}
# The models whose GPUs may be linked to the CPU, by the medium of that link.
_LINKED_TO_CPU = {Medium.NVLINK: ("v100",), Medium.C2C: ("gh200", "gb200")}


@dataclass(frozen=True)
class Hints:
    """What the user knows about the machine. It overrides the source."""

    gpu_model: str | None = None
    nvlink_speed: float | None = None
    pcie_generation: int | None = None
    fabric: str | None = None
    peer_access: str | None = None
    pcie_width: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.gpu_model is not None:
            hardware.model_named(str(self.gpu_model))
        speed = self.nvlink_speed
        if speed is not None and not (isinstance(speed, int | float) and 0.001 <= speed <= 1e6):
            raise TopologyError(f"The NVLink speed is {speed!r}. Give the GB/s of one lane in one direction, as in 25.")
        for subject, value, choices in (
            ("PCIe generation", self.pcie_generation, tuple(hardware.PCIE_GIGATRANSFERS)),
            *(("PCIe width", each, hardware.PCIE_WIDTHS) for each in self.widths),
            ("fabric", self.fabric, FABRICS),
            ("peer access", self.peer_access, tuple(PEER_ACCESS)),
        ):
            if value is not None and value not in choices:
                raise TopologyError(f"The {subject} is {value!r}. Choose {listing(choices, 'or')}.")

    @property
    def widths(self) -> list[int]:
        given = self.pcie_width
        return [] if given is None else list(given) if isinstance(given, list | tuple) else [cast(int, given)]


def complete(layout: Layout, hints: Hints) -> Layout:
    """A layout in which every GPU has a model, every connection a rate and every pair a verdict on peer access."""
    layout = _with_models(layout, hints)
    layout = _with_cpu_links(layout)
    layout = _with_fabric(layout, hints)
    layout = _with_slots(layout, hints)
    layout = _with_rates(layout, hints)
    return _with_peer_access(layout, hints)


def _assuming(layout: Layout, subject: str, text: str | None) -> Layout:
    others = {key: value for key, value in layout.assumptions.items() if key != subject}
    return replace(layout, assumptions=others if text is None else {**layout.assumptions, subject: text})


def _with_models(layout: Layout, hints: Hints) -> Layout:
    if (given := hints.gpu_model) is not None:
        key = hardware.model_named(given).key
        named = tuple(replace(gpu, name=products.name_given(given, gpu.name), model=key) for gpu in layout.gpus)
        return _assuming(replace(_forget_guesses(layout), gpus=named), "gpu_model", None)
    gpus = [replace(gpu, model=gpu.model or _key_of(gpu.name)) for gpu in layout.gpus]
    if all(gpu.model for gpu in gpus):
        return replace(layout, gpus=tuple(gpus))
    known = [gpu for gpu in gpus if gpu.model]
    if len({gpu.model for gpu in known}) == 1 and not any(gpu.name for gpu in gpus if not gpu.model):
        guess, text = known[0].model, "GPUs that the source does not name have the figures of those that it does."
    else:
        guess = _guess_model(layout)
        text = products.guessed(guess, "the links")
    layout = replace(layout, gpus=tuple(replace(gpu, model=gpu.model or guess) for gpu in gpus))
    return _assuming(layout, "gpu_model", text)


def _key_of(name: str | None) -> str | None:
    model = hardware.recognise(name or "")
    return model.key if model else None


def _forget_guesses(layout: Layout) -> Layout:
    """Drops what a saved topology derived from its earlier model, so that a new model can decide again."""
    guessed = {gpu.node: products.card_lanes(gpu) for gpu in layout.gpus if "pcie_width" in layout.assumptions}

    def forgotten(link: Connection) -> Connection:
        is_guess = link.medium is Medium.PCIE and link.lanes == guessed.get(link.ends[0])
        return replace(link, generation=None, lane_gb_per_s=None, lanes=None if is_guess else link.lanes)

    connections = tuple(forgotten(each) if each.origin is Origin.ASSUMED else each for each in layout.connections)
    peer_access = {} if "peer_access" in layout.assumptions else layout.peer_access
    layout = replace(layout, connections=connections, peer_access=peer_access)
    return _assuming(_assuming(layout, "nvlink_speed", None), "pcie_generation", None)


def _guess_model(layout: Layout) -> str:
    """The oldest model that has this many lanes."""
    graph, ids = Graph(layout), [gpu.id for gpu in layout.gpus]
    rows = [[lanes for other in ids if other != gpu and (lanes := graph.lanes(gpu, other))] for gpu in ids]
    widest = max((lanes for row in rows for lanes in row), default=0)
    widest = max([widest, *(each.lanes or 0 for each in layout.connections if NVSWITCH in each.ends)])
    if any(map(products.is_geforce, layout.gpus)):
        return "rtx3090" if widest > GPU_MODELS["rtx2080ti"].nvlink_lanes else "rtx2080ti" if widest else "generic"
    if any(each.medium is Medium.C2C for each in layout.connections):
        # Only a switch gives several peers most of a GPU's lanes each.
        return "gb200" if widest > GPU_MODELS["gb200"].nvlink_lanes / 2 and len(ids) > 2 else "gh200"
    if not widest:
        return "generic"
    # A bridge has four lanes, or three if it is badly seated.
    if all(len(row) <= 1 for row in rows) and widest in (3, 4) and not any(map(graph.cpu_link, ids)):
        return "a6000"
    if widest == 1 and all(len(row) <= 4 for row in rows):
        return "p100"
    most = max(model.nvlink_lanes for model in GPU_MODELS.values())
    switched = NVSWITCH in graph.kinds or (fabric.is_ambiguous(layout) and fabric.most_lanes(layout) > most)
    total = widest if switched else max(sum(row) for row in rows)
    return next((key for key in ("v100", "a800", "a100") if total <= GPU_MODELS[key].nvlink_lanes), "h100")


def _with_cpu_links(layout: Layout) -> Layout:
    """Holds a reader's guess about links from the GPUs to the CPU against the model."""
    if "cpu_links" not in layout.assumptions:
        return layout
    graph = Graph(layout)
    guessed = {gpu: link for gpu in layout.gpus if (link := graph.cpu_link(gpu.id))}
    if guessed and all(gpu.model in _LINKED_TO_CPU[link.medium] for gpu, link in guessed.items()):
        return layout
    connections = [each for each in layout.connections if each not in guessed.values()]
    text = None
    if all(gpu.model in _LINKED_TO_CPU[Medium.C2C] for gpu in layout.gpus):
        connections += [Connection((gpu.node, graph.numa_node(gpu.id)), Medium.C2C) for gpu in layout.gpus]
        text = "Grace's C2C link from each GPU to its CPU: this model always has one."
    return _assuming(replace(layout, connections=tuple(connections)), "cpu_links", text)


def _with_fabric(layout: Layout, hints: Hints) -> Layout:
    switched = any(node.name == NVSWITCH for node in layout.nodes)
    if hints.fabric is not None:
        layout = _assuming(layout, "fabric", None)
        if switched == (hints.fabric == "switch"):
            return layout
        return fabric.as_mesh(layout) if switched else fabric.as_switch(layout)
    # A saved guess stands, unless the model that it rested on has changed.
    if "fabric" not in layout.assumptions or (layout.assumptions["fabric"] != UNDECIDED and hints.gpu_model is None):
        return layout
    layout = fabric.as_mesh(layout) if switched else layout
    if not fabric.is_ambiguous(layout):
        return _assuming(layout, "fabric", None)
    if fabric.most_lanes(layout) > (model_of(layout.gpus[0]).nvlink_lanes or GPU_MODELS["h100"].nvlink_lanes):
        text = "NVSwitch: a direct mesh would need more lanes than these GPUs have."
        return _assuming(fabric.as_switch(layout), "fabric", text)
    return _assuming(layout, "fabric", "A direct NVLink mesh: the GPUs have enough lanes for one.")


def _with_slots(layout: Layout, hints: Hints) -> Layout:
    """Gives each GPU's PCIe link its width: that of the slot or of the card, whichever is less."""
    gpus, widths = sorted(layout.gpus, key=lambda gpu: gpu.id), hints.widths
    if hints.pcie_width is not None and len(widths) not in (1, len(gpus)):
        raise TopologyError(
            f"There are {len(widths)} PCIe widths for {counted(len(gpus), 'GPU')}. Give one for all, or one for each "
            "GPU of the whole machine."
        )
    given = dict(zip((gpu.node for gpu in gpus), cycle(widths), strict=False))
    cards, guessed = {gpu.node: products.card_lanes(gpu) for gpu in gpus}, set()

    def slot(link: Connection) -> Connection:
        if link.medium is not Medium.PCIE or (card := cards.get(link.ends[0])) is None:
            return link
        if not (lanes := given.get(link.ends[0]) or link.lanes):
            guessed.add(f"x{card}")
            return replace(link, lanes=card, origin=Origin.ASSUMED)
        lanes = min(lanes, card) if given or hints.gpu_model else lanes
        if not given and lanes == link.lanes:
            return link
        is_guess = link.origin is Origin.ASSUMED and "pcie_generation" in layout.assumptions
        origin = Origin.ASSUMED if is_guess and hints.pcie_generation is None else Origin.NOMINAL
        return replace(link, lanes=lanes, gb_per_s=None, origin=origin)

    layout = replace(layout, connections=tuple(map(slot, layout.connections)))
    if guessed:
        text = f"Each slot has its card's full width, {listing(sorted(guessed), 'or')}, where the source does not say."
        return _assuming(layout, "pcie_width", text)
    return _assuming(layout, "pcie_width", None) if given else layout


def _with_rates(layout: Layout, hints: Hints) -> Layout:
    models = {gpu.node: model_of(gpu) for gpu in layout.gpus}
    stated = [each.generation for each in layout.connections if each.generation and each.ends[0] in models]
    generation = hints.pcie_generation or max(stated or [model.pcie_generation for model in models.values()])
    lane_origin = Origin.ASSUMED if "gpu_model" in layout.assumptions else Origin.NOMINAL
    # POWER's memory and socket links are a generation ahead of its GPUs' PCIe.
    power = any(each.medium is Medium.NVLINK and each.ends[1].startswith("numa") for each in layout.connections)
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
            card = models.get(each.ends[0]) if "gpu_model" not in layout.assumptions else None
            most = card.pcie_generation if card and card.key != "generic" else generation
            each = replace(each, generation=min(generation, most), origin=Origin.ASSUMED)
        if each.lanes is None:
            guesses["uplink_width"] = (
                f"A PCIe switch's uplink is x{hardware.PCIE_FULL_WIDTH}, where the source does not say."
            )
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
            sharing = sum(other.medium is Medium.C2C and other.ends[1] == each.ends[1] for other in layout.connections)
            return replace(each, gb_per_s=hardware.C2C_GB_PER_S / sharing, origin=lane_origin)
        guesses["host"] = "Memory and socket links have the rates that are usual with this PCIe generation."
        return replace(each, gb_per_s=hardware.host_gb_per_s(each.medium, generation + power), origin=Origin.ASSUMED)

    connections = tuple(fill(each) for each in layout.connections)
    layout = replace(layout, connections=connections, assumptions={**layout.assumptions, **guesses})
    for subject, hint in (("nvlink_speed", hints.nvlink_speed), ("pcie_generation", hints.pcie_generation)):
        layout = layout if hint is None else _assuming(layout, subject, None)
    return layout


def _has_pcie_peer_access(gpu: Gpu) -> bool:
    return model_of(gpu).pcie_peer_access and not products.is_geforce(gpu)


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
    rule = "socket" if all(map(_has_pcie_peer_access, layout.gpus)) else "nvlink"
    layout = replace(layout, peer_access={two: layout.peer_access.get(two, allowed(two, rule)) for two in pairs})
    return _assuming(layout, "peer_access", f"Peer access: {PEER_ACCESS[rule]}.")
