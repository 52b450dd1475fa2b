"""A virtual machine, and the TOML files that describe one."""

import re
import tomllib
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from .errors import VgpuError

_PRESETS = Path(__file__).with_name("machines")


@dataclass
class Gpu:
    """One GPU and its slot. Each field is a key of the file; docs/developers/virtual-gpus.md explains them."""

    name: str
    bus_id: str
    compute_capability: int
    memory_mib: int
    pcie_generation: int
    pcie_width: int = 16
    card_pcie_generation: int = 0
    idle_pcie_generation: int = 0
    slot_width: int = 0
    multiprocessors: int = 8
    memory_mb_per_s: int = 900_000
    socket: int = 0
    own_numa_node: int = 0
    host_bridge: int = 0
    pcie_switches: list[str] = field(default_factory=list)
    nvlink_version: int = 0
    nvlink_ports: int = 0
    lane_mb_per_s: int = 0
    switch_lanes: int = 0
    cpu_lanes: int = 0
    c2c_links: int = 0
    c2c_mb_per_s: int = 0
    mig: bool = False
    state: Literal["ok", "lost", "no-permission"] = "ok"


@dataclass
class Lane:
    """One NVLink port in use. The far end is a GPU's index, "switch" or "cpu"."""

    remote: int | str
    active: bool = True


@dataclass
class Settings:
    """The keys at the top of the file."""

    peer_access: Literal["nvlink", "all", "none"]
    cpus_per_socket: int = 16
    switch_bus_ids: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


@dataclass
class Machine:
    settings: Settings
    gpus: list[Gpu]
    lanes: list[list[Lane]]
    copy_faults: dict[tuple[int, int], str] = field(default_factory=dict)
    nvml_errors: dict[str, int] = field(default_factory=dict)
    slowdowns: dict[str, float] = field(default_factory=dict)
    nccl_latency_us: float = 10
    jitter_us: int = 0
    # The most that one call may register.
    pinned_bytes: int = 2**62
    exports_ipc: bool = True
    opens_ipc: bool = True

    def active_lanes(self, gpu: int, remote: int | str) -> list[Lane]:
        return [lane for lane in self.lanes[gpu] if lane.active and lane.remote == remote]


def presets() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def load(name: str | Path) -> Machine:
    """Read a preset or a file. The faults that it lists are left for `faults.apply`."""
    path = _PRESETS / f"{name}.toml" if name in presets() else Path(name)
    if not path.is_file():
        raise VgpuError(f"no machine {str(name)!r}: give a TOML file or one of {', '.join(presets())}")
    try:
        return _parse(tomllib.loads(path.read_text(encoding="utf-8")))
    except (VgpuError, tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise VgpuError(f"{path}: {error}") from None


def _parse(document: dict[str, Any]) -> Machine:
    shared, listed, links = document.pop("every_gpu", {}), document.pop("gpus", []), document.pop("nvlink", {})
    if not (listed and isinstance(listed, list) and all(isinstance(table, dict) for table in [shared, links, *listed])):
        raise VgpuError("gpus must be a list of one table or more, and every_gpu and nvlink must be tables")
    _check_keys(Settings, document, "the machine")
    settings = Settings(**document)
    for index, table in enumerate(listed):
        _check_keys(Gpu, shared | table, f"GPU {index}")
    gpus = [Gpu(**shared | table) for table in listed]
    _check_bus_ids([gpu.bus_id for gpu in gpus] + settings.switch_bus_ids)
    return Machine(settings, gpus, _wire(gpus, links))


def _check_keys(schema: type[Gpu | Settings], table: dict[str, Any], owner: str) -> None:
    known = {item.name: item for item in fields(schema)}
    for key, value in table.items():
        if key not in known:
            raise VgpuError(f"{owner} has an unknown key {key!r}")
        if not _is_a(value, known[key].type):
            raise VgpuError(f"{owner} cannot have {key} = {value!r}")
    for key, item in known.items():
        if key not in table and item.default is MISSING and item.default_factory is MISSING:
            raise VgpuError(f"{owner} lacks {key}")


def _is_a(value: Any, kind: Any) -> bool:
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_is_a(item, *get_args(kind)) for item in value)
    return type(value) is kind and (value.isprintable() if kind is str else value >= 0)


def _check_bus_ids(bus_ids: list[str]) -> None:
    for bus_id in bus_ids:
        if not re.fullmatch(r"[0-9A-F]{4}:[0-9A-F]{2}:[01][0-9A-F]\.0", bus_id):
            raise VgpuError(f"bus id {bus_id!r} is not of the form 0000:1A:00.0")
        if bus_ids.count(bus_id) > 1:
            raise VgpuError(f"bus id {bus_id} is used twice")


def _wire(gpus: list[Gpu], links: dict[str, Any]) -> list[list[Lane]]:
    lanes: list[list[Lane]] = [[] for _ in gpus]
    for pair, count in links.items():
        ends = [int(end) for end in pair.split("-")] if re.fullmatch(r"\d+-\d+", pair) else []
        if len(set(ends)) != 2 or max(ends) >= len(gpus) or not _is_a(count, int):
            raise VgpuError(f"nvlink {pair} = {count!r} must name two of the GPUs and a number of lanes")
        for near, far in (ends, ends[::-1]):
            lanes[near] += [Lane(far) for _ in range(count)]
    for index, gpu in enumerate(gpus):
        lanes[index] += [Lane(remote) for remote in ["switch"] * gpu.switch_lanes + ["cpu"] * gpu.cpu_lanes]
        if len(lanes[index]) > gpu.nvlink_ports:
            raise VgpuError(f"GPU {index} has {len(lanes[index])} lanes but nvlink_ports = {gpu.nvlink_ports}")
    return lanes
