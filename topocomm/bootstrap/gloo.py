"""The network of `torch.distributed`: gloo for host memory, and NCCL between GPUs."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from topocomm.bootstrap import launch_env
from topocomm.bootstrap.launch_env import Job
from topocomm.bootstrap.network import NetworkBootstrap, Transfers
from topocomm.bootstrap.torch_store import StoreBootstrap, name_job
from topocomm.errors import CollectiveTimeoutError, DeviceError, PeerLostError, TopocommError
from topocomm.text import printable

_CONNECT_SECONDS = 60.0
# Kept, since rank 0 may be serving it, and another rank may have come back to it for the next communicator.
_stores: list[Any] = []


def from_environment(found: Job, timeout: float) -> "TorchNetwork | None":
    """By the job's address, or MASTER_ADDR and MASTER_PORT. None if all the ranks turn out to be on this machine.

    It leaves the program's own process groups alone.
    """
    try:
        if not _stores:
            url = f"tcp://{found.address}" if found.address else "env://"
            _stores.append(next(dist.rendezvous(url, found.rank, found.size, timeout=timedelta(seconds=timeout)))[0])
        store = _stores[0]
        call = name_job(dist.PrefixStore("topocomm/init", store), found.rank, found.size, launch_env.machine(), timeout)
    except (RuntimeError, ValueError) as error:
        raise _translated(error, f"Setting up: the store at {found.address or 'MASTER_ADDR'}", timeout) from None
    if call.absent:
        raise CollectiveTimeoutError(f"Setting up: {call.absent} did not come in {timeout:g} s.")
    if len(set(call.values)) == 1:
        return None
    return TorchNetwork(dist.PrefixStore(call.job, store), found.rank, range(found.size), timeout)


def if_all_connect(store: Any, rank: int, global_ranks: Sequence[int], timeout: float) -> "TorchNetwork":
    """For a job that may never have needed gloo. If that cannot connect, every rank soon raises `DeviceError`."""
    bootstrap, network, problem = StoreBootstrap(store, rank, len(global_ranks), timeout), None, None
    bootstrap.all_gather("here")
    try:
        network = TorchNetwork(store, rank, global_ranks, min(timeout, _CONNECT_SECONDS))
        network.timeout = timeout
    except TopocommError as error:
        problem = _first_line(error.__cause__)
    if (problems := list(filter(None, bootstrap.all_gather(problem)))) or network is None:
        raise DeviceError(f"gloo cannot join the machines ({problems[0]}). Set GLOO_SOCKET_IFNAME.")
    return network


class TorchNetwork(NetworkBootstrap):
    """No other group may use `store`."""

    def __init__(self, store: Any, rank: int, global_ranks: Sequence[int], timeout: float) -> None:
        super().__init__(rank, size := len(global_ranks), timeout, global_ranks)
        self._store = store
        self._nccl: Any = None
        try:
            self._gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, timedelta(seconds=timeout))
        except RuntimeError as error:
            raise _translated(error, "Setting up: another machine", timeout) from error

    def exchange(self, sends: Transfers, receives: Transfers, tag: int = 0) -> None:
        gloo, deadline, peer, works = self._gloo, time.monotonic() + self.timeout, -1, []
        if gloo is None:
            raise PeerLostError("The connections to the other machines are closed.")
        try:
            for start, transfers in ((gloo.recv, receives), (gloo.send, sends)):
                for peer, array in transfers:
                    works.append((peer, start([torch.from_numpy(array)], peer, tag)))
            for peer, work in works:  # noqa: B007
                work.wait(timedelta(seconds=max(0.002, deadline - time.monotonic())))
        except RuntimeError as error:
            raise _translated(error, f"Rank {self.global_ranks[peer]}, on another machine,", self.timeout) from None

    def between_gpus(self, device: int) -> Callable[[Transfers, Transfers], None] | None:
        if not dist.is_nccl_available():
            return None
        options, place = dist.ProcessGroupNCCL.Options(), torch.device("cuda", device)
        options._timeout = timedelta(seconds=self.timeout)
        try:
            self._nccl = nccl = dist.ProcessGroupNCCL(
                dist.PrefixStore("nccl", self._store), self.rank, self.size, options
            )
            # Now, while all the ranks are here. Only some of them take part in each exchange.
            nccl.eager_connect_single_device(place)
        except RuntimeError as error:
            raise _translated(error, "Setting up NCCL: another machine", self.timeout) from None

        def exchange(sends: Transfers, receives: Transfers) -> None:
            import cupy

            stream = cupy.cuda.get_current_stream().ptr
            try:
                with torch.cuda.stream(torch.cuda.ExternalStream(stream, place)):
                    moves = [(nccl.recv, each) for each in receives] + [(nccl.send, each) for each in sends]
                    moves = [(start, (peer, torch.from_dlpack(array))) for start, (peer, array) in moves]
                    nccl._start_coalescing()
                    for start, (peer, tensor) in moves:
                        start([tensor], peer, 0)
                    nccl._end_coalescing().wait()
            except RuntimeError as error:
                raise _translated(error, "NCCL: another machine", self.timeout) from None

        return exchange

    def split(self, ranks: Sequence[int] | None, name: str) -> "TorchNetwork | None":
        if ranks is None:
            return None
        store = dist.PrefixStore(name, self._store)
        return TorchNetwork(store, ranks.index(self.rank), [self.global_ranks[rank] for rank in ranks], self.timeout)

    def close(self, has_failed: bool) -> None:
        """Dropping gloo closes its connections, which is how the other machines hear of a failure."""
        nccl, self._gloo, self._nccl = self._nccl, None, None
        if nccl is not None:
            with suppress(RuntimeError):
                nccl.abort() if has_failed else nccl.shutdown()


def _first_line(error: BaseException | None) -> str:
    return printable(str(error).strip().partition("\n")[0][:300])


def _translated(error: Exception, who: str, timeout: float) -> TopocommError:
    # Only its words tell a time-out of gloo's from its other errors.
    text = _first_line(error)
    if "timed out" in text.lower() or "timeout" in text.lower():
        return CollectiveTimeoutError(f"{who} did not answer within {timeout:g} s. The outputs are undefined. ({text})")
    return PeerLostError(f"{who} is lost. The outputs are undefined. ({text})")
