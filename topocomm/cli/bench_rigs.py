"""Gives `topocomm bench` one way to drive both kinds of communicator."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from topocomm.communicator.devices import Device, seat_on_host
from topocomm.communicator.local import Communicator
from topocomm.communicator.ranked import init
from topocomm.runtime.cuda import api
from topocomm.topology.machine import Topology
from topocomm.tuning.measure import Case, Measurement, Rig

_NAME_BYTES = 256


class Bench(Protocol):
    rig: Rig
    topology: Topology
    # For each rank of the job: "cpu", or its GPU's ordinal, bus id and name, with tabs between.
    devices: list[str]
    # Whether this process prints.
    speaks: bool

    def combined(self, measurement: Measurement) -> Measurement:
        """Over the processes: the slowest time, and all the wrong values."""

    def __exit__(self, *error: Any) -> None: ...


def _bound(communicator: object, case: Case, arrays: Any, out: Any) -> Callable[[], object]:
    keywords: dict[str, object] = {"op": case.op} if case.collective.reduces else {}
    if case.collective.rooted:
        keywords["root"] = case.root
    is_same = all(map(lambda one, other: one is other, arrays, out)) if isinstance(arrays, list) else arrays is out
    return partial(getattr(communicator, case.collective), arrays, out=None if is_same else out, **keywords)


def _ordinal(device: str) -> int | None:
    return None if device == "cpu" else int(device.removeprefix("cuda:"))


def _described(ordinal: int | None) -> str:
    return "cpu" if ordinal is None else f"{ordinal}\t{api.bus_id(ordinal)}\t{api.device_name(ordinal)}"


class OneProcess:
    speaks = True

    def __init__(self, devices: Sequence[Device], engine: str | None, **options: Any) -> None:
        self._communicator = communicator = Communicator(devices, engine=engine, **options)
        ordinals = list(map(_ordinal, communicator.devices))
        self.rig = Rig(dict(enumerate(ordinals)), partial(_bound, communicator), communicator.synchronize)
        self.topology, self.devices = communicator.topology, list(map(_described, ordinals))

    def combined(self, measurement: Measurement) -> Measurement:
        return measurement

    def __exit__(self, *error: Any) -> None:
        self._communicator.__exit__(*error)


class Launched:
    def __init__(self, device: str, **options: Any) -> None:
        self._communicator = communicator = init(device, **options)
        self._hosts = init("cpu", topology=seat_on_host(communicator.size, None).topology, algorithm="direct")
        self.topology, self.speaks, ordinal = (
            communicator.topology,
            communicator.rank == 0,
            _ordinal(communicator.device),
        )

        def settle() -> None:
            communicator.synchronize()
            communicator.barrier()

        self.rig = Rig(
            {communicator.rank: ordinal},
            lambda case, arrays, out: _bound(communicator, case, arrays[0], out[0]),
            settle,
        )
        own = np.frombuffer(_described(ordinal).encode()[:_NAME_BYTES].ljust(_NAME_BYTES), np.uint8)
        self.devices = [row.tobytes().decode(errors="replace").rstrip() for row in self._hosts.all_gather(own[None])]

    def combined(self, measurement: Measurement) -> Measurement:
        every = self._hosts.all_gather(np.array([[measurement.seconds, measurement.wrong or 0]]))
        return Measurement(float(every[:, 0].max()), None if measurement.wrong is None else int(every[:, 1].sum()))

    def __exit__(self, *error: Any) -> None:
        try:
            self._communicator.__exit__(*error)
        finally:
            self._hosts.__exit__(*error)
