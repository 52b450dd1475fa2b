"""Runs the cases of `topocomm bench`, and prints each row as it comes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from statistics import fmean
from typing import Any

from topocomm.cli.bench_rigs import Bench
from topocomm.cli.bench_setup import type_name
from topocomm.collectives import Collective
from topocomm.text import printable
from topocomm.tuning.measure import Case, Measurement, Rounds, measure

_HEADINGS = """\
#
#                                                              out-of-place                       in-place
#       size         count        type   redop    root     time   algbw   busbw  #wrong     time   algbw   busbw  #wrong  algorithm
#        (B)    (elements)                                 (us)  (GB/s)  (GB/s)             (us)  (GB/s)  (GB/s)"""  # noqa: E501


def run(
    cases: Sequence[Case], open_bench: Callable[[str], Bench], algorithms: Sequence[str], rounds: Rounds, table: bool
) -> tuple[dict[str, Any], bool]:
    """Returns the JSON document, and whether this process is the one to print it."""
    rows: list[dict[str, Any]] = []
    with ExitStack() as stack:
        benches = {}
        for name in algorithms:
            benches[name] = open_bench(name)
            stack.push(benches[name].__exit__)
        first = benches[algorithms[0]]

        def say(line: str) -> None:
            if table and first.speaks:
                print(line, flush=True)

        say(f"# topocomm bench: {cases[0].collective}, {rounds.warm_up} warm-up and {rounds.timed} timed calls")
        processes = "one process" if len(first.rig.devices) == len(first.devices) else "a process each"
        if first.devices[0] == "cpu":
            plan = (
                "" if first.topology.name == "host memory" else f" with the plan for {printable(first.topology.name)}"
            )
            ranks = f"{len(first.devices)} ranks in {processes}"
            say(f"# Measured on host memory: {ranks}{plan}. These figures are not those of GPUs.")
        else:
            say(f"# Measured, in {processes}, on:")
            for rank, (ordinal, address, name) in enumerate(each.split("\t") for each in first.devices):
                say(f"#  Rank {rank:2d} device {ordinal:>2} [{address}] {printable(name)}")
        say(_HEADINGS)
        for case in cases:
            for algorithm, bench in benches.items():
                rows.append(_row(case, algorithm, bench, rounds))
                say(_line(rows[-1], case.can_be_in_place))

    wrong = sum(row["wrong"] or 0 for row in rows)
    verdict = f"{wrong} {'FAILED' if wrong else 'OK'}" if rounds.checked else "not checked"
    say(f"# Out of bounds values : {verdict}")
    say(f"# Avg bus bandwidth    : {fmean(p['busbw_gb_per_s'] for r in rows for p in (r, r['out_of_place'])):.4g}")
    document = {
        "format": "topocomm.bench",
        "version": 1,
        "origin": "measured",
        "collective": str(cases[0].collective),
        "devices": [each.split("\t")[-1] for each in first.devices],
        "processes": len(first.devices) // len(first.rig.devices),
        "topology": first.topology.name,
        "rows": rows,
    }
    return document, first.speaks


def _row(case: Case, algorithm: str, bench: Bench, rounds: Rounds) -> dict[str, Any]:
    """Its own figures are those in place, where there is such a thing."""
    apart = bench.combined(measure(case, False, bench.rig, rounds))
    in_place = bench.combined(measure(case, True, bench.rig, rounds)) if case.can_be_in_place else None
    return {
        "bytes": case.nbytes,
        "count": case.count,
        "type": type_name(case.dtype),
        "op": case.op if case.collective.reduces else None,
        "root": case.root if case.collective.rooted else None,
        "algorithm": algorithm,
        **_figures(case, in_place or apart),
        "wrong": None if apart.wrong is None else apart.wrong + (in_place.wrong or 0 if in_place else 0),
        "out_of_place": _figures(case, apart),
    }


def _figures(case: Case, measurement: Measurement) -> dict[str, Any]:
    """Bus bandwidth is nccl-tests' figure: what each rank's link carries if the ranks form a ring."""
    algbw, others = case.nbytes / measurement.seconds / 1e9, (case.ranks - 1) / case.ranks
    factors = {Collective.ALL_REDUCE: 2 * others, Collective.REDUCE: 1, Collective.BROADCAST: 1}
    return {
        "time_us": measurement.seconds * 1e6,
        "algbw_gb_per_s": algbw,
        "busbw_gb_per_s": algbw * factors.get(case.collective, others),
        "wrong": measurement.wrong,
    }


def _line(row: dict[str, Any], has_in_place: bool) -> str:
    apart = row["out_of_place"]
    in_place: dict[str, Any] = row | {"wrong": None if row["wrong"] is None else row["wrong"] - apart["wrong"]}
    root = -1 if row["root"] is None else row["root"]
    cells = [f"{row['bytes']:12d}  {row['count']:12d}  {row['type']:>10}  {row['op'] or 'none':>6}  {root:6d}"]
    for part in (apart, in_place):
        time = f"{part['time_us']:.{2 if part['time_us'] < 1e4 else 0}f}"
        wrong = "N/A" if part["wrong"] is None else part["wrong"]
        cells.append(f"{time:>7}  {part['algbw_gb_per_s']:6.2f}  {part['busbw_gb_per_s']:6.2f}  {wrong:>6}")
    if not has_in_place:
        cells[-1] = f"{'N/A':>7}  {'N/A':>6}  {'N/A':>6}  {'N/A':>6}"
    return "  ".join([*cells, row["algorithm"]])
