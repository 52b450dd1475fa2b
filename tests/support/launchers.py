"""The commands of real launchers, and a program for them."""

import sys
from pathlib import Path

PROGRAM = """
import numpy, os, topocomm
with topocomm.init("cpu", timeout=60) as comm:
    os.write(1, f"{comm.rank}/{comm.size}:{comm.all_reduce(numpy.array([comm.rank + 1]))[0]} ".encode())
"""


MPIRUN = [
    Path(sys.executable).with_name("mpirun"),
    *("--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"),
    *("--mca", "pml", "ob1", "--mca", "btl", "self,sm"),
]


LAUNCHERS = {
    "topocomm": [sys.executable, "-m", "topocomm", "launch", "-n", "3", "--"],
    "mpirun": [*MPIRUN, "-n", "3"],
    "torchrun": [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "3", "--no-python"),
        *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"),
    ],
}
