"""What a launcher's variables say about this process's job."""

import os
import socket
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from topocomm.config import variable
from topocomm.errors import ArgumentError


class Job(NamedTuple):
    """`key` is the same in every rank of the job, and differs from that of every other job on the machine.

    `address` is where rank 0 listens for other machines, if not at MASTER_ADDR and MASTER_PORT.
    """

    launcher: str
    rank: int
    size: int
    local_rank: int
    local_size: int
    key: str
    address: str | None = None

    @property
    def is_named(self) -> bool:
        """Whether the launcher has set anything that tells this job from others."""
        return bool(self.key.removeprefix(self.launcher).strip("/"))


class _Launcher(NamedTuple):
    name: str
    rank: str
    size: str
    local_rank: str
    local_size: str
    key: Callable[[], str]


def _joined(*names: str) -> Callable[[], str]:
    return lambda: "/".join(variable(name) or "" for name in names)


def _hydra_proxy() -> str:
    """Hydra gives a job no name, but each rank has a socket to the same proxy, which is usually its parent."""
    try:
        with socket.socket(fileno=os.dup(int(variable("PMI_FD") or ""))) as link:
            return str(struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])
    except (OSError, ValueError):
        return variable("PMI_PORT") or str(os.getppid())


# Innermost first: torchrun may itself be started by mpirun or srun, and mpirun by srun.
_LAUNCHERS = (
    _Launcher(
        "torchrun",
        "RANK",
        "WORLD_SIZE",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        _joined("TOPOCOMM_JOB", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    ),
    _Launcher(
        "Open MPI",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        _joined("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMIX_SERVER_TMPDIR"),
    ),
    _Launcher("Hydra", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", _hydra_proxy),
    _Launcher(
        "srun",
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        "SLURM_LOCALID",
        "SLURM_STEP_TASKS_PER_NODE",
        _joined("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
    ),
)


def current(needs_key: bool = True) -> Job | None:
    """None if no launcher started this process."""
    for launcher in _LAUNCHERS:
        # srun's own PMI plug-in sets Hydra's first two variables as well.
        is_slurms = launcher.name == "Hydra" and not variable(launcher.local_rank) and variable("SLURM_STEP_NUM_TASKS")
        if variable(launcher.rank) and variable(launcher.size) and not is_slurms:
            return _read(launcher, needs_key)
    return None


def is_restart() -> bool:
    """Whether `topocomm launch` has started this rank again, while its job goes on."""
    return number("TOPOCOMM_RESTART_COUNT", 0) > 0


def will_be_restarted() -> bool:
    """Whether `topocomm launch` will do so if this rank fails."""
    return number("TOPOCOMM_RESTARTS_LEFT", 0) > 0


def named_machine() -> str | None:
    return variable("TOPOCOMM_MACHINE")


def machine() -> str:
    """The same in all the processes that can share memory: those of one boot, network namespace and user."""
    try:
        boot, network = Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/net")
    except OSError:
        boot, network = socket.gethostname(), ""
    return f"{boot} {network} {os.geteuid()} {named_machine() or ''}"[:256]


def _read(launcher: _Launcher, needs_key: bool) -> Job:
    rank, size = number(launcher.rank, 0), number(launcher.size, 1)
    if rank >= size:
        raise ArgumentError(f"{launcher.rank} is {rank}, but {launcher.size} is {size}. Ranks count from 0.")
    key = launcher.key()
    if needs_key and size > 1 and not key.strip("/"):
        raise ArgumentError(
            f"{launcher.rank} and {launcher.size} are set, but nothing tells this job from others. Set TOPOCOMM_JOB to "
            "a name that only its ranks have, or start them with `topocomm launch`."
        )
    # Slurm writes the tasks of several nodes as 4(x2) or 4,3.
    several = not (variable(launcher.local_size) or "0").isdecimal() and launcher.name == "srun"
    local_size = 0 if several else number(launcher.local_size, size)
    return Job(launcher.name, rank, size, number(launcher.local_rank, rank), local_size, f"{launcher.name}/{key}")


def number(name: str, default: int) -> int:
    value = variable(name)
    if value is not None and not (value.isascii() and value.isdecimal()):
        raise ArgumentError(f"{name} is {value!r}. A launcher sets it to a whole number.")
    return default if value is None else int(value)
