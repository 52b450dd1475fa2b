"""What a call asks of CUDA, and sends over each link, counted on virtual GPUs."""

from collections import Counter

import numpy as np
import pytest

import topocomm
from tests.support.commands import run, succeeded
from tests.support.gpus import ORDERING, selector_of, to_gpus, to_host, watch_uncached_calls
from tests.support.ranks import alone
from tests.support.values import assert_same_bits, whole_numbers
from tools import vgpu
from topocomm.collectives import Collective
from topocomm.group import replays
from topocomm.schedule.copy_order import DriverCalls
from topocomm.tuning.candidates import Subject
from topocomm.tuning.measure import Case

pytestmark = pytest.mark.usefixtures("one_engine")


def work_calls(virtual):
    return {name: count for name, count in virtual.calls().items() if name not in ORDERING}


@pytest.mark.parametrize("engine", ["fused", pytest.param("copy", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("gpus", "algorithm"), [(range(8), "kl"), ([0, 1, 2, 4], "kl"), (range(8), "packing"), ([0, 5, 6], "ring")], ids=str
)
def test_each_link_carries_what_the_plan_says(virtual, gpus, algorithm, engine):
    nbytes = 4 << 20
    arrays = to_gpus(whole_numbers(len(gpus), nbytes // 4), gpus)
    with topocomm.Communicator(gpus, algorithm=algorithm, engine=engine) as communicator:
        selector, subject = selector_of(communicator), Subject(Collective.ALL_REDUCE, nbytes)
        key = Case(subject.collective, "sum", 0, arrays[0].dtype, nbytes // 4, len(gpus)).key(deterministic=False)
        plan = selector.programs.plan(selector.choose(key).candidate, subject)
        if engine == "fused":
            assert plan.trees == topocomm.plan(communicator.topology, algorithm, nbytes=nbytes).trees
        planned = Counter()
        for each in plan.to_dict()["link_load"]:
            planned[_counted_as(each["link"])] += each["load"] * nbytes
        virtual.reset_counters()
        communicator.all_reduce(arrays)
        communicator.synchronize()
        counted = Counter()
        for link, each in virtual.link_bytes().items():
            counted[_counted_as(link)] += each
    del planned[None], counted[None]
    # Flags also cross links that carry no data.
    assert sum(counted.pop(link) for link in counted.keys() - planned.keys()) < nbytes / 1000
    assert counted == pytest.approx(dict(planned), rel=0.02)


def _counted_as(link):
    """The virtual machine has its own names for switches, so its PCIe links are known by the GPU at one end."""
    ends = tuple(end if end.startswith("gpu") else "pcie" for end in link)
    return None if ends == ("pcie", "pcie") else ends


def test_a_repeated_call_is_one_launch_on_each_gpu(virtual, gpus):
    values = whole_numbers(4, (51, 64))
    matrices = to_gpus(values, gpus)
    with topocomm.Communicator(gpus) as communicator:
        communicator.all_reduce([matrix[50] for matrix in matrices])
        virtual.reset_counters()
        for row in range(50):
            communicator.all_reduce([matrix[row] for matrix in matrices])
        assert work_calls(virtual) == {"cuLaunchKernelEx": 200}
        assert_same_bits(to_host(matrices), [sum(values)] * 4)


def test_ranks_that_share_a_gpu_share_a_launch(virtual):
    arrays = to_gpus(whole_numbers(3, 100), [0, 0, 1])
    with topocomm.Communicator([0, 0, 1]) as communicator:
        communicator.all_reduce(arrays)
        virtual.reset_counters()
        communicator.all_reduce(arrays)
        assert work_calls(virtual) == {"cuLaunchKernelEx": 2}


def test_the_copy_engine_only_issues_work_whatever_the_arrays_and_sizes(virtual, gpus):
    values = whole_numbers(4, (21, 1000))
    matrices = to_gpus(values, gpus)
    with topocomm.Communicator(gpus, engine="copy") as communicator:
        communicator.all_reduce([matrix[20] for matrix in matrices])
        uncached = watch_uncached_calls(communicator)
        virtual.reset_counters()
        for row in range(20):
            communicator.all_reduce([matrix[row, : 1000 - row] for matrix in matrices])
        assert (work_calls(virtual).keys(), uncached) == ({"cuLaunchKernelEx", "cuMemcpyAsync"}, [])
        assert_same_bits([each[:, :980] for each in to_host(matrices)], [sum(values)[:, :980]] * 4)


def driver_calls_of_a_bucket(ranks):
    """Those that were counted on each GPU, and the model's count."""
    arrays = to_gpus([np.zeros(25 << 18, np.float32)] * ranks, range(ranks))
    with topocomm.Communicator(range(ranks), engine="copy") as comm:
        for _ in range(3):
            comm.synchronize()
            vgpu.reset_counters()
            comm.all_reduce(arrays)
        counted = sum(count for name, count in vgpu.calls().items() if "Ctx" not in name) / ranks
        selector, subject = selector_of(comm), Subject(Collective.ALL_REDUCE, 32 << 20)
        schedule = selector.programs.schedule(selector.best_by_model(subject), subject, None)
    return counted, DriverCalls(schedule.program).most(schedule.pieces)


@pytest.mark.parametrize(
    ("machine", "ranks"),
    [("pcie-no-p2p", 2), pytest.param("pcie-no-p2p", 4, marks=pytest.mark.full), ("pcie-10", 4), ("dgx1-v100", 4)],
)
def test_the_copy_engine_takes_at_most_100_calls_of_the_driver_for_25_mib_as_modelled(machine, ranks):
    counted, modelled = alone(driver_calls_of_a_bucket, ranks, machine=machine, flags=["--no-execute"])
    assert modelled - 6 <= counted <= modelled <= 100


def test_the_first_copies_of_the_copy_engine_wait_for_no_arithmetic(virtual, cupy):
    pair = topocomm.Topology.load("desktop-pair")
    with topocomm.Communicator([0, 0], topology=pair, algorithm="direct", engine="copy") as comm:
        arrays, stream = to_gpus(whole_numbers(2, 1 << 20), [0, 0]), cupy.cuda.Stream(non_blocking=True)
        stream.begin_capture()
        comm.all_reduce(arrays, stream=stream)
        nodes = virtual.nodes_of(stream.end_capture())
    kernels_before = []
    for node in nodes:
        earlier = (
            kernels_before[each] | {each} if nodes[each].name else kernels_before[each] for each in node.dependencies
        )
        kernels_before.append(set().union(*earlier) if node.kind != "event record" else set())
    # Only the first handshake comes before these: the first pieces of both ranks' inputs.
    assert sum(node.kind == "copy" and len(each) == 1 for node, each in zip(nodes, kernels_before, strict=True)) >= 6


def test_closing_frees_the_scratch(virtual, gpus):
    replays.free_leftovers()
    before = [virtual.allocated_bytes(device) for device in gpus]
    with topocomm.Communicator(gpus):
        assert virtual.allocated_bytes(gpus[0]) > before[0]
    assert [virtual.allocated_bytes(device) for device in gpus] == before


@pytest.mark.parametrize("engine", ["fused", "copy"])
def test_a_hung_link_ends_in_an_error_and_the_communicator_stays_failed(engine):
    script = f"""
import os, topocomm
from tests.support.gpus import to_gpus
from tests.support.values import whole_numbers
communicator = topocomm.Communicator([0, 1], algorithm="kl", timeout=0.5, engine="{engine}")
arrays = to_gpus(whole_numbers(2, 100), [0, 1])
communicator.all_reduce(arrays)
for call in (communicator.synchronize, lambda: communicator.all_reduce(arrays)):
    try:
        call()
    except topocomm.CollectiveTimeoutError as error:
        print(error, flush=True)
os._exit(0)
"""
    first, second = succeeded(run("-c", script, machine="dgx1-v100", flags=["--fault", "hang:0-1"])).splitlines()
    assert "after 0.5 s" in first
    assert "stays failed" in second
