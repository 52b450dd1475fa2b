"""Turns the flags of `topocomm bench` into cases and ranks."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

from topocomm import config
from topocomm.api.local import with_config
from topocomm.api.process import init_with
from topocomm.bootstrap import launch_env
from topocomm.cli import options
from topocomm.cli.bench_ranks import Bench
from topocomm.collectives import Collective
from topocomm.config import EXACT, Config
from topocomm.devices import Device, PeerInfo, gpu_count, has_gpus, place_on_gpus
from topocomm.errors import ArgumentError, ArgumentTypeError, TopologyError
from topocomm.runtime import arithmetic
from topocomm.text import check_choice, checked_root, counted, format_size, listing, parse_size
from topocomm.topology.layout import MAX_GPUS
from topocomm.topology.machine import Topology
from topocomm.tuning.measure import Case

HOST_PRESET = "dgx1-v100"
_DEFAULT_BYTES = 32 << 20
_MAX_SIZES = 10_000
_NCCL_NAMES = {"half": "float16", "float": "float32", "double": "float64"}


def type_name(dtype: arithmetic.DType) -> str:
    return next((short for short, name in _NCCL_NAMES.items() if name == dtype.name), dtype.name)


def sizes(least: str | None, most: str | None, factor: int, step: str | None) -> list[int]:
    low, high = (None if text is None else parse_size(text) for text in (least, most))
    high = max(_DEFAULT_BYTES, low or 0) if high is None else high
    low = min(_DEFAULT_BYTES, high) if low is None else low
    if low > high:
        raise ArgumentError(f"-b is {format_size(low)}, which is more than -e, {format_size(high)}.")
    if step is not None:
        if (increment := parse_size(step)) == 0 or (high - low) // increment > _MAX_SIZES:
            raise ArgumentError(f"-i {step} makes more than {_MAX_SIZES} sizes. Take larger steps, or use -f.")
        return list(range(low, high + 1, increment))
    found = [low]
    while (following := max(1, found[-1] * factor)) <= high:
        found.append(following)
    return found


def cases(collective: str, nbytes: Sequence[int], datatype: str, op: str, root: int, ranks: int) -> list[Case]:
    """`all` skips the combinations that do not exist; naming one is an error."""
    check_choice("collective", collective, tuple(Collective))
    check_choice("type", datatype, (*_NCCL_NAMES, *arithmetic.TYPE_NAMES, "all"))
    check_choice("op", op, (*arithmetic.OPS, "all"))
    kind, found = Collective(collective), []
    ops = ["sum"] if not kind.reduces else arithmetic.OPS if op == "all" else [op]
    names = arithmetic.TYPE_NAMES if datatype == "all" else [_NCCL_NAMES.get(datatype, datatype)]
    for dtype in map(arithmetic.named_type, names):
        for each in ops:
            try:
                arithmetic.choose(dtype, each, deterministic=False)
            except ArgumentTypeError:
                if "all" in (datatype, op):
                    continue
                raise
            found += [
                Case(kind, each, checked_root(root, ranks), dtype, size // dtype.itemsize // kind.parts(ranks), ranks)
                for size in nbytes
            ]
    return found


def opener(
    device: str | None,
    count: int | None,
    flags: options.MachineFlags,
    engine: str | None,
    deterministic: bool | None,
    wire: str | None,
    measures: bool = True,
) -> tuple[int, bool, Callable[[str | None], Bench]]:
    """The number of ranks, whether they are on the host, and what opens their communicator for an algorithm."""
    launched = launch_env.current()
    if device is None:
        device = "cuda" if has_gpus() else "cpu"
        if device == "cpu" and not (launched and launched.rank):
            print("topocomm: no GPU was found, so this runs on host memory.", file=sys.stderr)
    check_choice("device", device, ("cpu", "cuda"))

    def settings(algorithm: str | None) -> Config:
        """NCCL is timed as the rival of any engine and wire."""
        own_engine, own_wire = ("auto", EXACT) if algorithm == "nccl" else (engine, wire)
        chosen = Config.read(algorithm=algorithm, deterministic=deterministic, engine=own_engine, wire=own_wire)
        return chosen if measures else replace(chosen, tune_budget=0)

    if launched is None or launched.size == 1:
        devices, machine = _ranks(device, count, flags)
        return (
            len(devices),
            device == "cpu",
            lambda name: Bench(with_config(devices, machine, settings(name))),
        )
    if count not in (None, 1):
        raise ArgumentError(f"Under {launched.launcher} each process is one rank. Leave out -g.")
    own = device
    if device == "cuda" and flags.gpus is not None:
        ordinals, machine = _on_gpus(launched.size, flags)
        own = f"cuda:{ordinals[launched.rank]}"
    else:
        machine = None if flags == options.MachineFlags() else flags.load()
    return (
        launched.size,
        device == "cpu",
        lambda name: Bench(init_with(settings(name), own, machine or config.topology())),
    )


def _ranks(device: str, count: int | None, flags: options.MachineFlags) -> tuple[list[Device], Topology | None]:
    if count is not None and count > MAX_GPUS:
        raise ArgumentError(f"-g is {count}. A communicator has at most {MAX_GPUS} ranks.")
    flags = replace(flags, topology=flags.topology or config.topology())
    if device == "cuda":
        return _on_gpus(count, flags)
    if flags == options.MachineFlags() and count is not None:
        return ["cpu"] * count, None
    machine = replace(flags, topology=flags.topology or HOST_PRESET).load()
    machine = machine.select(_first(machine.gpus, count))
    return ["cpu"] * len(machine.gpus), machine


def check_host_memory(nbytes: int, host_arrays: int) -> None:
    """Better a refusal than the kernel's out-of-memory killer."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if nbytes * host_arrays > memory:
        raise ArgumentError(
            f"{host_arrays} arrays of {format_size(nbytes)} do not fit in {format_size(memory)} of memory. Lower -e."
        )


def _on_gpus(count: int | None, flags: options.MachineFlags) -> tuple[list[Device], Topology | None]:
    ordinals = list(range(gpu_count()))
    if flags.gpus is not None:
        ordinal_of = dict(
            zip(place_on_gpus(list(map(PeerInfo.of, ordinals)), None, are_local=True).gpus, ordinals, strict=True)
        )
        wanted = options.parse_gpus(flags.gpus)
        if missing := [gpu for gpu in wanted if gpu not in ordinal_of]:
            raise TopologyError(f"CUDA does not see GPU {missing[0]}. It sees nvidia-smi's {listing(ordinal_of)}.")
        ordinals = [ordinal_of[gpu] for gpu in wanted]
    whole = replace(flags, gpus=None)
    machine = None if whole == options.MachineFlags() else whole.load()
    return list(_first(ordinals, count)), machine


def _first(gpus: Sequence[int], count: int | None) -> Sequence[int]:
    if count is not None and count > len(gpus):
        raise ArgumentError(
            f"-g is {count}, but there {'is' if len(gpus) == 1 else 'are'} {counted(len(gpus), 'GPU')}."
        )
    return gpus[:count]
