"""`topocomm pick`."""

import sys
from dataclasses import replace
from typing import Annotated

import typer

from topocomm.cli import options, output
from topocomm.errors import ArgumentError
from topocomm.text import plural, printable


@options.with_machine_flags
def pick(
    flags: options.MachineFlags,
    count: Annotated[int, typer.Option("-n", "--count", min=1, help="How many GPUs.")],
    source: options.SourceArgument = None,
    among: Annotated[str | None, typer.Option(metavar="0,1,4-7", help="Only these are free.")] = None,
    links: options.LinksFlag = "all",
    as_json: options.JsonFlag = False,
) -> None:
    """Print the GPUs on which all-reduce is fastest, ready for CUDA_VISIBLE_DEVICES."""
    from topocomm.cli import verdict
    from topocomm.planning.plan import gb_per_s
    from topocomm.prediction.picking import Picker
    from topocomm.topology.machine import layout_of
    from topocomm.tuning.explanation import Explanation
    from topocomm.tuning.forecast import LARGE_ALL_REDUCE

    if among is not None and flags.gpus is not None:
        raise ArgumentError("--among and --gpus mean the same here. Keep one.")
    flags = (flags if among is None else replace(flags, gpus=among)).with_source(source)
    machine = flags.load_with_known_faults()
    found = Picker(machine, links).pick(count)
    uuids = [gpu.uuid or "" for gpu in layout_of(machine.select(found.gpus)).gpus]
    # CUDA's own numbering need not be nvidia-smi's. A saved file's UUIDs may be another machine's.
    has_uuids = all(uuids) and flags.is_live
    value = ",".join(uuids if has_uuids else map(str, found.gpus))
    forecast = verdict.forecast_for(machine.select(found.gpus), flags.is_live)
    expected = Explanation(forecast, LARGE_ALL_REDUCE) if count > 1 else None
    if as_json:
        document = {
            "format": "topocomm.pick",
            "version": 1,
            "origin": "modelled",
            "gpus": list(found.gpus),
            "cuda_visible_devices": value,
            "algbw_gb_per_s": gb_per_s(found.bytes_per_second),
            "expected_gb_per_s": expected and expected.gb_per_s,
            "expected": expected and expected.summary(),
            "exhaustive": found.is_exhaustive,
        }
        output.write(output.as_json(document), None)
        return
    notes = [f"{plural('GPU', found.gpus)}.", *map(verdict.headline, filter(None, [expected]))]
    notes += ["There are too many sets to try them all."] * (not found.is_exhaustive)
    notes += ["These are nvidia-smi's indices, so set CUDA_DEVICE_ORDER=PCI_BUS_ID too."] * (not has_uuids)
    print(" ".join(notes), *map(printable, layout_of(machine).warnings), sep="\n", file=sys.stderr)
    print(value)
