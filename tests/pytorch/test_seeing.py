"""What users can see of a job: the summary at exit, the traces, and `topocomm report`."""

import json
import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

from tests.support.commands import command, succeeded
from tests.support.ranks import rank
from tests.support.torch_jobs import job


def one_slow_rank():
    """Rank 1 waits for rank 2, and so rank 0 for rank 1."""
    dist.init_process_group("gloo")
    high, low = dist.new_group([1, 2]), dist.new_group([0, 1])
    for _ in range(5):
        time.sleep(0.1 * (rank() == 2))
        for group in (high, low):
            if group != dist.GroupMember.NON_GROUP_MEMBER:
                dist.all_reduce(torch.ones(256, dtype=torch.bfloat16), group=group)
    dist.all_reduce(torch.ones(2, dtype=torch.int32), dist.ReduceOp.BOR)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    return folder, job(one_slow_rank, 3, env={"TOPOCOMM_TRACE": str(folder), "TOPOCOMM_LOG": "info"}).stderr


def test_the_summary_has_calls_and_bytes_by_path_and_what_fell_back(traced):
    assert "rank 1: all_reduce: 10 calls, 5 KiB, by " in traced[1]
    assert "rank 2: all_reduce: 1 call, 8 B, by gloo, as topocomm has no BOR of torch.int32" in traced[1]


def test_the_report_names_the_cause_of_the_waiting_and_not_the_rank_that_passes_it_on(traced):
    report = json.loads(succeeded(command("report", traced[0], "--json")))
    assert report["late_ranks"] == [2]
    rows = {(*row["ranks"], row["type"]): (row["calls"], row["bytes"], row["path"]) for row in report["calls"]}
    assert rows[1, 2, "bfloat16"][:2] == rows[0, 1, "bfloat16"][:2] == (5, 2560)
    assert rows[0, 1, 2, "int32"] == (1, 8, "gloo")
    assert "The others wait for rank 2:" in succeeded(command("report", traced[0]))


def stopping_the_profiler_early(rounds):
    """Rank 0's calls end while it stops the profiler, or after that."""
    dist.init_process_group("gloo")
    lengths = set()
    for step in range(rounds):
        time.sleep(rank() * step / 5)
        with nullcontext() if rank() else torch.profiler.profile() as profile:
            works = [dist.all_reduce(torch.ones(4), async_op=True) for _ in range(200)]
        assert all(each.wait() for each in works)
        if profile:
            lengths.add(sum(each.name == "gloo:all_reduce" for each in profile.events()))
        dist.barrier()
    return sorted(lengths)


@pytest.mark.full
def test_the_profiler_may_stop_while_calls_are_in_flight():
    # With this, glibc returns freed memory to the kernel at once, so that a write to it is a fault.
    variables = {"MALLOC_MMAP_THRESHOLD_": "4096"}
    assert job(stopping_the_profiler_early, 2, 3, env=variables) == [[200], []]
