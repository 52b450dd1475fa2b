"""Break a machine on purpose."""

import copy
import re
from collections.abc import Iterable

from . import headers
from .errors import VgpuError
from .machine import Machine

FORMS = (
    "drop:A-B, corrupt:A-B, hang:A-B, lane-down:A-B, lane-down:A-switch, lane-down:A-cpu, lost:A, no-permission:A, "
    "mig:A, narrow:A:WIDTH, idle:A:GENERATION, anonymous-switch, pin-limit:MIB, nvml:FUNCTION:ERROR, "
    "slow:A-B:FACTOR, slow:nvlink:FACTOR, slow:host:FACTOR, slow:nccl:FACTOR, latency:nccl:MICROSECONDS, "
    "jitter:MILLISECONDS, no-ipc, no-ipc:open"
)


def apply(machine: Machine, faults: Iterable[str] = ()) -> Machine:
    """A copy of the machine with the faults that its file lists, and these."""
    broken = copy.deepcopy(machine)
    broken.settings.faults = []
    for fault in (*machine.settings.faults, *faults):
        try:
            _inject(broken, fault)
        except VgpuError as error:
            raise VgpuError(f"fault {fault!r}: {error}") from None
    return broken


def _inject(machine: Machine, fault: str) -> None:
    def index(text: str) -> int:
        if not text.isdecimal() or int(text) >= len(machine.gpus):
            raise VgpuError(f"the machine has no GPU {text}")
        return int(text)

    def ends(pair: str) -> tuple[int, int]:
        source, target = map(index, pair.split("-", 1))
        if source == target:
            raise VgpuError("it needs two different GPUs")
        return source, target

    match fault.split(":"):
        case ["drop" | "corrupt" | "hang" as kind, pair] if "-" in pair:
            machine.copy_faults[ends(pair)] = kind
        case ["slow", "nvlink" | "host" | "nccl" as part, factor]:
            machine.slowdowns[part] = _number(factor, least=0.001)
        case ["slow", pair, factor] if "-" in pair:
            machine.slowdowns["-".join(map(str, sorted(ends(pair))))] = _number(factor, least=1)
        case ["latency", "nccl", microseconds]:
            machine.nccl_latency_us = _number(microseconds, least=0)
        case ["jitter", milliseconds]:
            machine.jitter_us = round(_number(milliseconds, least=0) * 1000)
        case ["lane-down", pair] if "-" in pair:
            near, far = pair.split("-", 1)
            _take_lane_down(machine, index(near), far if far in ("switch", "cpu") else index(far))
        case ["lost", gpu]:
            machine.gpus[index(gpu)].state = "lost"
        case ["no-permission", gpu]:
            machine.gpus[index(gpu)].state = "no-permission"
        case ["mig", gpu]:
            machine.gpus[index(gpu)].mig = True
        case ["narrow", gpu, "1" | "2" | "4" | "8" as width]:
            machine.gpus[index(gpu)].slot_width = int(width)
        case ["idle", gpu, "1" | "2" | "3" | "4" | "5" as generation]:
            machine.gpus[index(gpu)].idle_pcie_generation = int(generation)
        case ["pin-limit", mib]:
            machine.pinned_bytes = round(_number(mib, least=0) * 2**20)
        case ["no-ipc"]:
            machine.exports_ipc = machine.opens_ipc = False
        case ["no-ipc", "open"]:
            machine.opens_ipc = False
        case ["anonymous-switch"]:
            machine.settings.switch_bus_ids = []
        case ["nvml", function, error]:
            machine.nvml_errors[_nvml_function(function)] = _nvml_error(error)
        case _:
            raise VgpuError(f"it is none of {FORMS}")


def _number(text: str, least: float) -> float:
    if not re.fullmatch(r"\d+(\.\d*)?|\.\d+", text) or not least <= float(text) <= 1_000_000:
        raise VgpuError(f"{text!r} is not a number from {least} to 1000000")
    return float(text)


def _take_lane_down(machine: Machine, near: int, far: int | str) -> None:
    lanes = machine.active_lanes(near, far)
    if not lanes:
        raise VgpuError("no lane is up between them")
    lanes[0].active = False
    if isinstance(far, int):
        machine.active_lanes(far, near)[0].active = False


def _nvml_function(name: str) -> str:
    """The name under which the stand-in looks up the errors of all of a function's versions."""
    stem = re.sub(r"(_v\d+|(?<=nvmlInit)WithFlags)$", "", name)
    if not re.search(rf"DECLDIR {re.escape(stem)}(_v\d+)?\(", headers.find("nvml.h").read_text(errors="replace")):
        raise VgpuError(f"NVML has no function {name}")
    return stem


def _nvml_error(name: str) -> int:
    code = headers.error_codes("nvml.h", "nvmlReturn_enum").get("NVML_ERROR_" + name.removeprefix("NVML_ERROR_"))
    if code is None:
        raise VgpuError(f"NVML has no error {name}")
    return code
