"""Works out where the ranks are, and which GPU of which topology each one is."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from topocomm import settings
from topocomm.errors import ArgumentError, ArgumentTypeError, TopologyError
from topocomm.runtime.cuda import api
from topocomm.text import counted, listing
from topocomm.topology.assumptions import Hints, complete
from topocomm.topology.builder import LayoutBuilder, bus_id
from topocomm.topology.layout import MAX_GPUS, Gpu, pair
from topocomm.topology.machine import Topology, discover, layout_of
from topocomm.topology.sources import Source

Device = int | str


@dataclass(frozen=True)
class Seating:
    """`ordinals` is None on the host. `gpus[rank]` is an id in `topology`, which holds no other GPUs."""

    ordinals: tuple[int, ...] | None
    topology: Topology
    gpus: tuple[int, ...]

    def may_access(self, rank: int, peer: int) -> bool:
        return layout_of(self.topology).peer_access[pair(self.gpus[rank], self.gpus[peer])]


def seat(devices: Sequence[Device] | None, topology: Topology | Source | None) -> Seating:
    machine = topology if isinstance(topology, Topology | None) else Topology.load(topology)
    parsed = list(range(api.device_count())) if devices is None else _parse(devices)
    ordinals = tuple(device for device in parsed if device is not None)
    if not ordinals:
        return _seat_on_host(len(parsed), machine)
    if len(ordinals) < len(parsed):
        raise ArgumentError("devices mixes the host with GPUs. All ranks must be on one or the other.")
    count = api.device_count()
    if max(ordinals) >= count:
        raise ArgumentError(
            f"There is no cuda:{max(ordinals)}: CUDA sees {counted(count, 'GPU')}. "
            "devices= takes CUDA ordinals, which count from 0 within CUDA_VISIBLE_DEVICES."
        )
    with api.guarded("looking at the GPUs"):
        machine, gpus = _discover(ordinals) if machine is None else (machine, _match(ordinals, machine))
        return Seating(ordinals, _with_real_peer_access(machine.select(dict.fromkeys(gpus)), ordinals, gpus), gpus)


def _parse(devices: Sequence[Device]) -> list[int | None]:
    if isinstance(devices, str | bytes) or not hasattr(devices, "__iter__"):
        raise ArgumentTypeError(f"devices is {devices!r}. Pass one for each rank, as in [0, 1] or ['cpu'] * 4.")
    parsed = [_ordinal(device) for device in devices]
    if not 1 <= len(parsed) <= MAX_GPUS:
        raise ArgumentError(f"devices names {len(parsed)} ranks. A communicator has 1 to {MAX_GPUS}.")
    return parsed


def _ordinal(device: Device) -> int | None:
    if str(device) == "cpu":
        return None
    if match := re.fullmatch(r"cuda:([0-9]+)", str(device)):
        return int(match[1])
    if not isinstance(device, str | bool) and hasattr(device, "__index__") and operator.index(device) >= 0:
        return operator.index(device)
    raise ArgumentError(f"{device!r} is not a device. Use a CUDA ordinal such as 0 or 'cuda:0', or 'cpu'.")


def _seat_on_host(ranks: int, machine: Topology | None) -> Seating:
    if machine is None:
        # Ranks in one memory are like ranks on one GPU: no link lies between them.
        return Seating(None, _unlinked("host memory", [Gpu(0)]), (0,) * ranks)
    if len(machine.gpus) != ranks:
        raise TopologyError(
            f"{machine.name} has {counted(len(machine.gpus), 'GPU')}, but devices names {counted(ranks, 'rank')}. "
            "Pass one device for each GPU, or narrow the topology with select() or --gpus."
        )
    return Seating(None, machine, machine.gpus)


def _unlinked(name: str, gpus: Sequence[Gpu]) -> Topology:
    builder = LayoutBuilder(name)
    builder.assumptions["pcie_tree"] = "Each GPU has its own PCIe root port, and there is no NVLink."
    for gpu in gpus:
        builder.gpu(gpu, builder.host_bridge(builder.numa_node(0)))
    return Topology(complete(builder.build(), Hints()))


def _by_bus_id(ordinals: Sequence[int], machine: Topology) -> tuple[int, ...] | None:
    """CUDA numbers GPUs differently from NVML. Only the bus id says which is which."""
    ids = {gpu.bus_id: gpu.id for gpu in layout_of(machine).gpus if gpu.bus_id}
    addresses = [bus_id(api.bus_id(ordinal)) or "" for ordinal in ordinals]
    return tuple(ids[address] for address in addresses) if ids.keys() >= set(addresses) else None


def _discover(ordinals: Sequence[int]) -> tuple[Topology, tuple[int, ...]]:
    try:
        machine = discover(Hints())
        if gpus := _by_bus_id(ordinals, machine):
            return machine, gpus
        problem = "NVML does not list every CUDA device."
    except TopologyError as error:
        problem = str(error)
    if len(set(ordinals)) > 1:
        settings.logger().warning("Planning for plain PCIe, since the links are unknown. %s", problem)
    found = [Gpu(ordinal, api.device_name(ordinal)) for ordinal in sorted(set(ordinals))]
    return _unlinked("this machine", found), tuple(ordinals)


def _match(ordinals: Sequence[int], machine: Topology) -> tuple[int, ...]:
    """The GPUs of a given topology that the ranks are: the same bus ids, the same indices, or else rank by rank."""
    fits = len(machine.gpus) == len(ordinals)
    if fits and len(set(ordinals)) < len(ordinals):
        return machine.gpus
    if gpus := _by_bus_id(ordinals, machine):
        return gpus
    _, indices = _discover(ordinals)
    if set(indices) <= set(machine.gpus):
        return indices
    if fits:
        return machine.gpus
    raise TopologyError(
        f"The devices are nvidia-smi's GPUs {listing(dict.fromkeys(indices))}, but {machine.name} has "
        f"{listing(machine.gpus)}. Give a topology of this machine, or one with a GPU for each rank."
    )


def _with_real_peer_access(machine: Topology, ordinals: Sequence[int], gpus: Sequence[int]) -> Topology:
    """CUDA has the last word: it can take peer access away from any topology, and replaces what was only assumed."""
    layout, device_of = layout_of(machine), dict(zip(gpus, ordinals, strict=True))
    disabled, assumed = settings.peer_access_disabled(), "peer_access" in layout.assumptions
    verdicts = dict(layout.peer_access)
    for two in combinations(sorted(device_of), 2):
        one, other = device_of[two[0]], device_of[two[1]]
        if one != other:
            possible = not disabled and api.can_access(one, other) and api.can_access(other, one)
            verdicts[two] = possible and (assumed or verdicts[two])
    assumptions = {subject: text for subject, text in layout.assumptions.items() if subject != "peer_access"}
    return Topology(replace(layout, peer_access=verdicts, assumptions=assumptions))
