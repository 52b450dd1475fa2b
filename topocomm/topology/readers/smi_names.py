"""Finds the GPUs' names in a paste: in nvidia-smi's plain table, its lists, or PyTorch's collect_env."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from topocomm.text import listing
from topocomm.topology import hardware, products
from topocomm.topology.builder import bus_id

_ADDRESS = re.compile(r":[0-9A-F]{2}:[0-9A-F]{2}\.\d\b", re.IGNORECASE | re.ASCII)
# What a row of the table has before the colon of its address: index, name, persistence or driver mode, PCI domain.
_TABLE_ROW = re.compile(
    r"(?<![^\s|])(\d{1,2}) +([A-Z][\w .()/-]{1,40}?)(?: +(?:On|Off|N/A|TCC|WDDM|MCDM|ERR!))?[ |]+([0-9A-F]{4,8})\Z",
    re.ASCII,
)
# `nvidia-smi -L` and collect_env, SGLang's `GPU 0,1:`, or `--query-gpu=index,name --format=csv`.
_LISTED = re.compile(
    r"(?:GPUs? ((?:\d{1,2}(?:-|, ?)){0,63}\d{1,2}):|^(\d{1,2}),) ([A-Z][\w -]{1,60}?) *(?=[^\w -]|$|GPU \d)",
    re.ASCII | re.MULTILINE,
)
_BRAND = re.compile(r"(?:NVIDIA|Tesla|GeForce|Quadro|TITAN|GRID) [A-Z]")
_NAME_FIRST = re.compile(rf"^name(?:,.{{0,400}})?\n((?:{_BRAND.pattern}.{{0,400}}(?:\n|\Z)){{1,64}})", re.MULTILINE)
_ROW_LENGTH = 80


@dataclass
class Names:
    """What a paste says about its GPUs, by index."""

    names: dict[int, str] = field(default_factory=dict)
    bus_ids: dict[int, str | None] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def read(text: str, queried: Mapping[int, str]) -> Names:
    found, spellings = Names(), {gpu: {name: None} for gpu, name in queried.items() if _is_name(name)}
    for gpu, name, address in _table_rows(text):
        spellings.setdefault(gpu, {})[name] = None
        found.bus_ids[gpu] = address
    for listed, index, name in dict.fromkeys(_LISTED.findall(text)):
        for gpu in _numbers(listed or index) if _is_name(name) else ():
            spellings.setdefault(gpu, {})[name] = None
    for gpu, names in spellings.items():
        best = max(names, key=lambda name: (not name.endswith(hardware.CUT), len(name)))
        if other := next((name for name in names if not _is_spelling_of(name, best)), None):
            both = listing(name for name in names if name in (best, other))
            found.warnings.append(f"GPU {gpu} is named both {both}, so neither name is used.")
            found.bus_ids.pop(gpu, None)
        else:
            found.names[gpu] = best
    return found


def in_order(text: str, gpus: Sequence[int]) -> dict[int, str]:
    """The names of `--query-gpu=name`, if there is one for each GPU."""
    rows = query[1].splitlines() if (query := _NAME_FIRST.search(text)) else []
    return {gpu: row.partition(",")[0].strip() for gpu, row in zip(gpus, rows, strict=False) if len(rows) == len(gpus)}


def _table_rows(text: str) -> Iterator[tuple[int, str, str | None]]:
    for address in _ADDRESS.finditer(text):
        if row := _TABLE_ROW.search(text, max(0, address.start() - _ROW_LENGTH), address.start()):
            yield int(row[1]), row[2], bus_id(row[3] + address[0])


def _numbers(text: str) -> Iterator[int]:
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", text):
        yield from range(int(first), int(last or first) + 1)


def _is_name(name: str) -> bool:
    """Whether it starts with a brand or a product, as old drivers' `A100-SXM4-40GB` does and prose does not."""
    return bool(_BRAND.match(name) or hardware.recognise(" ".join(name.split()[: 1 + name.startswith("RTX ")])))


def _is_spelling_of(name: str, whole: str) -> bool:
    is_start = name.endswith(hardware.CUT) and name.removesuffix(hardware.CUT).removeprefix("NVIDIA ") in whole
    return is_start or products.short_name(name) == products.short_name(whole)
