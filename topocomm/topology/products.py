"""The names of GPU products. Many products share the figures of one model, but each is shown under its own name."""

import re

from topocomm.topology import hardware
from topocomm.topology.layout import Gpu

_VARIANT = re.compile(r"(?: ?(?:Ti|SUPER|NVL|Ada|D)(?![a-z0-9]))*", re.IGNORECASE)
_PARTS = re.compile(r"RTX|PRO|TITAN|TI|SUPER|NVL|ADA|[A-Z]*\d+(?:[DGS](?!UPER)|[CM])?")
_SPELLINGS = {"TI": "Ti", "ADA": "Ada"}

# From the PCI ID repository and the list of GPUs that NVIDIA's driver supports.
_DEVICE_IDS = {
    "K40": "1023 1024",
    "K80": "102d",
    "P100": "15f7 15f8 15f9",
    "V100": "1db1 1db2 1db4 1db5 1db6 1db7 1db8",
    "GV100": "1dba",
    "V100S": "1df6",
    "T4": "1eb8",
    "TITAN RTX": "1e02",
    "RTX 2080 Ti": "1e04 1e07",
    "A100": "20b0 20b1 20b2 20b3 20b5 20f1",
    "A800": "20f3 20f5 20f6",
    "A30": "20b7",
    "RTX A6000": "2230",
    "RTX A5000": "2231",
    "RTX A4500": "2232",
    "RTX A5500": "2233",
    "RTX A4000": "24b0",
    "A40": "2235",
    "A10": "2236",
    "A10G": "2237",
    "A16": "25b6",
    "RTX 3090 Ti": "2203",
    "RTX 3090": "2204",
    "RTX 3080": "2206 220a",
    "RTX 3080 Ti": "2208",
    "RTX 6000 Ada": "26b1",
    "RTX 5000 Ada": "26b2",
    "L40": "26b5",
    "L40S": "26b9",
    "L20": "26ba",
    "L4": "27b8",
    "RTX 4090": "2684",
    "RTX 4090D": "2685",
    "RTX 4080 SUPER": "2702",
    "RTX 4080": "2704",
    "H100": "2330 2331 2336 2339",
    "H200": "2335",
    "H800": "2322 2324",
}


def by_device_id(device_id: int | None) -> str | None:
    return next((name for name, ids in _DEVICE_IDS.items() if f"{device_id or 0:04x}" in ids.split()), None)


def short_name(name: str) -> str:
    """`V100` for `Tesla V100-SXM2-32GB`, and `RTX 3080 Ti` for `rtx3080ti`. An unknown name only loses `NVIDIA`."""
    model = hardware.recognise(name)
    if not (match := model and model.key != "generic" and model.search(name)):
        return name.removeprefix("NVIDIA ")
    variant = _VARIANT.findall(name, match.end())[0]
    parts = _PARTS.findall((match[0] + variant.replace(" D", "D")).upper())
    cut = hardware.CUT if name.startswith(hardware.CUT, match.end()) else ""
    return " ".join(_SPELLINGS.get(part, part) for part in ["RTX"] * parts[0][0].isdigit() + parts) + cut


def name_given(given: str, stated: str | None) -> str | None:
    """The name of a GPU whose model the user has `given`. None if that of the model says it all.

    A model's key also stands for the products that share its figures, and for any that is unknown. So it replaces only
    a stated name that is another model's, or too short to tell.
    """
    model, product = hardware.model_named(given), short_name(given)
    is_key = product == short_name(model.key)
    if stated:
        known = hardware.recognise(stated)
        fits = known is model if known else not stated.endswith(hardware.CUT)
        if model.key == "generic" or short_name(stated) == product or (is_key and fits):
            return stated
    return None if is_key else product


def guessed(key: str, evidence: str) -> str:
    """The assumption that GPUs have the figures of a model. It does not claim that they are that product."""
    figures = "generic ones" if key == "generic" else f"those of the {short_name(key)}, going by {evidence}"
    return f"The source names no known GPU model. The figures are {figures}."


def card_lanes(gpu: Gpu) -> int:
    """The most PCIe lanes that its card can use."""
    narrow = (
        lanes for pattern, lanes in hardware.NARROW_CARDS.items() if re.fullmatch(pattern, short_name(gpu.name or ""))
    )
    return next(narrow, hardware.PCIE_FULL_WIDTH)


def bridge_lanes(gpu: Gpu) -> int:
    name = short_name(gpu.name or "")
    lacks_connector = re.match(r"RTX [23]0[5-9]0", name) and not re.match(hardware.BRIDGED_GEFORCE, name)
    return 0 if lacks_connector else hardware.model_of(gpu).nvlink_lanes


def is_geforce(gpu: Gpu) -> bool:
    """Whether its name is that of a GeForce RTX, or may be. Those have no peer access over PCIe."""
    return "GeForce" in (gpu.name or "") and "GTX" not in (gpu.name or "")
