"""`topocomm topo`."""

from typing import Annotated

import typer

from topocomm.cli import options, output


@options.with_machine_flags
def topo(
    machine: options.MachineFlags,
    source: options.SourceArgument = None,
    form: Annotated[str | None, options.flag("table|json|svg|dot", options.FORMAT_HELP, "--format")] = None,
    as_json: options.JsonFlag = False,
    path: options.OutputFlag = None,
    presets: Annotated[bool, typer.Option("--presets", help="List the presets.")] = False,
) -> None:
    """Show the GPUs, the links between them, and what limits them."""
    from topocomm.topology.machine import graph_of, layout_of
    from topocomm.topology.presets import PRESETS

    if presets:
        output.show(
            [output.table(["Preset", "Machine"], ((name, each.description) for name, each in PRESETS.items()))], path
        )
        return
    form = options.output_format(form, as_json, path, ("table", "json", "svg", "dot"))
    topology = machine.with_source(source).load_with_known_faults(with_all_rates=True)
    layout, graph = layout_of(topology), graph_of(topology)
    if form == "json":
        output.write(output.as_json(topology.to_dict()), path)
    elif form == "table":
        from topocomm.cli.drawing import terminal

        output.show(terminal.machine(layout, graph), path)
    else:
        from topocomm.topology.drawing import dot, picture

        output.write(picture.machine(layout, graph) if form == "svg" else dot.machine(layout), path)
