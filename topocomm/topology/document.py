"""The JSON form of a topology."""

from dataclasses import asdict
from typing import Any

from topocomm.topology.graph import Graph
from topocomm.topology.layout import Layout, pair

FORMAT = "topocomm.topology"
VERSION = 1


def _fields(value: Any) -> dict[str, Any]:
    plain = {key: list(item) if isinstance(item, tuple) else item for key, item in asdict(value).items()}
    return {key: str(item) if isinstance(item, str) else item for key, item in plain.items() if item is not None}


def write(layout: Layout) -> dict[str, Any]:
    ids = [gpu.id for gpu in layout.gpus]
    return {
        "format": FORMAT,
        "version": VERSION,
        "name": layout.name,
        "gpus": [_fields(gpu) for gpu in layout.gpus],
        "matrix": Graph(layout).matrix(),
        "peer_access": [[row == column or layout.peer_access[pair(row, column)] for column in ids] for row in ids],
        "nodes": [_fields(node) for node in layout.nodes],
        "links": [_fields(connection) for connection in layout.connections],
        "assumptions": dict(layout.assumptions),
        "warnings": list(layout.warnings),
    }
