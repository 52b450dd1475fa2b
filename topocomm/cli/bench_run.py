"""Runs the cases of `topocomm bench`, and prints each row as it comes."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby
from statistics import fmean
from typing import Any

from rich.console import RenderableType

from topocomm.cli import output
from topocomm.cli.bench_ranks import Bench
from topocomm.cli.bench_setup import type_name
from topocomm.collectives import Collective
from topocomm.config import EXACT
from topocomm.errors import ArgumentError
from topocomm.group import harness
from topocomm.text import format_size, printable
from topocomm.tuning.measure import Case, Measurement, Rounds, measure

Rows = list[dict[str, Any]]
Say = Callable[[str], None]

_HEADINGS = """\
#
#                                                              out-of-place                       in-place
#       size         count        type   redop    root     time   algbw   busbw  #wrong     time   algbw   busbw  #wrong  algorithm
#        (B)    (elements)                                 (us)  (GB/s)  (GB/s)             (us)  (GB/s)  (GB/s)"""  # noqa: E501


def run(
    example: Case,
    title: str,
    measure_rows: Callable[[Mapping[str, Bench], Say], Rows],
    open_bench: Callable[[str], Bench],
    algorithms: Sequence[str],
    table: bool,
) -> tuple[dict[str, Any], bool]:
    """Returns the JSON document, and whether this process is the one to print it."""
    with ExitStack() as stack:
        benches = {name: stack.enter_context(open_bench(name)) for name in algorithms}
        first = benches[algorithms[0]]

        def say(line: str) -> None:
            if table and first.is_reporter:
                print(printable(line) if "\n" not in line else line, flush=True)

        def remark(text: str) -> None:
            for line in _comment(text):
                say(line)

        if "nccl" in benches and (why := benches["nccl"].world.obstacle_to_nccl):
            if len(benches) == 1:
                raise ArgumentError(f"NCCL cannot be timed: {why}.")
            if first.is_reporter:
                print(f"topocomm: NCCL is left out: {printable(why)}.", file=sys.stderr)
        remark(f"topocomm bench: {title}")
        if first.devices[0] == "cpu":
            remark(f"Measured on {first.place}. These figures are not those of GPUs.")
        else:
            remark(f"Measured, in {'one process' if first.processes == 1 else 'a process each'}, on:")
            for rank, (ordinal, address, name) in enumerate(each.split("\t") for each in first.devices):
                remark(f" Rank {rank:2d} device {ordinal:>2} [{address}] {name}")
        for wire in {each.world.config.wire for each in benches.values()} - {EXACT}:
            remark(f"Large sums may travel as {wire}. `auto` names it where it takes it, and NCCL is exact.")
        if not (rows := measure_rows(benches, say)):
            raise ArgumentError(f"NCCL cannot be timed: {harness.obstacle_to_nccl(first.world, example)}.")

    for line in _side_by_side(rows):
        say(line)
    wrong = sum(row["wrong"] or 0 for row in rows)
    verdict = "not checked" if rows[0]["wrong"] is None else f"{wrong} {'FAILED' if wrong else 'OK'}"
    say(f"# Out of bounds values : {verdict}")
    mean = fmean(each["busbw_gb_per_s"] for row in rows for each in (row, row.get("out_of_place", row)))
    say(f"# Avg bus bandwidth    : {mean:.4g}")
    document = {
        "format": "topocomm.bench",
        "version": 1,
        "origin": "measured",
        "collective": str(example.collective),
        "devices": first.names,
        "processes": first.processes,
        "topology": first.communicator.topology.name,
        "rows": rows,
    }
    return document, first.is_reporter


def sweep(cases: Sequence[Case], benches: Mapping[str, Bench], rounds: Rounds, say: Say) -> Rows:
    say(_HEADINGS)
    rows = []
    for case in cases:
        for algorithm, bench in benches.items():
            if can_run(algorithm, bench, case):
                rows.append(_row(case, algorithm, bench, rounds))
                say(_line(rows[-1], case.can_be_in_place))
    return rows


def can_run(algorithm: str, bench: Bench, case: Case) -> bool:
    """Another path would serve in NCCL's place, but its time must not appear under that name."""
    return algorithm != "nccl" or not harness.obstacle_to_nccl(bench.world, case)


def _comment(part: RenderableType) -> list[str]:
    """Lines that fit the terminal. Only the rows do not, as scripts expect the columns of nccl-tests."""
    text = output.rendered([printable(part) if isinstance(part, str) else part], output.width() - len("# "))
    return [f"# {line}".rstrip() for line in text.splitlines()]


def _side_by_side(rows: Rows) -> Iterator[str]:
    names = list(dict.fromkeys(row["algorithm"] for row in rows))
    if len(names) < 2:
        return
    yield "#"
    yield from _comment("Side by side: the time in us, and over the fastest")
    lines = []
    for key, group in groupby(rows, lambda row: [row.get(each) for each in ("model", "type", "op", "bytes")]):
        times = {row["algorithm"]: row["time_us"] for row in group}
        cells = (
            f"{times[name]:.1f} {times[name] / min(times.values()):6.2f}x" if name in times else "-" for name in names
        )
        label = " ".join([*filter(None, key[:-1]), format_size(key[-1])])
        lines.append([label, *cells])
    yield from _comment(output.table(["", *names], lines, right=True))
    yield "#"


def _row(case: Case, algorithm: str, bench: Bench, rounds: Rounds) -> dict[str, Any]:
    """Its own figures are those in place, where there is such a thing."""
    apart = bench.combined(measure(case, False, bench.harness, rounds))
    in_place = bench.combined(measure(case, True, bench.harness, rounds)) if case.can_be_in_place else None
    return {
        "bytes": case.nbytes,
        "count": case.count,
        "type": type_name(case.dtype),
        "op": case.op if case.collective.reduces else None,
        "root": case.root if case.collective.rooted else None,
        "algorithm": algorithm,
        "path": str(harness.choice_for(bench.world, case).candidate),
        **figures(case, case.nbytes, in_place or apart),
        "wrong": None if apart.wrong is None else apart.wrong + (in_place.wrong or 0 if in_place else 0),
        "out_of_place": figures(case, case.nbytes, apart),
    }


def figures(case: Case, nbytes: int, measurement: Measurement) -> dict[str, Any]:
    """Bus bandwidth is nccl-tests' figure: what each rank's link carries if the ranks form a ring."""
    algbw, others = nbytes / measurement.seconds / 1e9, (case.ranks - 1) / case.ranks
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
    return "  ".join([*cells, row["algorithm"] + f": {row['path']}" * (row["algorithm"] == "auto")])
