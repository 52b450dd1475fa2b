"""Checks every collective with the default settings, in one process or under a launcher. Ranks share a lone GPU."""

import argparse
import itertools

import topocomm
from topocomm.api.base import world_of
from topocomm.bootstrap import launch_env
from topocomm.collectives import Collective
from topocomm.group.harness import choice_for, harness_of
from topocomm.runtime.arithmetic import named_type
from topocomm.runtime.cuda import api
from topocomm.text import format_size, parse_size
from topocomm.tuning.measure import Case, count_wrong

_RANKS_ON_ONE_GPU = 4
_TYPES_AND_OPS = (("float32", "sum"), ("bfloat16", "avg"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", required=True)
    sizes, total = list(map(parse_size, parser.parse_args().sizes.split(","))), 0
    devices = None if api.device_count() > 1 else [0] * _RANKS_ON_ONE_GPU
    with topocomm.init(timeout=30) if launch_env.current() else topocomm.Communicator(devices, timeout=30) as comm:
        world = world_of(comm)
        for nbytes, collective in itertools.product(sizes, Collective):
            wrong = 0
            for in_place, (name, op) in enumerate(_TYPES_AND_OPS):
                dtype = named_type(name)
                # One more, so that the segments are not aligned.
                count = nbytes // dtype.itemsize // collective.parts(comm.size) + 1
                case = Case(collective, op if collective.reduces else "sum", comm.size - 1, dtype, count, comm.size)
                # The second call is a cached one.
                for seed in (1, 2):
                    wrong += count_wrong(case, bool(in_place) and case.can_be_in_place, harness_of(world), seed)
            total += (wrong := sum(world.group.all_gather(wrong, "the check")))
            if 0 in world.group.devices:
                path = choice_for(world, case).candidate
                print(f"{collective:>14} {format_size(nbytes):>8}: {wrong} wrong, by {path}")
    raise SystemExit(bool(total))


if __name__ == "__main__":
    main()
