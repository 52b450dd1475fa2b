import re
from collections import Counter, defaultdict
from functools import cache

import pytest

import topocomm
from tests.support.values import COMBINATIONS
from tools import cubins
from tools.cubins import ARCHITECTURES
from topocomm.runtime.arithmetic import COPYING, Arithmetic, choose
from topocomm.runtime.cuda.short_kernel import short_program
from topocomm.schedule.compiler import compile_plan
from topocomm.schedule.placement import Placement
from topocomm.schedule.staging import Staging

compile_kernel = cache(cubins.compile_kernel)
VARIANTS = {
    **{
        (choose(dtype, op, exact)._replace(divides=False), dtype.itemsize): None
        for dtype, op in COMBINATIONS
        for exact in (0, 1)
    },
    (Arithmetic("f32", "sum", wire="bf16"), 4): None,
    (Arithmetic("f32", "sum", wire="int8"), 4): None,
    **{(Arithmetic(scalar, op, wire="int8"), 2): None for scalar in ("f16", "bf16") for op in ("sum", "mean")},
    **{(COPYING, itemsize): None for itemsize in (1, 2, 4, 8, 16)},
}
QUICK = [(Arithmetic("f32", "sum"), 4)]


@pytest.mark.parametrize(
    ("arithmetic", "itemsize"),
    [pytest.param(*each, marks=() if each in QUICK else pytest.mark.full) for each in VARIANTS],
    ids=lambda value: "-".join([*value[:2], value.wire]) if isinstance(value, tuple) else value,
)
@pytest.mark.full
def test_the_kernel_compiles_for_every_gpu_without_spilling(arithmetic, itemsize):
    local_bytes = {sm: compile_kernel(sm, arithmetic, itemsize).local_bytes for sm in ARCHITECTURES}
    assert local_bytes == dict.fromkeys(ARCHITECTURES, 0)


def loads_before_first_packet(code):
    """The longest chain of global loads, each of which needs the one before, that the first store of data waits for.

    It follows the registers and the shared memory along every forward branch. Polls are left out: they are the trip.
    """
    depths, at_labels, has_loaded = Counter(), defaultdict(Counter), False
    for line in code:
        guard, name, operands = re.fullmatch(r"(@!?U?P\d )?(\S+) ?(.*)", line).groups()
        if name.endswith(":"):
            depths |= at_labels[name[:-1]]
        elif name.startswith("BRA"):
            at_labels[re.search(r"\.L\w+", operands)[0]] |= depths
        target, _, rest = operands.partition(",")
        stores, is_line = name.startswith("ST"), ".128.STRONG.SYS" in name
        if stores and is_line and has_loaded:
            return max(depths[f"R{int(rest.strip()[1:]) + offset}"] for offset in range(4))
        used = re.findall(r"\bR\d+", operands if stores else rest) + ["shared"] * name.startswith("LDS")
        is_load = re.match(r"LDG?\.E", name) and not is_line
        depth = max((depths[each] for each in used), default=0) + bool(is_load)
        has_loaded |= name.startswith("LDG.E.128")
        if name.startswith("STS"):
            depths["shared"] = max(depths["shared"], depth)
        elif re.fullmatch(r"R\d+", target):
            for offset in range(4 if ".128" in name else 2 if re.search(r"\.64|WIDE", name) else 1):
                register = f"R{int(target[1:]) + offset}"
                depths[register] = max(depth, depths[register] * bool(guard))
    raise AssertionError("It never stores.")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_low_latency_kernel_has_no_fence_and_loads_only_its_table_and_its_data(architecture):
    cubin = compile_kernel(architecture, Arithmetic("f32", "sum"), 4)
    entries = {each.partition("(")[0]: each for each in cubin.ptx.split(".entry ")[1:]}
    assert [name for name, text in entries.items() if re.search(r"membar|fence|release|acquire", text)] == [
        "run",
        "hand_over",
    ]
    # CUDA 13's disassembler has dropped the older ones.
    if architecture >= 75:
        code = cubin.instructions("run_low_latency")
        assert not [each for each in code if "MEMBAR" in each or "CCTL" in each]
        assert loads_before_first_packet(code) == 2


def direct_all_reduce(preset, gpus, arithmetic):
    plan = topocomm.plan(topocomm.Topology.load(preset).select(range(gpus)), "direct", nbytes=16 << 10)
    return short_program(compile_plan(plan, Placement.of(plan), Staging.LOW_LATENCY), arithmetic, 1)


@pytest.mark.parametrize(
    ("architecture", "preset", "gpus"),
    [
        pytest.param(
            sm,
            preset,
            gpus,
            marks=() if (sm, gpus) in ((80, 2), (90, 8), (120, 4)) and preset == "hgx-h100" else pytest.mark.full,
        )
        for sm in ARCHITECTURES[2:]
        for preset in ("hgx-h100", "pcie-10")
        for gpus in (2, 4, 8)
    ],
)
def test_a_short_kernel_only_loads_its_data_before_it_stores_to_a_peer(architecture, preset, gpus):
    arithmetic = Arithmetic("bf16", "sum")
    cubin = compile_kernel(architecture, arithmetic, 2, direct_all_reduce(preset, gpus, arithmetic))
    code, before = cubin.instructions("run_short"), cubin.before_first_send("run_short")
    memory = [each for each in before if re.search(r"\b(LDG?|LDS|LDL|ST[GSL]?|BAR|MEMBAR|CALL)\b", each)]
    # The data, the number of the launch, and whether the rank has failed, all in flight before the first is used.
    assert [bool(re.match(r"LDG\.E", each)) for each in memory] == [True] * 3
    loaded = {re.search(r"R\d+", each)[0] for each in memory}
    between = before[before.index(memory[0]) : before.index(memory[-1])]
    assert not [
        each for each in between if each not in memory and loaded & {*re.findall(r"R\d+", each.partition(",")[2])}
    ]
    assert len(before) < 100
    assert cubin.local_bytes == 0
    assert sum("F2F" in each and "BF16" in each for each in code) == 4
    polls = [index for index, each in enumerate(code) if re.match(r"@!?P\d LDG\.E\.128", each)][: 2 * gpus]
    assert len(polls) == 2 * gpus
    assert not [each for each in code[polls[0] : polls[-1]] if "BRA" in each]


@pytest.mark.parametrize("architecture", [80, 90, 120])
def test_all_the_loads_of_a_batch_are_in_flight_before_the_first_is_used(architecture):
    """Four rows of a copy, and two rows of each of four sources."""
    in_flight, longest = set(), []
    for line in compile_kernel(architecture, Arithmetic("f32", "sum"), 4).instructions("run"):
        name, operands = re.fullmatch(r"(?:@!?U?P\d )?(\S+) ?(.*)", line).groups()
        first, *others = [int(each) // 4 for each in re.findall(r"\bR(\d+)", operands)] or [None]
        if in_flight & {*others}:
            longest.append(len(in_flight))
            in_flight = set()
        if name.startswith("LDG.E.128"):
            in_flight.add(first)
    assert sorted(longest) == [4, 8]
