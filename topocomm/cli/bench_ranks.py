"""The communicator of `topocomm bench` and `tune`, in one process or under a launcher."""

from typing import Any, Self

from topocomm.api.base import world_of
from topocomm.api.local import Communicator
from topocomm.api.process import ProcessCommunicator
from topocomm.group.harness import harness_of
from topocomm.runtime.cuda import api
from topocomm.text import counted, listing
from topocomm.tuning.measure import Measurement


class Bench:
    """A communicator, with what is needed to drive it and to say where its figures are from."""

    def __init__(self, communicator: Communicator | ProcessCommunicator) -> None:
        self.communicator, self.world = communicator, world_of(communicator)
        self.harness = harness_of(self.world)
        self.is_reporter = 0 in self.harness.devices
        described = self.world.group.all_gather(list(map(_described, self.harness.devices.values())), "bench")
        # For each rank of the job: "cpu", or its GPU's ordinal, bus id and name, with tabs between.
        self.devices: list[str] = [each for own in described for each in own]
        self.processes = len(described)

    @property
    def place(self) -> str:
        """Where the figures are from."""
        processes, topology = "one process" if self.processes == 1 else "a process each", self.communicator.topology
        ranks = f"{counted(len(self.devices), 'rank')} in {processes}"
        if self.devices[0] != "cpu":
            return f"{listing(dict.fromkeys(self.names))}: {ranks}"
        return f"host memory: {ranks}" + f" with the plan for {topology.name}" * (topology.name != "host memory")

    @property
    def names(self) -> list[str]:
        return [each.split("\t")[-1] for each in self.devices]

    def combined(self, measurement: Measurement) -> Measurement:
        """Over the processes: the slowest time, and all the wrong values."""
        seconds, wrong = zip(
            *self.world.group.all_gather([measurement.seconds, measurement.wrong or 0], "bench"), strict=True
        )
        return Measurement(max(seconds), None if measurement.wrong is None else sum(wrong))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.communicator.__exit__(*error)


def _described(ordinal: int | None) -> str:
    return "cpu" if ordinal is None else f"{ordinal}\t{api.bus_id(ordinal)}\t{api.device_name(ordinal)}"
