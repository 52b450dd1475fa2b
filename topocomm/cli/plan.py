"""`topocomm plan`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from topocomm.cli import options, output
from topocomm.text import counted, format_size, parse_size, printable, ranges

if TYPE_CHECKING:
    from topocomm.planning.plan import Plan


@options.with_machine_flags
def plan(
    flags: options.MachineFlags,
    algorithm: Annotated[str, typer.Option(metavar="NAME", help="kl, backtrack, or tree for the better.")] = "tree",
    size: Annotated[str | None, typer.Option(metavar="BYTES", help="Such as 64K. Default: a large message.")] = None,
    links: Annotated[str, typer.Option(metavar="all|nvlink", help="The links that trees may use.")] = "all",
    collective: options.CollectiveFlag = "all_reduce",
    root: Annotated[int, typer.Option(metavar="RANK", help="For reduce and broadcast.")] = 0,
    form: Annotated[str, typer.Option("--format", metavar="table|json")] = "table",
    as_json: options.JsonFlag = False,
    path: options.OutputFlag = None,
) -> None:
    """Show the trees that a collective runs on, and their modelled speed."""
    from topocomm.planning import planner

    form = options.output_format(form, as_json, path, ("table", "json"))
    nbytes = None if size is None else parse_size(size)
    machine = flags.load()
    found = planner.plan(machine, algorithm, links, nbytes, collective=collective, root=root)
    if as_json or form == "json":
        output.write(output.as_json(found.to_dict()), path)
    else:
        output.show(_lines(found), path)


def _lines(plan: "Plan") -> Iterator[str]:
    from topocomm.topology.machine import graph_of, layout_of

    document, graph = plan.to_dict(), graph_of(plan.topology)
    message = "large messages" if plan.nbytes is None else format_size(plan.nbytes)
    yield f"{plan.collective} of {message} on GPUs {ranges(plan.topology.gpus)} of {printable(plan.topology.name)}"
    yield f"Algorithm: {plan.algorithm}, {counted(len(plan.trees), 'tree')}"
    if document["algbw_gb_per_s"] is not None:
        figures = f"{document['algbw_gb_per_s']:.1f} GB/s, of {document['bound_gb_per_s']:.1f} for the best trees"
        yield f"Modelled at nominal link rates: {figures}"
    if document["predicted_us"] is not None:
        yield f"Modelled time: {document['predicted_us']:.1f} us"

    def branches(children: dict[int, list[int]], gpu: int, indent: str) -> Iterator[str]:
        for child in children.get(gpu, ()):
            last = child == children[gpu][-1]
            yield f"{indent}{'`-' if last else '|-'} GPU{child} ({graph.label(gpu, child)})"
            yield from branches(children, child, indent + ("   " if last else "|  "))

    for tree in plan.trees:
        yield f"\nGPU{tree.root}: {tree.share:.1%} of the message, depth {tree.depth}"
        yield from branches(tree.senders or tree.receivers, tree.root, "")
    if assumptions := layout_of(plan.topology).assumptions:
        yield "\nAssumed about the machine:"
        yield from (f"  {printable(text)}" for text in assumptions.values())
