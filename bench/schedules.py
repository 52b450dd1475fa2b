"""The modelled microseconds of an all-reduce: with topocomm, with NCCL's defaults, and with NCCL tuned."""

from topocomm import Topology
from topocomm.cli.verdict import forecast_for
from topocomm.collectives import Collective
from topocomm.text import format_size
from topocomm.topology.presets import PRESETS
from topocomm.tuning.candidates import Subject
from topocomm.tuning.explanation import Explanation

_SIZES = (16 << 10, 1 << 20, 25 << 20, 256 << 20)
_PARTS_OF_A_DGX = ([0, 1, 2, 4], [1, 4, 5, 6])


def main() -> None:
    dgx = Topology.load("dgx1-v100")
    machines = {f"`dgx1-v100`, GPUs {','.join(map(str, gpus))}": dgx.select(gpus) for gpus in _PARTS_OF_A_DGX}
    machines |= {f"`{name}`": Topology.load(name) for name in PRESETS}
    print("| Machine |", " | ".join(map(format_size, _SIZES)), "|\n" + "|---" * (1 + len(_SIZES)) + "|")
    for name, machine in machines.items():
        forecast = forecast_for(machine, is_live=False)
        calls = (Explanation(forecast, Subject(Collective.ALL_REDUCE, size)) for size in _SIZES)
        cells = ("/".join(f"{t.seconds * 1e6:.0f}" for t in (each.own, each.nccl, each.tuned) if t) for each in calls)
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
