"""`topocomm tune`: its flags. tune_run.py does the work."""

import math
from typing import Annotated

import typer

from topocomm.cli import options, output
from topocomm.cli.options import flag
from topocomm.collectives import Collective
from topocomm.errors import ArgumentError
from topocomm.text import check_choice


@options.with_machine_flags
def tune(
    flags: options.MachineFlags,
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="The time to spend on measuring.")] = 60,
    device: Annotated[str | None, typer.Option(metavar="cpu|cuda", help="Default: the GPUs, if there are any.")] = None,
    ranks: Annotated[int | None, typer.Option("-g", "--ngpus", min=1, help="Ranks. Default: all GPUs.")] = None,
    least: Annotated[str, typer.Option("-b", "--minbytes", metavar="SIZE", help="The first size.")] = "1K",
    most: Annotated[str | None, flag("SIZE", "Default: 256M on GPUs, 32M on the host.", "-e", "--maxbytes")] = None,
    collective: Annotated[str, typer.Option(metavar="A,B", help="One or several, or all.")] = "all_reduce",
    deterministic: options.DeterministicFlag = False,
    wire: options.WireFlag = None,
    show: Annotated[
        bool, typer.Option("--show", help="Measure nothing: show what a job would choose, and why.")
    ] = False,
    plot: Annotated[str | None, typer.Option(metavar="FILE", help="Draw the stored times, as SVG.")] = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Time every candidate at every size, and store the choices for `auto`."""
    from topocomm.cli import bench_setup, tune_run
    from topocomm.tuning.results import size_class

    if not 0 < budget < math.inf:
        raise ArgumentError(f"--budget is {budget}. Give a positive number of seconds.")
    names = list(Collective) if collective == "all" else list(dict.fromkeys(map(str.strip, collective.split(","))))
    for name in names:
        check_choice("collective", name, tuple(Collective))
    if plot is not None:
        output.check_writable(plot)
    algorithm = None if show else "auto"
    size, on_host, open_bench = bench_setup.opener(
        device, ranks, flags, algorithm, deterministic or None, wire, measures=False
    )
    if size < 2:
        raise ArgumentError("One rank has nothing to communicate, so there is nothing to tune.")
    asked = bench_setup.sizes(least, most or ("32M" if on_host else "256M"), 2, None)
    sizes = sorted(set(map(size_class, asked)))
    if not show:
        bench_setup.check_host_memory(sizes[-1], 3 * size if on_host else 2)
    request = tune_run.Request(list(map(Collective, names)), sizes, budget, plot, as_json)
    with open_bench(algorithm) as bench:
        status = tune_run.show(bench, request) if show else tune_run.tune(bench, request)
    raise typer.Exit(status)
