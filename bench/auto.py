"""`auto`, after `topocomm tune`, against every forced algorithm on the host. Run it alone or under a launcher."""

import argparse
import random
from contextlib import ExitStack
from statistics import median
from time import perf_counter

import numpy as np

from topocomm.api.base import world_of
from topocomm.api.local import Communicator
from topocomm.api.process import ProcessCommunicator, init
from topocomm.bootstrap import launch_env
from topocomm.collectives import Collective
from topocomm.group.harness import harness_of
from topocomm.planning.planner import SHAPES
from topocomm.text import format_size
from topocomm.tuning import measure


def _open(algorithm: str) -> Communicator | ProcessCommunicator:
    """As `topocomm tune --device cpu` does."""
    if launch_env.current():
        return init("cpu", algorithm=algorithm)
    return Communicator(["cpu"] * 8, topology="dgx1-v100", algorithm=algorithm)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    rounds, worst = parser.parse_args().rounds, 0.0
    with ExitStack() as stack:
        rivals = {name: _open(name) for name in ("auto", "tree", *SHAPES)}
        for each in rivals.values():
            stack.callback(each.close)
        auto, harnesses = rivals["auto"], {name: harness_of(world_of(each)) for name, each in rivals.items()}
        is_reporter = 0 in harnesses["auto"].devices
        for nbytes in (8, *(1 << power for power in range(10, 27))):
            case = measure.Case(Collective.ALL_REDUCE, "sum", 0, np.dtype(np.float32), nbytes // 4, auto.size)
            arrays, count = (
                measure.zeros(case, harnesses["auto"].devices),
                max(1, min(100, (4 << 20) // nbytes)),
            )
            calls = [(name, harness.bind(case, arrays, arrays)) for name, harness in harnesses.items()]
            times = {name: list[float]() for name in rivals}
            for number in range(rounds):
                for name, call in random.Random(number).sample(calls, len(calls)):
                    call()
                    started = perf_counter()
                    for _ in range(count):
                        call()
                    times[name].append((perf_counter() - started) / count)
            own = times.pop("auto")
            ratio, best = max((median(np.divide(own, each)), name) for name, each in times.items())
            worst, found = max(worst, ratio), auto.explain(nbytes).to_dict()
            if is_reporter:
                choice = f"{found['choice']['name']} ({found['origin']})"
                print(
                    f"{format_size(nbytes):>8} {median(own) * 1e6:10.1f} us  {ratio:5.2f} of {best:10} {choice}",
                    flush=True,
                )
    if is_reporter:
        print(f"Measured: at worst, auto takes {worst:.2f} times as long as the best forced algorithm.")


if __name__ == "__main__":
    main()
