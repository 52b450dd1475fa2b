import re

import pytest

from tests.support import COMBINATIONS
from tools.cubins import ARCHITECTURES, compile_kernel
from topocomm.runtime.arithmetic import COPYING, Arithmetic, choose

VARIANTS = {
    **{
        (choose(dtype, op, exact)._replace(divides=False), dtype.itemsize): None
        for dtype, op in COMBINATIONS
        for exact in (0, 1)
    },
    **{(COPYING, itemsize): None for itemsize in (1, 2, 4, 8, 16)},
}
# The commonest, and those that need the most registers.
QUICK = [(Arithmetic("f32", "sum"), 4), (Arithmetic("bf16", "mean"), 2), (Arithmetic("u8", "prod"), 1)]


@pytest.mark.parametrize(
    ("arithmetic", "itemsize"),
    [pytest.param(*each, marks=() if each in QUICK else pytest.mark.full) for each in VARIANTS],
    ids=lambda value: "-".join(value[:2]) if isinstance(value, tuple) else value,
)
def test_the_kernel_compiles_for_every_gpu_without_spilling(arithmetic, itemsize):
    local_bytes = {sm: compile_kernel(sm, arithmetic, itemsize).local_bytes for sm in ARCHITECTURES}
    assert local_bytes == dict.fromkeys(ARCHITECTURES, 0)


@pytest.mark.parametrize("architecture", [80, 90, 120])
def test_the_main_loop_keeps_four_16_byte_loads_in_flight(architecture):
    code = compile_kernel(architecture, Arithmetic("f32", "sum"), 4).disassembly()
    # Between one branch or label and the next.
    blocks = re.split(r"\bBRA\b|\n\.L", code)
    assert sum(block.count("LDG.E.128") >= 4 for block in blocks) >= 2
    assert code.count("STG.E.128") >= 4
