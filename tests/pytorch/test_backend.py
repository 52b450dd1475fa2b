import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp, _functional_collectives

from tests.support.ranks import PROMPT_SECONDS, die, die_at, on_machines, raised, rank
from tests.support.torch_calls import Calls, same
from tests.support.torch_jobs import CPU, gloo_calls, job


def every_operation(backend):
    dist.init_process_group(backend)
    Calls(CPU).run()
    Calls(CPU).returns_before_the_others_come(dist.distributed_c10d._get_default_store())
    part = dist.new_group([0, dist.get_world_size() - 1])
    if part != dist.GroupMember.NON_GROUP_MEMBER:
        Calls(CPU, part).run(count=100_000)
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, {"rank": rank()})
    assert [each["rank"] for each in gathered] == list(range(len(gathered)))
    total = _functional_collectives.all_reduce(torch.tensor([1.0 + rank()]), "sum", dist.group.WORLD)
    found = [dist.get_backend(), total.item(), gloo_calls()]
    dist.destroy_process_group()
    return found


@pytest.mark.parametrize(
    ("backend", "name"), [("gloo", "gloo"), pytest.param("topocomm", "topocomm", marks=pytest.mark.full)]
)
def test_every_operation_runs_without_gloo(backend, name):
    outcome = job(every_operation, 3, backend)
    assert outcome == [[name, 6, 0]] * 3
    assert outcome.stderr.count("topocomm") == 1
    assert "3 ranks on 1 machine. It runs the collectives on CPU tensors, and gloo the rest." in outcome.stderr


@pytest.mark.full
def test_every_operation_across_unequal_machines():
    outcome = on_machines(every_operation, "aab", None, env={"TOPOCOMM": "1", "OMP_NUM_THREADS": "1"})
    assert [each[1] for each in outcome] == [6] * 3
    assert "3 ranks on 2 machines" in outcome.stderr


def what_only_gloo_has():
    dist.init_process_group("gloo")
    dist.all_reduce(bits := torch.tensor([1 << rank()]), ReduceOp.BOR, async_op=True).wait()
    dist.monitored_barrier()
    calls, got = gloo_calls(), [torch.zeros(1) for _ in range(4)]
    if rank():
        dist.send(torch.tensor([10.0 * rank()]), 0)
        works = [dist.isend(torch.tensor([float(tag)]), 0, tag=tag) for tag in (5, 6) * (rank() == 1)]
        return [each.wait() for each in works]
    senders = [dist.recv(each) for each in got[:2]]
    dist.recv(got[2], 1, tag=6)
    dist.recv(got[3], 1, tag=5)
    assert [each.item() for each in got] == [10 * senders[0], 10 * senders[1], 6, 5]
    return bits.item(), calls > 0, sorted(senders)


def test_bitwise_ops_tags_and_receiving_from_anyone():
    assert job(what_only_gloo_has, 3)[0] == [7, True, [1, 2]]


def beside_gloo():
    dist.init_process_group("gloo")
    time.sleep(0.2 * rank())
    work = dist.all_reduce(bits := torch.full((1 << 22,), 1 << rank()), ReduceOp.BOR, async_op=True)
    dist.barrier()
    return work.is_completed(), bits.unique().tolist(), raised(dist.recv, torch.zeros(1), rank()) != "nothing"


def test_a_barrier_waits_for_gloos_calls_too_and_nothing_is_received_from_oneself():
    assert job(beside_gloo, 2) == [[True, [3], True]] * 2


def sparse():
    dist.init_process_group("gloo")
    rows = [[7, 2**33, 7], [], [2**33, 1]][rank()]
    values = torch.arange(2.0 * len(rows)).view(-1, 2) + rank()
    own = torch.sparse_coo_tensor(torch.tensor([rows], dtype=torch.int64), values, (2**34, 2), check_invariants=True)
    dist.all_reduce(own)
    return own.indices().tolist(), own.values().tolist(), gloo_calls()


def test_a_sparse_sum_moves_only_its_rows():
    assert job(sparse, 3) == [[[[1, 7, 2**33]], [[4, 5], [4, 6], [4, 6]], 0]] * 3


def nested_callbacks():
    """As PowerSGD's hook does: a callback makes a call and waits for it, and so does the next."""
    dist.init_process_group("gloo", timeout=timedelta(seconds=20))

    def again(done):
        return dist.all_reduce(done.value()[0][1:], async_op=True).get_future().wait()[0]

    futures = []
    for count in range(2, 40):
        time.sleep(0.001 * ((count + rank()) % 3))
        futures.append(
            dist.all_reduce(torch.arange(float(count)), async_op=True)
            .get_future()
            .then(again)
            .then(lambda done: done.value())
        )
        futures[-1].wait()
    same([each.wait() for each in futures], [4 * torch.arange(1.0, count) for count in range(2, 40)])
    storage = (own := torch.ones(4)).untyped_storage()
    dist.all_reduce(own)
    storage.resize_(0)
    with torch.inference_mode():
        dist.all_reduce(own := torch.ones(2, 2).t(), dist._make_nccl_premul_sum(2.0), async_op=True).wait()
    return own.sum().item()


def test_callbacks_may_wait_for_calls_and_tensors_stay_resizable():
    assert job(nested_callbacks, 2) == [16, 16]


def calls_from_threads():
    """Each call lets go of finished works, also of one that another thread has not yet handed to torch."""
    dist.init_process_group("gloo")
    sys.setswitchinterval(1e-6)

    def total(group):
        works = (dist.all_reduce(torch.ones(1), group=group, async_op=True) for _ in range(1500))
        return sum(each.get_future().wait()[0].item() for each in works)

    groups = [dist.new_group() for _ in range(4)]
    for group in groups:
        dist.barrier(group)
    with ThreadPoolExecutor(len(groups)) as threads:
        return list(threads.map(total, groups))


@pytest.mark.full
def test_a_work_outlives_the_calls_of_other_threads():
    assert job(calls_from_threads, 1) == [[1500] * 4]


def faults():
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    own = torch.ones(2 + rank())
    future = dist.all_reduce(own, async_op=True).get_future()
    found = [raised(dist.all_reduce, own), raised(future.wait)]
    short = dist.new_group(timeout=timedelta(seconds=1))
    dist.barrier(short)
    found.append(raised(dist.barrier, short) if rank() == 0 else "absent")
    dist.barrier()
    if rank():
        die()
    return [*found, raised(dist.all_reduce, own)]


def test_faults_are_errors_of_torchs_own_kind():
    mismatch, in_future, late, lost = job(faults, 2)[0]
    assert mismatch.startswith("DistBackendError: topocomm: MismatchError")
    assert "passed the shape [3]" in in_future
    assert "rank 1 did not make this call within 1 s" in late
    assert "rank 1 ended" in lost


def falling_back(variable, value, ranks):
    if rank() in ranks:
        os.environ[variable] = value
    dist.init_process_group("gloo", timeout=timedelta(seconds=8))
    for group in (None, dist.new_group()):
        dist.all_reduce(own := torch.tensor([1.0 + rank()]), group=group, async_op=True).wait()
    return own.item(), gloo_calls()


@pytest.mark.parametrize(
    ("variable", "value", "why"),
    [
        ("TOPOCOMM_ALGORITHM", "fastest", "on rank 1: The algorithm 'fastest'"),
        ("TOPOCOMM_DETERMINISTIC", "1", "Every rank needs the same"),
    ],
)
def test_if_it_cannot_start_on_one_rank_all_go_on_with_gloo(variable, value, why):
    outcome = job(falling_back, 2, variable, value, [1])
    assert outcome == [[3, 1]] * 2
    assert why in outcome.stderr


def twice():
    for _ in range(2):
        dist.init_process_group("gloo", init_method=f"file://{os.environ['STORE']}{_}", rank=rank(), world_size=2)
        dist.all_reduce(own := torch.ones(1))
        pending = dist.all_reduce(own, async_op=True)
        dist.destroy_process_group()
    return own.item(), pending.is_completed(), len(os.listdir("/proc/self/fd")) < 40


def test_destroying_waits_for_the_work_and_another_group_can_follow(tmp_path):
    assert job(twice, 2, env={"STORE": str(tmp_path / "store")}) == [[4, True, True]] * 2


def as_gloo_allows():
    dist.init_process_group("gloo", timeout=timedelta(seconds=20))
    first, second, third = (torch.tensor([10.0**power]) for power in range(3))
    # Rank 0's first call has ended before its callback is attached, and rank 1's has not.
    time.sleep(0.2 * (1 - rank()))
    works = [dist.all_reduce(first, async_op=True)]
    time.sleep(0.2 * (1 - rank()))
    works.append(dist.all_reduce(second, async_op=True))
    future = works[0].get_future().then(lambda _: (dist.all_reduce(third), works[1].wait()))
    future.wait()
    found = [each.item() for each in (first, second, third)]

    time.sleep(0.1 * rank())
    works = [dist.all_reduce(each, async_op=True) for each in (first, second)]
    before, second.data, future = second.data, torch.zeros(1), works[1].get_future()
    works[1].wait()
    found += [future.value()[0].item(), before.item(), second.item()]

    wrapped = _functional_collectives.all_reduce(torch.ones(1), "sum", dist.group.WORLD)
    dist.broadcast(own := wrapped if rank() == 0 else torch.empty(1), 0)
    return [*found, own.item()]


def test_late_callbacks_rebound_tensors_and_wrapped_ones():
    assert job(as_gloo_allows, 2) == [[2, 20, 200, 0, 40, 0, 2]] * 2


def compiled():
    dist.init_process_group("gloo")
    network = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1))
    model = torch.compile(torch.nn.parallel.DistributedDataParallel(network), backend="eager")
    for _ in range(3):
        model(torch.randn(4 + rank(), 2)).sum().backward()
    return network[2].bias.grad.item(), gloo_calls()


@pytest.mark.full
def test_torch_compile_stays_out_of_the_group():
    assert job(compiled, 2) == [[13.5, 0]] * 2


def with_no_way_for_a_second_gloo():
    def spoil(frame, *_):
        if frame.f_code.co_name == "if_all_connect":
            os.environ["GLOO_SOCKET_IFNAME"] = "nowhere"

    sys.setprofile(spoil)
    dist.init_process_group("gloo", timeout=timedelta(seconds=20))
    dist.all_reduce(own := torch.ones(1))
    return own.item()


@pytest.mark.full
def test_if_the_machines_cannot_be_joined_the_job_goes_on():
    outcome = on_machines(with_no_way_for_a_second_gloo, "ab", env={"TOPOCOMM": "1"})
    assert (outcome, "gloo cannot join the machines" in outcome.stderr) == ([2, 2], True)


def dies_in_a_subgroup():
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    dist.barrier()
    if rank() == 2:
        die_at("survey")
    started = time.monotonic()
    try:
        part = dist.new_group([1, 2])
        return dist.all_reduce(torch.ones(2), group=part) if rank() else time.sleep(1)
    except RuntimeError as error:
        return str(error), time.monotonic() - started


@pytest.mark.full
def test_a_rank_that_dies_while_a_subgroup_is_set_up_is_named_by_its_rank_in_the_job():
    _, (error, seconds), _ = job(dies_in_a_subgroup, 3)
    assert re.search("rank 2 (has )?ended", error)
    assert seconds < PROMPT_SECONDS


def small_beside_large():
    dist.init_process_group("gloo")
    tensors = [torch.linspace(1, 1e4, 20_001), torch.full((3,), 0.5 + rank()), torch.full((20_001,), 1e4)]
    dist.group.WORLD.allreduce_coalesced(tensors).wait()
    dist.destroy_process_group()
    return tensors[1].tolist(), float((tensors[0] - 2 * torch.linspace(1, 1e4, 20_001)).abs().max())


def test_a_narrow_wire_keeps_coalesced_tensors_apart():
    for small, error in job(small_beside_large, 2, env={"TOPOCOMM_WIRE": "int8", "TOPOCOMM_ALGORITHM": "direct"}):
        assert small == [2, 2, 2]
        assert 0 < error < 2 * 2e4 / 250
