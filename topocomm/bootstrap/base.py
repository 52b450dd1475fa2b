"""`Bootstrap`: how the processes of a communicator exchange metadata while they set it up."""

import errno
import json
import resource
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from topocomm.bootstrap.launch_env import Job
from topocomm.config import logger
from topocomm.errors import CollectiveTimeoutError, DeviceError, TopocommError

Json = Any

_LONGEST_SILENCE_SECONDS = 30.0
_LENGTH_BYTES = 8


class Bootstrap(ABC):
    """It has a rank for each process. `global_ranks` are their ranks in the job, by which errors call them."""

    def __init__(self, rank: int, size: int, timeout: float, global_ranks: Sequence[int] | None = None) -> None:
        self.rank, self.size, self.timeout, self.global_ranks = rank, size, timeout, list(global_ranks or range(size))
        self.extension = 0.0

    @abstractmethod
    def all_gather(self, value: Json) -> list[Json]:
        """Every rank's value, by way of JSON."""

    def share_files(self, count: int) -> list[int]:
        """Descriptors of the same empty files in every rank. There are none if the ranks are not on one machine."""
        return []

    def check_peers(self) -> None:  # noqa: B027
        """Raises if a rank is known to have ended. Long work calls this now and then."""

    def unanimous(self, error: TopocommError) -> TopocommError:
        """Marks an error that every rank has found, so that it is not passed on as this rank's."""
        return error

    @contextmanager
    def extended(self, seconds: float) -> Iterator[None]:
        """Lengthens the deadline, for exchanges that come after long work in some ranks."""
        usual, self.extension = self.timeout, seconds
        self.timeout += seconds
        try:
            yield
        finally:
            self.timeout, self.extension = usual, 0


class SingleProcess(Bootstrap):
    """The bootstrap of a communicator whose ranks all belong to this process."""

    def __init__(self, timeout: float) -> None:
        super().__init__(0, 1, timeout)

    def all_gather(self, value: Json) -> list[Json]:
        return [json.loads(json.dumps(value))]


def warning_after(timeout: float) -> float:
    """The seconds after which a wait is worth a warning."""
    return min(_LONGEST_SILENCE_SECONDS, timeout / 2)


@contextmanager
def waiting_for(job: Job, timeout: float) -> Iterator[None]:
    """A long wait in this block says why the process expects other ranks, which may not exist."""
    reason = f"This process has {job.origin}, so it expects {job.size} ranks."
    if job.local_size is None:
        reason += " Across machines, they need torch, MASTER_ADDR and MASTER_PORT, or for dist_async a server."
    elif not job.is_spread:
        reason += " They must all have one user and one network namespace."
    warning = threading.Timer(warning_after(timeout), logger().warning, ["%s", reason])
    # Without a thread to spare, only the warning is lost.
    with suppress(RuntimeError):
        if job.size > 1:
            warning.start()
    try:
        yield
    except CollectiveTimeoutError as error:
        raise CollectiveTimeoutError(f"{error} {reason}") from None
    finally:
        warning.cancel()


def lack_of_resources(error: BaseException | None) -> DeviceError | None:
    """The error with its remedy, if it comes from a limit of the system."""
    number = error.errno if isinstance(error, OSError) else None
    if number in (errno.EMFILE, errno.ENFILE, errno.ETOOMANYREFS):
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return DeviceError(
            f"Setting up: no file descriptor is left, of {limit}. Raise `ulimit -n`, or close communicators and files "
            "that are no longer used."
        )
    if number in (errno.ENOMEM, errno.EFBIG, errno.EAGAIN):
        return DeviceError(f"Setting up: shared memory cannot be mapped ({error}). Raise `ulimit -v`, `-f` and `-l`.")
    return None


def gather_json(value: Json, gather: Callable[[bytes], list[bytes]], first_bytes: int) -> list[Json]:
    """Each rank's value, by a `gather` of as many bytes from each. Only values beyond `first_bytes` need a second."""
    own = json.dumps(value).encode()
    own = len(own).to_bytes(_LENGTH_BYTES) + own
    heads = gather(own[:first_bytes].ljust(first_bytes))
    rest = max(_LENGTH_BYTES + int.from_bytes(each[:_LENGTH_BYTES]) for each in heads) - first_bytes
    tails = gather(own[first_bytes:].ljust(rest)) if rest > 0 else [b""] * len(heads)
    return [json.loads(head[_LENGTH_BYTES:] + tail) for head, tail in zip(heads, tails, strict=True)]
