"""Flags that several commands share."""

from typing import TYPE_CHECKING, Annotated

import typer

from topocomm import settings
from topocomm.errors import ArgumentError

if TYPE_CHECKING:
    from topocomm.topology.machine import Topology

TopologyFlag = Annotated[
    str | None,
    typer.Option("--topology", metavar="PRESET|FILE|-", help="The machine. Default: this one, through NVML."),
]
GpusFlag = Annotated[
    str | None, typer.Option("--gpus", metavar="0,1,2,4", help="Only these GPUs, by nvidia-smi index.")
]
GpuModelFlag = Annotated[str | None, typer.Option("--gpu-model", metavar="NAME", help="Such as v100, a100 or rtx4090.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
OutputFlag = Annotated[str | None, typer.Option("-o", "--output", metavar="FILE", help="Write to a file.")]
CollectiveFlag = Annotated[str, typer.Option("--collective", metavar="NAME", help="all_reduce, reduce or broadcast.")]


def parse_gpus(text: str) -> list[int]:
    """`0,1,4-7`."""
    gpus: list[int] = []
    for part in text.replace(" ", "").split(","):
        first, dash, last = part.partition("-")
        last = last if dash else first
        if not all(end.isdecimal() and len(end) <= 4 for end in (first, last)) or int(last) < int(first):
            raise ArgumentError(f"--gpus is {text!r}. List nvidia-smi's indices, as in 0,1,2,4 or 0-3.")
        gpus += range(int(first), int(last) + 1)
    return gpus


def load_topology(source: str | None, gpus: str | None, gpu_model: str | None) -> "Topology":
    from topocomm.topology.machine import Topology

    chosen = None if gpus is None else parse_gpus(gpus)
    machine = Topology.load(settings.topology() if source is None else source, gpu_model=gpu_model)
    return machine if chosen is None else machine.select(chosen)
