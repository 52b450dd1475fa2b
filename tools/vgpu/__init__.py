"""Virtual GPUs: real CuPy, NVRTC and pynvml over stand-in libraries that check how CUDA is used.

The manual is docs/developers/virtual-gpus.md.
"""

from .errors import VgpuError
from .inprocess import (
    Launch,
    Node,
    activate,
    allocated_bytes,
    calls,
    has_real_gpu,
    inherited_by_children,
    is_active,
    launches,
    link_bytes,
    nodes_of,
    reseed,
    reset_counters,
    take_largest_grid,
    take_problems,
)

__all__ = [
    "Launch",
    "Node",
    "VgpuError",
    "activate",
    "allocated_bytes",
    "calls",
    "has_real_gpu",
    "inherited_by_children",
    "is_active",
    "launches",
    "link_bytes",
    "nodes_of",
    "reseed",
    "reset_counters",
    "take_largest_grid",
    "take_problems",
]
