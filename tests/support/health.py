"""A first job on GPUs, and the child processes that it starts."""

import sys

import topocomm
from tests.support.gpus import to_gpus
from tests.support.values import assert_results, whole_numbers
from tools import vgpu

FAULTS = {"drop": "delivers nothing", "corrupt": "gives wrong data", "hang": "hangs"}


def watch_children():
    started = []
    sys.addaudithook(lambda event, arguments: event == "subprocess.Popen" and started.append(arguments[1][-2]))
    return started


def in_one_process(gpus, times=2):
    children = watch_children()
    for seed in range(times):
        with topocomm.Communicator(gpus, timeout=20) as comm:
            for count in (10, 30_000):
                inputs = whole_numbers(len(gpus), count, seed=seed)
                assert_results(comm.all_reduce(to_gpus(inputs, gpus)), [sum(inputs)] * len(gpus))
            explained = comm.explain(40).to_dict()
    children = [each for each in children if each.startswith("topocomm")]
    return {"children": children, "timings": vgpu.calls()["cudaEventElapsedTime"], **explained}
