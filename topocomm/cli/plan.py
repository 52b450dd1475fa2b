"""`topocomm plan`."""

from typing import TYPE_CHECKING, Annotated

import typer

from topocomm import config
from topocomm.cli import options, output
from topocomm.errors import ArgumentError, TopologyError
from topocomm.text import format_size, parse_size

if TYPE_CHECKING:
    from rich.console import RenderableType

    from topocomm.planning.plan import Plan
    from topocomm.prediction.chooser import Chooser
    from topocomm.topology.machine import Topology

_COMPARED = ("kl", "backtrack", "packing", "ring", "direct", "ps", "nccl")
_SLOW_ABOVE_16_GPUS = ("kl", "backtrack", "ring")


@options.with_machine_flags
def plan(
    flags: options.MachineFlags,
    source: options.SourceArgument = None,
    algorithm: Annotated[str, typer.Option(metavar="NAME", help=f"tree, auto, {', '.join(_COMPARED)}.")] = "tree",
    size: Annotated[str | None, typer.Option(metavar="BYTES", help="Such as 64K. Default: a large message.")] = None,
    links: options.LinksFlag = "all",
    collective: options.CollectiveFlag = "all_reduce",
    root: Annotated[int, typer.Option(metavar="RANK", help="For reduce, broadcast, gather and scatter.")] = 0,
    deterministic: options.DeterministicFlag = False,
    wire: options.WireFlag = None,
    form: Annotated[str | None, typer.Option("--format", metavar="table|json|svg", help=options.FORMAT_HELP)] = None,
    as_json: options.JsonFlag = False,
    path: options.OutputFlag = None,
    trace: Annotated[str | None, options.flag("FILE", "Write a Chrome trace of the simulated run.")] = None,
) -> None:
    """Say whether topocomm will help, and show a collective's plan, its limit, and every algorithm's time."""
    from topocomm.cli import verdict
    from topocomm.cli.drawing import plan_terminal, plan_trace
    from topocomm.devices import within_peer_limit
    from topocomm.planning import picture
    from topocomm.prediction.chooser import LARGE_BYTES, checked_request, chooser_for
    from topocomm.schedule.staging import Staging
    from topocomm.topology.machine import layout_of
    from topocomm.tuning.candidates import Subject
    from topocomm.tuning.explanation import Explanation

    form = options.output_format(form, as_json, path, ("table", "json", "svg"))
    nbytes = None if size is None else parse_size(size)
    if trace is not None and algorithm == "nccl":
        raise ArgumentError("NCCL's time is only an estimate, so it has no trace. Choose another algorithm.")
    for each in filter(None, (path, trace)):
        output.check_writable(each)
    machine = within_peer_limit((flags := flags.with_source(source)).load_with_known_faults())
    demand = checked_request(machine, algorithm, nbytes, collective, root, deterministic)
    config.check_wire(wire or config.EXACT, deterministic)
    forecast = verdict.forecast_for(machine, flags.is_live, deterministic, wire)
    asked_wire, wire = wire, wire or config.EXACT
    chooser = forecast.programs.chooser if links == "all" else chooser_for(machine, links)
    found = chooser.plan(algorithm, demand, nbytes, wire)
    nbytes = found.nbytes
    if trace is not None:
        timed = chooser.fastest([found], LARGE_BYTES) if nbytes is None else found
        output.write(plan_trace.trace(timed, chooser.simulate(timed, Staging(timed.protocol or ""), timed.wire)), trace)
    if form == "svg":
        output.write(picture.draw(found), path)
        return
    timed_bytes, rank = LARGE_BYTES if nbytes is None else nbytes, None if demand.root is None else root
    leading = timed_bytes or LARGE_BYTES
    sizes = sorted({*verdict.SIZES, leading}) if len(machine.gpus) > 1 else []
    by_size = {each: Explanation(forecast, Subject(demand.collective, each, rank)) for each in sizes}
    has_nccl = bool(sizes) and not forecast.paths.no_nccl

    def gain_on(other: "Topology") -> float | None:
        its_forecast = verdict.forecast_for(other, flags.is_live, deterministic, asked_wire)
        return Explanation(its_forecast, Subject(demand.collective, leading, rank)).speed_up

    assumption = None
    if has_nccl and by_size[leading].time.origin == "modelled":
        assumption = verdict.main_assumption(
            machine, gain_on, by_size[leading].speed_up or 1, f"at {format_size(leading)}"
        )
    if form == "json":
        document = found.to_dict() | {
            "algorithms": [rival.summary() for rival in _rivals(chooser, found, nbytes, wire)],
            "expected_gb_per_s": by_size[leading].gb_per_s if sizes else None,
            "verdict": [
                each.summary() | (verdict.Gains.of_calls([each]).to_dict() if has_nccl else {})
                for each in by_size.values()
            ],
            "main_assumption": assumption and assumption.to_dict(),
            "warnings": list(layout_of(machine).warnings),
        }
        output.write(output.as_json(document), path)
        return
    opening: list[RenderableType] = ["One GPU has nothing to communicate."]
    if sizes:
        headline = verdict.headline(by_size[leading], demand.collective)
        opening = [headline, *verdict.report(list(by_size.values()), forecast.paths.no_nccl, assumption)]
    output.show(plan_terminal.report(found, opening, _rivals(chooser, found, timed_bytes, wire)), path)


def _rivals(chooser: "Chooser", found: "Plan", nbytes: int | None, wire: str) -> "list[Plan]":
    left_out = {"nccl"} if found.demand.unreduced else set()
    if len(found.demand.gpus) > 16:
        left_out |= set(_SLOW_ABOVE_16_GPUS) - {found.algorithm}
    rivals = []
    for algorithm in (name for name in _COMPARED if name not in left_out):
        try:
            rivals.append(chooser.plan(algorithm, found.demand, nbytes, wire))
        except TopologyError:
            continue  # NVLink alone does not allow it.
    return rivals
