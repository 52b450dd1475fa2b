"""`topocomm bench`: its flags. bench_run.py does the work."""

from functools import partial
from typing import Annotated

import typer

from topocomm import config
from topocomm.cli import options
from topocomm.errors import ArgumentError
from topocomm.text import parse_size


@options.with_machine_flags
def bench(
    flags: options.MachineFlags,
    least: Annotated[str | None, typer.Option("-b", "--minbytes", metavar="SIZE", help="Default: 32M.")] = None,
    most: Annotated[str | None, typer.Option("-e", "--maxbytes", metavar="SIZE", help="Default: 32M.")] = None,
    factor: Annotated[int, typer.Option("-f", "--stepfactor", min=2, help="From one size to the next.")] = 2,
    step: Annotated[str | None, typer.Option("-i", "--stepbytes", metavar="SIZE", help="Add this instead.")] = None,
    ranks: Annotated[int | None, typer.Option("-g", "--ngpus", min=1, help="Ranks. Default: all GPUs.")] = None,
    timed: Annotated[int, typer.Option("-n", "--iters", min=1, help="Timed calls.")] = 20,
    warm_up: Annotated[int, typer.Option("-w", "--warmup_iters", min=0, help="Calls before those.")] = 5,
    checked: Annotated[int, typer.Option("-c", "--check", min=0, help="Checked calls, each on new data.")] = 1,
    op: Annotated[str, typer.Option("-o", "--op", metavar="OP", help="sum, avg, min, max, prod or all.")] = "sum",
    datatype: Annotated[str, typer.Option("-d", "--datatype", metavar="TYPE", help="Such as half, or all.")] = "float",
    root: Annotated[int, typer.Option("-r", "--root", help="For a collective that has one.")] = 0,
    path: Annotated[str | None, typer.Option("-J", "--output_file", metavar="FILE", help="Save JSON too.")] = None,
    device: Annotated[str | None, typer.Option(metavar="cpu|cuda", help="Default: the GPUs, if there are any.")] = None,
    algorithm: Annotated[str | None, typer.Option(metavar="A,B", help="One or several. Default: auto.")] = None,
    engine: Annotated[str | None, typer.Option(metavar="fused|copy", help="On GPUs. Default: the faster.")] = None,
    collective: options.CollectiveFlag = "all_reduce",
    model: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Replay the gradients of resnet50, vgg16, inception-v3, alexnet or all."),
    ] = None,
    bucket: Annotated[
        str, typer.Option(metavar="SIZE", help="--model fuses gradients up to this size. 0: never.")
    ] = "25M",
    deterministic: options.DeterministicFlag = False,
    wire: options.WireFlag = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Time a collective and check its results, with the flags and columns of nccl-tests."""
    from topocomm.cli import bench_model, bench_run, bench_setup, output
    from topocomm.tuning.measure import Rounds

    sizes, rounds = bench_setup.sizes(least, most, factor, step), Rounds(timed, warm_up, checked)
    if path is not None:
        output.check_writable(path)
    size, on_host, open_bench = bench_setup.opener(device, ranks, flags, engine, deterministic or None, wire)
    cases = bench_setup.cases(collective, sizes, datatype, op, root, size)
    if model is None:
        nbytes, title = max(case.nbytes for case in cases), f"{collective}, {warm_up} warm-up and {timed} timed calls"
        measure_rows = partial(bench_run.sweep, cases, rounds=rounds)
    else:
        if (least, most, step, collective) != (None, None, None, "all_reduce") or len(cases) > 1:
            raise ArgumentError(
                "--model sets the sizes of an all_reduce. "
                "Leave out -b, -e, -i and --collective, and name one type and op."
            )
        models = bench_model.ALL_MODELS if model == "all" else map(str.strip, model.split(","))
        steps = {name: bench_model.calls_of(name, cases[0].dtype, op, parse_size(bucket), size) for name in models}
        nbytes, title = max(sum(case.nbytes for case in each) for each in steps.values()), bench_model.title(rounds)
        measure_rows = partial(bench_model.rows, steps, rounds=rounds)
    bench_setup.check_host_memory(nbytes, 2 * size if on_host else 2)
    algorithms = list(
        dict.fromkeys(
            name.strip() for name in (algorithm or config.variable("TOPOCOMM_ALGORITHM") or "auto").split(",")
        )
    )
    document, is_reporter = bench_run.run(
        cases[0], title, lambda benches, say: measure_rows(benches, say=say), open_bench, algorithms, table=not as_json
    )
    if as_json and is_reporter:
        output.write(output.as_json(document), None)
    if path is not None and is_reporter:
        output.write(output.as_json(document), path)
    if any(row["wrong"] for row in document["rows"]):
        raise typer.Exit(1)
