"""CUDA calls are enqueued as NCCL's are: in the caller's order, and without waiting for another host."""

import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.support.gpus import nccl_calls
from tests.support.ranks import raised, rank
from tests.support.torch_calls import ALL_GATHER, REDUCE_SCATTER, same
from tests.support.torch_jobs import job, join
from tools import vgpu

ONE_QUEUE = {"machine": "dgx1-v100", "env": {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, "flags": ["--fault", "jitter:3"]}


def started():
    """As with NCCL, a group's first call waits for the others."""
    dist.all_reduce((calls := join()).own(1000))
    torch.cuda.synchronize()
    return calls


def two_groups_and_sends(rounds):
    calls = started()
    other, after, before = dist.new_group(), (rank() + 1) % calls.size, (rank() - 1) % calls.size
    for seed in range(rounds):
        first, second, sent = (calls.own(300, seed=3 * seed + each) for each in range(3))
        got = calls.blank(300)
        works = [dist.all_reduce(first, async_op=True), dist.all_reduce(second, group=other, async_op=True)]
        works += dist.batch_isend_irecv([dist.P2POp(dist.isend, sent, after), dist.P2POp(dist.irecv, got, before)])
        for each in works:
            each.wait()
        sums = [calls.every(300, seed=3 * seed + each).sum(0) for each in range(2)]
        same([first, second, got], [*sums, calls.values(before, 300, seed=3 * seed + 2)])
    return True


@pytest.mark.parametrize(("machine", "ranks"), [("dgx1-v100", 3), ("pcie-no-p2p", 2)])
def test_two_groups_and_a_batch_of_sends_never_deadlock(machine, ranks):
    assert job(two_groups_and_sends, ranks, 200, **ONE_QUEUE | {"machine": machine}) == [True] * ranks


def ahead_of_the_other():
    """Rank 1 comes only once rank 0 is back from all its calls."""
    calls, store = started(), dist.distributed_c10d._get_default_store()
    tensors = [calls.own(1000, seed=seed) for seed in range(3)]
    if rank():
        store.wait(["called"])
    works = [dist.all_reduce(each, async_op=True) for each in tensors[:2]]
    works[0].wait()
    dist.all_reduce(tensors[2])
    was_running = not works[1].is_completed()
    store.set("called", "yes")
    torch.cuda.synchronize()
    assert works[1].is_completed()
    same(tensors, [calls.every(1000, seed=seed).sum(0) for seed in range(3)])
    return was_running


def test_no_call_waits_for_another_host_and_a_device_synchronisation_covers_it():
    assert job(ahead_of_the_other, 2, **ONE_QUEUE)[0]


def dropping():
    calls, store = started(), dist.distributed_c10d._get_default_store()
    ALL_GATHER(calls.blank(2000), calls.own(1000))
    torch.cuda.synchronize()
    before, held = torch.cuda.memory_allocated(), []
    if rank():
        store.wait(["dropped"])
    for is_async in (False, True):
        work = ALL_GATHER(torch.empty(2000, device="cuda"), torch.empty(1000, device="cuda"), async_op=is_async)
        if is_async:
            work.wait()
        del work
        held.append(torch.cuda.memory_allocated() - before)
    store.set("dropped", "yes")
    torch.cuda.synchronize()
    return held


def test_dropped_tensors_are_freed_while_their_call_still_runs():
    assert job(dropping, 2, **ONE_QUEUE) == [[0, 0]] * 2


def waiting_on_another_stream(is_send):
    """Rank 1 is late, so rank 0's call still needs its memory when the first stream asks for as much."""
    calls, other, store = started(), torch.cuda.Stream(), dist.distributed_c10d._get_default_store()
    for step in range(2):
        tensors = [calls.own(512, seed=each) for each in range(2)]
        if rank() and step:
            store.wait(["overwritten"])
        if is_send:
            other.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(other):
                (dist.recv if rank() else dist.send)(tensors[0], 1 - rank())
            expected, tensors = [calls.values(0, 512)] * rank(), tensors[: rank()]
        else:
            with dist._coalescing_manager(async_ops=True) as work:
                for each in tensors:
                    dist.all_reduce(each)
            with torch.cuda.stream(other):
                work.wait()
            expected = [calls.every(512, seed=each).sum(0) for each in range(2)]
        unrelated = [calls.blank(count) for count in (512, 512, 1024)]
        if step and not rank():
            store.set("overwritten", "")
        torch.cuda.synchronize()
        same([*tensors, *unrelated], [*expected, *(torch.full((each.numel(),), -1.0) for each in unrelated)])
        dist.barrier()
    return True


@pytest.mark.parametrize("is_send", [False, True])
def test_a_wait_on_another_stream_frees_no_memory_that_the_call_still_uses(is_send):
    outcome = job(waiting_on_another_stream, 2, is_send, machine="dgx1-v100", env={"TOPOCOMM_ALGORITHM": "direct"})
    assert outcome == [True] * 2


def captured():
    calls, graph = started(), torch.cuda.CUDAGraph()
    own, whole, part = calls.blank(3000), calls.blank(3 * 3000), calls.blank(3000)
    with torch.cuda.graph(graph):
        dist.all_reduce(own)
        ALL_GATHER(whole, own, async_op=True).wait()
        REDUCE_SCATTER(part, whole)
    for seed in range(4):
        own.copy_(calls.values(rank(), 3000, seed=seed))
        graph.replay()
        dist.all_reduce(eager := calls.own(3000, seed=9))
        same([part, eager], [3 * calls.every(3000, seed=seed).sum(0), calls.every(3000, seed=9).sum(0)])
    return True


def test_a_captured_graph_replays_right_between_other_calls():
    assert job(captured, 3, **ONE_QUEUE) == [True] * 3


def disagreeing(how):
    calls = started()
    own = calls.own(1000 + rank() * (how == "size"))
    time.sleep(0.2 * rank())
    error = raised(dist.all_reduce, own, dist.ReduceOp.MAX if rank() and how == "op" else dist.ReduceOp.SUM)
    torch.cuda.synchronize()
    is_spoiled = error != "nothing" or bool(own.cpu().isnan().all())
    error = raised(dist.all_reduce, calls.own(1000)) if error == "nothing" else error
    vgpu.take_problems()
    return error, is_spoiled


@pytest.mark.parametrize("how", ["size", "op"])
@pytest.mark.parametrize("algorithm", ["direct", "nccl"])
def test_ranks_that_disagree_get_no_value_and_are_named_by_the_next_call(how, algorithm):
    outcome = job(disagreeing, 2, how, machine="dgx1-v100", env={"TOPOCOMM_ALGORITHM": algorithm})
    for error, is_spoiled in outcome:
        assert "MismatchError" in error
        assert "rank 1" in error
        # Only a kernel behind NCCL's could spoil its output, and that would block a shared work queue.
        assert is_spoiled or (algorithm == "nccl" and "undefined" in outcome.stderr)


def left_alone():
    calls = started()
    (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(timedelta(seconds=1))
    if rank():
        return time.sleep(6)
    work = dist.all_reduce(calls.own(1000), async_op=True)
    torch.cuda.synchronize()
    return raised(work.wait)


def test_a_changed_time_out_ends_a_call_on_the_gpu():
    error = job(left_alone, 2, machine="dgx1-v100")[0]
    assert "Timed out" in error
    assert "rank 1: all_reduce #" in error


def averaging():
    calls = join()
    whole = calls.own(2000, dtype=torch.bfloat16)
    REDUCE_SCATTER(part := calls.blank(1000, dtype=torch.bfloat16), whole, dist.ReduceOp.AVG)
    same(part, calls.every(2, 1000).mean(0)[rank()].bfloat16())
    return nccl_calls()


def test_an_average_of_bfloat16_may_go_to_nccl():
    assert all(job(averaging, 2, machine="dgx1-v100", env={"TOPOCOMM_ALGORITHM": "nccl"}))


def in_parts():
    calls, tested = started(), []

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_filename.endswith("health/child.py"):
            tested.append(frame.f_code.co_name)

    sys.setprofile(watch)
    part, only_sends = dist.new_group([0, 2]), dist.new_group()
    if rank() != 1:
        dist.all_reduce(calls.own(10), group=part)
        (dist.recv if rank() else dist.send)(calls.own(10), 2 - rank(), group=only_sends)
    torch.cuda.synchronize()
    return tested


@pytest.mark.usefixtures("empty_cache")
def test_links_are_not_tested_again_for_a_subgroup_or_a_pair():
    assert job(in_parts, 3, machine="dgx1-v100") == [[]] * 3
