"""Builds the link graph behind a matrix of nvidia-smi's labels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from topocomm.topology.ancestry import Distance, Evidence, grow_tree
from topocomm.topology.builder import LayoutBuilder
from topocomm.topology.layout import UNDECIDED, Gpu, Pair


def lanes_of(label: str) -> int:
    return int(label[2:]) if label.startswith("NV") else 0


def distance_of(label: str) -> Distance:
    # Grace's link to its GPUs is no PCIe hop, but it stays within one CPU.
    return Distance.NODE if label == "C2C" else Distance[label]


def add_gpus(builder: LayoutBuilder, gpus: Sequence[Gpu], labels: Mapping[Pair, str], evidence: Evidence) -> None:
    stated = {two: distance_of(label) for two, label in labels.items() if not label.startswith("NV")}
    above = grow_tree(builder, replace(evidence, stated=stated))
    for gpu in gpus:
        builder.gpu(gpu, above[gpu.id])
    for two, label in labels.items():
        if lanes := lanes_of(label):
            builder.nvlink(*two, lanes)
    builder.assumptions["fabric"] = UNDECIDED
    if len(stated) < len(labels) and not evidence.suggested:
        builder.assumptions["pcie_tree"] = "GPUs whose PCIe label is hidden behind NV# share no PCIe switch."
