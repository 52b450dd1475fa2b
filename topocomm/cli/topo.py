"""`topocomm topo`."""

from topocomm.cli import options, output
from topocomm.text import printable


def topo(
    topology: options.TopologyFlag = None,
    gpus: options.GpusFlag = None,
    gpu_model: options.GpuModelFlag = None,
    as_json: options.JsonFlag = False,
    path: options.OutputFlag = None,
) -> None:
    """Show the GPUs and the links between them."""
    machine = options.load_topology(topology, gpus, gpu_model)
    document = machine.to_dict()
    if as_json:
        output.write(output.as_json(document), path)
        return
    names = [f"GPU{gpu}" for gpu in machine.gpus]
    rows = [["", *names], *([name, *row] for name, row in zip(names, document["matrix"], strict=True))]
    lines = [machine.name, *("".join(cell.ljust(7) for cell in row) for row in rows)]
    lines += [f"Assumed: {text}" for text in document["assumptions"].values()] + document["warnings"]
    output.show(map(printable, lines), path)
