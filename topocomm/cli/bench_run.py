"""Runs the cases of `topocomm bench`, and prints each row as it comes."""

from collections.abc import Sequence
from contextlib import ExitStack
from statistics import fmean
from typing import Any

from topocomm import settings
from topocomm.cli.bench_setup import check_host_memory, type_name
from topocomm.collectives import Collective
from topocomm.communicator.devices import Device
from topocomm.communicator.local import Communicator
from topocomm.runtime.cuda import api
from topocomm.text import checked_root, printable
from topocomm.topology.machine import Topology
from topocomm.tuning.measure import Case, Measurement, Rounds, measure

_HEADINGS = """\
#
#                                                              out-of-place                       in-place
#       size         count        type   redop    root     time   algbw   busbw  #wrong     time   algbw   busbw  #wrong  algorithm
#        (B)    (elements)                                 (us)  (GB/s)  (GB/s)             (us)  (GB/s)  (GB/s)"""  # noqa: E501


def run(
    cases: Sequence[Case],
    devices: Sequence[Device],
    machine: Topology | None,
    algorithms: Sequence[str | None],
    deterministic: bool | None,
    rounds: Rounds,
    table: bool,
) -> dict[str, Any]:
    """Returns the JSON document."""
    ordinals = [device if isinstance(device, int) else None for device in devices]
    on_host = ordinals[0] is None
    checked_root(cases[0].root, len(devices))
    check_host_memory(max(case.nbytes for case in cases), 2 * len(devices) if on_host else 2)

    def say(line: str) -> None:
        if table:
            print(line, flush=True)

    rows: list[dict[str, Any]] = []
    with ExitStack() as stack:
        communicators = {
            name: stack.enter_context(
                Communicator(devices, topology=machine, algorithm=name, deterministic=deterministic)
            )
            for name in dict.fromkeys(settings.algorithm() if name is None else name for name in algorithms)
        }
        topology = next(iter(communicators.values())).topology
        names = ["cpu" if ordinal is None else api.device_name(ordinal) for ordinal in ordinals]
        say(f"# topocomm bench: {cases[0].collective}, {rounds.warm_up} warm-up and {rounds.timed} timed calls")
        if on_host:
            plan = f" with the plan for {printable(topology.name)}" if machine else ""
            say(f"# Measured on host memory: {len(devices)} ranks{plan}. These figures are not those of GPUs.")
        else:
            say("# Measured on:")
            for rank, ordinal in enumerate(map(int, devices)):
                say(f"#  Rank {rank:2d} device {ordinal:2d} [{api.bus_id(ordinal)}] {printable(names[rank])}")
        say(_HEADINGS)
        for case in cases:
            for algorithm, communicator in communicators.items():
                rows.append(_row(case, algorithm, communicator, ordinals, rounds))
                say(_line(rows[-1]))

    wrong = sum(row["wrong"] or 0 for row in rows)
    verdict = f"{wrong} {'FAILED' if wrong else 'OK'}" if rounds.checked else "not checked"
    say(f"# Out of bounds values : {verdict}")
    say(f"# Avg bus bandwidth    : {fmean(p['busbw_gb_per_s'] for r in rows for p in (r, r['out_of_place'])):.4g}")
    return {
        "format": "topocomm.bench",
        "version": 1,
        "origin": "measured",
        "collective": str(cases[0].collective),
        "devices": names,
        "topology": topology.name,
        "rows": rows,
    }


def _row(
    case: Case, algorithm: str, communicator: Communicator, ordinals: Sequence[int | None], rounds: Rounds
) -> dict[str, Any]:
    method = getattr(communicator, case.collective)
    keywords: dict[str, object] = {"op": case.op} if case.collective.reduces else {}
    if case.collective.rooted:
        keywords["root"] = case.root
    apart, in_place = (
        measure(
            case,
            each,
            lambda arrays, out: method(arrays, out=out, **keywords),
            communicator.synchronize,
            ordinals,
            rounds,
        )
        for each in (False, True)
    )
    return {
        "bytes": case.nbytes,
        "count": case.count,
        "type": type_name(case.dtype),
        "op": keywords.get("op"),
        "root": keywords.get("root"),
        "algorithm": algorithm,
        **_figures(case, len(ordinals), in_place),
        "wrong": None if in_place.wrong is None else in_place.wrong + (apart.wrong or 0),
        "out_of_place": _figures(case, len(ordinals), apart),
    }


def _figures(case: Case, ranks: int, measurement: Measurement) -> dict[str, Any]:
    """Bus bandwidth is nccl-tests' figure: what each rank's link carries if the ranks form a ring."""
    algbw = case.nbytes / measurement.seconds / 1e9
    factor = 2 * (ranks - 1) / ranks if case.collective is Collective.ALL_REDUCE else 1
    return {
        "time_us": measurement.seconds * 1e6,
        "algbw_gb_per_s": algbw,
        "busbw_gb_per_s": algbw * factor,
        "wrong": measurement.wrong,
    }


def _line(row: dict[str, Any]) -> str:
    apart = row["out_of_place"]
    in_place: dict[str, Any] = row | {"wrong": None if row["wrong"] is None else row["wrong"] - apart["wrong"]}
    root = -1 if row["root"] is None else row["root"]
    cells = [f"{row['bytes']:12d}  {row['count']:12d}  {row['type']:>10}  {row['op'] or 'none':>6}  {root:6d}"]
    for part in (apart, in_place):
        time = f"{part['time_us']:.{2 if part['time_us'] < 1e4 else 0}f}"
        wrong = "N/A" if part["wrong"] is None else part["wrong"]
        cells.append(f"{time:>7}  {part['algbw_gb_per_s']:6.2f}  {part['busbw_gb_per_s']:6.2f}  {wrong:>6}")
    return "  ".join([*cells, row["algorithm"]])
