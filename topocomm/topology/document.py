"""Writes a topology as JSON. readers/saved.py reads it back, and docs/formats.md describes it."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from topocomm.topology.findings import findings
from topocomm.topology.graph import Graph
from topocomm.topology.layout import Layout, Origin, pair

FORMAT = "topocomm.topology"
VERSION = 1


def _fields(value: Any) -> dict[str, Any]:
    plain = {key: list(item) if isinstance(item, tuple) else item for key, item in asdict(value).items()}
    return {key: str(item) if isinstance(item, str) else item for key, item in plain.items() if item is not None}


def checksum(matrix: Sequence[Sequence[str]]) -> str:
    """The matrix's checksum. When a file's matrix and links disagree, it says which of the two was edited."""
    return f"crc32:{zlib.crc32(json.dumps(matrix).encode()):08x}"


def write(layout: Layout) -> dict[str, Any]:
    ids, graph = [gpu.id for gpu in layout.gpus], Graph(layout)
    matrix = graph.matrix()
    return {
        "format": FORMAT,
        "version": VERSION,
        "origin": "measured" if any(each.origin is Origin.MEASURED for each in layout.connections) else "modelled",
        "name": layout.name,
        "gpus": [_fields(gpu) for gpu in layout.gpus],
        "matrix": matrix,
        "matrix_checksum": checksum(matrix),
        "bandwidth_gb_per_s": [[None if a == b else round(graph.pair_gb_per_s(a, b), 2) for b in ids] for a in ids],
        "peer_access": [[row == column or layout.peer_access[pair(row, column)] for column in ids] for row in ids],
        "nodes": [_fields(node) for node in layout.nodes],
        "links": [_fields(connection) for connection in layout.connections],
        "stated_labels": [[*two, label] for two, label in layout.labels.items()],
        "assumptions": dict(layout.assumptions),
        "warnings": list(layout.warnings),
        "findings": [_fields(each) for each in findings(layout, graph)],
    }
