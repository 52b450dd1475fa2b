"""Flatten a machine into the answers that the stand-in libraries give.

All reasoning about topology happens here. The libraries only look keys up (native/facts.h), and answer "not
supported" where one is absent. Numbers that stand for enumerators are those of nvml.h.
"""

import itertools
import random
import uuid
from collections.abc import Iterator

from . import routes, speeds
from .machine import Gpu, Lane, Machine
from .options import Options

Facts = Iterator[tuple[str, object]]

_HANDLE_ERRORS = {"ok": 0, "no-permission": 4, "lost": 15}
_REMOTE_TYPES = {"cpu": 1, "switch": 2}
_ANONYMOUS_BUS_ID = "FFFFFFFF:FF:FF.0"
_OLDEST_TARGET, _AMPERE, _HOPPER = 75, 80, 90
_P2P_OK, _P2P_CHIPSET_NOT_SUPPORTED, _P2P_NOT_SUPPORTED = 0, 1, 5
_FIELD_COMMON_SPEED, _FIELD_LINK_COUNT, _FIELD_SWITCH_LINK_COUNT = 90, 91, 147
_FIELD_SPEED, _FIELD_STATE, _FIELD_VERSION = 164, 165, 166
_FIELD_C2C_COUNT, _FIELD_C2C_STATUS, _FIELD_C2C_SPEED = 170, 171, 172


def describe(machine: Machine, options: Options) -> Facts:
    indices = range(len(machine.gpus))
    yield "gpus", len(indices)
    yield "seed", options.seed % 2**63
    yield "patience_ms", round(options.patience * 1000)
    yield "execute", int(options.execute)
    yield "timed", int(options.timed)
    yield "nccl", int(options.nccl)
    yield "nccl.slowdown", machine.slowdowns.get("nccl", 1)
    yield "nccl.latency_us", machine.nccl_latency_us
    yield "jitter_us", machine.jitter_us
    yield "pinned_bytes", machine.pinned_bytes
    yield "exports_ipc", int(machine.exports_ipc)
    yield "opens_ipc", int(machine.opens_ipc)
    yield "cuda_order", _cuda_order(machine, options.shuffle, options.seed)
    yield from _paths(machine)
    for function, code in machine.nvml_errors.items():
        yield f"error.{function}", code
    for index, gpu in enumerate(machine.gpus):
        for key, value in itertools.chain(_card(gpu), _slot(machine, index), _nvlink(machine, index), _c2c(gpu)):
            yield f"gpu{index}.{key}", value
    for source, target in itertools.permutations(indices, 2):
        for key, value in _pair(machine, source, target):
            yield f"gpu{source}.gpu{target}.{key}", value


def _cuda_order(machine: Machine, shuffle: bool, seed: int) -> list[int]:
    usable = [index for index, gpu in enumerate(machine.gpus) if gpu.state == "ok"]
    order, generator = usable.copy(), random.Random(seed)
    while shuffle and len(order) > 1 and order == usable:
        generator.shuffle(order)
    return order


def _paths(machine: Machine) -> Facts:
    """For each way that bytes can go: its nodes, and the numbers and speeds of the links that they must book."""
    numbers: dict[speeds.Link, int] = {}

    def path(name: str, route: list[str], links: dict[speeds.Link, float]) -> Facts:
        yield f"{name}.route", route
        yield f"{name}.links", [numbers.setdefault(link, len(numbers)) for link in links]
        yield f"{name}.mb_per_s", list(links.values())

    for index, gpu in enumerate(machine.gpus):
        name, up = f"gpu{index}", routes.to_host(machine, index)
        yield from path(f"{name}.{name}", [], {(name, name): max(gpu.memory_mb_per_s, 1)})
        yield from path(f"{name}.host", up, speeds.with_host(machine, index, up))
        yield from path(f"host.{name}", up[::-1], speeds.with_host(machine, index, up[::-1]))
        for peer in range(len(machine.gpus)):
            if routes.can_access_peer(machine, index, peer):
                route = routes.to_peer(machine, index, peer)
                yield from path(f"{name}.gpu{peer}", route, speeds.to_peer(machine, index, peer))
                yield f"{name}.gpu{peer}.nominal_mb_per_s", round(speeds.nominal_to_peer(machine, index, peer))


def _card(gpu: Gpu) -> Facts:
    yield "name", f"Virtual {gpu.name}"
    yield "uuid", f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, gpu.name + gpu.bus_id)}"
    yield "handle_error", _HANDLE_ERRORS[gpu.state]
    yield "capability", gpu.compute_capability
    # CUDA 13's compiler has dropped the older architectures.
    yield "cuda_capability", gpu.compute_capability if gpu.compute_capability >= _OLDEST_TARGET else _AMPERE
    yield "memory", gpu.memory_mib << 20
    yield "multiprocessors", gpu.multiprocessors
    if gpu.mig or gpu.compute_capability in (_AMPERE, _HOPPER, 100):
        yield "mig", int(gpu.mig)
    if gpu.mig:
        yield "mig_uuid", f"MIG-{uuid.uuid5(uuid.NAMESPACE_OID, 'MIG' + gpu.bus_id)}"


def _slot(machine: Machine, index: int) -> Facts:
    gpu, cpus = machine.gpus[index], machine.settings.cpus_per_socket
    yield "bus_id", gpu.bus_id
    yield "max_generation", gpu.pcie_generation
    yield "card_generation", gpu.card_pcie_generation or gpu.pcie_generation
    yield "current_generation", gpu.idle_pcie_generation or gpu.pcie_generation
    # The header defines the maximum as what the device and the system allow together, so a narrow slot lowers it.
    yield "max_width", gpu.slot_width or gpu.pcie_width
    yield "current_width", gpu.slot_width or gpu.pcie_width
    yield "numa_node", gpu.socket
    if gpu.own_numa_node:
        yield "own_numa_node", gpu.own_numa_node
    yield "cpus", list(range(gpu.socket * cpus, (gpu.socket + 1) * cpus))
    yield "max_peers", len(machine.gpus) if gpu.switch_lanes else 8


def _nvlink(machine: Machine, index: int) -> Facts:
    gpu, lanes = machine.gpus[index], machine.lanes[index]
    if not gpu.nvlink_ports:
        return
    yield "ports", gpu.nvlink_ports
    yield f"field{_FIELD_LINK_COUNT}", gpu.nvlink_ports
    yield f"field{_FIELD_SWITCH_LINK_COUNT}", len(machine.active_lanes(index, "switch"))
    if any(lane.active for lane in lanes):
        yield f"field{_FIELD_COMMON_SPEED}", gpu.lane_mb_per_s
    for port in range(gpu.nvlink_ports):
        active = port < len(lanes) and lanes[port].active
        yield f"port{port}.active", int(active)
        yield f"port{port}.version", gpu.nvlink_version
        if gpu.compute_capability >= _HOPPER:
            yield f"field{_FIELD_STATE}.{port}", int(active)
            yield f"field{_FIELD_VERSION}.{port}", gpu.nvlink_version
            if active:
                yield f"field{_FIELD_SPEED}.{port}", gpu.lane_mb_per_s
        if active:
            yield f"port{port}.remote_type", _REMOTE_TYPES.get(str(lanes[port].remote), 0)
            yield f"port{port}.remote_bus_id", _remote_bus_id(machine, gpu, port, lanes[port])


def _remote_bus_id(machine: Machine, gpu: Gpu, port: int, lane: Lane) -> str:
    if isinstance(lane.remote, int):
        return machine.gpus[lane.remote].bus_id
    if lane.remote == "cpu":
        return f"{6 + gpu.socket:04X}:00:00.0"  # POWER9 shows each socket's NVLink unit as a PCI domain of its own.
    switches = machine.settings.switch_bus_ids or [_ANONYMOUS_BUS_ID]
    return switches[port % len(switches)]


def _c2c(gpu: Gpu) -> Facts:
    if gpu.c2c_links:
        yield f"field{_FIELD_C2C_COUNT}", gpu.c2c_links
    for link in range(gpu.c2c_links):
        yield f"field{_FIELD_C2C_STATUS}.{link}", 1
        yield f"field{_FIELD_C2C_SPEED}.{link}", gpu.c2c_mb_per_s


def _pair(machine: Machine, source: int, target: int) -> Facts:
    peers = routes.can_access_peer(machine, source, target)
    linked = peers and routes.over_nvlink(machine, source, target) is not None
    over_pcie = peers and machine.settings.peer_access == "all"
    refusal = _P2P_CHIPSET_NOT_SUPPORTED if machine.settings.peer_access == "none" else _P2P_NOT_SUPPORTED
    yield "has_nvlink", int(linked)
    yield "ancestor", routes.common_ancestor(machine.gpus[source], machine.gpus[target])
    # In the order of nvmlGpuP2PCapsIndex_t: read, write, NVLink, atomics, PCI.
    for capability, supported in enumerate((peers, peers, linked, linked, over_pcie)):
        yield f"p2p{capability}", _P2P_OK if supported else refusal
    if fault := machine.copy_faults.get((source, target)):
        yield "fault", fault
