"""`topocomm doctor`."""

import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from topocomm import config
from topocomm.cli import options, output
from topocomm.errors import TopologyError
from topocomm.text import counted, listing, printable

if TYPE_CHECKING:
    from rich.console import RenderableType

    from topocomm.health.diagnosis import Diagnosis

_MATRICES = {
    "bandwidth_gb_per_s": "One copy alone, in GB/s, from the row's GPU to the column's",
    "concurrent_gb_per_s": "The same, while the other GPUs copy in pairs too",
    "latency_us": "The time of a tiny copy, in us",
}


def doctor(
    gpus: Annotated[str | None, options.flag("0,1,2,4", "Only these GPUs, by nvidia-smi index.")] = None,
    baseline: Annotated[str | None, options.flag("FILE", "Fail if the machine has less than this.")] = None,
    save: Annotated[str | None, options.flag("FILE", "Write the measured topology.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail for warnings too.")] = False,
    passive: Annotated[bool, typer.Option("--passive", help="Only read NVML, which is safe on a busy node.")] = False,
    form: Annotated[str | None, options.flag("table|json|prometheus", options.FORMAT_HELP, "--format")] = None,
    as_json: options.JsonFlag = False,
    path: options.OutputFlag = None,
) -> None:
    """Test every link with real data, time it, and name the likely causes of what is wrong."""
    from topocomm.cli import doctor_metrics
    from topocomm.health.diagnosis import Diagnosis
    from topocomm.topology.findings import Finding

    form = form or ("prometheus" if not as_json and (path or "").endswith(".prom") else None)
    form, found = options.output_format(form, as_json, path, ("table", "json", "prometheus")), Diagnosis()

    def publish() -> dict[str, Any]:
        document = _document(found, strict, passive)
        if form == "table":
            output.show(_report(document), path)
        else:
            output.write(output.as_json(document) if form == "json" else doctor_metrics.text(document), path)
        return document

    if path is not None:
        output.check_writable(path)
    try:
        if save is not None:
            output.check_writable(save)
        _examine(found, None if gpus is None else options.parse_gpus(gpus), baseline, passive)
        if save is not None and found.machine:
            output.write(output.as_json(found.machine.to_dict()), save)
    except Exception as error:
        # A monitor must not be left with nothing, or with the last run's success.
        found.problems.append(Finding("error", (), f"The doctor could not finish: {error}"))
        if form != "table":
            publish()
        raise
    if not publish()["ok"]:
        raise typer.Exit(1)


def _examine(found: "Diagnosis", asked: list[int] | None, baseline: str | None, is_passive: bool) -> None:
    from topocomm.health import diagnosis
    from topocomm.topology.baseline import losses, slowdowns
    from topocomm.topology.findings import Finding
    from topocomm.topology.machine import Topology, visible_part
    from topocomm.topology.readers.nvml import REMEDY

    before = None if baseline is None else Topology.load(baseline)
    try:
        survey = diagnosis.Survey.take()
        # Only CUDA knows which GPUs are hidden.
        machine = survey.whole if is_passive else visible_part(survey.whole)
    except TopologyError as error:
        found.problems.append(Finding("no_gpus", (), str(error).removesuffix(REMEDY).strip()))
        return
    # A GPU that is lost is no bad argument, but a finding.
    working = [gpu for gpu in asked or () if gpu not in survey.lost]
    found.machine = machine = machine.select(working) if working else machine
    is_whole = asked is None and (is_passive or not config.hides_gpus())
    lost = list(losses(before, machine, is_whole)) if before else []
    if is_passive and (working or not asked):
        diagnosis.add_earlier_results(found, machine)
    elif working or not asked:
        from topocomm.health.doctor import test

        test(found, machine, lambda step: print(f"{step}...", file=sys.stderr, flush=True))
    diagnosis.inspect(found, survey, machine, asked or machine.gpus)
    has_lost_gpu = any(each.kind == "lost_gpu" for each in found.problems)
    found.problems += (each for each in lost if not (has_lost_gpu and each.kind == "lost_gpu"))
    for each in slowdowns(before, found.machine) if before else ():
        (found.problems if each.kind == "far_slower_link" else found.warnings).append(each)


def _document(found: "Diagnosis", is_strict: bool, is_passive: bool) -> dict[str, Any]:
    ids, machine = (found.machine.gpus, found.machine.to_dict()) if found.machine else ((), None)

    def figure(values: Mapping[Any, float], key: object) -> float | None:
        return float(f"{values[key]:.4g}") if key in values else None

    def matrix(cell: Callable[[tuple[int, int]], object]) -> list[list[object]]:
        return [[cell((source, target)) for target in ids] for source in ids]

    return {
        "format": "topocomm.doctor",
        "version": 1,
        "origin": "measured" if found.paths else "nominal",
        "passive": is_passive,
        "host": socket.gethostname(),
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "ok": not found.problems and not (is_strict and found.warnings),
        "status": "failed" if found.problems else "warnings" if found.warnings else "ok",
        "gpus": list(ids),
        "devices": [gpu.get("name") for gpu in machine["gpus"]] if machine else [],
        "links": matrix(lambda ends: str(found.links[ends].outcome) if ends in found.links else None),
        "bandwidth_gb_per_s": matrix(lambda ends: figure(found.speeds.alone, ends)),
        "concurrent_gb_per_s": matrix(lambda ends: figure(found.speeds.together, ends)),
        "latency_us": matrix(lambda ends: figure(found.speeds.latency, ends)),
        "to_host_gb_per_s": [figure(found.speeds.to_host, gpu) for gpu in ids],
        "from_host_gb_per_s": [figure(found.speeds.from_host, gpu) for gpu in ids],
        "paths": {path: str(verdict.outcome) for path, verdict in found.paths.items()},
        "problems": list(map(asdict, found.problems)),
        "warnings": list(map(asdict, found.warnings)),
        "notes": list(map(asdict, [*found.warnings, *found.notes])),
        "topology": machine,
    }


def _report(document: dict[str, Any]) -> "Iterator[RenderableType]":
    from rich.text import Text

    from topocomm.cli.drawing.terminal import section

    names, models = [f"GPU{gpu}" for gpu in document["gpus"]], dict.fromkeys(document["devices"])
    if document["paths"]:
        yield Text(printable(f"Measured on {counted(len(names), 'GPU')}: {listing(models)}"), "bold")
    elif document["passive"] and names:
        yield Text(printable(f"Read from NVML, with no test: {counted(len(names), 'GPU')}, {listing(models)}"), "bold")
    else:
        yield Text("Nothing was measured.", "bold")

    def cell(value: float | None, verdict: str | None = None) -> str:
        if value is None:
            return "-" if verdict in (None, "ok") else str(verdict)
        return f"{value:.{1 if value >= 1 else 3}f}"

    header = ["", *names]
    for key, title in _MATRICES.items():
        if any(map(any, document["links"])):
            rows = zip(names, document[key], document["links"], strict=True)
            yield Text(f"\n{title}", "bold")
            yield output.table(header, ([name, *map(cell, row, verdicts)] for name, row, verdicts in rows), right=True)
    if any(document["to_host_gb_per_s"]):
        yield Text("\nPinned host memory, in GB/s", "bold")
        ways = ([way, *map(cell, document[f"{way}_host_gb_per_s"])] for way in ("to", "from"))
        yield output.table(header, ways, right=True)
    yield from section("Collectives", [f"{path}: {outcome}" for path, outcome in document["paths"].items()])
    yield from section("Notes", [each["text"] for each in document["notes"] if each not in document["warnings"]])
    yield from section("Warnings", [each["text"] for each in document["warnings"]])
    yield from section("Problems", [each["text"] for each in document["problems"]])
    if count := len(document["problems"]):
        yield Text(f"\nFAILED: {counted(count, 'problem')}.", "bold red")
    elif count := len(document["warnings"]):
        outcome = "WARNINGS" if document["ok"] else "FAILED because of --strict"
        yield Text(f"\n{outcome}: no problem found, but {counted(count, 'warning')}.", "bold yellow")
    else:
        yield Text("\nOK: no problem found.", "bold green")
