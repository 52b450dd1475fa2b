"""Counts what stands before a direct all-reduce of 16 KiB sends its first byte, in the machine code for real GPUs."""

from collections.abc import Sequence

import topocomm
from tools.cubins import ARCHITECTURES, compile_kernel
from topocomm.runtime.arithmetic import Arithmetic
from topocomm.runtime.cuda.short_kernel import ShortProgram, short_program
from topocomm.schedule.compiler import compile_plan
from topocomm.schedule.placement import Placement
from topocomm.schedule.staging import Staging

_INSTRUCTION_BYTES = 16
_ITEM_BYTES = {"f32": 4, "bf16": 2}


def _row(title: str, kernel: str, short: ShortProgram | None) -> None:
    def span(values: Sequence[float], digits: int) -> str:
        return f"{min(values):,.{digits}f} to {max(values):,.{digits}f}"

    cells = []
    for scalar, itemsize in _ITEM_BYTES.items():
        cubins = [compile_kernel(sm, Arithmetic(scalar, "sum"), itemsize, short) for sm in ARCHITECTURES if sm >= 80]
        counts = [sum(not line.endswith(":") for line in each.instructions(kernel)) for each in cubins]
        cells += [span([count * _INSTRUCTION_BYTES / 1e3 for count in counts], 1)]
        cells += [span([len(each.before_first_send(kernel)) for each in cubins], 0)]
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    print("| Kernel | float32: KB | Instructions before the first store | bfloat16: KB | The same |")
    print("|---|---|---|---|---|")
    _row("With a table", "run_low_latency", None)
    for preset, counts in (("hgx-h100", (2, 4, 8)), ("pcie-10", (4, 8))):
        for gpus in counts:
            plan = topocomm.plan(topocomm.Topology.load(preset).select(range(gpus)), "direct", nbytes=16 << 10)
            program = compile_plan(plan, Placement.of(plan), Staging.LOW_LATENCY)
            short = short_program(program, Arithmetic("f32", "sum"), 1)
            _row(f"Short, {plan.to_dict()['variant']}, {gpus} GPUs", "run_short", short)


if __name__ == "__main__":
    main()
