"""Reads this machine through NVML. Any query may be unsupported or fail; what it would have said is then assumed."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import pynvml

from topocomm.errors import TopologyError
from topocomm.text import counted, ranges
from topocomm.topology import hardware, products
from topocomm.topology.builder import LayoutBuilder, bus_id, check_gpu_count
from topocomm.topology.labels import Distance, Evidence, add_pcie_tree
from topocomm.topology.layout import Gpu, Layout, Pair
from topocomm.topology.readers import pci, sysfs

REMEDY = "Or pass --topology (topology= in Python) with a preset, such as dgx1-v100, or a saved `nvidia-smi topo -m`."

# From nvml.h. Older releases of pynvml lack some of the names, and its name for P2P reads is a tuple.
_MAX_LANES = 36
_FIELD_COMMON_SPEED, _FIELD_LANE_SPEED, _FIELD_LANE_STATE = 90, 164, 165
_FIELD_C2C_COUNT, _FIELD_C2C_STATUS, _FIELD_C2C_SPEED = 170, 171, 172
_P2P_READ, _P2P_WRITE, _P2P_NVLINK = 0, 1, 2
_P2P_OK, _P2P_UNKNOWN = 0, 6
_REMOTE_GPU, _REMOTE_CPU, _REMOTE_SWITCH = 0, 1, 2
_FIELD_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal")
_DISTANCES = {
    0: Distance.PIX,
    10: Distance.PIX,
    20: Distance.PXB,
    30: Distance.PHB,
    40: Distance.NODE,
    50: Distance.SYS,
}
_MASK_WORDS = 64
_SIGNS_OF_TROUBLE = (pynvml.NVML_ERROR_UNKNOWN, pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_failed_queries: dict[str, str] = {}


@dataclass(frozen=True)
class _Device:
    handle: Any
    gpu: Gpu


def read() -> Layout:
    builder = LayoutBuilder("this machine")
    with _library():
        devices, unreachable = _devices(builder)
        _add_pcie(builder, devices)
        _add_nvlinks(builder, devices, unreachable)
        split = [each.gpu.id for each in devices if (_ask("nvmlDeviceGetMigMode", each.handle) or [0])[0]]
        builder.warnings += [f"GPU {gpu} is in MIG mode, which allows no peer access." for gpu in split]
        for one, other in combinations(devices, 2):
            verdict = False if one.gpu.id in split or other.gpu.id in split else _peer_access(one, other)
            if verdict is not None:
                builder.peer_access[one.gpu.id, other.gpu.id] = verdict
    return builder.build()


def driver_version() -> str | None:
    try:
        with _library():
            return str(_ask("nvmlSystemGetDriverVersion") or "") or None
    except TopologyError:
        return None


def failed_queries() -> dict[str, str]:
    """The error of each function that has failed in this process, other than by being unsupported."""
    return dict(_failed_queries)


def lost_gpus() -> dict[int, str]:
    """NVML's error for each GPU that it counts but cannot reach. One that this user may not use is not lost."""
    lost = {}
    with _library():
        for index in range(_ask("nvmlDeviceGetCount") or 0):
            try:
                _raise_if_lost(pynvml.nvmlDeviceGetHandleByIndex(index))
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                    lost[index] = str(error)
    return lost


@contextmanager
def handles_of(bus_ids: Iterable[str]) -> Iterator[list[Any]]:
    """For the two functions below. There are none without NVML."""
    with ExitStack() as stack:
        with suppress(TopologyError):
            stack.enter_context(_library())
        yield list(filter(None, (_ask("nvmlDeviceGetHandleByPciBusId", each) for each in bus_ids)))


def utilization(handle: Any) -> int:
    """The percentage of the latest sample period in which a kernel ran. That period is a second at most."""
    return int(getattr(_ask("nvmlDeviceGetUtilizationRates", handle), "gpu", 0))


def utilization_by_process(handle: Any, since: float) -> list[tuple[int, int]]:
    """The samples since that `time.time()`, each with a process's id on the host and its percentage."""
    return [(each.pid, each.smUtil) for each in _ask("nvmlDeviceGetProcessUtilization", handle, int(since * 1e6)) or ()]


@contextmanager
def _library() -> Iterator[None]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise TopologyError(f"NVML cannot start ({error}). Install the NVIDIA driver. {REMEDY}") from None
    try:
        yield
    finally:
        _ask("nvmlShutdown")


def _ask(function: str, *arguments: object) -> Any:
    """NVML's answer, or None if this driver, this GPU or this release of pynvml has none."""
    try:
        return getattr(pynvml, function)(*arguments) if hasattr(pynvml, function) else None
    except pynvml.NVMLError as error:
        if error.value in _SIGNS_OF_TROUBLE:
            _failed_queries[function] = str(error)
    except UnicodeDecodeError:  # WSL has returned names that are not text.
        pass
    return None


def _field(device: _Device, field: int, scope: int = 0) -> float | None:
    values = _ask("nvmlDeviceGetFieldValues", device.handle, [(field, scope)])
    if values is None or values[0].nvmlReturn != pynvml.NVML_SUCCESS or values[0].valueType >= len(_FIELD_MEMBERS):
        return None
    return float(getattr(values[0].value, _FIELD_MEMBERS[values[0].valueType]))


def _address(pci_info: Any) -> str | None:
    text = pci_info.busId if pci_info is not None else ""
    return bus_id(text.decode(errors="replace") if isinstance(text, bytes) else text)


def _bits(mask: Any) -> list[int]:
    return [64 * word + bit for word, value in enumerate(mask or ()) if value for bit in range(64) if value >> bit & 1]


def _devices(builder: LayoutBuilder) -> tuple[list[_Device], int]:
    """The GPUs that answer, and how many do not."""
    try:
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise TopologyError(f"NVML cannot count the GPUs ({error}). Check the driver. {REMEDY}") from None
    check_gpu_count(count)
    devices = []
    for index in range(count):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            _raise_if_lost(handle)
        except pynvml.NVMLError as error:
            builder.warnings.append(f"GPU {index} is left out: NVML says '{error}'.")
            continue
        name, capability = _ask("nvmlDeviceGetName", handle), _ask("nvmlDeviceGetCudaComputeCapability", handle)
        model = hardware.recognise(name or "")
        if model is None and (model := hardware.with_capability(capability and 10 * capability[0] + capability[1])):
            builder.assumptions["gpu_model"] = products.guessed(model.key, "the compute capability")
        gpu = Gpu(
            index,
            name=name,
            model=model.key if model else None,
            bus_id=_address(_ask("nvmlDeviceGetPciInfo", handle)),
            uuid=_ask("nvmlDeviceGetUUID", handle),
            cpus=ranges(_bits(_ask("nvmlDeviceGetCpuAffinity", handle, _MASK_WORDS))) or None,
        )
        devices.append(_Device(handle, gpu))
    if not devices:
        raise TopologyError(" ".join(["NVML finds no usable GPU.", *builder.warnings, "Check the driver.", REMEDY]))
    return devices, count - len(devices)


def _raise_if_lost(handle: Any) -> None:
    """Raises for a GPU that has fallen off the bus, which may still hand out a handle."""
    try:
        pynvml.nvmlDeviceGetPciInfo(handle)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise


def _slot(device: _Device) -> pci.Port:
    """A GPU's PCIe link. The current generation drops at idle, so take the most that the slot allows."""
    generation = _ask("nvmlDeviceGetMaxPcieLinkGeneration", device.handle)
    widths = (_ask(f"nvmlDeviceGet{which}PcieLinkWidth", device.handle) for which in ("Curr", "Max"))
    lanes = next((width for width in widths if width in hardware.PCIE_WIDTHS), None)
    return pci.Port(device.gpu.bus_id, generation if generation in hardware.PCIE_GIGATRANSFERS else None, lanes)


def _add_pcie(builder: LayoutBuilder, devices: list[_Device]) -> None:
    slots = [(each.gpu, _slot(each)) for each in devices]
    if places := sysfs.places(slots):
        pci.add_gpus(builder, places)
        return
    stated: dict[Pair, Distance] = {}
    for one, other in combinations(devices, 2):
        level = _ask("nvmlDeviceGetTopologyCommonAncestor", one.handle, other.handle)
        if level in _DISTANCES:
            stated[one.gpu.id, other.gpu.id] = _DISTANCES[level]
        else:
            builder.assumptions["pcie_tree"] = "GPUs share no PCIe switch, where NVML does not say."
    nearby = {each.gpu.id: _bits(_ask("nvmlDeviceGetMemoryAffinity", each.handle, _MASK_WORDS, 0)) for each in devices}
    evidence = Evidence(
        [each.gpu.id for each in devices],
        stated,
        numa_nodes={gpu: nodes[0] for gpu, nodes in nearby.items() if len(nodes) == 1},
        cpus={each.gpu.id: each.gpu.cpus for each in devices if each.gpu.cpus},
    )
    above = add_pcie_tree(builder, evidence)
    for gpu, slot in slots:
        builder.gpu(gpu, above[gpu.id], slot.generation, slot.lanes)


def _active_lanes(device: _Device) -> list[int] | None:
    """The lanes that are up, or None if NVML answers for no lane at all.

    An absent lane may be inactive, unsupported or an invalid argument, and live ones may follow it.
    """

    def state(lane: int) -> float | None:
        answer: int | None = _ask("nvmlDeviceGetNvLinkState", device.handle, lane)
        return _field(device, _FIELD_LANE_STATE, lane) if answer is None else answer

    states = [state(lane) for lane in range(_MAX_LANES)]
    return None if set(states) == {None} else [lane for lane, each in enumerate(states) if each == 1]


def _lane_speed(device: _Device, lane: int) -> float | None:
    megabytes = _field(device, _FIELD_LANE_SPEED, lane) or _field(device, _FIELD_COMMON_SPEED)
    if megabytes:
        return megabytes / 1000
    return hardware.NVLINK_LANE_GB_PER_S.get(_ask("nvmlDeviceGetNvLinkVersion", device.handle, lane))


def _add_nvlinks(builder: LayoutBuilder, devices: list[_Device], unreachable: int) -> None:
    """Adds NVLinks by each lane's remote end. That a lane is up says nothing about who it reaches."""
    by_address = {each.gpu.bus_id: each.gpu.id for each in devices if each.gpu.bus_id}
    ends: dict[int, Counter[int | str]] = {}
    speeds: dict[int, float | None] = {}
    for device in devices:
        if (lanes := _active_lanes(device)) is None:
            lanes = []
            if hardware.model_of(device.gpu).nvlink_lanes:
                builder.assumptions["nvlink"] = "No NVLink, where NVML does not answer for it."
        ends[device.gpu.id] = Counter(_remote_end(device, lane, by_address) for lane in lanes)
        speeds[device.gpu.id] = min(filter(None, (_lane_speed(device, lane) for lane in lanes)), default=None)
        if not ends[device.gpu.id]["cpu"]:
            _add_c2c(builder, device)

    # Unknown ends are a switch only if no lane reaches a GPU. Otherwise they lead to GPUs that are hidden from us.
    direct = any(isinstance(end, int) for counts in ends.values() for end in counts)
    for gpu, counts in ends.items():
        if counts["unknown"] and not direct and not unreachable and _may_have_a_switch(devices):
            builder.assumptions["nvlink_ends"] = "NVLink lanes whose far end NVML does not name lead to an NVSwitch."
            counts["switch"] += counts.pop("unknown")
        if unused := counts["hidden"] + counts["unknown"]:
            builder.warnings.append(f"GPU {gpu} has {counted(unused, 'NVLink lane')} to devices that are not visible.")
    builder.nvlinks(ends, speeds)


def _may_have_a_switch(devices: list[_Device]) -> bool:
    """Whether no pair is denied NVLink, which a switch would give to every pair."""
    pairs = combinations(devices, 2)
    statuses = (_ask("nvmlDeviceGetP2PStatus", one.handle, other.handle, _P2P_NVLINK) for one, other in pairs)
    return all(status in (_P2P_OK, _P2P_UNKNOWN, None) for status in statuses)


def _remote_end(device: _Device, lane: int, by_address: dict[str, int]) -> int | str:
    """The GPU at the far end of a lane, or what kind of thing is there."""
    address = _address(_ask("nvmlDeviceGetNvLinkRemotePciInfo", device.handle, lane))
    kind = _ask("nvmlDeviceGetNvLinkRemoteDeviceType", device.handle, lane)
    if address in by_address and address != device.gpu.bus_id:
        return by_address[address]
    return {_REMOTE_GPU: "hidden", _REMOTE_CPU: "cpu", _REMOTE_SWITCH: "switch"}.get(kind, "unknown")


def _add_c2c(builder: LayoutBuilder, device: _Device) -> None:
    links = range(min(int(_field(device, _FIELD_C2C_COUNT) or 0), _MAX_LANES))
    if active := [link for link in links if _field(device, _FIELD_C2C_STATUS, link)]:
        megabytes = sum(_field(device, _FIELD_C2C_SPEED, link) or 0 for link in active)
        builder.cpu_c2c(device.gpu.id, megabytes / 1000 or None)


def _peer_access(one: _Device, other: _Device) -> bool | None:
    statuses = {
        _ask("nvmlDeviceGetP2PStatus", source.handle, target.handle, capability)
        for source, target in ((one, other), (other, one))
        for capability in (_P2P_READ, _P2P_WRITE)
    }
    if statuses - {_P2P_OK, _P2P_UNKNOWN, None}:
        return False
    return True if statuses == {_P2P_OK} else None
