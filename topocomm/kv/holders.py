"""The ranks that hold a store's values: one copy in this process, several GPUs of it, or a worker in each process."""

from collections.abc import Sequence
from typing import Any

from topocomm.api import local
from topocomm.api.base import world_of
from topocomm.api.local import Communicator
from topocomm.api.process import ProcessCommunicator
from topocomm.config import EXACT, Config
from topocomm.kv import values
from topocomm.topology.layout import MAX_GPUS


class Holders:
    """The ranks with a copy of the values. `members` are those of this process, and each has a flat array in a list."""

    def __init__(self, communicator: Communicator | ProcessCommunicator | None, device: int | None = None) -> None:
        self.communicator, self.size = communicator, communicator.size if communicator else 1
        # The device of each member, by its rank.
        self.places = world_of(communicator).group.devices if communicator else {0: device}
        self.members, self.devices = list(self.places), list(self.places.values())

    def call(self, collective: str, arrays: Sequence[Any], out: Sequence[Any], counts: Any = None) -> None:
        if self.size == 1:
            if arrays[0] is not out[0]:
                values.copy(out[0], arrays[0])
            return
        options = {} if counts is None else {"counts": counts}
        own = slice(None) if isinstance(self.communicator, Communicator) else 0
        getattr(self.communicator, collective)(list(arrays)[own], out=list(out)[own], **options)


class HostSums:
    """Sums and copies for several arrays in host memory, by a communicator for each number of them."""

    def __init__(self, deterministic: bool) -> None:
        self._config = Config.read(algorithm="auto", deterministic=deterministic, engine="auto", wire=EXACT)
        self._communicators: dict[int, Communicator] = {}

    def among(self, count: int) -> Communicator:
        if count not in self._communicators:
            self._communicators[count] = local.with_config(["cpu"] * count, None, self._config)
        return self._communicators[count]

    def total(self, arrays: Sequence[Any], device: int | None) -> Any:
        """The sum, flat and on that device. For one array it may be that array's memory."""
        parts = [values.placed(each, device) for each in arrays]
        if len(parts) == 1:
            return parts[0]
        if device is None and len(parts) <= MAX_GPUS:
            total = values.empty(len(parts[0]), parts[0].dtype, None)
            return self.among(len(parts)).reduce(parts, out=[total] * len(parts))[0]
        with values.on(device):
            total = parts[0] + parts[1]
            for each in parts[2:]:
                total += each
        return total

    def close(self) -> None:
        while self._communicators:
            self._communicators.popitem()[1].close()
