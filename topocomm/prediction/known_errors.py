"""How far the model has been seen to flatter topocomm. docs/model.md has the comparisons behind each figure."""

from typing import NamedTuple

from topocomm.topology.machine import Topology, graph_of

_LARGE_FROM_BYTES = 16 << 20


class KnownErrors(NamedTuple):
    """The model's time over the true one: the most for NCCL in published runs, the least for ours in virtual time."""

    nccl: float
    topocomm: float


# By whether NVLink joins all the GPUs, and whether the message is large.
_WORST = {
    (True, False): KnownErrors(1.37, 0.96),
    (True, True): KnownErrors(1.10, 0.78),
    (False, False): KnownErrors(1.78, 0.85),
    (False, True): KnownErrors(1.26, 0.99),
}


def worst_errors(machine: Topology, nbytes: int) -> KnownErrors:
    return _WORST[len(graph_of(machine).nvlink_islands()) == 1, nbytes >= _LARGE_FROM_BYTES]
