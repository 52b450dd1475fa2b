"""Reads topocomm's own JSON, which may have been edited to correct a machine."""

import re
from collections.abc import Sequence
from dataclasses import fields, replace
from itertools import combinations

from topocomm.documents import Field
from topocomm.errors import TopologyError
from topocomm.topology import document, hardware, products
from topocomm.topology.builder import LayoutBuilder, bus_id, check_gpu_count
from topocomm.topology.labels import Distance, Evidence, add_gpus
from topocomm.topology.layout import (
    MAX_GPUS,
    MAX_ID,
    MAX_LANES,
    Connection,
    Gpu,
    Layout,
    Medium,
    Node,
    NodeKind,
    Origin,
    Pair,
    pair,
)
from topocomm.topology.readers.corrections import relabel
from topocomm.topology.readers.structure import checked

_LABEL = re.compile(r"NV[1-9][0-9]{0,2}|PIX|PXB|PHB|NODE|SYS")
_MAX_PARTS = 10_000
_GB_PER_S = (0.001, 1e6)


def read(text: str, name: str) -> Layout:
    root = Field.parse(text, TopologyError)
    if root["format"].value == "topocomm.doctor":
        root = root["topology"]
    root.check_format(document.FORMAT, document.VERSION)
    if isinstance(root["gpus"].value, list):
        check_gpu_count(len(root["gpus"].value))
    gpus = tuple(_gpu(each) for each in root["gpus"].elements(MAX_GPUS, 1))
    ids = [gpu.id for gpu in gpus]
    if len(set(ids)) < len(ids):
        raise TopologyError(f"Two GPUs have the id {next(gpu for gpu in ids if ids.count(gpu) > 1)}.")
    name = root["name"].optional(Field.text) or name

    if root["links"].value is None:
        builder = LayoutBuilder(name)
        add_gpus(builder, gpus, _labels(root["matrix"], ids), Evidence(ids))
        layout = replace(builder.build(), gpus=gpus)
    else:
        nodes = tuple(map(_node, root["nodes"].elements(_MAX_PARTS)))
        connections = tuple(map(_connection, root["links"].elements(_MAX_PARTS)))
        labels = dict(_stated_label(each, ids) for each in root["stated_labels"].elements(_MAX_PARTS))
        assumptions = {subject: root["assumptions"][subject].text() for subject in root["assumptions"].names()}
        layout = checked(Layout(name, gpus, nodes, connections, labels=labels, assumptions=assumptions))
        matrix = root["matrix"]
        if matrix.value is not None and root["matrix_checksum"].value != document.checksum(matrix.value):
            layout = relabel(layout, _labels(matrix, ids))
    warnings = [each.text() for each in root["warnings"].elements(_MAX_PARTS)] + _unknown_keys(root)
    return replace(layout, peer_access=_peer_access(root["peer_access"], ids), warnings=tuple(dict.fromkeys(warnings)))


def _gpu(field: Field) -> Gpu:
    keys = ("name", "model", "bus_id", "uuid", "cpus")
    name, model, address, uuid, cpus = (field[key].optional(Field.text) for key in keys)
    if address is not None and bus_id(address) is None:
        field["bus_id"].refuse("a PCI address, such as 0000:3b:00.0")
    key = None if model is None else hardware.model_named(model).key
    name = products.name_given(model, None) if model is not None and name is None else name
    return Gpu(field["id"].integer(0, MAX_ID), name, key, address and bus_id(address), uuid, cpus)


def _node(field: Field) -> Node:
    return Node(field["name"].text(), field["kind"].choice(list(NodeKind)), field["bus_id"].optional(Field.text))


def _connection(field: Field) -> Connection:
    first, second = (each.text() for each in field["ends"].elements(2, 2))
    medium = field["medium"].choice(list(Medium))
    has_lanes = medium is Medium.NVLINK or field["lanes"].value is not None
    return Connection(
        (first, second),
        medium,
        field["lanes"].integer(0 if medium is Medium.NVLINK else 1, MAX_LANES) if has_lanes else None,
        field["generation"].optional(lambda each: each.choice(hardware.PCIE_GIGATRANSFERS)),
        field["lane_gb_per_s"].optional(lambda each: each.number(*_GB_PER_S)),
        field["gb_per_s"].optional(lambda each: each.number(*_GB_PER_S)),
        field["origin"].optional(lambda each: each.choice(list(Origin))) or Origin.NOMINAL,
    )


def _stated_label(field: Field, ids: Sequence[int]) -> tuple[Pair, str]:
    first, second, label = field.elements(3, 3)
    return pair(first.choice(ids), second.choice(ids)), label.choice([each.name for each in Distance])


def _square(field: Field, size: int) -> list[list[Field]]:
    if isinstance(field.value, list) and len(field.value) != size:
        raise TopologyError(f"{field.path} has {len(field.value)} rows for {size} GPUs. To drop a GPU, use --gpus.")
    return [row.elements(size, size) for row in field.elements(size, size)]


def _labels(field: Field, ids: Sequence[int]) -> dict[Pair, str]:
    cells, labels = _square(field, len(ids)), {}
    for index in range(len(ids)):
        if cells[index][index].text().strip().upper() != "X":
            cells[index][index].refuse('"X"')
    for row, column in combinations(range(len(ids)), 2):
        both = (cells[row][column], cells[column][row])
        label, mirrored = (cell.text().strip().upper().replace("SOC", "SYS") for cell in both)
        if not _LABEL.fullmatch(label):
            both[0].refuse("NV1, NV2 and so on, PIX, PXB, PHB, NODE or SYS")
        if label != mirrored:
            both[1].refuse(f"the same as {both[0].path}, {label}")
        labels[pair(ids[row], ids[column])] = label
    return labels


def _peer_access(field: Field, ids: Sequence[int]) -> dict[Pair, bool]:
    """Each pair's peer access. It is needed both ways, so one `false` is enough to take it away."""
    if field.value is None:
        return {}
    flags = [[cell.flag() for cell in row] for row in _square(field, len(ids))]
    return {pair(ids[a], ids[b]): flags[a][b] and flags[b][a] for a, b in combinations(range(len(ids)), 2)}


def _unknown_keys(root: Field) -> list[str]:
    """A warning for each unknown key: a misspelt correction must not vanish, and a later release may add keys."""
    return [
        f"{each.path} has the key {key!r}, which is ignored."
        for part, kind in (("gpus", Gpu), ("nodes", Node), ("links", Connection))
        for each in root[part].elements(_MAX_PARTS)
        for key in each.names()
        if key not in {known.name for known in fields(kind)}
    ]
