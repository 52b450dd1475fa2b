"""The bootstrap of several machines. It moves bytes through an engine that the job has already: PyTorch's or MPI."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from topocomm import config
from topocomm.bootstrap import launch_env
from topocomm.bootstrap.base import Bootstrap, Json, gather_json
from topocomm.bootstrap.launch_env import Job
from topocomm.bootstrap.unix import all_come
from topocomm.errors import ArgumentError

# Each a rank, and a flat array of bytes.
Transfers = Sequence[tuple[int, Any]]

ROLL_CALL_SECONDS = 3.0
_USUAL_VALUE_BYTES = 256
# By the key of the job, so that only its first communicator waits.
_roll_calls: dict[str, bool] = {}


class NetworkBootstrap(Bootstrap):
    """A bootstrap that stays open, and carries the collectives' data too."""

    @abstractmethod
    def exchange(self, sends: Transfers, receives: Transfers, tag: int = 0) -> None:
        """For host memory. It waits until all have ended, up to the time-out. Threads may use different tags."""

    def between_gpus(self, device: int) -> Callable[[Transfers, Transfers], None] | None:
        """The same for CuPy arrays, ordered on CuPy's current stream, if the engine can. Every rank must ask."""
        return None

    @abstractmethod
    def split(self, ranks: Sequence[int] | None, name: str) -> "NetworkBootstrap | None":
        """Every rank must call it, with the ranks of its own part, or None."""

    @abstractmethod
    def close(self, has_failed: bool) -> None: ...

    def all_gather(self, value: Json) -> list[Json]:
        return gather_json(value, self._gather_by_rank_0, _USUAL_VALUE_BYTES)

    def _gather_by_rank_0(self, own: bytes) -> list[bytes]:
        every, others = np.empty((self.size, len(own)), np.uint8), range(1, self.size)
        every[self.rank] = np.frombuffer(own, np.uint8)
        if self.rank:
            self.exchange([(0, every[self.rank].copy())], [(0, every.reshape(-1))])
        else:
            self.exchange([], [(rank, every[rank]) for rank in others])
            self.exchange([(rank, every.reshape(-1)) for rank in others], [])
        return [row.tobytes() for row in every]


def network_of(job: Job, key: str, timeout: float) -> NetworkBootstrap | None:
    """The engine that joins a job's machines, or None if its ranks are all on this one. All of them must ask."""
    if job.size == 1 or (job.local_size == job.size and not job.is_spread):
        return None
    has_address = job.address or (config.variable("MASTER_ADDR") and config.variable("MASTER_PORT"))
    has_torch = bool(has_address and find_spec("torch"))
    by_mpi = not job.has_store and find_spec("mpi4py") and not (job.launcher == "srun" and has_torch)
    if not job.is_spread and (not (by_mpi or has_torch) or _are_all_here(job, key, timeout)):
        return None
    if by_mpi:
        from topocomm.bootstrap import mpi

        network = mpi.from_world(timeout)
        if (network.rank, network.size) != (job.rank, job.size):
            raise ArgumentError(
                f"{job.launcher} has started {job.size} ranks, but mpi4py sees {network.size}. Use the mpirun of "
                "mpi4py's own MPI, or srun --mpi=pmix."
            )
        return network
    if job.address and not has_torch:
        raise ArgumentError(f"{job.launcher} has spread the workers over several machines. Install torch to join them.")
    if not has_torch:
        raise ArgumentError(
            f"With {job.origin}, the ranks are on several machines, and topocomm has no network of its own. "
            "Install mpi4py and start the job with mpirun or srun, or torch and set MASTER_ADDR and MASTER_PORT."
        )
    from topocomm.bootstrap import gloo

    return gloo.from_environment(job, timeout)


def _are_all_here(job: Job, key: str, timeout: float) -> bool:
    """Spares a job of one machine the network. Every rank gets the same answer, which is False if one is late."""
    if job.key not in _roll_calls:
        key, seconds = f"{key}/{launch_env.machine()}/roll call", min(ROLL_CALL_SECONDS, timeout / 2)
        _roll_calls[job.key] = all_come(key, job.rank, job.size, seconds, timeout)
    return _roll_calls[job.key]
