"""The modelled time of a data-parallel training step, with bucketing and overlap as in PyTorch's DDP."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from topocomm.errors import ArgumentError
from topocomm.prediction.networks import NETWORKS
from topocomm.text import listing

# Assumed: the backward pass does twice the arithmetic of the forward pass.
BACKWARD_SHARE = 2 / 3
_FIRST_BUCKET_BYTES = 1 << 20


class Tensor(NamedTuple):
    nbytes: int
    work: float


class Bucket(NamedTuple):
    nbytes: int
    # The part of a step after which its last gradient is ready.
    ready: float


def tensors_of(network: str, itemsize: int = 4) -> list[Tensor]:
    if (name := network_named(network)) is None:
        raise ArgumentError(f"The model {network!r} is not known. Choose {listing(NETWORKS, 'or')}.")
    return [Tensor(each.elements * itemsize, each.work) for each in NETWORKS[name]()]


def network_named(given: str) -> str | None:
    return {name.replace("-", ""): name for name in NETWORKS}.get(given.lower().replace("-", "").replace("_", ""))


def buckets(tensors: Sequence[Tensor], bucket_bytes: int, overlap: bool) -> list[Bucket]:
    """The buckets of the backward pass, from the last layer to the first. Each leaves when full; the first is small."""
    found: list[Bucket] = []
    nbytes, work, all_work = 0, 0.0, sum(tensor.work for tensor in tensors) or 1
    for left, tensor in reversed(list(enumerate(tensors))):
        nbytes, work = nbytes + tensor.nbytes, work + tensor.work
        if not left or nbytes >= (bucket_bytes if found else min(bucket_bytes, _FIRST_BUCKET_BYTES)):
            found.append(Bucket(nbytes, 1 - BACKWARD_SHARE * (1 - work / all_work) if overlap else 1))
            nbytes = 0
    return found


class StepTime(NamedTuple):
    seconds: float
    communication_seconds: float


def step_time(each: Sequence[Bucket], alone_seconds: float, all_reduce_seconds: Callable[[int], float]) -> StepTime:
    """The time of a step. Buckets are reduced one at a time, and communication does not slow the computation down."""
    now = busy = 0.0
    for bucket in each:
        seconds = all_reduce_seconds(bucket.nbytes)
        now, busy = max(now, bucket.ready * alone_seconds) + seconds, busy + seconds
    return StepTime(max(now, alone_seconds), busy)
