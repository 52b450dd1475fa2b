"""What a launcher's variables say about this process's job."""

import os
import secrets
import socket
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from topocomm.bootstrap.ancestry import environments, is_typed_in_a_shell
from topocomm.config import logger, variable
from topocomm.errors import ArgumentError
from topocomm.text import listing

# Slurm gives a batch script and the shell of salloc step numbers from here on.
_FIRST_STEP_WITHOUT_TASKS = 0xFFFFFFF0
# Those of launchers that topocomm cannot follow, or that say too little by themselves.
_OTHER_RANKS = ("LOCAL_RANK", "PMIX_RANK", "PMI_ID", "MV2_COMM_WORLD_RANK", "PALS_RANKID", "FLUX_TASK_RANK")


class Job(NamedTuple):
    """`key` is the same in every rank of the job, and differs from that of every other job on the machine.

    The local rank and size are None unless the launcher has given them.
    """

    launcher: str
    rank: int
    size: int
    local_rank: int | None
    local_size: int | None
    key: str
    # What the job was read from, for errors.
    origin: str
    # Whether machines meet at PyTorch's store rather than through MPI.
    has_store: bool = True
    # Where rank 0 serves that store, if not at MASTER_ADDR and MASTER_PORT.
    address: str | None = None
    # The same on all its machines, and after its launcher has restarted it. A later job may have it too.
    name: str = ""

    @property
    def is_named(self) -> bool:
        """Whether the launcher has set anything that tells this job from others."""
        return bool(self.key.partition("/")[2].strip("/"))

    @property
    def is_spread(self) -> bool:
        """Whether its ranks are said to be on several machines."""
        return self.size > 1 and (self.local_size not in (None, self.size) or bool(variable("TOPOCOMM_MACHINE")))


class _Launcher(NamedTuple):
    name: str
    rank: str
    size: str
    local_rank: str
    local_size: str
    key: Callable[[], str]
    # A variable that only it sets, where others use the same names.
    mark: str = ""
    # The variables that make a job's name, beside TOPOCOMM_JOB.
    naming: tuple[str, ...] = ()

    @property
    def marks(self) -> list[str]:
        return [name for name in (self.rank, self.size, self.mark) if name]

    @property
    def place(self) -> tuple[int, int]:
        return number(self.rank, 0), number(self.size, 1)

    def age(self, inherited: Sequence[Mapping[str, str]]) -> int:
        """Through how many processes its variables have come down unchanged."""
        return len(
            list(takewhile(lambda each: all(each.get(name) == variable(name) for name in self.marks), inherited))
        )


def _joined(*names: str) -> Callable[[], str]:
    return lambda: "/".join(variable(name) or "" for name in names)


def _hydra_proxy() -> str:
    """Hydra gives a job no name, but each rank has a socket to the same proxy, which is usually its parent."""
    try:
        with socket.socket(fileno=os.dup(int(variable("PMI_FD") or ""))) as link:
            return str(struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])
    except (OSError, ValueError):
        return variable("PMI_PORT") or str(os.getppid())


def _torch_key() -> str:
    names = ("TOPOCOMM_JOB", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
    return _joined(*names)()


# A pod, a script or a person may have set these.
_BY_HAND = _Launcher(
    "RANK and WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", _torch_key, naming=("MASTER_PORT",)
)
_WITH_STORE = (
    _BY_HAND._replace(name="topocomm launch", mark="TOPOCOMM_RESTARTS_LEFT"),
    _BY_HAND._replace(name="torchrun", mark="TORCHELASTIC_RUN_ID", naming=("TORCHELASTIC_RUN_ID",)),
    _BY_HAND,
)
_OPEN_MPI = _Launcher(
    "Open MPI",
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    _joined("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMIX_SERVER_TMPDIR"),
    naming=("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
)
_HYDRA = _Launcher("Hydra", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", _hydra_proxy)
_SLURM_STEP = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
_SRUN = _Launcher(
    "srun",
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_LOCALID",
    "SLURM_STEP_TASKS_PER_NODE",
    _joined(*_SLURM_STEP),
    naming=_SLURM_STEP,
)


def current(needs_key: bool = True) -> Job | None:
    """The job of the launcher that started this process, though that may itself run under another. Or None."""
    if not (present := _present()):
        return None
    inherited = list(environments()) if len(present) > 1 else []
    ages = {each: each.age(inherited) for each in present}
    job = _read(launcher := _innermost(ages))
    if job.size == 1 and present[0] not in _WITH_STORE:
        _refuse_halves([_BY_HAND])
    if _BY_HAND in ages and launcher is not _BY_HAND:
        # A wrapper that has copied the rank wants PyTorch's store. The variables of a pod are older than the launcher.
        job = job._replace(has_store=ages[_BY_HAND] <= ages[launcher] and _BY_HAND.place == launcher.place)
        job = job._replace(key=_key(_BY_HAND)) if variable("TOPOCOMM_JOB") else job
    if needs_key and job.size > 1 and not job.is_named:
        raise ArgumentError(
            f"{launcher.rank} and {launcher.size} are set, but nothing tells this job from others. Set TOPOCOMM_JOB to "
            "a name that only its ranks have, or start them with `topocomm launch`."
        )
    return job


def alone() -> Job:
    """The job of a process that no launcher has started. It refuses one that has some of a rank's variables."""
    _refuse_halves([_BY_HAND, _OPEN_MPI, _HYDRA], [_SRUN.rank, *_OTHER_RANKS])
    if tasks := [name for name in (_SRUN.size, "SLURM_NTASKS") if number(name, 1) > 1]:
        logger().warning("This process is the only rank despite %s, as it is no task of srun's.", _shown(*tasks))
    return Job("no launcher", 0, 1, 0, 1, secrets.token_hex(8), "no launcher")


def has_other_ranks() -> bool:
    """Whether any launcher's variables say so. Unlike `current`, this refuses nothing."""
    return any(variable(each.size) not in (None, "1") for each in (_BY_HAND, _OPEN_MPI, _HYDRA, _SRUN))


def is_restart() -> bool:
    """Whether `topocomm launch` has started this rank again, while its job goes on."""
    return number("TOPOCOMM_RESTART_COUNT", 0) > 0


def will_be_restarted() -> bool:
    """Whether `topocomm launch` will do so if this rank fails."""
    return number("TOPOCOMM_RESTARTS_LEFT", 0) > 0


def ended_ranks() -> list[int]:
    """Those that `topocomm launch` has seen end, and will not start again."""
    with suppress(OSError):
        if path := variable("TOPOCOMM_ENDED_RANKS"):
            return [int(each) for each in Path(path).read_bytes().split(b"\n")[:-1]]
    return []


def agent() -> str:
    """Names the `torchrun` that has started this process. Its count of restarts misses those that another machine has
    caused, and its id may be that of an earlier job."""
    parents = Path(variable("TORCHELASTIC_ERROR_FILE") or "").parents
    # The agent's own temporary folder holds attempt_N/RANK/error.json.
    return str(parents[2]) if len(parents) > 3 else ""


def agent_restarts_failed_jobs() -> bool:
    return number("TORCHELASTIC_MAX_RESTARTS", 0) > 0


def has_other_agents() -> bool:
    return number("GROUP_WORLD_SIZE", 1) > 1


def machine() -> str:
    """The same in all the processes that can share memory: those of one boot, network namespace and user."""
    try:
        boot, network = Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/net")
    except OSError:
        boot, network = socket.gethostname(), ""
    return f"{boot} {network} {os.geteuid()} {variable('TOPOCOMM_MACHINE') or ''}"[:256]


def _present() -> list[_Launcher]:
    """The launchers whose variables are set, in the order in which one usually runs under the next."""
    found = [each for each in (*_WITH_STORE, _OPEN_MPI, _HYDRA, _SRUN) if all(map(variable, each.marks))]
    # srun's own PMI plug-in sets Hydra's first two variables as well.
    if _HYDRA in found and _SRUN in found and not variable(_HYDRA.local_rank):
        found.remove(_HYDRA)
    if _SRUN in found and not _is_slurm_task():
        found.remove(_SRUN)
    if _BY_HAND in found[1:]:
        found.remove(_BY_HAND)
    return found


def _is_slurm_task() -> bool:
    # SLURM_PTY_PORT alone does not tell, as the tasks of an srun that is typed in such a shell inherit it.
    is_in_shell = variable("SLURM_PTY_PORT") and not number(_SRUN.rank, 0) and is_typed_in_a_shell()
    step = variable("SLURM_STEP_ID") or ""
    return not is_in_shell and not (step.isdecimal() and int(step) >= _FIRST_STEP_WITHOUT_TASKS)


def _innermost(ages: Mapping[_Launcher, int]) -> _Launcher:
    """The one whose variables were set last. It raises if that is unknown, or may leave a rank alone by mistake."""
    inner, *outer = sorted(ages, key=ages.__getitem__)
    size, rivals = inner.place[1], [each for each in outer if each.place[1] > 1]
    if inner is _BY_HAND and rivals:
        rival = rivals[0]
        is_later = ages[inner] < ages[rival]
        # srun hands its caller's variables to every task together with its own, so they are of the same age.
        if rival.place == inner.place or (size == 1 and not is_later):
            return rival
        rivals = [] if is_later and size > 1 else rivals
    else:
        rivals = [each for each in rivals if size == 1 and (each is _BY_HAND or ages[each] == ages[inner])]
    if rivals:
        raise ArgumentError(
            f"This process has {_shown(inner.rank, inner.size)}, but also {_shown(rivals[0].rank, rivals[0].size)}. "
            "Unset the two that do not describe its job."
        )
    return inner


def _refuse_halves(absent: Sequence[_Launcher], other_ranks: Sequence[str] = ()) -> None:
    """For a process that is about to work alone, though a rank or a size may say that it has peers."""
    for each in absent:
        if number(each.size, 1) > 1:
            raise ArgumentError(f"This process has {_shown(each.size)}, but no {each.rank}. Set both, or neither.")
    for name in (*(each.rank for each in absent), *other_ranks):
        if (variable(name) or "").lstrip("0").isdecimal():
            raise ArgumentError(
                f"This process has {_shown(name)}, but nothing gives the size of its job. Set RANK, WORLD_SIZE and "
                f"TOPOCOMM_JOB, or unset {name} to work alone."
            )


def _read(launcher: _Launcher) -> Job:
    rank, size = launcher.place
    if rank >= size:
        raise ArgumentError(f"{launcher.rank} is {rank}, but {launcher.size} is {size}. Ranks count from 0.")
    local_rank, local_size = (number(launcher.local_rank, 0) if variable(launcher.local_rank) else None), None
    if given := variable(launcher.local_size):
        # Slurm writes the tasks of several nodes as 4(x2) or 4,3.
        local_size = 0 if launcher is _SRUN and not given.isdecimal() else number(launcher.local_size, 0)
    if local_rank is not None and local_rank >= size == 1 and (local_size or 0) > 1:
        raise ArgumentError(
            f"This process has {_shown(launcher.size, launcher.local_rank, launcher.local_size)}, which contradict "
            "each other. Set them for one job."
        )
    # Only a launcher knows that it has started all the ranks in one place.
    local_size = None if launcher is _BY_HAND and local_size == size else local_size
    origin = _shown(launcher.rank, launcher.size, launcher.local_size)
    job = Job(launcher.name, rank, size, local_rank, local_size, _key(launcher), origin, launcher in _WITH_STORE)
    return job._replace(name=_joined("TOPOCOMM_JOB", *launcher.naming)())


def _key(launcher: _Launcher) -> str:
    return f"{'torchrun' if launcher in _WITH_STORE else launcher.name}/{launcher.key()}"


def _shown(*names: str) -> str:
    return listing([f"{name}={variable(name)}" for name in names if variable(name)])


def number(name: str, default: int) -> int:
    value = variable(name)
    if value is not None and not (value.isascii() and value.isdecimal()):
        raise ArgumentError(f"{name} is {value!r}. A launcher sets it to a whole number.")
    return default if value is None else int(value)
