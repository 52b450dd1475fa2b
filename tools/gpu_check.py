"""Runs the correctness tests and a sweep against NCCL on this machine's GPUs, and writes a report."""

import argparse
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

_DEADLINE_SECONDS = 1800
_PACKAGES = ("topocomm", "cupy", "nvidia-nccl", "nvidia-cuda-nvrtc", "numpy")


class Outcome(NamedTuple):
    verdict: str
    output: str


def _run(arguments: list[str]) -> Outcome:
    """In a process of its own, so that a crash or a hang ends only this part."""
    command = [sys.executable, "-m", *arguments]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=_DEADLINE_SECONDS)
        verdict, output = "passed" if done.returncode == 0 else f"FAILED with status {done.returncode}", done.stdout
    except subprocess.TimeoutExpired as error:
        verdict, output = f"FAILED: still running after {_DEADLINE_SECONDS} s", error.output or b""
    return Outcome(
        verdict, output.decode(errors="replace").replace(str(Path.cwd()), ".").replace(str(Path.home()), "~")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", default="gpu-report.md", type=Path)
    parser.add_argument("--quick", action="store_true", help="a few tests and small sizes only")
    given = parser.parse_args()
    parts = {
        "The machine": ["topocomm", "topo"],
        "Correctness": ["pytest", "-q", "--tb=short", "-m", "any_gpu", *["-k", "subnormals"] * given.quick],
        "Host overhead": ["bench.launch_overhead", *["--rounds", "1", "--calls", "1"] * given.quick],
        "Against NCCL": ["bench.against_nccl", *["--sizes", "8,64K", "--rounds", "1"] * given.quick],
    }
    versions = sorted(
        f"{each.name} {each.version}" for each in metadata.distributions() if each.name.startswith(_PACKAGES)
    )
    software = [platform.platform(), f"Python {platform.python_version()}", *dict.fromkeys(versions)]
    report = f"# topocomm on GPUs\n\n{', '.join(software)}\n"
    failed = False
    for title, arguments in parts.items():
        print(f"{title}: ", end="", file=sys.stderr, flush=True)
        verdict, output = _run(arguments)
        print(verdict, file=sys.stderr)
        failed |= verdict != "passed"
        report += f"\n## {title}: {verdict}\n\n```\n{output.strip()}\n```\n"
        given.output.write_text(report, encoding="utf-8")
    print(f"Please send {given.output} to topocomm's developers. Nothing has been sent.", file=sys.stderr)
    sys.exit(failed)


if __name__ == "__main__":
    main()
