"""Finds out whether other processes are using some GPUs, which would spoil any timing."""

from collections.abc import Sequence, Set

from topocomm.polling import poll
from topocomm.topology.readers import nvml

# A desktop takes a few percent of the GPU that draws it.
_BUSY_PERCENT = 10
# For this job's own latest work to leave NVML's sample.
_SETTLING_SECONDS = 0.9
# Work shows in NVML's samples after about this long.
LAG_SECONDS = 0.2


def are_idle(bus_ids: Sequence[str]) -> bool:
    """Before the timing. It is true too if NVML cannot tell."""
    with nvml.handles_of(bus_ids) as handles:
        return poll(lambda: all(nvml.utilization(each) < _BUSY_PERCENT for each in handles), _SETTLING_SECONDS, 0)


def have_worked(bus_ids: Sequence[str], since: float, own_pids: Set[int], own_on_each: int) -> bool:
    """Whether a process that is not ours has used a GPU. In a container NVML gives other ids, so ours are counted."""

    def has_others(samples: Sequence[tuple[int, int]]) -> bool:
        busy = {pid for pid, percent in samples if percent >= _BUSY_PERCENT}
        return len(busy - own_pids) > (0 if any(pid in own_pids for pid, _ in samples) else own_on_each)

    with nvml.handles_of(bus_ids) as handles:
        return any(has_others(nvml.utilization_by_process(each, since)) for each in handles)
