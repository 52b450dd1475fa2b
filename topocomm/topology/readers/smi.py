"""Reads the output of `nvidia-smi topo -m`."""

import re
from itertools import combinations

from topocomm.errors import TopologyError
from topocomm.topology.ancestry import Distance, Evidence, grow_tree
from topocomm.topology.builder import LayoutBuilder, check_gpu_count
from topocomm.topology.layout import Gpu, Layout

_ROW = re.compile(r"\s*GPU(\d+)\s+(?!GPU)(.*)")
_CELL = re.compile(r"X|NV[1-9]\d?|PIX|PXB|PHB|NODE|SYS")


def read(text: str, name: str) -> Layout:
    rows = {
        int(match[1]): (number, match[2].replace("SOC", "SYS").split())
        for number, line in enumerate(text.splitlines(), 1)
        if (match := _ROW.match(line)) and "X" in match[2].split()
    }
    if not rows:
        raise TopologyError("It holds no matrix from `nvidia-smi topo -m`.")
    check_gpu_count(len(rows))
    ids = list(rows)
    for position, (number, cells) in enumerate(rows.values()):
        if len(cells) < len(ids) or not all(map(_CELL.fullmatch, cells[: len(ids)])) or cells[position] != "X":
            raise TopologyError(f"Line {number} does not have a label for each of the {len(ids)} GPUs.")
    builder = LayoutBuilder(name)
    builder.assumptions["fabric"] = ""
    stated = {}
    for (row, first), (column, second) in combinations(enumerate(ids), 2):
        label = rows[first][1][column]
        if label != rows[second][1][row]:
            raise TopologyError(f"Line {rows[second][0]} and line {rows[first][0]} disagree about their GPUs.")
        if label.startswith("NV"):
            builder.nvlink(first, second, int(label[2:]))
        else:
            stated[first, second] = Distance[label]
    for gpu, above in grow_tree(builder, Evidence(ids, stated)).items():
        builder.gpu(Gpu(gpu), above)
    return builder.build()
