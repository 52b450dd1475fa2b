"""Finds out whether other processes are using some GPUs, which would spoil any timing."""

from collections.abc import Sequence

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


def have_worked(bus_ids: Sequence[str], since: float, own: int) -> bool:
    """Whether more than our `own` processes have used a GPU. They are counted, as a container has other ids."""
    with nvml.handles_of(bus_ids) as handles:
        samples = (nvml.utilization_by_process(each, since) for each in handles)
        return any(len({pid for pid, percent in each if percent >= _BUSY_PERCENT}) > own for each in samples)
