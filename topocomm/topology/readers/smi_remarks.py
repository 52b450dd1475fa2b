"""What else a paste says about its machine: the speed of NVLink, and things that would matter but are not read."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from topocomm.topology import hardware
from topocomm.topology.readers.smi_slots import QUERY

_LANE = re.compile(r"Link \d{1,2}: (\d{1,3}(?:\.\d{1,4})?) GB/s")
_PCIE_ONLY, _WITH_NVLINK = re.compile(r"topo +(?:-mp|--matrix_pci)\b"), re.compile(r"topo +(?:-m|--matrix)\b")
_SET_TO = r"""["']? ?[=:] ?["']?"""


class _Unread(NamedTuple):
    """`subject` is what the paste would settle, were it read."""

    subject: str
    pattern: str
    advice: str


_UNREAD = (
    _Unread(
        "gpu_model",
        r"(?:RTX|GTX|GeForce|Tesla|Quadro|NVIDIA) ?(?:RTX |PRO |GeForce ){0,3}[A-Z]{0,2}\d{2,4}(?: ?Ti)?",
        "It is not clear which GPUs that names. Pass --gpu-model, or add `nvidia-smi -L`.",
    ),
    _Unread(
        "pcie_width",
        r"pcie\.link\.width|Width x\d{1,2}|GEN \d@ ?\d{1,2}x|Link Width|"
        r"x(?:[1248]|16) ?[/,] ?x\d{1,2}|x[1248] (?:slot|riser)",
        f"Pass --pcie-width, or add `{QUERY}`.",
    ),
    _Unread("pcie_generation", r"PCIe Generation|pcie\.link\.gen", f"Pass --pcie-generation, or add `{QUERY}`."),
    _Unread(
        "peer_access",
        r"CAN(?:NOT)? Access Peer|P2P Connectivity Matrix|Peer access from",
        "Pass --peer-access, or add `nvidia-smi topo -p2p r`.",
    ),
    _Unread("", rf"NCCL_P2P_DISABLE{_SET_TO}1", "To plan with that setting, pass --peer-access none."),
    _Unread("", rf"NCCL_P2P_LEVEL{_SET_TO}\w{{1,4}}", "To plan with that setting, export it here."),
    _Unread("", rf"CUDA_VISIBLE_DEVICES{_SET_TO}[\d,]{{1,40}}", "To plan for only those GPUs, pass --gpus."),
    _Unread("", r"MIG \dg\.\d{1,3}gb", "A GPU in MIG mode has no peers, so pass --peer-access none."),
)


def unread(text: str, settled: set[str]) -> Iterator[str]:
    for subject, pattern, advice in _UNREAD:
        if subject not in settled and (match := re.search(pattern, text)):
            line = text.count("\n", 0, match.start()) + 1
            yield f"Line {line} has {match[0]!r}, which is not used. {advice}"


def lane_gb_per_s(text: str) -> float | None:
    """From `nvidia-smi nvlink -s`. That may give a lane's raw rate, which is a little above the nominal one."""
    if not (raw := min(map(float, _LANE.findall(text)), default=0)):
        return None
    return next((each for each in hardware.NVLINK_LANE_GB_PER_S.values() if 0.99 <= raw / each < 1.1), raw)


def hides_nvlink(text: str) -> bool:
    """Whether the matrix is that of `nvidia-smi topo -mp`, going by its command."""
    return bool(_PCIE_ONLY.search(text)) and not _WITH_NVLINK.search(text)
