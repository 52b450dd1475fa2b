"""The command line: python -m tools.vgpu --machine NAME -- COMMAND."""

import argparse
import dataclasses
import sys
from pathlib import Path

from . import build, faults, launcher, machine, relink
from .errors import VgpuError
from .options import Options


def seconds(text: str) -> float:
    if not 0.01 <= float(text) <= 1_000_000:
        raise ValueError(text)
    return float(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tools.vgpu", description="Run a command, and its children, on virtual GPUs."
    )
    parser.add_argument("--machine", metavar="NAME|FILE", help=f"a TOML file, or one of {', '.join(machine.presets())}")
    parser.add_argument("--fault", action="append", default=[], help=f"one of {faults.FORMS}; may be repeated")
    parser.add_argument("--shuffle", action="store_true", help="give CUDA another order of the GPUs than NVML")
    parser.add_argument("--seed", type=int, default=0, help="seeds the scheduler and --shuffle")
    parser.add_argument(
        "--patience", type=seconds, default=Options.patience, metavar="SECONDS", help="polling that makes a deadlock"
    )
    parser.add_argument("--no-execute", dest="execute", action="store_false", help="count kernels but do not run them")
    parser.add_argument("--no-nccl", dest="nccl", action="store_false", help="act as if NCCL were not installed")
    parser.add_argument("--timed", action="store_true", help="make events measure a model's time")
    parser.add_argument("--report", type=Path, metavar="FILE", help="write problems and counters there, as JSON")
    parser.add_argument("--prepare", action="store_true", help="only build what is missing from the cache")
    parser.add_argument("command", nargs="*", metavar="-- COMMAND")
    return parser


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    if not options.prepare and not (options.machine and options.command):
        parser.error("give --machine and a command, or --prepare")
    try:
        if options.prepare:
            build.libraries()
            relink.overlay()
            return 0
        chosen = faults.apply(machine.load(options.machine), options.fault)
        how = Options(**{field.name: getattr(options, field.name) for field in dataclasses.fields(Options)})
        return launcher.run(options.command, chosen, how, options.report)
    except (VgpuError, OSError) as error:
        print(f"vgpu: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
