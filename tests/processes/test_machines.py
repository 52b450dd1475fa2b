"""`init` across machines. TOPOCOMM_MACHINE parts the ranks, or network namespaces where those can be made."""

import json
import os
import signal
import sys
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import topocomm
from tests.support import cases
from tests.support.cases import placed
from tests.support.commands import run, succeeded
from tests.support.launchers import MPIRUN
from tests.support.namespaces import machines
from tests.support.ranks import die, on_machines, raised
from tests.support.values import HALVES, assert_results, whole_numbers
from topocomm.collectives import Collective
from topocomm.runtime.net import executor
from topocomm.runtime.net.routes import Machines, Route


def everything(device="cpu", rows=(0, 3, 5000)):
    executor.WINDOW_BYTES = 32 << 10
    with topocomm.init(device, timeout=60) as comm:
        for seed, count in enumerate(rows):
            cases.every_collective(comm, count, seed=seed)
        cases.every_collective(comm, 40, np.int16, "min", seed=4)
        inputs = whole_numbers(comm.size, (20, 3))
        own = placed(comm, inputs[comm.rank])
        comm.all_reduce(own[::-1, 1], "avg", async_op=True).wait()
        expected = inputs[comm.rank].copy()
        expected[:, 1] = sum(inputs)[:, 1] / comm.size
        assert_results([own], [expected])
        extremes = np.array([6e-8, 65504, 0.1], np.float16)
        assert_results([comm.all_reduce(placed(comm, extremes), "avg")], [extremes])
    return [cases.sends(device, 3000), cases.splits(device), cases.queued_calls(device, 100)]


@pytest.mark.parametrize(
    "machines", [pytest.param("aabb", marks=pytest.mark.full), "abacb", pytest.param("abbb", marks=pytest.mark.full)]
)
def test_every_call_with_equal_and_unequal_machines_in_any_order(machines):
    outcome = on_machines(everything, machines)
    assert [each[1] for each in outcome] == {4: [[0], [3, 1], None, [3, 1]], 5: [[4, 0], [3, 1], None, [3, 1], [4, 0]]}[
        len(machines)
    ]


def test_on_gpus():
    assert (
        len(on_machines(everything, "aab", "cuda", [700], machine="dgx1-v100", env={"CUDA_VISIBLE_DEVICES": "0,1"}))
        == 3
    )


@pytest.mark.full
def test_deterministic_bits_are_those_of_one_machine():
    assert all(on_machines(cases.deterministic_bits, "aba", "cpu", None, [1, 40]))


@pytest.mark.full
def test_deterministic_bits_on_gpus():
    combinations = [("float32", "sum"), ("float16", "avg")]
    assert all(on_machines(cases.deterministic_bits, "aba", "cuda", combinations, [40], machine="dgx1-v100"))


@given(st.text("abc", min_size=2, max_size=9).filter(lambda each: len(set(each)) > 1), st.integers(1, 10**7))
def test_an_all_reduce_sends_no_more_than_a_ring_of_the_machines_would(names, count):
    machines, sent = Machines(names), 0
    for rank in range(len(names)):
        route = Route(machines, rank, Collective.ALL_REDUCE, None, (count + 5000,), 4, False)
        sent += sum(
            each.length
            for each in route.terms + route.results
            if each.sender == rank and names[each.receiver] != names[rank]
        )
    assert sent == 2 * (len(machines.ranks) - 1) * (count + 5000)


def disagreeing():
    with topocomm.init("cpu", timeout=60) as comm:
        own = np.full(4, comm.rank, HALVES[0] if comm.rank >= 2 else np.float32)
        errors = [raised(comm.all_reduce, own), raised(comm.all_reduce, own if comm.rank != 3 else None)]
        assert (own == comm.rank).all()
        assert comm.all_reduce(np.array([comm.rank]))[0] == 6
        return errors


def test_machines_that_disagree_are_told_so_and_nothing_changes():
    outcome = on_machines(disagreeing, "aabb")
    assert all("ranks 2 and 3 passed the type float16" in each[0] for each in outcome)
    assert all("rank 3 could not make this call" in each[1] for each in outcome[:3])


def losing(how):
    with topocomm.init("cpu", timeout=3) as comm:
        comm.all_reduce(np.ones(4))
        if comm.rank == 3:
            die() if how == "killed" else time.sleep(8)
            return None
        started = time.monotonic()
        return raised(comm.all_reduce, np.ones(4)), time.monotonic() - started, raised(comm.barrier)


@pytest.mark.parametrize(
    ("how", "error", "seconds"),
    [("killed", "PeerLostError", 2.9), pytest.param("absent", "CollectiveTimeoutError", 7, marks=pytest.mark.full)],
)
def test_a_lost_rank_fails_both_machines(how, error, seconds):
    outcome = on_machines(losing, "aabb", how)[:3]
    assert all(
        first.startswith(error) and took < seconds and "stays failed" in then for first, took, then in outcome
    ), outcome
    assert "rank 3" in outcome[2][0]


def set_up_differently():
    return raised(topocomm.init, "cpu", deterministic=os.environ["RANK"] == "1"), raised(
        topocomm.init, "cpu", topology=[None, "dgx1-v100"][int(os.environ["RANK"])]
    )


@pytest.mark.full
def test_a_machine_that_cannot_set_up_tells_the_others():
    for settings, topology in on_machines(set_up_differently, "ab"):
        assert settings.startswith("MismatchError")
        assert topology.startswith("TopologyError: On the machine of ranks 1")


def test_through_mpi():
    program = "import os; os.environ['TOPOCOMM_MACHINE'] = 'aab'[int(os.environ['OMPI_COMM_WORLD_RANK'])]\n"
    program += (
        "import sys; from tests.processes.test_machines import *; everything(); assert 'torch' not in sys.modules"
    )
    succeeded(run("-c", program, prefix=[*MPIRUN, "-n", "3"]))


def test_with_no_engine_to_join_the_machines_it_says_what_to_install():
    variables = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "TOPOCOMM_JOB": "x"}
    assert "MASTER_ADDR" in run("-c", "import topocomm; topocomm.init('cpu')", env=variables).stderr


IN_NAMESPACES = """
import json, os, sys, time, numpy as np, torch, torch.distributed as dist, datetime, topocomm
def sent():
    return int(next(line for line in open("/proc/net/dev") if "wire" in line).split(":")[1].split()[8])
rank, count = int(os.environ["RANK"]), 1 << 20
values = [torch.arange(count) % 1000 * (each + 1.0) for each in range(4)]
if sys.argv[1] == "init":
    comm = topocomm.init("cpu", timeout=5)
    all_reduce, barrier = comm.all_reduce, comm.barrier
else:
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=5))
    all_reduce, barrier = dist.all_reduce, dist.barrier
barrier()
messages = []
for _ in range(10):
    before = sent()
    all_reduce(own := values[rank].clone())
    assert torch.equal(own, sum(values))
    barrier()
    messages.append((sent() - before) / (4 * count))
# The median, as TCP sends some packets twice when the cores are busy.
report = {"rank": rank, "messages": float(np.median(messages))}
barrier()
if rank == 2:
    time.sleep(0.3)
    os.system("ip link set wire down")
started = time.monotonic()
try:
    while True:
        started = time.monotonic()
        all_reduce(own.zero_())
except Exception as error:
    print(json.dumps(report | {"error": str(error), "seconds": time.monotonic() - started}) + "\\n", end="", flush=True)
    time.sleep(2)
    os._exit(0)
"""


@pytest.mark.full
@pytest.mark.parametrize("way", ["init", "torch"])
def test_in_network_namespaces_the_message_crosses_once_and_a_cut_cable_is_an_error(way):
    with machines(2) as hosts:
        ranks = [
            hosts[rank // 2].start(
                [sys.executable, "-c", IN_NAMESPACES, way],
                RANK=rank,
                WORLD_SIZE=4,
                LOCAL_WORLD_SIZE=2,
                TOPOCOMM=1,
                MASTER_ADDR=hosts[0].address,
                MASTER_PORT=29500,
                GLOO_SOCKET_IFNAME="wire",
            )
            for rank in range(4)
        ]
        try:
            reports = [json.loads(each.communicate(timeout=120)[0]) for each in ranks]
        finally:
            for each in ranks:
                each.send_signal(signal.SIGKILL)
    print(reports)
    assert all(1 <= each["messages"] < 1.05 for each in reports), reports
    assert all("did not answer within 5 s" in each["error"] and each["seconds"] < 30 for each in reports), reports


def test_a_narrow_wire():
    assert len(set(on_machines(cases.narrow_sums, "aab", "cpu", 40_000))) == 1


@pytest.mark.full
def test_a_narrow_wire_on_gpus():
    assert len(set(on_machines(cases.narrow_sums, "aab", "cuda", 40_000, machine="dgx1-v100"))) == 1


def explained():
    with topocomm.init("cpu", wire="int8") as comm:
        return ["Between machines it travels as int8" in str(comm.explain(size)) for size in (1 << 10, 1 << 20)]


def test_explain_tells_of_a_narrow_wire_between_machines():
    assert on_machines(explained, "ab") == [[False, True]] * 2
