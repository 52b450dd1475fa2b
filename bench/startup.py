"""How long the commands take to start, and to refuse input that is past a limit."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from bench.timing import interleaved, machine

_MIB = 1 << 20
_MATRIX = "GPU0 X NV2 SYS\nGPU1 NV2 X SYS\nGPU2 SYS SYS X\n"
_PADDING = "<!-- " + "x" * (15 * _MIB) + " -->"
_REFUSED = {
    "17 MiB": "x" * (17 * _MIB),
    "65 GPUs after 15 MiB of log": "a line of a log\n" * (15 * _MIB // 16)
    + "".join(f"GPU{gpu} {'SYS ' * gpu}X SYS\n" for gpu in range(65)),
    "65 deep after 15 MiB": f"<system>{_PADDING}{'<pci>' * 65}",
    "4 million elements": "<system>" + "<a/>" * (15 * _MIB // 4),
    "entities": '<!DOCTYPE x [<!ENTITY a "b">]><system>&a;</system>',
}


def _python(*arguments: str | Path, status: int = 0) -> None:
    if subprocess.run([sys.executable, *arguments], capture_output=True, timeout=60).returncode != status:
        raise SystemExit(f"{arguments} did not exit with {status}")


def main() -> None:
    print(f"Measured on {machine()}: medians of interleaved rounds")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "topo.txt")).write_text(_MATRIX)
        rivals = {
            "import numpy, networkx": partial(_python, "-c", "import numpy, networkx"),
            "topocomm --help": partial(_python, "-m", "topocomm", "--help"),
            "topocomm topo FILE": partial(_python, "-m", "topocomm", "topo", path),
        }
        for number, (name, text) in enumerate(_REFUSED.items()):
            (path := Path(folder, str(number))).write_text(text)
            rivals[f"refuse {name}"] = partial(_python, "-m", "topocomm", "topo", path, status=2)
        seconds = interleaved(rivals, rounds=7)
    for name, each in seconds.items():
        print(f"{name:38}{each * 1e3:6.0f} ms  {each / seconds['import numpy, networkx']:.2f}x")


if __name__ == "__main__":
    main()
