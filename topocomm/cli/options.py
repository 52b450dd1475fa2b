"""Flags that several commands share."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from topocomm import config
from topocomm.collectives import Collective
from topocomm.errors import ArgumentError
from topocomm.text import check_choice, listing

if TYPE_CHECKING:
    from topocomm.topology.machine import Topology

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
OutputFlag = Annotated[str | None, typer.Option("-o", "--output", metavar="FILE", help="Write to a file.")]
CollectiveFlag = Annotated[str, typer.Option("--collective", metavar="NAME", help=f"{listing(Collective, 'or')}.")]
LinksFlag = Annotated[str, typer.Option("--links", metavar="all|nvlink", help="The links that plans may use.")]
WireFlag = Annotated[
    str | None, typer.Option("--wire", metavar="exact|bf16|int8", help="A lossy format that sums may travel in.")
]
DeterministicFlag = Annotated[bool, typer.Option("--deterministic", help="Add the ranks left to right.")]
SourceArgument = Annotated[str | None, typer.Argument(metavar="[PRESET|FILE|-]", help="The same as --topology.")]
FORMAT_HELP = "Default: by the suffix of -o, else table."


def flag(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


@dataclass(frozen=True)
class MachineFlags:
    topology: Annotated[str | None, flag("PRESET|FILE|-", "The machine. Default: this one, through NVML.")] = None
    gpus: Annotated[str | None, flag("0,1,2,4", "Only these GPUs, by nvidia-smi index.")] = None
    gpu_model: Annotated[str | None, flag("NAME", "Such as v100, a100 or rtx4090.")] = None
    nvlink_speed: Annotated[float | None, flag("GB/S", "Of one lane, in one direction.")] = None
    pcie_generation: Annotated[int | None, flag("1-6", "Of every PCIe link.")] = None
    pcie_width: Annotated[str | None, flag("8,8,4,4", "Of each GPU's slot, or one figure for all.")] = None
    fabric: Annotated[str | None, flag("switch|mesh", "Whether NVLinks lead to an NVSwitch.")] = None
    peer_access: Annotated[str | None, flag("all|socket|nvlink|none", "Which pairs have it.")] = None

    def load(self) -> "Topology":
        from topocomm.topology.machine import Topology

        chosen = None if self.gpus is None else parse_gpus(self.gpus)
        machine = Topology.load(
            config.topology() if self.topology is None else self.topology,
            gpu_model=self.gpu_model,
            nvlink_speed=self.nvlink_speed,
            pcie_generation=self.pcie_generation,
            pcie_width=None if self.pcie_width is None else _widths(self.pcie_width),
            fabric=self.fabric,
            peer_access=self.peer_access,
        )
        return machine if chosen is None else machine.select(chosen)

    @property
    def is_live(self) -> bool:
        return self.topology is None and config.topology() is None

    def with_source(self, source: str | None) -> "MachineFlags":
        if source is not None and self.topology is not None:
            raise ArgumentError("The machine is named twice: as an argument and by --topology. Keep one.")
        return self if source is None else replace(self, topology=source)

    def load_with_known_faults(self, with_all_rates: bool = False) -> "Topology":
        """Without this machine's failed links, and with the measured rates of its slow ones."""
        machine = self.load()
        if not self.is_live:
            return machine
        from topocomm.health import known_links

        machine = known_links.with_slow_links(known_links.without_failed_links(machine))
        return known_links.with_measured_rates(machine) if with_all_rates else machine


def with_machine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of `MachineFlags` in place of a command's first parameter."""
    shared = list(inspect.signature(MachineFlags).parameters.values())
    own = list(inspect.signature(command).parameters.values())[1:]
    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in (*shared, *own)]

    def run(**given: Any) -> None:
        command(MachineFlags(**{each.name: given.pop(each.name) for each in shared}), **given)

    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def output_format(form: str | None, as_json: bool, path: str | None, choices: tuple[str, ...]) -> str:
    if as_json and form not in (None, "json"):
        raise ArgumentError(f"--json and --format {form} ask for different things. Keep one.")
    suffix = (path or "").rpartition(".")[2].lower()
    form = "json" if as_json else form or (suffix if suffix in choices else choices[0])
    check_choice("format", form, choices)
    return form


def _widths(text: str) -> list[int]:
    """Those in `8,8,4,4`, or in `x8/x8/x4/x4` as a board's manual has them."""
    matches = [re.fullmatch(r"x?(\d{1,2})x?", each) for each in re.split(r"[\s,;/]+", text.strip(" ,").lower())]
    if not all(matches):
        raise ArgumentError(f"--pcie-width is {text!r}. Give each GPU's lanes, as in 8,8,4,4, or one figure for all.")
    return [int(each[1]) for each in matches if each]


def parse_gpus(text: str) -> list[int]:
    """The ids in a list such as `0,1,4-7`."""
    gpus: list[int] = []
    for part in text.replace(" ", "").split(","):
        first, dash, last = part.partition("-")
        last = last if dash else first
        if not all(end.isdecimal() and len(end) <= 4 for end in (first, last)) or int(last) < int(first):
            raise ArgumentError(f"--gpus is {text!r}. List nvidia-smi's indices, as in 0,1,2,4 or 0-3.")
        gpus += range(int(first), int(last) + 1)
    return gpus
